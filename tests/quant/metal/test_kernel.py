"""Which calls reach a kernel."""

import mlx.core as mx
from support.float64 import normal

from mlx_run.archs.ops.metal import launches, samples
from mlx_run.archs.ops.plain import Ops
from mlx_run.archs.ops.specs import Activation
from mlx_run.quant.metal.kernel import Kernel


def test_a_case_that_the_kernel_does_not_name_goes_to_the_twin(no_fallback):
    kernel = Kernel("activate", launches.activate, lambda x, *_: -x, samples.activate)
    x = normal(2, 16)
    assert mx.array_equal(kernel(x, Activation("unheard of"), None), -x)


def test_the_first_use_may_come_while_a_graph_is_traced(no_fallback):
    kernel = Kernel("activate", launches.activate, Ops(mx.float32).activate, samples.activate)
    mx.enable_compile()

    @mx.compile
    def traced(x):
        kernel(normal(2, 16), Activation("swiglu"), None)
        return x + 1

    traced(mx.zeros(3))
    assert kernel.passed
