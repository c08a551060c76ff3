"""The kernel cache and the thread team."""

import pytest
import torch
from tiny import converted, prompt

from lowbit.backends.cpu import team
from lowbit.backends.cpu.jit import compiler
from lowbit.backends.cpu.jit.language import Pointer, constant, i64, ptr


@pytest.fixture
def compile_seven(monkeypatch):
    """Compiles as a new process would, and says whether it had to generate the code."""

    def run(folder):
        emitted, cell = [], torch.zeros(1, dtype=torch.int64)
        monkeypatch.setenv("LOWBIT_CACHE", str(folder))
        monkeypatch.setattr(compiler, "_loaded", {})
        address = compiler.compile_function(
            "seven", "", [ptr], lambda out: emitted.append(Pointer(out, i64).store(constant(7)))
        )
        team.ctypes.CFUNCTYPE(None, team.ctypes.c_void_p)(address)(cell.data_ptr())
        assert cell.item() == 7
        return bool(emitted)

    return run


def test_the_cache_is_used_and_a_damaged_entry_is_replaced(compile_seven, tmp_path):
    assert compile_seven(tmp_path) and not compile_seven(tmp_path)
    (entry,) = (tmp_path / "kernels").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert compile_seven(tmp_path) and not compile_seven(tmp_path)


def test_no_writable_cache_is_needed(compile_seven, tmp_path):
    (tmp_path / "file").touch()
    assert compile_seven(tmp_path / "file")


def test_python_threads_stand_in_for_openmp(monkeypatch):
    model, ids = converted()[0], prompt(2, 50)
    expected = model(ids).logits
    monkeypatch.setattr(team, "openmp_entry", lambda: None)
    monkeypatch.setattr(team, "_launcher", team.cache(team._launcher.__wrapped__))
    assert torch.equal(model(ids).logits, expected)
