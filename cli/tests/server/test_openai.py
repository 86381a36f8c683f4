"""The API through OpenAI's own client, against what transformers gives for the same model."""

import json
import math
import subprocess
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic
import pytest
from servers import CAPITAL, CLI, MODEL, STORY, Server, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ASK: dict[str, Any] = {"model": "any name", "messages": CAPITAL["messages"], "temperature": 0}
TELL: dict[str, Any] = {"model": "any name", "prompt": STORY["prompt"], "temperature": 0}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    in_celsius: bool


def test_banned_phrases_are_not_streamed_and_stop_tokens_end_a_reply(server: Server) -> None:
    chats = server.client.chat.completions
    stream = chats.create(**ASK, max_tokens=12, stream=True, extra_body={"banned_phrases": ["rome", "PARIS"]})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert text.startswith("The capital of France is ") and "Paris" not in text
    settings = {"stop_token_ids": CAPITAL["tokens"][1:2], "max_reasoning_tokens": 0}
    (choice,) = chats.create(**ASK, extra_body=settings).choices
    assert (choice.message.content, choice.finish_reason) == ("The", "stop")


def test_a_chat_has_the_references_reply_usage_and_logprobs(server: Server) -> None:
    reply = server.client.chat.completions.create(**ASK, logprobs=True, top_logprobs=3, user="a player", seed=-1)
    (choice,) = reply.choices
    assert (reply.model, choice.message.content, choice.finish_reason) == ("any name", CAPITAL["text"], "stop")
    assert reply.usage and choice.logprobs and choice.logprobs.content
    prompt, generated = len(CAPITAL["prompt_tokens"]), len(CAPITAL["tokens"])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt, generated)
    assert reply.usage.total_tokens == prompt + generated
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes or []) for token in tokens).decode() == CAPITAL["text"]
    assert [token.logprob for token in tokens] == pytest.approx(CAPITAL["logprobs"][:-1], abs=0.15)
    margins = [token.top_logprobs[0].logprob - token.top_logprobs[1].logprob for token in tokens]
    assert margins == pytest.approx(CAPITAL["margins"][:-1], abs=0.3)
    assert all(len(token.top_logprobs) == 3 and token.top_logprobs[0].token == token.token for token in tokens)

    again = server.client.chat.completions.create(**ASK, max_completion_tokens=2)
    assert (again.choices[0].message.content, again.choices[0].finish_reason) == ("The capital", "length")
    assert again.usage and again.usage.prompt_tokens_details
    assert again.usage.prompt_tokens_details.cached_tokens == prompt - 1


def test_a_streamed_chat_comes_in_pieces_and_ends_with_its_usage(server: Server) -> None:
    stream = server.client.chat.completions.create(
        **ASK, stop=" Paris", stream=True, stream_options={"include_usage": True}
    )
    first, *middle, last, usage = stream
    assert first.choices[0].delta.role == "assistant" and last.choices[0].finish_reason == "stop"
    # Tokens that were drafted together come as one piece, and how many are drafted depends on the machine's speed.
    pieces = [chunk.choices[0].delta.content for chunk in middle]
    assert pieces[0] == "The" and all(pieces) and "".join(pieces) == "The capital of France is"
    assert usage.choices == [] and usage.usage.completion_tokens == 6 and usage.id == first.id
    raw = server.ask("/v1/chat/completions", ASK | {"stream": True, "max_tokens": 1})
    assert raw.headers["Content-Type"] == "text/event-stream" and raw.text.endswith("data: [DONE]\n\n")
    assert "usage" not in raw.text


def test_n_replies_are_those_of_n_seeds_whole_or_streamed(server: Server) -> None:
    chats, ask = server.client.chat.completions, ASK | {"temperature": 1.5, "max_tokens": 5, "logprobs": True}
    alone = [chats.create(**ask, seed=seed).choices[0].message.content for seed in (7, 8, 9)]
    whole = chats.create(**ask, seed=7, n=3)
    assert [(choice.index, choice.message.content) for choice in whole.choices] == list(enumerate(alone))
    assert len(set(alone)) > 1 and whole.usage.prompt_tokens == len(CAPITAL["prompt_tokens"])
    streamed, logprobs = ["", "", ""], {}
    for chunk in chats.create(**ask, seed=7, n=3, stream=True):
        (choice,) = chunk.choices
        streamed[choice.index] += choice.delta.content or ""
        logprobs[choice.index] = choice.logprobs and choice.logprobs.content
    assert streamed == alone and logprobs == {choice.index: choice.logprobs.content for choice in whole.choices}


