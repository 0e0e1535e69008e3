"""LangChain's agents and structured output, over both of OpenAI's APIs."""

from typing import Literal

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

QUESTION = "What is the weather in Oslo?"
APIS = {
    "chat": {"use_responses_api": False, "stream_usage": True},
    "responses": {"use_responses_api": True},
    "stored responses": {"use_responses_api": True, "use_previous_response_id": True},
}


class Capital(BaseModel):
    """The capital of a country."""

    city: Literal["Lima", "Paris", "Rome"]


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streaming(request):
    return request.param


@pytest.fixture(params=APIS)
def model(request, url, streaming):
    settings = {"temperature": 0, "max_tokens": 64, "max_retries": 0, "streaming": streaming}
    return ChatOpenAI(model="smol", base_url=url, **settings, **APIS[request.param])


def test_an_agent_completes_a_tool_loop(model):
    """Nothing is constrained: the model chooses to call the tool, and then to answer."""
    asked = []

    def get_weather(city: str) -> str:
        """Look up the weather in a city."""
        asked.append(city)
        return "foggy"

    agent = create_agent(model, [get_weather], name="forecaster")
    messages = agent.invoke({"messages": [QUESTION]}, {"recursion_limit": 6})["messages"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "ai"]
    assert asked == ["Oslo"]
    assert messages[-1].text == "It is foggy in Oslo."
    assert messages[-1].usage_metadata["input_token_details"]["cache_read"] > 0


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output_gives_an_instance(model, method):
    structured = model.with_structured_output(Capital, method=method)
    assert isinstance(structured.invoke("What is the capital of France?"), Capital)
