//! Whole requests with schemas that a grammar cannot fully enforce. `src/schema/tests.rs` has each keyword.

use engine::{Completion, Constraint, Finish, Request, Sampling, ToolChoice, Tools};
use serde_json::{Value, json};
use testkit::host::{Host, chat, request, tokens};

/// A grammar allows every digit, and the schema only the odd ones.
fn odd_digit() -> Value {
    json!({"type": "integer", "minimum": 0, "maximum": 9, "not": {"multipleOf": 2}})
}

fn held(schema: &Value, max_tokens: usize) -> Request {
    Request {
        constraint: Some(Constraint::JsonSchema(schema.to_string())),
        sampling: Sampling::new(20.0, 0, 1.0, 0.0),
        ..request(tokens(4, 1), max_tokens)
    }
}

fn calling(parameters: Value) -> Request {
    let tools = json!([{"type": "function", "function": {"name": "roll", "parameters": parameters}}]);
    Request {
        tools: Some(Tools { json: tools.to_string(), choice: ToolChoice::Named("roll".into()), parallel: false }),
        sampling: Sampling::new(20.0, 0, 1.0, 0.0),
        ..chat(&[("user", "Go.")], 200)
    }
}

fn roomy_host() -> Host {
    Host::new("llama", |options| options.context_tokens = Some(2048))
}

fn replies(host: &Host, request: Request) -> Vec<Completion> {
    let mut first = host.run(&Request { n: 16, ..request });
    let mut all = std::mem::take(&mut first.others);
    all.push(first);
    assert!(all.iter().any(|reply| reply.finish == Finish::EndToken), "{all:?}");
    assert!(all.iter().any(|reply| reply.finish == Finish::SchemaMismatch), "{all:?}");
    all
}

#[test]
fn each_reply_says_whether_it_fits_and_why_not() {
    let host = Host::new("llama", |_| ());
    for reply in
        replies(&host, held(&json!({"type": "array", "prefixItems": [odd_digit()], "minItems": 1, "maxItems": 1}), 9))
    {
        let [digit]: [u32; 1] = serde_json::from_str(&reply.text).unwrap();
        if digit % 2 == 1 {
            assert_eq!((reply.finish, reply.schema_error), (Finish::EndToken, None));
        } else {
            assert_eq!(reply.finish, Finish::SchemaMismatch);
            assert!(reply.schema_error.unwrap().starts_with("json_schema: at /0: "));
        }
    }
}

#[test]
fn a_call_that_does_not_fit_is_given_with_its_tool_and_property() {
    let parameters =
        json!({"properties": {"die": {"$ref": "#/own/odd"}}, "required": ["die"], "own": {"odd": odd_digit()}});
    for reply in replies(&roomy_host(), calling(parameters)) {
        let arguments: Value = serde_json::from_str(&reply.tool_calls[0].arguments).unwrap();
        let is_odd = arguments["die"].as_u64().unwrap() % 2 == 1;
        assert_eq!(reply.finish == Finish::EndToken, is_odd, "{reply:?}");
        assert_eq!(reply.schema_error.is_some_and(|why| why.starts_with("the call of roll: at /die: ")), !is_odd);
    }
}

#[test]
fn a_reply_that_is_cut_does_not_pass_for_one_that_fits() {
    let host = Host::new("llama", |_| ());
    let long_text = json!({"const": "the ferry is on the river"});
    let cut = [
        held(&long_text, 3),
        held(&json!({"type": "integer", "minimum": 0, "not": {"const": 0}}), 1),
        Request { stop: vec!["river".into()], ..held(&long_text, 50) },
    ];
    for done in host.run_all(&cut) {
        assert!(matches!(done.finish, Finish::MaxTokens | Finish::StopString), "{done:?}");
        assert_eq!(done.schema_error.as_deref(), Some("json_schema: the reply was cut short"));
    }
}

#[test]
fn a_faulty_tool_is_named_with_the_property() {
    let host = roomy_host();
    let cases = [
        (json!({"properties": {"die": {"type": "int"}}}), "roll: at /properties/die/type: expected"),
        (json!({"die": {"type": "integer"}}), "roll: it is not a JSON Schema"),
        (json!({"type": "object", "def": {"type": "object", "shape": {}}}), "roll: it is an object of a library"),
    ];
    for (parameters, words) in cases {
        let done = host.run(&calling(parameters));
        assert!(matches!(&done.finish, Finish::Failed(error) if error.message.contains(words)), "{done:?}");
    }
}

#[test]
fn a_schema_with_too_many_combinations_is_followed_loosely() {
    let host = Host::new("llama", |_| ());
    let either = |n: usize| json!({"oneOf": [{"required": [format!("a{n}")]}, {"required": [format!("b{n}")]}]});
    let patterns: Vec<_> = (0..40).map(|n| json!({"pattern": format!("{n}.{{20}}x")})).collect();
    let schemas = [
        json!({"type": "object", "allOf": (0..40).map(either).collect::<Vec<_>>()}),
        json!({"type": "string", "allOf": patterns}),
    ];
    for done in host.run_all(&schemas.map(|schema| held(&schema, 12))) {
        assert!(
            done.finish.is_complete() && done.text.starts_with(['{', '"']) && done.schema_error.is_some(),
            "{done:?}"
        );
    }
}
