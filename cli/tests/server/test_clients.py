"""OpenAI's SDK, LangChain and lm-eval as their documentation uses them, with a model that is trained on tools."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from servers import PATIENCE_SECONDS, PROJECT, Server

SETTINGS: dict[str, Any] = {"model": "granite", "temperature": 0}
QUESTION = {"role": "user", "content": "What is the capital of France?"}
WEATHER_QUESTION = {"role": "user", "content": "What is the weather in Rome?"}
FORECAST = "Hail"


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris", "Oslo"]


class Weather(pydantic.BaseModel):
    """Gets the weather in a city."""

    city: str


TOOL = openai.pydantic_function_tool(Weather, name="get_weather")


def test_the_sdk_chats_and_parses(granite: Server) -> None:
    chats, responses = granite.client.chat.completions, granite.client.responses
    text = chats.create(**SETTINGS, messages=[QUESTION]).choices[0].message.content
    assert "Paris" in text and responses.create(**SETTINGS, input=QUESTION["content"]).output_text == text
    paris = Capital(city="Paris")
    assert chats.parse(**SETTINGS, messages=[QUESTION], response_format=Capital).choices[0].message.parsed == paris
    assert responses.parse(**SETTINGS, input=[QUESTION], text_format=Capital).output_parsed == paris


def test_the_sdk_streams_a_call_in_a_chat(granite: Server) -> None:
    with granite.client.chat.completions.stream(**SETTINGS, messages=[WEATHER_QUESTION], tools=[TOOL]) as stream:
        parts = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Rome"))
    assert len(parts) > 2 and "".join(parts) == call.function.arguments


def test_the_sdk_streams_a_call_in_a_response_and_sends_its_output(granite: Server) -> None:
    responses = granite.client.responses
    with responses.stream(**SETTINGS, input=[WEATHER_QUESTION], tools=[TOOL]) as stream:
        parts = [event.delta for event in stream if event.type == "response.function_call_arguments.delta"]
        (call,) = stream.get_final_response().output
    assert (call.name, call.parsed_arguments) == ("get_weather", Weather(city="Rome"))
    assert len(parts) > 2 and "".join(parts) == call.arguments
    output = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    answer = responses.parse(**SETTINGS, input=[WEATHER_QUESTION, call, output], tools=[TOOL], max_output_tokens=16)
    assert "hail" in answer.output_text.lower()


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_parses_and_calls_tools(granite: Server, use_responses_api: bool) -> None:
    model = ChatOpenAI(
        **SETTINGS, base_url=f"{granite.url}/v1", api_key="unused", max_retries=0, use_responses_api=use_responses_api
    )
    assert model.with_structured_output(Capital).invoke(QUESTION["content"]) == Capital(city="Paris")

    with_tools, question = model.bind_tools([TOOL]), HumanMessage(WEATHER_QUESTION["content"])
    first, *chunks = with_tools.stream([question])
    reply = sum(chunks, first)
    (call,) = reply.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Rome"})
    answer = with_tools.invoke([question, reply, ToolMessage(FORECAST, tool_call_id=call["id"])], max_tokens=16)
    assert "hail" in answer.text.lower()


def test_lm_eval_scores_and_generates(granite: Server, tmp_path: Path) -> None:
    """It finds the server's tokenizer by itself, and so needs neither transformers nor torch."""
    command = [sys.executable, "-m", "lm_eval", "run", "--model", "local-completions", "--batch_size", "4"]
    command += ["--model_args", f"model=granite,base_url={granite.url}/v1/completions,max_retries=1"]
    command += ["--tasks", "choose.yaml,continue.yaml,generate.yaml", "--output_path", str(tmp_path)]
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    tasks = PROJECT / "cli/tests/server/capitals"
    subprocess.run(command, cwd=tasks, env=environment, check=True, timeout=PATIENCE_SECONDS)
    results = json.loads(next(tmp_path.rglob("results_*.json")).read_text())["results"]
    # Of the four rows, one has a wrong answer on purpose.
    assert results["choose"]["acc,none"] == results["continue"]["acc,none"] == 0.75
    assert results["generate"]["exact_match,none"] == 0.75