def test_a_completion_takes_text_ids_and_lists_of_them(server: Server) -> None:
    complete = server.client.completions.create
    plain = complete(**TELL)
    assert STORY["text"].startswith(plain.choices[0].text) and plain.usage.completion_tokens == 16
    lists = complete(**TELL | {"prompt": [STORY["prompt_tokens"], CAPITAL["prompt_tokens"]]}, max_tokens=2, n=2)
    expected = [" there lived", " there lived", "The capital", "The capital"]
    assert [(choice.index, choice.text) for choice in lists.choices] == list(enumerate(expected))
    assert lists.usage.completion_tokens == 8
    # The client's type for a chunk wrongly demands a finish reason, so this one does not check it.
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as lenient:
        chunks = list(lenient.completions.create(**TELL, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == plain.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 16 + ["length"]


def test_an_echo_scores_the_prompt(server: Server) -> None:
    # The client's type has no room for the null that OpenAI, too, gives the first token.
    (choice,) = json.loads(server.ask("/v1/completions", TELL | {"echo": True, "logprobs": 2, "max_tokens": 2}).text)[
        "choices"
    ]
    logprobs = choice["logprobs"]
    assert choice["text"] == STORY["prompt"] + " there lived" == "".join(logprobs["tokens"])
    assert logprobs["token_logprobs"][0] is None and len(logprobs["top_logprobs"][-1]) == 2
    assert logprobs["token_logprobs"][1:] == pytest.approx(STORY["prompt_logprobs"] + STORY["logprobs"][:2], abs=0.15)
    assert all(choice["text"].startswith(token, at) for token, at in zip(logprobs["tokens"], logprobs["text_offset"]))


def test_an_echo_has_the_likeliest_tokens_of_the_prompt_and_keeps_an_end_token(server: Server) -> None:
    ids = CAPITAL["prompt_tokens"] + CAPITAL["tokens"][:-1]
    (choice,) = server.post("/v1/completions", TELL | {"prompt": ids, "echo": True, "logprobs": 2})["choices"]
    assert len(choice["logprobs"]["tokens"]) == len(ids) + 1
    tops = [sorted(top.values()) for top in choice["logprobs"]["top_logprobs"][len(CAPITAL["prompt_tokens"]) :]]
    assert [best - second for second, best in tops] == pytest.approx(CAPITAL["margins"], abs=0.3)


def test_a_schema_and_json_mode_give_json(server: Server) -> None:
    parsed = server.client.chat.completions.parse(**ASK, response_format=Weather)
    assert isinstance(parsed.choices[0].message.parsed, Weather)
    free = server.client.chat.completions.create(**ASK, response_format={"type": "json_object"}, max_tokens=3)
    assert free.choices[0].message.content.startswith("{")


def test_a_tool_is_called_whole_or_streamed_and_its_result_is_read(server: Server) -> None:
    chats, ask = server.client.chat.completions, ASK | {"tools": [openai.pydantic_function_tool(Weather)]}
    must = ask | {"tool_choice": "required", "parallel_tool_calls": False}
    (choice,) = chats.create(**must).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Weather")
    with chats.stream(**must) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.finish_reason == "tool_calls" and streamed.message.tool_calls
    assert streamed.message.tool_calls[0].function.parsed_arguments == Weather.model_validate_json(
        call.function.arguments
    )

    messages = [
        *ASK["messages"],
        choice.message.to_dict(),
        {"role": "tool", "tool_call_id": call.id, "content": "hail"},
    ]
    answer = chats.create(**ask | {"messages": messages}, tool_choice="none", max_tokens=2)
    assert answer.choices[0].message.content and not answer.choices[0].message.tool_calls
    rendered = json.loads(server.ask("/v1/chat/completions/render", ask | {"messages": messages}).text)
    echo = server.client.completions.create(model="", prompt=rendered["token_ids"], max_tokens=0, echo=True)
    assert "hail" in echo.choices[0].text and "in_celsius" in echo.choices[0].text
    assert chats.create(**ASK, tools=[], tool_choice="auto").choices[0].message.content == CAPITAL["text"]


def test_reasoning_comes_apart_whole_or_streamed(tmp_path: Path) -> None:
    """The model is made to think: its end token is renamed as the one that closes reasoning, and a template opens it."""
    for file in Path(subprocess.check_output([CLI, "fetch", MODEL], text=True).strip()).iterdir():
        if file.suffix == ".json":
            (tmp_path / file.name).write_text(
                file.read_text().replace("<|im_end|>", "</think>").replace("<repo_name>", "<think>")
            )
        else:
            (tmp_path / file.name).symlink_to(file)
    opening = "{% if enable_thinking %}<think>\n{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(f"{{{{ messages[0].content }}}}{opening}")
    # The bias closes the reasoning after its first sentence.
    settings = {"ignore_eos": True, "logit_bias": {"2": 2}, "max_tokens": 24, "temperature": 0}
    line = settings | {"messages": ASK["messages"], "template_variables": {"enable_thinking": True}}
    expected = run(line, model=str(tmp_path))
    assert expected["reasoning"] and expected["text"]
    with Server(model=str(tmp_path)) as thinker:
        chats = thinker.client.chat.completions
        message = chats.create(**ASK, reasoning_effort="low", extra_body=settings).choices[0].message
        assert (message.reasoning_content, message.content) == (expected["reasoning"], expected["text"])
        stream = chats.create(
            **ASK, stream=True, extra_body=settings | {"chat_template_kwargs": {"enable_thinking": True}}
        )
        deltas = [chunk.choices[0].delta.to_dict() for chunk in stream]
        for field, part in [("reasoning_content", "reasoning"), ("content", "text")]:
            assert "".join(delta.get(field, "") for delta in deltas) == expected[part]
        brief = chats.create(**ASK, reasoning_effort="low", extra_body=settings | {"max_reasoning_tokens": 0})
        assert brief.choices[0].message.content and "reasoning_content" not in brief.to_json()
        assert "reasoning_content" not in chats.create(**ASK, reasoning_effort="none", max_tokens=2).to_json()
        hidden = chats.create(**ASK, reasoning_effort="low", extra_body=settings | {"include_reasoning": False})
        assert hidden.choices[0].message.content == expected["text"] and "reasoning_content" not in hidden.to_json()

        ask = {"model": "any", "input": ASK["messages"], "extra_body": settings}
        for summary, field in [(None, "content"), ("auto", "summary")]:
            with thinker.client.responses.stream(**ask, reasoning={"effort": "low", "summary": summary}) as events:
                deltas = [event.delta for event in events if "reasoning" in event.type and "delta" in event.type]
            assert "".join(deltas) == expected["reasoning"]
            response = thinker.client.responses.create(**ask, reasoning={"effort": "low", "summary": summary})
            assert getattr(response.output[0], field)[0].text == expected["reasoning"]
            assert response.output_text == expected["text"]
        closing_token = 2
        assert response.usage.output_tokens_details.reasoning_tokens == expected["tokens"].index(closing_token)


def test_embeddings_are_those_of_run_in_either_encoding(server: Server) -> None:
    # The client asks for base64 itself, and decodes it only after a strict check would have refused it.
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as lenient:
        both = lenient.embeddings.create(model="any name", input=["A sword", STORY["prompt"]])
    expected = run({"prompt": STORY["prompt"], "pooling": "last"})["embedding"]
    assert [item.index for item in both.data] == [0, 1] and both.data[1].embedding == pytest.approx(expected, abs=1e-7)
    assert both.usage.prompt_tokens == 2 + len(STORY["prompt_tokens"])
    short = server.client.embeddings.create(
        model="", input=STORY["prompt_tokens"], encoding_format="float", dimensions=64
    )
    assert short.data[0].embedding == pytest.approx([x / math.hypot(*expected[:64]) for x in expected[:64]], abs=1e-6)


def test_the_model_is_listed_and_answers_to_any_name(server: Server) -> None:
    assert [model.id for model in server.client.models.list()] == [MODEL]
    assert server.client.models.retrieve("owner/other").id == "owner/other"


def test_a_prompt_renders_to_the_references_ids(server: Server) -> None:
    assert json.loads(server.ask("/v1/chat/completions/render", ASK).text) == {"token_ids": CAPITAL["prompt_tokens"]}
    assert json.loads(server.ask("/v1/completions/render", TELL).text) == [{"token_ids": STORY["prompt_tokens"]}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"messages": None}, "messages is missing"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "wizard"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"n": 0}, "n is 0"),
        ({"temprature": 1}, "temprature"),
        ({"session": "mine"}, "session is not supported"),
        ({"modalities": ["audio"]}, "modalities can only be"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "lizard"}}}}, "lizard"),
    ],
)
def test_a_bad_chat_gets_400_with_its_cause(server: Server, stream: bool, change: dict[str, Any], cause: str) -> None:
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.client.chat.completions.create(**ASK, stream=stream, extra_body=change)
    assert refusal.value.type == "invalid_request_error"


