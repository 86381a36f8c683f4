//! LFM2's calls, which are written as in Python. The spellings are those of its model card and of LFM2.5's template.

use engine::{Finish, Prompt, Request, Sampling, ToolChoice, Tools};
use serde_json::{Value, json};
use testkit::host::{Host, chat, folder};
use testkit::tiny;

fn host() -> Host {
    Host::new("lfm2", |options| {
        tiny::add_markers(folder(options), ["<|tool_call_start|>", "<|tool_call_end|>"], false);
        options.chat_template = Some("{# List of tools: #}{% for m in messages %}{{ m.content }}|{% endfor %}".into());
    })
}

fn calling(properties: &Value, required: &[&str]) -> Request {
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    let tools = json!([{"type": "function", "function": {"name": "go", "parameters": parameters}}]);
    Request {
        tools: Some(Tools { json: tools.to_string(), choice: ToolChoice::Required, parallel: true }),
        sampling: Sampling::new(50.0, 0, 1.0, 0.0),
        n: 64,
        logprobs: false,
        ..chat(&[("user", "Go.")], 2000)
    }
}

#[test]
fn calls_take_either_spelling_of_a_value_and_come_back_as_json() {
    let host = host();
    let properties = json!({
        "to": {"type": "string", "enum": ["mill"]},
        "alone": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "with": {"type": "null"},
    });
    let got = host.run(&calling(&properties, &["to", "alone"]));
    let mut all_spelled = String::new();
    for reply in got.others.iter().chain([&got]) {
        assert_eq!((&reply.finish, &reply.text[..]), (&Finish::EndToken, ""));
        let spelled = host.detokenize(&reply.tokens[..reply.tokens.len() - 1], true).unwrap();
        let written = |call: &engine::ToolCall| {
            let arguments: Value = serde_json::from_str(&call.arguments).unwrap();
            let keyword = |(name, value): (&String, &Value)| format!("{name}={}", value.to_string().replace(',', ", "));
            format!("go({})", arguments.as_object().unwrap().iter().map(keyword).collect::<Vec<_>>().join(", "))
        };
        let calls: Vec<String> = reply.tool_calls.iter().map(written).collect();
        let as_json = spelled.replace('\'', "\"").replace("None", "null").to_lowercase();
        assert_eq!(as_json, format!("<|tool_call_start|>[{}]<|tool_call_end|>", calls.join(", ")));
        all_spelled += &spelled;
    }
    for spelling in ["'mill'", "\"mill\"", "True", "false", "None", "null", "])", "), go("] {
        assert!(all_spelled.contains(spelling), "{spelling} is not in {all_spelled}");
    }
}

#[test]
fn a_string_keeps_its_escapes_and_brackets_in_either_quotes() {
    let host = host();
    let token = |text| host.tokenize(text, Default::default()).unwrap()[0];
    let properties = json!({"words": {"type": "string", "minLength": 3, "maxLength": 3}});
    let got = host.run(&Request {
        sampling: Sampling::new(5.0, 0, 1.0, 0.0),
        logit_bias: ["\\", "'", "\"", ")", "]", "="].map(|text| (token(text), 60.0)).into(),
        ..calling(&properties, &["words"])
    });
    let mut all_words = String::new();
    for reply in got.others.iter().chain([&got]) {
        let spelled = host.detokenize(&reply.tokens, true).unwrap();
        assert_eq!(reply.tool_calls.len(), spelled.matches("go(words=").count(), "{spelled}");
        for call in &reply.tool_calls {
            let arguments: Value = serde_json::from_str(&call.arguments).unwrap();
            let words = arguments["words"].as_str().unwrap();
            let quoted = |quote: &str| format!("={quote}{words}{quote})").replace('\\', "");
            let unescaped = spelled.replace('\\', "");
            assert!(
                words.chars().count() == 3 && ["'", "\""].iter().any(|quote| unescaped.contains(&quoted(quote))),
                "{spelled}"
            );
            all_words += words;
        }
    }
    assert!("\\'\")]=".chars().all(|character| all_words.contains(character)), "{all_words}");
}

#[test]
fn earlier_calls_are_written_out_for_a_template_that_drops_them() {
    let host = host();
    let call = json!({"function": {"name": "go", "arguments": r#"{"to":"a,b","alone":true,"at":[1,2]}"#}});
    let prompt = Prompt::ChatJson(json!([{"role": "assistant", "tool_calls": [call, call]}]).to_string());
    let got = host.run(&Request { prompt, ..chat(&[], 0) }).prompt_tokens;
    let written = r#"go(to="a,b", alone=True, at=[1, 2])"#;
    assert_eq!(
        host.detokenize(&got, true).unwrap(),
        format!("<|tool_call_start|>[{written}, {written}]<|tool_call_end|>|")
    );
    assert_eq!(got[0], 320);
}
