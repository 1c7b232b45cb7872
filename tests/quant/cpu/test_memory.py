import subprocess
import sys

import pytest

TWO_THREADS = """
import sys, threading
from mlx_run.quant.buffers import clear_cache
from mlx_run.quant.cpu.memory import output

sys.setswitchinterval(1e-6)
making = threading.Thread(target=lambda: [output(1024, 1024).shape for _ in range(200)])
making.start()
while making.is_alive():
    clear_cache()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are Linux's")
def test_one_model_may_free_memory_while_another_takes_some():
    assert subprocess.run([sys.executable, "-c", TWO_THREADS], timeout=60).returncode == 0
