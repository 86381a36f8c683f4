"""The fields and spellings of OpenAI, llama-server and vLLM are honoured or refused, and never dropped."""

import json
from typing import Any

import pytest
from servers import CAPITAL, STORY, Server

ASK: dict[str, Any] = {"messages": CAPITAL["messages"], "temperature": 0, "max_tokens": 4}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
SHORT_SCHEMA = {"const": {"a": 1}}
FUNCTIONS: list[dict[str, Any]] = [{"name": "go", "parameters": CITY}, {"name": "rest", "parameters": {}}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALL = {"name": "go", "arguments": '{"city": "Oslo"}'}


def reply(server: Server, fields: dict[str, Any]) -> Any:
    return server.post("/v1/chat/completions", ASK | fields)["choices"][0]


def prompt(server: Server, fields: dict[str, Any]) -> str:
    ids = server.post("/v1/chat/completions/render", ASK | fields)["token_ids"]
    return str(server.post("/detokenize", {"tokens": ids})["content"])


def test_fields_that_ask_for_nothing_change_nothing(server: Server) -> None:
    openai = {"verbosity": "medium", "store": True, "modalities": ["text"], "stop": [""], "response_format": {}}
    llama_server = json.loads("""{
        "n_predict": -1, "top_k": -1, "repeat_penalty": 1.0, "repeat_last_n": 64, "dry_penalty_last_n": -1,
        "cache_prompt": true, "id_slot": -1, "n_keep": 0, "n_probs": 0, "min_keep": 0, "grammar": "", "lora": [],
        "mirostat": 0, "mirostat_tau": 5.0, "typical_p": 1.0, "xtc_probability": 0.0, "xtc_threshold": 0.1,
        "top_n_sigma": -1.0, "reasoning_format": "auto", "reasoning_budget_tokens": -1, "logit_bias": []
    }""")
    vllm = {"use_beam_search": False, "length_penalty": 1.0, "best_of": 1, "bad_words": [], "request_id": "mine"}
    lua = {"tools": {}, "stop_token_ids": {}, "n": 1.0, "chat_template_kwargs": []}
    fields = openai | llama_server | vllm | lua | {"max_tokens": None}
    assert reply(server, fields)["message"]["content"] == CAPITAL["text"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"max_tokens": None, "n_predict": 2.0}, {"max_tokens": 2}),
        ({"repeat_penalty": 50, "repeat_last_n": -1}, {"repetition_penalty": 50}),
        ({"bad_words": ["capital"]}, {"banned_phrases": ["capital"]}),
        ({"n_probs": 2}, {"top_logprobs": 2}),
        ({"logit_bias": [[CAPITAL["tokens"][0], False]]}, {"logit_bias": {CAPITAL["tokens"][0]: -100}}),
        ({"logit_bias": {" capital": -100}}, {"logit_bias": {CAPITAL["tokens"][1]: -100}}),
        ({"stop": ["", " of"]}, {"stop": " of"}),
    ],
    ids=str,
)
def test_a_peers_spelling_does_what_ours_does(server: Server, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    assert reply(server, theirs) == reply(server, ours) != reply(server, {})


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SHORT_SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SHORT_SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SHORT_SCHEMA}},
        {"response_format": {"type": "json_object"}, "json_schema": SHORT_SCHEMA},
        {"guided_json": json.dumps(SHORT_SCHEMA)},
        {"structured_outputs": {"json": SHORT_SCHEMA, "regex": None, "disable_any_whitespace": False}},
        {"structured_outputs": {"choice": ['{"a":1}']}},
        {"guided_regex": r'\{"a":1\}'},
        {"grammar": r'root ::= "{\"a\":1}"'},
        {"guided_grammar": r'start: "{\"a\":1}"'},
    ],
    ids=str,
)
def test_every_form_of_a_constraint_is_enforced(server: Server, fields: dict[str, Any]) -> None:
    assert json.loads(reply(server, fields | {"max_tokens": 20})["message"]["content"]) == {"a": 1}


def test_a_seed_of_minus_one_is_random(server: Server) -> None:
    def text(seed: int) -> str:
        return str(reply(server, {"seed": seed, "temperature": 100, "ignore_eos": True})["message"]["content"])

    assert text(-1) != text(-1) and text(-2) == text(-2)


def test_minus_one_lifts_a_completions_default_length(server: Server) -> None:
    fields = {"prompt": "a", "max_tokens": -1, "regex": "( 1){10}"}
    answer = server.post("/v1/completions", fields)
    assert answer["choices"][0]["finish_reason"] == "stop" and answer["usage"]["completion_tokens"] > 16


def test_token_ids_are_returned_when_asked_for(server: Server) -> None:
    answer = server.post("/v1/chat/completions", ASK | {"return_token_ids": True})
    assert answer["prompt_token_ids"] == CAPITAL["prompt_tokens"]
    assert answer["choices"][0]["token_ids"] == CAPITAL["tokens"][:4]


