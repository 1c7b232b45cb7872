"""Agent frameworks, given only an address and a name, finish a task in which each step needs the one before."""

import asyncio

import anthropic
import httpx
import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, NativeOutput
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.agent import call, results_in, write_agent
from support.server import running_server

QUESTION = "How warm is it where Ada lives?"


def home_of(person: str) -> str:
    """The city in which somebody lives."""
    return {"Ada": "Oslo"}[person]


def degrees_in(city: str) -> str:
    """The temperature in a city."""
    return {"Oslo": "7"}[city]


class Weather(BaseModel):
    degrees: int


def plan(prompt):
    match results_in(prompt):
        case []:
            return "<think>First the city.</think>" + call("home_of", person="Ada")
        case [city]:
            return call("degrees_in", city=city)
        case [_, degrees] if "final_result" in prompt:
            return call("final_result", degrees=int(degrees))
        case [_, degrees]:
            return f'{{"degrees": {degrees}}}'


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with running_server(write_agent(tmp_path_factory.mktemp("models") / "agent")) as server:
        yield server.url


@pytest.fixture(autouse=True)
def planned(script, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    script.answer(plan)


@pytest.mark.parametrize("route", [OpenAIChatModel, OpenAIResponsesModel])
@pytest.mark.parametrize(("output", "stream"), [(str, True), (Weather, False), (NativeOutput(Weather), True)])
def test_pydantic_ai(url, route, output, stream):
    async def run():
        model = route("agent", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="unused"))
        async with Agent(model, tools=[home_of, degrees_in], output_type=output, retries=0) as agent:

            async def listen(context, events):
                async for _ in events:
                    pass

            return (await agent.run(QUESTION, event_stream_handler=listen if stream else None)).output

    assert asyncio.run(run()) == ('{"degrees": 7}' if output is str else Weather(degrees=7))


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner(url, script, stream):
    tools = [anthropic.beta_tool(home_of), anthropic.beta_tool(degrees_in)]
    messages = [{"role": "user", "content": QUESTION}]
    with anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as client:
        runner = client.beta.messages.tool_runner(
            model="agent", max_tokens=500, tools=tools, messages=messages, stream=stream
        )
        assert runner.until_done().content[-1].text == '{"degrees": 7}'
    assert [QUESTION in prompt for prompt in script.prompts] == [True] * 3


def test_an_agents_later_requests_read_only_what_is_new(url):
    """As Codex sends them: the server's own items, echoed, and then each result."""
    tools = [{"type": "function", "name": name} for name in ("home_of", "degrees_in")]
    items, known = [{"role": "developer", "content": "Be exact. " * 60}, {"role": "user", "content": QUESTION}], 0
    for result in ("Oslo", "7", None):
        answer = httpx.post(f"{url}/v1/responses", json={"input": items, "tools": tools}, timeout=60).json()
        assert answer["usage"]["input_tokens_details"]["cached_tokens"] >= known
        known, last = answer["usage"]["input_tokens"], answer["output"][-1]
        items += [*answer["output"], {"type": "function_call_output", "call_id": last.get("call_id"), "output": result}]
    assert last["content"][0]["text"] == '{"degrees": 7}'
