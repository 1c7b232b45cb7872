"""The real panel, on a Mac. It takes the keyboard, so it runs only when asked: MLX_RUN_TEST_PANEL=1."""

import os
import subprocess
import sys

import pytest
from support.server import running_server, wait_until

from mlx_run.app.menubar.launcher import module_command
from mlx_run.app.server.web.guards import Guards


@pytest.mark.skipif(
    sys.platform != "darwin" or not os.environ.get("MLX_RUN_TEST_PANEL"), reason="needs macOS and MLX_RUN_TEST_PANEL=1"
)
def test_the_panel_loads_the_page_shows_and_ends_with_the_launcher(monkeypatch):
    admitted, check = set(), Guards._check
    monkeypatch.setattr(
        Guards, "_check", lambda guards, path, *rest: (check(guards, path, *rest), admitted.add(path))[0]
    )
    command = module_command("mlx_run.app.menubar.native")
    with running_server() as server, subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as panel:
        try:
            print(server.page_url, file=panel.stdin, flush=True)
            # Only the page's script, holding the secret, gets this far.
            wait_until(lambda: "/app/models" in admitted or panel.poll() is not None)
            assert panel.poll() is None
            print("show", file=panel.stdin, flush=True)
            with pytest.raises(subprocess.TimeoutExpired):
                panel.wait(2)
            panel.stdin.close()
            assert panel.wait(30) == 0
        finally:
            panel.kill()
