//! Constraints, tools, scores and speculation through `run`.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::{feed, lines, tiny, tiny_model, with};

/// A Python with the `jsonschema` package. `scripts/test` installs one.
const PYTHON: &str = "LIBENGINE_JSONSCHEMA_PYTHON";

#[test]
fn a_thousand_sampled_replies_over_fifty_schemas_pass_an_independent_validator() {
    let schemas = include_str!("../../../tests/fixtures/schemas.jsonl").lines();
    let schemas: Vec<Value> = schemas.map(|line| serde_json::from_str(line).unwrap()).collect();
    // A random model seldom closes a string or a list unless it is pushed to.
    let closers = feed(&mut tiny("run", &[]), lines([json!({"prompt": "\"]},", "max_tokens": 0})])).results();
    let closers = closers[0]["prompt_tokens"].as_array().unwrap().iter().zip([7, 5, 2, 2]);
    let logit_bias: Value = closers.map(|(token, bias)| (token.to_string(), bias)).collect();
    let request = |id: usize| {
        let settings = json!({"prompt": "Reply.", "temperature": 2, "max_tokens": 4000, "logit_bias": logit_bias});
        with(settings, json!({"id": id, "seed": id, "json_schema": schemas[id % schemas.len()]}))
    };
    let results =
        feed(&mut tiny("run", &["--threads", "1", "--speculate", "lookup"]), lines((0..1000).map(request))).results();
    results.iter().for_each(|result| assert_eq!(result["finish_reason"], "stop", "{result}"));
    let texts: BTreeSet<_> = results.iter().map(|result| result["text"].as_str().unwrap()).collect();
    assert!(schemas.len() == 50 && texts.len() > 500, "only {} differ", texts.len());

    let Some(python) = std::env::var_os(PYTHON) else {
        // Past the test harness's capture, so that it is seen.
        let _ = writeln!(
            std::io::stderr(),
            "SKIPPED: replies are not checked against their schemas, as {PYTHON} is not set"
        );
        return;
    };
    let mut validator = Command::new(python);
    validator.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/validate_replies.py"));
    validator.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let pairs = schemas.iter().cycle().zip(&results).map(|(schema, result)| json!([schema, result["text"]]));
    let verdict = feed(&mut validator, lines(pairs.chain([json!([{"type": "null"}, "1"])])));
    assert!(verdict.stdout.trim() == "1000" && verdict.stderr.starts_with("'1' against"), "{}", verdict.stderr);
}

#[test]
fn every_kind_of_reply_comes_through_and_a_draft_model_changes_none() {
    let tools = json!([{"type": "function", "function": {"name": "wave"}}]);
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let requests = [
        json!({"prompt": "a", "regex": "[0-9]{3}"}),
        json!({"prompt": "a", "choices": ["yes"], "top_logprobs": 2}),
        json!({"prompt": "a", "lark": "start: \"l\""}),
        json!({"prompt": "a", "gbnf": "root ::= \"g\""}),
        json!({"messages": messages, "tools": tools, "tool_choice": "required", "parallel_tool_calls": false}),
        json!({"prompt": "a", "continuations": ["b", "cd"]}),
        json!({"prompt": "a", "n": 3, "min_tokens": 30, "repetition_penalty": 1.2, "presence_penalty": 1, "dry_multiplier": 1}),
        json!({"prompt": "a", "logit_bias": {"77": 1000}, "speculate": "off"}),
        json!({"prompt": "a", "choices": ["x", "y", "z"], "banned_phrases": "\u{feff}X\r\n\r\nz", "max_reasoning_tokens": 0}),
        json!({"prompt": "a", "logit_bias": {"77": 1000}, "stop_token_ids": [77]}),
    ];
    let input = lines((0..).zip(requests).map(|(id, rest)| with(json!({"id": id, "seed": 1, "max_tokens": 90}), rest)));
    let results = feed(&mut tiny("run", &[]), &input).results();
    assert!(results[0]["text"].as_str().is_some_and(|text| text.len() == 3 && text.parse::<u32>().is_ok()));
    assert_eq!([1, 2, 3].map(|id| results[id]["text"].clone()), ["yes", "l", "g"]);
    assert!(results[1]["top_logprobs"][0][1][0].is_u64() && results[1]["logprobs"][0].is_f64());
    assert_eq!(results[4]["tool_calls"][0]["function"], json!({"name": "wave", "arguments": "{}"}));
    assert_eq!([&results[4]["finish_reason"], &results[4]["finish_detail"]], ["stop", "tool_calls"]);
    assert!(results[5]["scores"][1]["tokens"] == 2 && results[5]["scores"][1]["logprob"].as_f64() < Some(0.0));
    assert!(results[6]["others"][1]["tokens"][30].is_u64());
    assert_eq!(results[7]["tokens"], json!(vec![77; 90]));
    assert_eq!([&results[8]["text"], &results[9]["text"], &results[9]["finish_detail"]], ["y", "", "stop_string"]);

    let mut guessed =
        feed(&mut tiny("run", &["--speculate", tiny_model(), "--draft-tokens", "3", "--stats"]), &input).results();
    assert!(guessed.pop().unwrap()["stats"]["draft_tokens_accepted"].as_u64() > Some(0));
    assert!(guessed.iter().map(|result| &result["tokens"]).eq(results.iter().map(|result| &result["tokens"])));
}