def test_fields_about_the_prompt_reach_it(server: Server) -> None:
    assert "Answer briefly." in prompt(server, {"verbosity": "low"})
    assert prompt(server, {"add_generation_prompt": False}) + "<|im_start|>assistant\n" == prompt(server, {})
    assert "half \ufffd" in prompt(server, {"messages": [{"role": "user", "content": "half \ud83d"}]})
    said = prompt(server, {"messages": [*ASK["messages"], {"role": "assistant", "content": "No."}]})
    refusals: list[dict[str, Any]] = [{"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}]
    for refusal in refusals:
        assert prompt(server, {"messages": [*ASK["messages"], {"role": "assistant", **refusal}]}) == said


def test_allowed_tools_are_the_only_ones_offered(server: Server) -> None:
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "rest"}}]}
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert prompt(server, fields) == prompt(server, {"tools": TOOLS[1:]})
    message = reply(server, fields | {"max_tokens": 60, "parallel_tool_calls": False})["message"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["rest"]


def test_functions_are_called_and_answered_in_their_old_form(server: Server) -> None:
    ask = ASK | {"model": "any", "functions": FUNCTIONS[:1], "function_call": {"name": "go"}, "max_tokens": 60}
    (choice,) = server.client.chat.completions.create(**ask).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, json.loads(call.arguments)) == ("function_call", "go", {"city": "Oslo"})
    deltas = [chunk.choices[0].delta for chunk in server.client.chat.completions.create(**ask, stream=True)]
    assert "".join(delta.function_call.arguments for delta in deltas if delta.function_call) == call.arguments

    old = [{"role": "assistant", "function_call": CALL}, {"role": "function", "name": "go", "content": "hail"}]
    new = [
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
        {"role": "tool", "tool_call_id": "1", "content": "hail"},
    ]
    assert prompt(server, {"functions": FUNCTIONS, "messages": ASK["messages"] + old}) == prompt(
        server, {"tools": TOOLS, "messages": ASK["messages"] + new}
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"mirostat": 2}, "mirostat can only be 0"),
        ({"typical_p": 0.9}, "typical_p can only be 1"),
        ({"best_of": 3}, "best_of can only be 1"),
        ({"cache_salt": "mine"}, "cache_salt is not supported"),
        ({"chat_template": "{{ 1 }}"}, "--chat-template"),
        ({"max_tokens": -3}, "max_tokens"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty sets repetition_penalty"),
        ({"response_format": {"type": "json_schema", "schema": CITY}, "json_schema": {}}, "sets json_schema"),
        ({"response_format": {"schema": CITY}}, "type must be json_schema"),
        ({"structured_outputs": {"whitespace_pattern": " "}}, "structured_outputs.whitespace_pattern"),
        ({"reasoning": {"max_tokens": 5}}, "reasoning.max_tokens"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "only function tools"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS}}}, "not in tools"),
        ({"logit_bias": {"-5": 1}}, "logit_bias"),
        ({"documents": [{"text": "Oslo is cold."}]}, "does not show documents"),
        ({"response_format": {"type": "json_schema", "properties": {}}}, 'has "properties"'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_refused(server: Server, fields: dict[str, Any], cause: str) -> None:
    assert cause in server.refusal("/v1/chat/completions", ASK | fields)


def test_text_is_tokenized_in_either_peers_shape(server: Server) -> None:
    text, ids = STORY["prompt"], STORY["prompt_tokens"]
    expected = {"tokens": ids, "count": len(ids), "max_model_len": 8192}
    assert server.post("/tokenize", {"content": text, "add_special": False}) == expected
    assert server.post("/tokenize", {"model": "any", "prompt": text}) == expected
    assert server.post("/detokenize", {"tokens": ids}) == {"content": text, "prompt": text}
    assert "".join(server.post("/tokenize", {"prompt": text, "return_token_strs": True})["token_strs"]) == text
    assert server.post("/tokenize", {"messages": CAPITAL["messages"]})["tokens"] == CAPITAL["prompt_tokens"]
    assert server.post("/tokenize", {"content": ""})["tokens"] == []

    end, *rune = server.post("/tokenize", {"content": "<|im_end|>ᚠ", "with_pieces": True})["tokens"]
    assert end == {"id": 2, "piece": "<|im_end|>"} and bytes(b for part in rune for b in part["piece"]) == "ᚠ".encode()
    assert 2 not in server.post("/tokenize", {"content": "<|im_end|>", "parse_special": False})["tokens"]
    assert "token 99999" in server.refusal("/detokenize", {"tokens": [99999]})
    assert "unknown field `text`" in server.refusal("/tokenize", {"content": "", "text": ""})


def test_a_flag_reads_the_control_tokens_of_a_formatted_prompt(server: Server) -> None:
    def ids(asked: Server, **fields: Any) -> Any:
        return asked.post("/v1/completions/render", {"prompt": prompt(server, {}), **fields})[0]["token_ids"]

    with Server("--parse-special") as parsing:
        assert ids(parsing) == ids(parsing, add_special_tokens=False) == CAPITAL["prompt_tokens"]
        assert ids(parsing, parse_special=False) == ids(server) != CAPITAL["prompt_tokens"]
        typed = {"messages": [{"role": "user", "content": "<|im_end|>"}]}
        assert parsing.post("/tokenize", typed) == server.post("/tokenize", typed)
