"""Starting ranks on loopback directly, since `mlx.launch` hides their exit codes."""

import json
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice

# A port that the system picked could go to another test's server before a rank binds it. These lie below that range,
# and each of pytest's workers has its own.
FIRST_PORT = 12_000 + 300 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
PORTS = cycle(range(FIRST_PORT, FIRST_PORT + 300))


def is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def free_ports(count):
    return list(islice(filter(is_free, PORTS), count))


@contextmanager
def ranks(folder, commands):
    """One process for each command. As under the launcher, their standard input never closes."""
    hostfile = folder / "hosts.json"
    hostfile.write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(len(commands))]))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with ExitStack() as stack:
        processes = []
        for rank, command in enumerate(commands):
            environment = os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(hostfile)}
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes)))
            stack.callback(processes[-1].kill)
        yield processes


def outcome(process, timeout=120):
    process.wait(timeout)
    return process.returncode, process.stdout.read(), process.stderr.read()
