import subprocess
import sys

import pytest

TWO_THREADS = """
import threading, time
from mlx_run.quant.buffers import clear_cache
from mlx_run.quant.cpu import memory

memory.output(1024, 1024)  # leaves a buffer to free
is_reading, read = threading.Event(), memory._HeaderOnly.readinto


def slow(file, buffer):
    if len(buffer) > 1024:
        is_reading.set()
        time.sleep(0.3)
    return read(file, buffer)


memory._HeaderOnly.readinto = slow
threading.Thread(target=memory.output, args=(2048, 1024)).start()
assert is_reading.wait(30)
time.sleep(0.1)
clear_cache()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the CPU kernels are Linux's")
def test_one_model_may_free_memory_while_another_takes_some():
    assert subprocess.run([sys.executable, "-c", TWO_THREADS], timeout=60).returncode == 0
