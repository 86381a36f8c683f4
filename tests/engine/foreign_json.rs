//! JSON as other languages write it means what its plain form does.

use engine::{Constraint, Prompt, Request, ToolChoice, Tools};
use serde_json::{Value, json};
use testkit::host::{Host, assert_same, chat};

/// It shows all that it is given.
const TEMPLATE: &str = "<tool_call>{{ tools | default([]) | tojson }} {{ gold | default(0) }} \
    {% for message in messages %}{{ message | tojson }}{% endfor %}";

fn host() -> Host {
    Host::new("llama", |options| options.chat_template = Some(TEMPLATE.into()))
}

fn prompt_text(host: &Host, request: Request) -> String {
    host.detokenize(&host.prompt_tokens(request).unwrap(), true).unwrap()
}

fn of_json(chat: &str) -> Request {
    Request::new(Prompt::ChatJson(chat.into()))
}

#[test]
fn half_a_surrogate_pair_is_the_replacement_character() {
    for (escaped, meant) in [
        (r"a\ud83d", "a\u{fffd}"),
        (r"\uDE00a", "\u{fffd}a"),
        (r"\ud83d\ud83d\ude00\ude00", "\u{fffd}😀\u{fffd}"),
        (r"\ud83d\n\ud83d\u0041", "\u{fffd}\n\u{fffd}A"),
        (r"\\ud83d \\\ud83d", "\\ud83d \\\u{fffd}"),
    ] {
        assert_eq!(engine::json::parse::<Value>(format!("\u{feff}\"{escaped}\"")).unwrap(), meant);
    }
    for broken in [r#""\ud83"#, r#""\ud83d"#, r#""\u+d83d""#, "\"\\"] {
        assert!(engine::json::parse::<Value>(broken).is_err(), "{broken}");
    }
}

#[test]
fn a_chat_has_the_prompt_of_its_plain_form() {
    let host = host();
    let foreign = r#"{"gold": 3.0, "tools": {}, "messages": [
        {"role": "user", "content": "Hi \ud83d"}, {"role": "assistant", "content": "Yes", "tool_calls": {}}]}"#;
    let plain = json!({"gold": 3, "messages": [
        {"role": "user", "content": "Hi \u{fffd}"}, {"role": "assistant", "content": "Yes", "tool_calls": []}]});
    assert_eq!(prompt_text(&host, of_json(foreign)), prompt_text(&host, of_json(&plain.to_string())));
    host.set_session_messages_json(host.create_session(), "{}").unwrap();
}

#[test]
fn a_tool_keeps_its_fractions_and_gets_its_integers() {
    let host = host();
    let prompt = |parameters: &str| {
        let json = format!(r#"[{{"type": "function", "function": {{"name": "buy", "parameters": {parameters}}}}}]"#);
        let tools = Some(Tools { json, choice: ToolChoice::Auto, parallel: true });
        prompt_text(&host, Request { tools, ..chat(&[("user", "Hi")], 0) })
    };
    let foreign = r#"{"required": {}, "properties": {"required": {}, "count": {"type": "integer", "enum": [1.0, 1e1]},
        "price": {"type": "number", "default": 77.0}, "bag": {"properties": []}}}"#;
    let plain = r#"{"required": [], "properties": {"required": {}, "count": {"type": "integer", "enum": [1, 10]},
        "price": {"type": "number", "default": 77.0}, "bag": {"properties": {}}}}"#;
    assert_eq!(prompt(foreign), prompt(plain));
    assert!(prompt(foreign).contains("77.0"));
}

#[test]
fn a_schema_gives_the_reply_of_its_plain_form() {
    let host = Host::new("llama", |_| ());
    let reply = |schema: &str| {
        [host.run(&Request { constraint: Some(Constraint::JsonSchema(schema.into())), ..chat(&[("user", "Hi")], 40) })]
    };
    let foreign = r#"{"type": "array", "minItems": 2.0, "maxItems": 2e0, "description": "\ud83d",
        "items": {"type": "integer", "enum": [7.0]}}"#;
    let got = reply(&format!("\u{feff}{foreign}"));
    assert_same(&got, &reply(r#"{"type": "array", "minItems": 2, "maxItems": 2, "items": {"enum": [7]}}"#));
    assert_eq!(got[0].text.replace(char::is_whitespace, ""), "[7,7]");
}
