//! The input is a request line of `engine-cli run`, and also a chat as the C API takes it.
#![no_main]

#[expect(dead_code)]
#[path = "../../cli/src/actions.rs"]
mod actions;
#[expect(dead_code)]
#[path = "../../cli/src/lines.rs"]
mod lines;
#[expect(dead_code)]
#[path = "../../cli/src/wire.rs"]
mod wire;

use std::sync::LazyLock;

use engine::{Prompt, Request};
use engine_fuzz::{complete, write_seed};
use serde_json::json;
use testkit::host::{Host, request};

static HOST: LazyLock<Host> = LazyLock::new(|| Host::new("llama", |options| options.context_tokens = Some(512)));

fn write_seeds() {
    let messages =
        json!([{"role": "system", "content": "Hé"}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]);
    let schema = json!({"type": "object", "required": ["a"], "properties": {
        "a": {"enum": ["x", 1]}, "b": {"type": "array", "maxItems": 2, "items": {"$ref": "#"}},
        "c": {"anyOf": [{"type": "integer", "minimum": 3}, {"type": "string", "pattern": "^a+$"}]},
    }});
    let tools = json!([{"type": "function", "function": {"name": "go", "parameters": schema}}]);
    let call = json!({"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "go", "arguments": "{}"}}]});
    let seeds = [
        json!({"id": 1, "prompt": "a <|im_end|>", "parse_special": true, "stop": ["b"], "seed": 1, "priority": -1}),
        json!({"tokens": [5, 6], "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "prompt_logprobs": true}),
        json!({"tokens": [5, 5, 5], "dry_multiplier": 1, "dry_breakers": ["a"], "penalty_window": 9, "speculate": "lookup"}),
        json!({"prompt": "a", "logit_bias": {"7": 2}, "min_tokens": 2, "top_logprobs": 2, "repetition_penalty": 2, "n": 2}),
        json!({"messages": messages, "template_variables": {"x": 1}, "drop_old_turns": true, "deadline_us": 99999}),
        json!({"messages": [call], "tools": tools, "tool_choice": "required", "parallel_tool_calls": false}),
        json!({"prompt": "a", "json_schema": schema}),
        json!({"prompt": "a", "regex": "[a-c]{2,}(x|y)"}),
        json!({"prompt": "a", "choices": ["x", "é"]}),
        json!({"prompt": "a", "gbnf": "root ::= \"(\" root* \")\" | b{1,3} # c\nb ::= [^a-z\\n]"}),
        json!({"prompt": "a", "lark": "start: \"x\" start | B\nB: /b+/"}),
        json!({"prompt": "a", "regex": "[ab ]+", "banned_phrases": ["a", "b b\nÉ"], "stop_token_ids": [9], "max_reasoning_tokens": 1}),
        json!({"prompt": "a", "continuations": ["b", "cd"]}),
        json!({"prompt": "a", "pooling": "mean", "normalize": false}),
    ];
    for (index, seed) in seeds.iter().enumerate() {
        write_seed(&index.to_string(), seed.to_string());
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |line: &[u8]| {
    wire::salvage_id(line);
    let own = engine::Embedding { pooling: engine::Pooling::Last, normalize: true };
    if let Ok(wire::Job { request, label, .. }) = wire::Job::parse(line, &engine_wire::Adapters::new(), own) {
        let max_tokens = Some(request.max_tokens.unwrap_or(usize::MAX).min(12));
        if let Some(completion) = complete(&HOST, Request { max_tokens, ..request }) {
            wire::result_line(&label, &completion);
        }
    }
    let prompt = Prompt::ChatJson(String::from_utf8_lossy(line).into());
    complete(&HOST, Request { prompt, ..request(Vec::new(), 1) });
});
