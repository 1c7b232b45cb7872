"""The real Codex CLI and opencode against a scripted model, on a task that needs two tool calls.

usage: npm install --prefix FOLDER @openai/codex opencode-ai
       python benchmarks/agents.py FOLDER/node_modules/.bin [codex] [opencode]

Each gets an empty home, an address and a name, with telemetry and update checks off. The model reads a word from one
file and writes it to another. For each request, this prints how much of the prompt was read again though not new.
"""

import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.agent import call, results_in, write_agent
from support.scripted import Script
from support.server import running_server

from mlx_run.app.api.model import Model

TASK = "Copy the word in question.txt to answer.txt."
MOST_READ_AGAIN = 0.05


def plan(prompt: str) -> str:
    def shell(command: str) -> str:
        if '"name": "exec_command"' in prompt:
            return call("exec_command", cmd=command)
        return call("bash", command=command, description="A step of the task")

    if '"parameters"' not in prompt:
        return "Copying a word"  # opencode asks for a title
    match results_in(prompt):
        case []:
            return "<think>Read it first.</think>" + shell("cat question.txt")
        case [result] if word := re.search(r"word-\w+", result):
            return "Now to write it." + shell(f"echo {word[0]} > answer.txt")
    return "Done."


def codex(home: Path, url: str) -> tuple[list[str], dict[str, str]]:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "agent"
        model_provider = "mlx-run"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false
        [model_providers.mlx-run]
        name = "mlx-run"
        base_url = "{url}/v1"
    """)
    return ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK], {}


def opencode(home: Path, url: str) -> tuple[list[str], dict[str, str]]:
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1"}, "models": {"agent": {}}}
    config = {"provider": {"mlx-run": provider}, "model": "mlx-run/agent", "autoupdate": False, "share": "disabled"}
    off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    return ["opencode", "run", "--pure", TASK], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)} | {
        f"OPENCODE_DISABLE_{name}": "1" for name in off
    }


def run(agent: str, programs: Path, folder: Path, patch: pytest.MonkeyPatch) -> bool:
    (home := folder / "home").mkdir()
    (project := folder / "project").mkdir()
    (project / "question.txt").write_text(word := f"word-{secrets.token_hex(4)}")
    patch.setenv("MLX_RUN_HOME", os.environ.get("MLX_RUN_HOME") or str(folder / "mlx-run"))
    Script(patch, folder).answer(plan)
    requests, start = [], Model._start

    def recorded(model: Model, ids: list[int], *rest: object, **more: object) -> object:
        stream = start(model, ids, *rest, **more)
        requests.append((list(ids), stream.reply.stats))
        return stream

    patch.setattr(Model, "_start", recorded)
    with running_server(write_agent(folder / "agent", max_position_embeddings=2**17, num_hidden_layers=1)) as server:
        command, settings = {"codex": codex, "opencode": opencode}[agent](home, server.url)
        settings |= {"HOME": str(home), "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        ended = subprocess.run(
            command, cwd=project, env=settings, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
    answer = project / "answer.txt"
    passed = ended.returncode == 0 and answer.exists() and answer.read_text().strip() == word
    print(f"{agent}: {'finished the task' if passed else 'FAILED'}")
    if not passed:
        print(ended.stdout, ended.stderr, sep="\n")
    known = 0
    for ids, stats in (request for request in requests if len(request[0]) > max(len(ids) for ids, _ in requests) / 2):
        again = max(known - stats.cached_tokens, 0) / len(ids)
        print(
            f"  {len(ids):,} tokens, {len(ids) - known:,} new, {stats.cached_tokens:,} cached: {again:.1%} read again"
        )
        passed, known = passed and again < MOST_READ_AGAIN, len(ids)
    return passed


def main(programs: str, *agents: str) -> int:
    outcomes = []
    for agent in agents or ("codex", "opencode"):
        with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            outcomes.append(run(agent, Path(programs).absolute(), Path(folder), patch))
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
