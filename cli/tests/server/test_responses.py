"""`/v1/responses` through OpenAI's own client, against transformers and against the same request as a chat."""

import json
from typing import Any

import openai
import pytest
from servers import CAPITAL, Server

ASK: dict[str, Any] = {"model": "any name", "input": CAPITAL["messages"][-1]["content"], "temperature": 0}
GO = {"name": "go", "description": "Travels", "parameters": {"type": "object", "properties": {}}}


def test_a_response_has_the_references_reply_and_usage(server: Server) -> None:
    response = server.client.responses.create(**ASK, include=["message.output_text.logprobs"], metadata={"a": "b"})
    assert (response.status, response.output_text, response.metadata) == ("completed", CAPITAL["text"], {"a": "b"})
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(CAPITAL["prompt_tokens"]), len(CAPITAL["tokens"]))
    logprobs = [token.logprob for token in response.output[0].content[0].logprobs]
    assert logprobs == pytest.approx(CAPITAL["logprobs"][:-1], abs=0.15)
    counted = server.client.responses.input_tokens.count(model="any name", input=ASK["input"])
    assert counted.input_tokens == usage.input_tokens

    cut = server.client.responses.create(**ASK, max_output_tokens=2)
    assert (cut.status, cut.output[0].status, cut.output_text) == ("incomplete", "incomplete", "The capital")
    assert cut.incomplete_details.reason == "max_output_tokens"


def test_a_stream_has_openais_events_in_order(server: Server) -> None:
    events = list(server.client.responses.create(**ASK, max_output_tokens=2, stream=True))
    assert [event.type.removeprefix("response.") for event in events] == [
        *["created", "in_progress", "output_item.added", "content_part.added"],
        *["output_text.delta", "output_text.delta", "output_text.done"],
        *["content_part.done", "output_item.done", "incomplete"],
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[4].delta + events[5].delta == events[6].text == events[-1].response.output_text == "The capital"
    assert {event.item_id for event in events[3:8]} == {events[2].item.id} == {events[-1].response.output[0].id}
    raw = server.ask("/v1/responses", ASK | {"stream": True, "max_output_tokens": 1}).text
    assert raw.startswith("event: response.created\ndata: {") and "[DONE]" not in raw


def test_items_make_the_prompt_of_the_same_chat(server: Server) -> None:
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Go "}, {"type": "input_text", "text": "twice"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Gladly."}]},
        *({"type": "function_call", "call_id": name, "name": "go", "arguments": "{}"} for name in "ab"),
        *({"type": "function_call_output", "call_id": name, "output": f"Trip {name}"} for name in "ab"),
    ]
    calls = [{"id": name, "type": "function", "function": {"name": "go", "arguments": "{}"}} for name in "ab"]
    messages = [
        {"role": "system", "content": "Be a guide."},
        {"role": "user", "content": "Go twice"},
        {"role": "assistant", "content": "Gladly.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": name, "content": f"Trip {name}"} for name in "ab"),
    ]
    chat = {"messages": messages, "tools": [{"type": "function", "function": GO}], "max_tokens": 0}
    length = server.post("/v1/chat/completions", chat)["usage"]["prompt_tokens"]
    fields = {"instructions": "Be a guide.", "input": items, "tools": [{"type": "function", **GO}]}
    usage = server.post("/v1/responses", fields | {"max_output_tokens": 1})["usage"]
    # The cache has the prompt only if every token is the same.
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (length, length - 1)


def test_a_reference_stands_for_a_recent_item_unless_it_was_not_stored(server: Server) -> None:
    def count(item: Any) -> Any:
        return server.post("/v1/responses/input_tokens", {"input": [*CAPITAL["messages"], item]})

    (stored,) = server.post("/v1/responses", ASK)["output"]
    assert count({"type": "item_reference", "id": stored["id"]}) == count(stored)
    (private,) = server.post("/v1/responses", ASK | {"store": False, "max_output_tokens": 1})["output"]
    assert "does not hold" in server.refusal("/v1/responses", {"input": [{"id": private["id"]}]})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported: the server keeps no"),
        ({"conversation": "conv_1", "input": None}, "conversation is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "stores no prompts"),
        ({"background": True}, "background can only be false"),
        ({"input": None}, "input is missing"),
        ({"input": [{"role": "user"}]}, r"input\[0\]: missing field `content`"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": "word " * 9000}, "the prompt is too long"),
        ({"tools": [{"type": "web_search"}]}, "only function tools"),
        ({"text": {"font": "bold"}}, "text.font"),
        ({"n": 2}, "n can only be 1"),
    ],
    ids=lambda value: str(value)[:32],
)
def test_a_bad_request_gets_400_with_its_cause(server: Server, stream: bool, change: Any, cause: str) -> None:
    with pytest.raises(openai.BadRequestError, match=cause):
        server.client.responses.create(**ASK, stream=stream, extra_body=change)


def test_no_response_can_be_fetched(server: Server) -> None:
    with pytest.raises(openai.NotFoundError, match="keeps no responses"):
        server.client.responses.retrieve("resp_1")


def test_a_stream_that_is_cut_off_ends_as_failed() -> None:
    with Server("--drain-seconds", "0") as stopping:
        endless = ASK | {"stream": True, "ignore_eos": True}
        response = stopping.send("/v1/responses", endless).getresponse()
        stopping.process.terminate()
        lines = response.read().decode().splitlines()
    error, failed = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")][-2:]
    assert (error["type"], error["message"]) == ("error", "the server is stopping")
    assert (failed["type"], failed["response"]["output"][0]["status"]) == ("response.failed", "incomplete")
