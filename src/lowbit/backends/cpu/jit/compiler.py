"""Turn an emitted function into callable machine code, through a cache on disk."""

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs
from llvmlite import ir

from lowbit.backends.cpu.jit.language import current, void

DIGEST_SIZE = hashlib.sha256().digest_size

_lock = threading.Lock()  # LLVM's global context serves one thread at a time
_loaded: dict[str, tuple[llvm.ExecutionEngine, int]] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("LOWBIT_CACHE") or platformdirs.user_cache_dir("lowbit")) / "kernels"


def compile_function(key: str, features: str, arguments: Sequence[ir.Type], emit: Callable[..., None]) -> int:
    """The address of the function whose body `emit` writes. `key` names all that `emit` depends on but our source."""
    name = "lowbit_" + hashlib.sha256(f"{_source_digest()} {features} {key}".encode()).hexdigest()[:32]
    with _lock:
        if name not in _loaded:
            machine, path = target_machine(features, llvm.get_process_triple()), cache_folder() / name
            code = _read(path)
            if code is None:
                code = object_code(name, arguments, emit, machine)
                _write(path, code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[name] = engine, engine.get_function_address(name)
        return _loaded[name][1]


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[3]
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()}".encode())
    for pattern in ("formats/*.py", "backends/operations.py", "backends/cpu/*.py", "backends/cpu/*/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def target_machine(features: str, triple: str) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(triple).create_target_machine(features=features, opt=3, jit=True)


def object_code(
    name: str, arguments: Sequence[ir.Type], emit: Callable[..., None], machine: llvm.TargetMachine
) -> bytes:
    module = ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    function = ir.Function(module, ir.FunctionType(void, arguments), name)
    function.attributes.add("nounwind")
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    token = current.set(ir.IRBuilder(body))
    try:
        emit(*function.args)
        current.get().ret_void()
    finally:
        current.reset(token)
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    # Kernels are already vectorised and unrolled, so a few clean-up passes do as well as -O3, and much sooner.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return machine.emit_object(parsed)


def _read(path: Path) -> bytes | None:
    """The cached code, unless it is missing or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, code = content[:DIGEST_SIZE], content[DIGEST_SIZE:]
    return code if hashlib.sha256(path.name.encode() + code).digest() == digest else None


def _write(path: Path, code: bytes) -> None:
    with suppress(OSError):  # without a writable cache, each process compiles for itself
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(path.name.encode() + code).digest() + code)
        os.replace(file.name, path)
