"""From a function that writes LLVM code to machine code in this process, by way of a cache on disk."""

import hashlib
import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from mlx_run.home import home, write_whole
from mlx_run.quant.jit.assembly import assembling
from mlx_run.quant.jit.target import Target

_DIGEST_SIZE = hashlib.sha256().digest_size
_lock = threading.RLock()
_library_numbers = count()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compile_object(write: Callable[[], None], target: Target) -> bytes:
    with assembling(target) as assembly:
        write()
    with _lock:
        _initialise()
        machine = llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, reloc="pic", codemodel="small"
        )
        module = llvm.parse_assembly(str(assembly), llvm.create_context())
        module.data_layout = str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = tuning.loop_vectorization = False  # kernels do both themselves
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return bytes(machine.emit_object(module))


def load(write: Callable[[], None], target: Target, author: Any, variant: str, *symbols: str) -> list[int]:
    """The addresses of functions that `write` defines. They stay valid until the process ends.

    The code is cached under the Python function `author`, whose folder's source it may depend on, and `variant`.
    """
    quant = Path(__file__).parents[1]
    folders = sorted(
        {quant, *(init.parent for init in quant.glob("*/__init__.py")), Path(inspect.getfile(author)).parent}
    )
    key = repr((llvmlite.__version__, target, author.__module__, variant, *map(_source_digest, folders))).encode()
    path = home() / "kernels" / f"{author.__name__.strip('_')}-{hashlib.sha256(key).hexdigest()[:24]}"
    with _lock:
        if (code := _read(path)) is None:
            _write(path, code := compile_object(write, target))
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        library = builder.link(_linker(), f"kernel{next(_library_numbers)}")
        library.detach()  # never unloaded: the pool's threads run to the very end
        return [library[symbol] for symbol in symbols]


@cache
def _initialise() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()


@cache
def _linker() -> Any:
    _initialise()
    return llvm.create_lljit_compiler(use_jit_link=True)


@cache
def _source_digest(folder: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("*.py")))).hexdigest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_SIZE:]).digest() == stored[:_DIGEST_SIZE]:
            return stored[_DIGEST_SIZE:]
    return None


def _write(path: Path, code: bytes) -> None:
    """Without a cache, the next start is only slower."""
    with suppress(OSError):
        write_whole(path, hashlib.sha256(code).digest() + code)
