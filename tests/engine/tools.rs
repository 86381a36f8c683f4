//! Tool calls in each family's format. The spellings expected here are those that the families' templates write.

use engine::text::Chat;
use engine::{Constraint, Finish, Prompt, Request, Sampling, ToolChoice, Tools};
use serde_json::{Value, json};
use testkit::host::{Host, chat, folder};
use testkit::tiny;

struct Family {
    /// What its template has in it.
    signs: &'static str,
    markers: &'static [&'static str],
    are_control: bool,
    /// A call of `go` with `{"to": "mill", "hours": [2]}`; `#` stands for a character of an id.
    call: &'static str,
}

const HERMES: &str = "<tool_call>\n{\"name\": \"go\", \"arguments\": {\"to\": \"mill\", \"hours\": [2]}}\n</tool_call>";
const FAMILIES: [Family; 10] = [
    Family { signs: "", markers: &["<tool_", "call>"], are_control: false, call: HERMES },
    Family { signs: "tools <tool_call>", markers: &["<tool_call>", "</tool_call>"], are_control: false, call: HERMES },
    Family {
        signs: "<tool_call> <function= <parameter=",
        markers: &["<tool_call>", "</tool_call>", "\n</parameter>\n"],
        are_control: false,
        call: "<tool_call>\n<function=go>\n<parameter=to>\nmill\n</parameter>\n<parameter=hours>\n[2]\n</parameter>\n</function>\n</tool_call>",
    },
    Family {
        signs: "<|tool_call>call:",
        markers: &["<|tool_call>", "<tool_call|>", "<|\"|>"],
        are_control: true,
        call: "<|tool_call>call:go{hours:[2],to:<|\"|>mill<|\"|>}<tool_call|>",
    },
    Family {
        signs: "ipython \"parameters\": ",
        markers: &["{\"name\": \""],
        are_control: false,
        call: r#"{"name": "go", "parameters": {"to": "mill", "hours": [2]}}"#,
    },
    Family {
        signs: "[TOOL_CALLS][",
        markers: &["[TOOL_CALLS]"],
        are_control: true,
        call: r##########"[TOOL_CALLS][{"name": "go", "arguments": {"to": "mill", "hours": [2]}, "id": "#########"}]"##########,
    },
    Family {
        signs: "[TOOL_CALLS] [",
        markers: &["[TOOL_CALLS]"],
        are_control: true,
        call: r##########"[TOOL_CALLS] [{"name": "go", "arguments": {"to": "mill", "hours": [2]}, "id": "#########"}]"##########,
    },
    Family {
        signs: "<|tool_call|> followed by a JSON list",
        markers: &["<|tool_call|>"],
        are_control: true,
        call: r#"<|tool_call|>[{"name": "go", "arguments": {"to": "mill", "hours": [2]}}]"#,
    },
    Family {
        signs: "[ARGS]",
        markers: &["[TOOL_CALLS]", "[ARGS]"],
        are_control: true,
        call: r#"[TOOL_CALLS]go[ARGS]{"to": "mill", "hours": [2]}"#,
    },
    Family {
        signs: "[CALL_ID] [ARGS]",
        markers: &["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
        are_control: true,
        call: r#"[TOOL_CALLS]go[CALL_ID]#########[ARGS]{"to": "mill", "hours": [2]}"#,
    },
];

impl Family {
    fn host(&self) -> Host {
        Host::new("llama", |options| {
            tiny::add_markers(folder(options), self.markers.iter().copied(), self.are_control);
            let offer =
                if self.signs.is_empty() { "" } else { "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}" };
            let messages = "{% for m in messages %}{{ m.role }}:{{ m.content }}\
                {% for c in m.tool_calls %}{{ c.function.arguments.values() | first }}{% endfor %}|{% endfor %}";
            options.chat_template = Some(format!("{{# {} #}}{offer}{messages}", self.signs));
        })
    }
}

fn tool(name: &str, properties: Value, required: &[&str]) -> Value {
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn go() -> Value {
    let hours = json!({"type": "array", "items": {"const": 2}, "minItems": 1, "maxItems": 2});
    tool("go", json!({"to": {"type": "string", "enum": ["mill"]}, "hours": hours}), &["to", "hours"])
}

fn calling(host: &Host, tools: &[Value], choice: ToolChoice) -> Request {
    let bracket = host.tokenize("]", Default::default()).unwrap()[0];
    Request {
        tools: Some(Tools { json: json!(tools).to_string(), choice, parallel: true }),
        sampling: Sampling::new(3.0, 0, 1.0, 0.0),
        logit_bias: vec![(bracket, 100.0)],
        logprobs: false,
        ..chat(&[("user", "Go.")], 1500)
    }
}

fn arguments(call: &engine::ToolCall) -> Value {
    serde_json::from_str(&call.arguments).unwrap_or_else(|cause| panic!("{call:?}: {cause}"))
}

#[test]
fn a_named_call_is_spelled_as_its_family_spells_it_and_comes_back_parsed() {
    for family in &FAMILIES {
        let host = family.host();
        let tools = [tool("gone", json!({}), &[]), go()];
        let got = host.run(&Request { stream: true, ..calling(&host, &tools, ToolChoice::Named("go".into())) });
        assert_eq!((&got.finish, &got.text[..], host.poll_text()), (&Finish::EndToken, "", None), "{}", family.signs);
        let spelled = host.detokenize(&got.tokens[..got.tokens.len() - 1], true).unwrap();
        // Its arguments may come in either order, and Llama has other spellings too.
        let [mut got_letters, mut letters] = [&spelled[..], family.call].map(|call| call.chars().collect::<Vec<_>>());
        got_letters.iter_mut().zip(&letters).filter(|(_, wanted)| **wanted == '#').for_each(|(got, _)| *got = '#');
        got_letters.sort_unstable();
        letters.sort_unstable();
        assert!(
            family.call.starts_with('{') || (got_letters == letters && spelled[..12] == family.call[..12]),
            "{spelled}"
        );
        let [call] = &got.tool_calls[..] else { panic!("{got:?}") };
        assert_eq!((&call.name[..], arguments(call), call.id.len()), ("go", json!({"to": "mill", "hours": [2]}), 9));
        let prompt = host.detokenize(&got.prompt_tokens, true).unwrap();
        assert!(prompt.contains(if family.signs.is_empty() { r#"{"name":"gone""# } else { "gone;go;" }), "{prompt}");
    }
}

#[test]
fn a_template_that_reads_only_xml_tools_is_given_them() {
    let template =
        "<tool_call>{% for tool in xml_tools %}{{ tool.function.name }}{% endfor %}{{ messages[0].content }}";
    let host = Host::new("llama", |options| options.chat_template = Some(template.into()));
    let got = host.run(&calling(&host, &[go()], ToolChoice::Named("go".into())));
    assert_eq!(host.detokenize(&got.prompt_tokens, true).unwrap(), "<tool_call>goGo.");
}

#[test]
fn earlier_calls_are_written_out_for_a_template_that_drops_them() {
    let arguments = r#"{"to": "a,\"b:\\", "at": [1, 2]}"#;
    let call = format!(r#"{{"name": "go", "arguments": {arguments}}}"#);
    let tagged = format!("<tool_call>\n{call}\n</tool_call>");
    for (signs, marker, expected) in [
        ("tools <tool_call>", "<tool_call>", format!("{tagged}\n{tagged}")),
        ("<|tool_call|> followed by a JSON list", "<|tool_call|>", format!("<|tool_call|>[{call}, {call}]")),
    ] {
        let host = Host::new("llama", |options| {
            tiny::add_markers(folder(options), [marker], true);
            options.chat_template =
                Some(format!("{{# {signs} #}}{{{{ messages | map(attribute='content') | join }}}}"));
        });
        let call = json!({"type": "function", "function": {"name": "go", "arguments": arguments.replace(' ', "")}});
        let messages = vec![json!({"role": "assistant", "content": marker, "tool_calls": [call, call]})];
        let prompt = Prompt::Chat(Chat { messages, ..Chat::default() });
        let got = host.run(&Request { max_tokens: Some(0), ..Request::new(prompt) }).prompt_tokens;
        assert_eq!(host.detokenize(&got, true).unwrap(), format!("{marker}\n{expected}"));
        // The one that was typed stays text.
        assert_eq!(got.iter().filter(|&&token| token == 320).count(), expected.matches(marker).count());
    }
}

#[test]
fn banned_phrases_hold_for_arguments_but_not_for_a_formats_own_words() {
    let tools = [tool("go", json!({"to": {"type": "string", "enum": ["mill", "inn", "the name"]}}), &["to"])];
    let list = "inn\ntool\ncall\ncalls\nname\narguments\nargs\nparameter\nparameters\nfunction\nid";
    for family in &FAMILIES {
        let host = family.host();
        let named = calling(&host, &tools, ToolChoice::Named("go".into()));
        let got = host.run(&Request { banned_phrases: vec![list.into()], n: 6, ..named });
        for reply in got.others.iter().chain([&got]) {
            let calls: Vec<_> = reply.tool_calls.iter().map(arguments).collect();
            assert_eq!(calls, [json!({"to": "mill"})], "{}: {reply:?}", family.signs);
        }
    }
}

#[test]
fn random_calls_fit_their_schemas_in_every_format() {
    let spot = json!({"type": "object", "properties": {"y": {"type": "boolean"}, "x": {"type": "number", "minimum": -1, "maximum": 1, "multipleOf": 0.5}}, "additionalProperties": false});
    let properties = json!({
        "words": {"type": "string", "maxLength": 6},
        "code": {"type": "string", "pattern": "^[A-C]{2}$"},
        "mood": {"$ref": "#/$defs/mood"},
        "spot": spot,
    });
    let mut say = tool("say", properties, &["words", "mood"]);
    say["function"]["parameters"]["$defs"] = json!({"mood": {"enum": ["calm", null, {"a b": "}"}]}});
    let tools = [say, json!({"type": "function", "function": {"name": "say.nothing"}})];
    for family in &FAMILIES {
        let host = family.host();
        let got = host.run(&Request {
            n: 48,
            logit_bias: vec![(tiny::END_TOKEN, 3.0)],
            max_tokens: Some(5000),
            ..calling(&host, &tools, ToolChoice::Required)
        });
        let mut seen = std::collections::BTreeSet::new();
        for reply in got.others.iter().chain([&got]) {
            assert!(
                reply.finish == Finish::EndToken && !reply.tool_calls.is_empty() && reply.text.is_empty(),
                "{reply:?}"
            );
            let spelled = host.detokenize(&reply.tokens, true).unwrap();
            assert_eq!(spelled.matches("say").count(), reply.tool_calls.len(), "{spelled}");
            for call in &reply.tool_calls {
                let given = arguments(call);
                assert_eq!(given.get("words").is_some() && given.get("mood").is_some(), call.name == "say", "{call:?}");
                for (name, value) in given.as_object().unwrap() {
                    let fits = match &name[..] {
                        "words" => value.as_str().unwrap().chars().count() <= 6,
                        "code" => value.as_str().unwrap().bytes().filter(|byte| b"ABC".contains(byte)).count() == 2,
                        "mood" => [json!("calm"), json!(null), json!({"a b": "}"})].contains(value),
                        "spot" => value.get("x").is_none_or(|x| (-1.0..=1.0).contains(&x.as_f64().unwrap())),
                        _ => false,
                    };
                    assert!(fits, "{call:?}");
                    seen.insert(name.clone());
                }
            }
        }
        assert_eq!(seen.len(), 4, "{}", family.signs);
    }
}

#[test]
fn text_may_come_before_calls_and_only_it_is_streamed() {
    // A random model never spells out all that opens one of Llama's.
    for family in FAMILIES.iter().filter(|family| !family.call.starts_with('{')) {
        let host = family.host();
        let mut asked = Request { n: 24, stream: true, ..calling(&host, &[go()], ToolChoice::Auto) };
        let opening = (320..).take(if family.signs.is_empty() { 2 } else { 1 });
        asked.logit_bias = opening.map(|token| (token, 13.0)).chain([(tiny::END_TOKEN, 9.0)]).collect();
        let got = host.run(&asked);
        let mut streamed = vec![String::new(); 24];
        while let Some(piece) = host.poll_text() {
            streamed[piece.index] += &piece.text;
        }
        let replies = || [&got].into_iter().chain(&got.others);
        assert!(replies().map(|reply| &reply.text).eq(&streamed));
        for reply in replies() {
            let spelled = host.detokenize(&reply.tokens, true).unwrap();
            let opening = &family.call[..10];
            let before = spelled.strip_suffix("<|im_end|>").unwrap().split(opening).next().unwrap();
            assert_eq!((&reply.text[..], reply.tool_calls.is_empty()), (before, !spelled.contains(opening)));
        }
        assert!(replies().any(|reply| reply.tool_calls.is_empty()), "{}", family.signs);
        assert!(replies().any(|reply| !reply.tool_calls.is_empty() && !reply.text.is_empty()), "{}", family.signs);
    }
}

#[test]
fn with_a_constraint_a_reply_is_calls_or_an_answer_that_fits() {
    for family in &FAMILIES {
        let host = family.host();
        let constraint = Some(Constraint::JsonSchema(json!({"const": {"name": "Wren"}}).to_string()));
        let got = host.run(&Request {
            n: 32,
            constraint,
            sampling: Sampling::new(50.0, 0, 1.0, 0.0),
            ..calling(&host, &[go()], ToolChoice::Auto)
        });
        if family.call.starts_with('{') {
            assert!(matches!(got.finish, Finish::Failed(error) if error.message.contains("bare JSON")));
            continue;
        }
        let kinds = got.others.iter().map(|reply| (&reply.text[..], reply.tool_calls.is_empty()));
        assert_eq!(
            kinds.collect::<std::collections::BTreeSet<_>>(),
            [("", false), (r#"{"name": "Wren"}"#, true)].into()
        );
    }
}

#[test]
fn a_session_remembers_its_calls_and_takes_their_results() {
    for (family, expected) in [
        (&FAMILIES[0], "</tool_call>|user:<tool_response>\nlate\n</tool_response>|"),
        (&FAMILIES[1], "assistant:mill|tool:late|"),
    ] {
        let host = family.host();
        let id = host.create_session();
        let session = Some(id);
        let call = host
            .run(&Request { session, ..calling(&host, &[go()], ToolChoice::Named("go".into())) })
            .tool_calls
            .remove(0);
        assert_eq!(host.session_info(id).unwrap().messages[1]["tool_calls"], json!([call.to_json()]));
        let result = json!({"messages": [{"role": "tool", "tool_call_id": call.id, "content": "late"}], "tools": [go()], "tool_choice": "none"});
        let got = host.run(&Request { session, prompt: Prompt::ChatJson(result.to_string()), ..chat(&[], 1) });
        let prompt = host.detokenize(&got.prompt_tokens, true).unwrap();
        assert!(prompt.starts_with("user:Go.|") && prompt.ends_with(expected), "{prompt}");
    }
}

#[test]
fn a_call_that_is_cut_short_is_not_returned() {
    let host = FAMILIES[1].host();
    let got = host.run(&Request { max_tokens: Some(30), ..calling(&host, &[go()], ToolChoice::Required) });
    assert_eq!((got.finish, &got.text[..], got.tool_calls.len()), (Finish::MaxTokens, "", 0));
}

#[test]
fn faulty_tools_are_refused_with_their_cause() {
    let host = FAMILIES[2].host();
    let named = |name: &str| tool(name, json!({}), &[]);
    let with = |parameters| json!({"type": "function", "function": {"name": "a", "parameters": parameters}});
    for (tools, choice, words) in [
        (vec![json!({"name": "a"})], ToolChoice::Auto, "tools[0]: a tool is"),
        (vec![named("a"), named("a b")], ToolChoice::Auto, "tools[1]: the name"),
        (vec![named("a"), named("a")], ToolChoice::Auto, "two tools are named a"),
        (vec![named("a")], ToolChoice::Named("b".into()), "not in tools"),
        (vec![], ToolChoice::Required, "the number of tools is 0"),
        (
            vec![json!({"type": "function", "function": {"name": "a", "input_schema": {"properties": {}}}})],
            ToolChoice::Auto,
            "input_schema",
        ),
        (vec![with(json!({"type": "string"}))], ToolChoice::Auto, "type object"),
        (
            vec![tool("a", json!({"b": {"not": {}}}), &["b"])],
            ToolChoice::Auto,
            "a: no value fits it, as none can stand at /b",
        ),
    ] {
        let finish = host.run(&calling(&host, &tools, choice)).finish;
        assert!(matches!(&finish, Finish::Failed(error) if error.message.contains(words)), "{words}: {finish:?}");
    }
    let asked = calling(&host, &[go()], ToolChoice::Auto);
    assert!(host.submit(Request { prompt: Prompt::Text("a".into()), ..asked.clone() }).is_err());
    let odd = Chat { messages: vec![json!(3), json!({"role": "assistant", "tool_calls": [4]})], ..Chat::default() };
    for host in [host, FAMILIES[0].host()] {
        let finish = host.run(&Request { prompt: Prompt::Chat(odd.clone()), ..asked.clone() }).finish;
        assert!(
            matches!(&finish, Finish::Failed(error) if error.message.contains("a message is an object")),
            "{finish:?}"
        );
    }
}

#[test]
fn markers_that_users_and_tools_type_stay_text() {
    let markers = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"];
    let typed = markers.concat();
    // The description has a call, and each result has its tags.
    for (signs, ours) in [("", &[320, 321, 322, 323, 322, 323][..]), ("tools <tool_call>", &[])] {
        let host = Host::new("llama", |options| {
            tiny::add_markers(folder(options), markers, false);
            options.chat_template =
                Some(format!("{{# {signs} #}}{{% for m in messages %}}{{{{ m.content }}}}{{% endfor %}}"));
        });
        let markers_in = |roles: &[&str], tools: &[Value]| {
            let messages: Vec<_> = roles.iter().map(|&role| (role, &typed[..])).collect();
            let got = host.run(&Request { tools: calling(&host, tools, ToolChoice::Auto).tools, ..chat(&messages, 0) });
            assert_eq!(host.detokenize(&got.prompt_tokens, true).unwrap().matches(&typed).count(), roles.len());
            got.prompt_tokens.into_iter().filter(|&token| token >= 320).collect::<Vec<_>>()
        };
        assert_eq!(markers_in(&["user", "tool", "tool"], &[go()]), ours);
        assert_eq!(markers_in(&["tool", "tool"], &[go()]), ours);
        assert_eq!(markers_in(&["system", "user", "assistant"], &[]), [320, 321, 322, 323, 324, 325].repeat(2));
    }
}

#[test]
fn a_string_between_tags_cannot_end_before_its_least_length() {
    let host = FAMILIES[2].host();
    for (least, most) in [(1, 1), (10, 40), (32, 100_000), (200, 210)] {
        let say = tool("say", json!({"text": {"type": "string", "minLength": least, "maxLength": most}}), &["text"]);
        let asked = calling(&host, &[say], ToolChoice::Named("say".into()));
        // The model ends the value whenever it may.
        let got = host.run(&Request { n: 4, logit_bias: vec![(322, 100.0)], ..asked });
        for reply in got.others.iter().chain([&got]) {
            let [call] = &reply.tool_calls[..] else { panic!("{reply:?}") };
            assert!((least..=most).contains(&arguments(call)["text"].as_str().unwrap().chars().count()), "{call:?}");
        }
    }
    let word = "a\n</parameter>";
    let say = tool("say", json!({"text": {"type": "string", "enum": [word]}}), &["text"]);
    let got = host.run(&calling(&host, &[say], ToolChoice::Named("say".into())));
    assert_eq!(arguments(&got.tool_calls[0]), json!({"text": word}));
}

#[test]
fn a_result_that_is_not_text_is_refused() {
    for family in &FAMILIES[..2] {
        let host = family.host();
        for content in [json!({"temp": 31}), json!(31), json!([{"type": "image_url"}]), Value::Null] {
            let prompt = Prompt::ChatJson(json!([{"role": "tool", "content": content}]).to_string());
            let finish = host.run(&Request { prompt, ..chat(&[], 1) }).finish;
            assert!(matches!(&finish, Finish::Failed(error) if error.message.contains("content")), "{finish:?}");
        }
    }
}
