import pytest

from mlx_run.archs.ops import devices
from mlx_run.archs.ops.metal.ops import MetalOps


@pytest.fixture(params=devices.DTYPES)
def ops(request, no_fallback):
    return MetalOps(devices.DTYPES[request.param])
