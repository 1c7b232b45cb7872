import json

import anthropic
import openai
import pytest
from support.hub import empty_machine
from support.scripted import Script
from support.server import client_for, running_server, wait_until
from support.tiny import write_tiny

import mlx_run
from mlx_run.app.server.web.log import log

# Unlike the tiny models' own template, this shows all that a message carries.
TEMPLATE = (
    "{% if tools %}tools: {{ tools | map(attribute='function.name') | join(',') }}\n"
    "{{ tools | map(attribute='function.description') | join }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.tool_call_id if m.tool_call_id }}\n"
    "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if enable_thinking }}{% endif %}"
)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("models") / "tiny")
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": TEMPLATE}))
    return folder


@pytest.fixture(scope="module")
def reference(tiny):
    """The same model through the Python API."""
    return mlx_run.load(tiny, "float32")


@pytest.fixture(scope="module")
def server(tiny):
    with running_server(tiny, dtype="float32") as running:
        yield running


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A home folder without the user's models."""
    return empty_machine(monkeypatch, tmp_path)


@pytest.fixture
def script(monkeypatch, tmp_path_factory):
    script = Script(monkeypatch, tmp_path_factory.mktemp("script"))
    yield script
    script.gate.set()


@pytest.fixture
def logged(caplog):
    """The request log's lines, once there are so many."""
    caplog.set_level("INFO", log.name)

    def lines(count=0):
        def so_far():
            return [record.getMessage() for record in caplog.records if record.name == log.name]

        wait_until(lambda: len(so_far()) >= count)
        return so_far()

    return lines


@pytest.fixture(scope="module")
def http(server):
    with client_for(server) as client:
        yield client


@pytest.fixture(scope="module")
def gpt(server):
    """OpenAI's client, checking each answer against its own types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(
        base_url=f"{server.url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **options
    ) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    """Anthropic's client, checking each answer against its own types."""
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(
        base_url=server.url, http_client=anthropic.DefaultHttpxClient(trust_env=False), **options
    ) as client:
        yield client
