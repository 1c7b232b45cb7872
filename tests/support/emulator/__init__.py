"""Executes Metal kernels on Linux: `Emulator(folder).metal_kernel` stands in for `mx.fast.metal_kernel`.

MLX itself writes each kernel's signature. Unlike MLX, a call computes at once.
"""

import ctypes
from collections import Counter

import mlx.core as mx
import numpy as np
from support.emulator.toolchain import Toolchain

REAL_METAL_KERNEL = mx.fast.metal_kernel


class KernelFault(AssertionError):
    """Something that a GPU would do silently, with any result."""


class HostBuffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_size_t),
        ("item", ctypes.c_size_t),
        ("is_output", ctypes.c_bool),
    )


class Emulator:
    def __init__(self, folder):
        self.toolchain = Toolchain(folder)
        self.toolchain.runtime.emulator_launch.restype = ctypes.c_char_p
        self.programs = {}
        self.launches = Counter()
        """Of each generated source."""
        self.copied = []
        """Inputs that were not row-contiguous, which MLX would have spent a launch to copy."""

    def metal_kernel(self, name, input_names, output_names, source, header=""):
        real = REAL_METAL_KERNEL(name, input_names, output_names, source, header)

        def call(*, inputs, **options):
            generated = generated_source(real, inputs, options)
            if generated not in self.programs:
                self.programs[generated] = self.toolchain.compile(generated)
            self.launches[generated] += 1
            entry, parameters = self.programs[generated]
            memory = {}
            for key, value in zip(input_names, inputs, strict=True):
                memory |= self._input_buffers(key, value if isinstance(value, mx.array) else mx.array(value))
            outputs = list(zip(output_names, options["output_shapes"], options["output_dtypes"], strict=True))
            memory |= {key: np.zeros(shape, f"u{dtype.size}") for key, shape, dtype in outputs}
            self._launch(entry, {key: memory[key] for key in parameters}, output_names, options)
            return [mx.array(memory[key]).view(dtype) for key, _, dtype in outputs]

        return call

    def _input_buffers(self, name, array):
        view = memoryview(array)
        if not view.c_contiguous:
            self.copied.append(name)
        return {
            name: np.frombuffer(view.tobytes(), f"u{array.itemsize}"),
            f"{name}_shape": np.array(array.shape, np.int32),
            f"{name}_ndim": np.array([array.ndim], np.int32),
        }

    def _launch(self, entry, memory, output_names, options):
        threads, height, depth = options["grid"]
        assert options["threadgroup"] == (threads, 1, 1), "only grids one threadgroup wide are emulated"
        buffers = [
            HostBuffer(name.encode(), data.ctypes.data, data.nbytes, data.itemsize, name in output_names)
            for name, data in memory.items()
        ]
        table = (HostBuffer * len(buffers))(*buffers)
        if fault := self.toolchain.runtime.emulator_launch(entry, table, len(buffers), threads, height, depth):
            raise KernelFault(fault.decode())


def generated_source(kernel, inputs, options):
    """Without Metal, MLX builds a kernel's node only while exporting, and tells a callback its name and source."""
    events = []
    arrays = [value for value in inputs if isinstance(value, mx.array)]

    def traced(*tracers):
        remaining = iter(tracers)
        return kernel(inputs=[next(remaining) if isinstance(x, mx.array) else x for x in inputs], **options)

    mx.export_function(events.append, traced, *arrays)
    return next(event["arguments"][1] for event in events if event.get("name") == "CustomKernel")
