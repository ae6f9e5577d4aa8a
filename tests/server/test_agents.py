"""Agents' frameworks, unchanged, on a real model. It is so small that it must be told when to call."""

from typing import Literal

import agents
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from serving import Server

pytestmark = pytest.mark.one_engine

QUESTION = "What is the weather in Oslo?"


class Report(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    sky: Literal["sun", "snow"]


@pytest.fixture(scope="module")
def server(smol_q8):
    with Server(smol_q8.path, "-t", "2") as server:
        yield server


@pytest.fixture
async def client(server):
    async with server.client(openai.AsyncOpenAI, "/v1") as client:
        yield client


@pytest.fixture
def asked():
    return []


@pytest.fixture
def weather(asked):
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "snow"

    return weather


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
async def test_openai_agents(client, weather, asked, kind, streams):
    agents.set_tracing_disabled(True)
    settings = agents.ModelSettings(temperature=0, tool_choice="required", parallel_tool_calls=False)
    agent = agents.Agent(
        "forecaster",
        model=kind("any name", client),
        model_settings=settings,
        tools=[agents.function_tool(weather, is_enabled=lambda *_: not asked)],
        output_type=Report,
    )
    if streams:
        result = agents.Runner.run_streamed(agent, QUESTION)
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(agent, QUESTION)
    assert (set(asked), result.final_output) == ({"Oslo"}, Report(city="Oslo", sky="snow"))


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
async def test_pydantic_ai(client, weather, asked, kind):
    def settings(_context):
        choice = "none" if asked else "required"
        return {"temperature": 0, "parallel_tool_calls": False, "extra_body": {"tool_choice": choice}}

    agent = pydantic_ai.Agent(
        kind("gpt-4o", provider=OpenAIProvider(openai_client=client)),
        model_settings=settings,
        tools=[weather],
        output_type=pydantic_ai.NativeOutput(Report),
    )
    result = await agent.run(QUESTION)
    assert (asked, result.output) == (["Oslo"], Report(city="Oslo", sky="snow"))
