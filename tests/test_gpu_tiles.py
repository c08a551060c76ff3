"""Every tile shape that ships: that it builds for each NVIDIA generation, and is right on a real card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backends_under_test import GPU_NAMES, HAS_CARD, backend_named, reference_for
from matrices import IMPORTED, OWN, each, quantized
from tiny import error

from lowbit.backends.operations import Linear

tiles = pytest.importorskip("lowbit.backends.gpu.tiles")


@pytest.mark.skipif(not HAS_CARD, reason="needs an NVIDIA card")
@pytest.mark.parametrize("name", GPU_NAMES)
@each([name for name in OWN if not name.startswith("fp8")] + IMPORTED)
@pytest.mark.parametrize("entry", range(len(tiles.OTHERS) + 1))
def test_each_tile_with_short_and_long_loops(name, format, entry, monkeypatch):
    backend = backend_named(name)
    listed = (*tiles.table_for(format, backend.target), tiles.HOPPER_MANY_WAVES)[entry]
    if listed is tiles.HOPPER_MANY_WAVES and not (backend.target.is_hopper and format.name == "sym_int8"):
        pytest.skip("that tile is never chosen here")
    monkeypatch.setattr("lowbit.backends.gpu.launch.products.MANY_TOKENS", 1000)
    for columns, rows, splits in [(64, 128, 1), (192, 192, 1), (512, 128, 1), (1024, 64, 4), (4096, 1024, 4)]:
        tile = listed._replace(splits=min(splits, listed.splits))
        monkeypatch.setattr(tiles, "for_many_tokens", lambda matrix, *_, tile=tile: tiles.fitted(tile, matrix))
        matrix = quantized(backend, format, torch.randn(rows, columns))
        linear, x = Linear(matrix), torch.randn(2 * tile.tokens + 3, columns, device=backend.device)
        result = backend.linear(x, linear)
        assert error(result, reference_for(backend).linear(x, Linear(backend.unpack(matrix)))) < (
            0.012 if format.is_imported else 4e-3 if format.bits == 16 else 1e-3
        )
        assert all(torch.equal(backend.linear(x, linear), result) for _ in range(5))


@pytest.mark.parametrize(
    "case", [("80", "odd", "sym_int8"), ("89", "8-bit cache", "nf4"), ("90", "experts", "sym_int4")]
)
def test_a_whole_step_builds_without_the_card(case):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("build_for_gpu.py")
    built = subprocess.run([sys.executable, script, *case], env=environment, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert set(built.stdout.split()) >= {
        "one_token",
        "many_tokens",
        "prepare",
        "lookup",
        "angles",
        "store",
        "attend",
        "merge",
    }
