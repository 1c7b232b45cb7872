"""From the Metal source that MLX generates to a function that the runtime can call."""

import ctypes
import hashlib
import os
import re
import shutil
import subprocess
from functools import cache, cached_property
from pathlib import Path

import mlx.core as mx

HERE = Path(__file__).parent
COMPILERS = ("g++", "clang")
# Metal is C++14. A local that is read before it is set holds -1.7e38, which no comparison overlooks.
INSTRUMENT = """g++ -c -fPIC -x c++ -std=c++14 -O0 -Werror -fsingle-precision-constant
    -fsanitize=thread,bounds,alignment,shift-exponent
    --param tsan-instrument-func-entry-exit=0 -ftrivial-auto-var-init=pattern -fno-exceptions -fno-gnu-unique
    -include metal_for_gcc.h -"""
SYNTAX = """clang -fsyntax-only --target=spir64 -xcl -cl-std=clc++2021 -cl-no-stdinc -Xclang -cl-ext=-all,+cl_khr_fp16
    -Werror -Wvla -Wsign-compare -Wuninitialized -include metal_for_clang.h -"""
RUNTIME = "g++ -shared -fPIC -std=c++17 -O2 -U_FORTIFY_SOURCE runtime.cpp"
NODE = "g++ -shared -fPIC -std=c++20 -w node.cpp"
ATTRIBUTES = {
    "thread_position_in_threadgroup": "uint3{at.index, 0, 0}",
    "threadgroup_position_in_grid": "uint3{0, at.group_y, at.group_z}",
    "threads_per_threadgroup": "uint3{at.threads, 1, 1}",
    "thread_index_in_simdgroup": "at.index % 32",
    "simdgroup_index_in_threadgroup": "at.index / 32",
}


class CompileError(RuntimeError):
    pass


def missing_compilers():
    return [name for name in COMPILERS if not shutil.which(name)]


class Toolchain:
    """Keeps what it builds in `folder`, by a digest of all that went into it."""

    def __init__(self, folder):
        self.folder = folder
        self.runtime_path = self._built("", lambda path: _run([*RUNTIME.split(), "-o", path]))
        self.runtime = ctypes.CDLL(str(self.runtime_path))

    @cached_property
    def make_node(self):
        mlx = Path(mx.__file__).parent
        ctypes.CDLL(str(mlx / "lib/libmlx.so"), ctypes.RTLD_GLOBAL)
        path = self._built(mx.__version__, lambda path: _run([*NODE.split(), f"-I{mlx}/include", "-o", path]))
        return ctypes.PyDLL(str(path)).emulator_node

    def compile(self, source):
        """The entry function, and the names of the buffers that it takes."""
        instance = re.search(r"\ntemplate \[\[host_name.*\) (\w+<.*>);\n", source)
        parameters = re.findall(r"^  (?:const )?\w+ (\w+)([*&]) (\w+) \[\[buffer", source, re.MULTILINE)
        arguments = [f"{'*' * (kind == '&')}({type}*)buffers[{i}]" for i, (type, kind, _) in enumerate(parameters)]
        arguments += [ATTRIBUTES[name] for name in re.findall(r"^  uint3? (\w+) \[\[\1\]\]", source, re.MULTILINE)]
        plain = re.sub(r"\[\[.*?\]\]", "", source[: instance.start()])
        plain = re.sub(r"\bthreadgroup (\w+) (\w+)\[(.+?)\];", r"THREADGROUP_ARRAY(\1, \2, \3);", plain)
        entry = f'extern "C" void entry(void** buffers, Position at) {{ {instance[1]}({", ".join(arguments)}); }}'

        def build(path):
            _run(SYNTAX.split(), f"{plain}\ntemplate decltype({instance[1]}) {instance[1]};\n")
            _run([*INSTRUMENT.split(), "-o", f"{path}.o"], f"{plain}\n{entry}\n")
            _run(["g++", "-shared", "-Wl,-z,defs", f"{path}.o", self.runtime_path, "-o", path])
            Path(f"{path}.o").unlink()

        return ctypes.CDLL(str(self._built(source, build))).entry, [name for *_, name in parameters]

    def _built(self, source, build):
        path = self.folder / f"emulated-{hashlib.sha256(_own_files() + source.encode()).hexdigest()[:24]}.so"
        if not path.exists():
            partial = path.with_suffix(f".{os.getpid()}")
            build(partial)
            partial.replace(path)
        return path


@cache
def _own_files():
    return b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))


def _run(command, source=""):
    done = subprocess.run(command, input=source, cwd=HERE, capture_output=True, text=True)
    if done.returncode:
        raise CompileError(f"{command[0]} refused the source\n{done.stderr}")