def test_a_prompt_past_the_context_has_openais_code(server: Server) -> None:
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.completions.create(model="", prompt=["Fine", "word " * 9000])
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/completions", b"{", 400, "not a JSON object"),
        ("/v1/completions", b'{"prompt": "\xff"}', 400, "not a JSON object"),
        ("/v1/completions", b'{"prompt": ' + b"[" * 9999, 400, "recursion limit"),
        ("/v1/completions", {"prompt": []}, 400, "prompt is empty"),
        ("/v1/completions", {"prompt": [1, 99999]}, 400, "token 99999"),
        ("/v1/completions", {"prompt": ["a"] * 129, "n": 2}, 400, "the limit is 256"),
        ("/v1/embeddings", {"input": "a", "dimensions": 577}, 400, "from 1 to 576"),
        ("/v1/embeddings", {"input": 5}, 400, "input: expected a string"),
        ("/v1/completions", None, 405, "does not take GET"),
        ("/v2/completions", {}, 404, "nothing is at"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_every_error_has_openais_shape(server: Server, path: str, body: Any, status: int, cause: str) -> None:
    answer = server.ask(path, body)
    error = json.loads(answer.text)["error"]
    assert answer.status == status and cause in error["message"] and set(error) == {"message", "type", "param", "code"}


def test_a_body_as_windows_saves_it_gives_the_same_reply(server: Server) -> None:
    body = "\ufeff" + json.dumps(ASK, indent=1).replace("\n", "\r\n\r\n")
    assert CAPITAL["text"] in server.ask("/v1/chat/completions", body.encode()).text
