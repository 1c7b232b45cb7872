"""Which calls reach a kernel."""

import mlx.core as mx
from support.float64 import normal

from mlx_run.archs.ops.metal import launches, samples
from mlx_run.archs.ops.specs import Activation
from mlx_run.quant.metal.kernel import Kernel


def test_a_case_that_the_kernel_does_not_name_goes_to_the_twin(no_fallback):
    kernel = Kernel("activate", launches.activate, lambda x, *_: -x, samples.activate)
    x = normal(2, 16)
    assert mx.array_equal(kernel(x, Activation("unheard of"), None, None), -x)
