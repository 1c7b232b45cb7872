"""Executes Metal kernels on Linux: `Emulator(folder).metal_kernel` stands in for `mx.fast.metal_kernel`.

MLX itself writes each kernel's signature. A call computes at once, so that a fault shows where it is made. If
`is_lazy`, it adds a node to the graph as on a Mac: that can be replayed, and fails only when it is evaluated.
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
        self.is_lazy = False
        self._kept = []

    def metal_kernel(self, name, input_names, output_names, source, header=""):
        real = REAL_METAL_KERNEL(name, input_names, output_names, source, header)

        def call(*, inputs, **options):
            generated = generated_source(real, inputs, options)
            arrays = [value if isinstance(value, mx.array) else mx.array(value) for value in inputs]
            outputs = list(map(mx.zeros, options["output_shapes"], options["output_dtypes"]))
            names = [*input_names, *output_names]

            def compute(data):
                if generated not in self.programs:
                    self.programs[generated] = self.toolchain.compile(generated)
                self.launches[generated] += 1
                entry, parameters = self.programs[generated]
                memory = {}
                for key, each in zip(names, data, strict=True):
                    memory[key] = each
                    memory[f"{key}_shape"] = np.array(each.shape, np.int32)
                    memory[f"{key}_ndim"] = np.array([each.ndim], np.int32)
                self._launch(entry, {key: memory[key] for key in parameters}, output_names, options)

            if self.is_lazy:
                return self._deferred(compute, list(map(mx.contiguous, arrays)), outputs)
            self.copied += [key for key, x in zip(names, arrays, strict=False) if not memoryview(x).c_contiguous]
            given = [np.frombuffer(memoryview(x).tobytes(), f"u{x.itemsize}").reshape(x.shape) for x in arrays]
            made = [np.zeros(y.shape, f"u{y.itemsize}") for y in outputs]
            compute(given + made)
            return [mx.array(data).view(y.dtype) for data, y in zip(made, outputs, strict=True)]

        return call

    def _deferred(self, compute, inputs, outputs):
        arrays = inputs + outputs
        layouts = [(x.shape, f"u{x.itemsize}", x.nbytes) for x in arrays]

        @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
        def evaluate(buffers):
            data = [
                np.ndarray(shape, kind, (ctypes.c_char * size).from_address(buffers[index]))
                for index, (shape, kind, size) in enumerate(layouts)
            ]
            try:
                return compute(data)
            except Exception as error:
                self._kept.append(message := ctypes.create_string_buffer(str(error).encode()))
                return ctypes.addressof(message)

        self._kept.append(evaluate)
        self.toolchain.make_node(evaluate, (ctypes.c_void_p * len(arrays))(*map(id, arrays)), len(inputs), len(arrays))
        return outputs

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
