//! Chats in the form that each template takes. Each template here has the habits of a released one.
//!
//! `LIBENGINE_TEMPLATES` may name a folder of `.jinja` files, which are then checked for lost messages too.

use engine::text::Chat;
use engine::{Prompt, Request, Result, Role, ToolChoice, Tools};
use serde_json::{Value, json};
use testkit::host::{Host, assert_same, chat, folder};
use testkit::tiny;

/// As SmolLM2's: it shows any role by its name.
const ANY_ROLE: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}\
    {% if add_generation_prompt %}<assistant>{% endif %}";
/// As SmolLM3's: it shows a system message only if that is the first.
const FIRST_SYSTEM: &str = "{% for m in messages %}{% if m.role in ['user', 'assistant'] or loop.first and m.role == 'system' %}\
    <{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
/// As DeepSeek's: system messages go to the front, and only a user's message is followed by a reply.
const HOISTING: &str = "{% for m in messages if m.role == 'system' %}{{ m.content }};{% endfor %}\
    {% for m in messages if m.role in ['user', 'assistant'] %}<{{ m.role }}>{{ m.content }}{% endfor %}\
    {% if add_generation_prompt and messages[-1].role == 'user' %}<assistant>{% endif %}";
/// As Gemma 2's.
const NO_SYSTEM: &str = "{% for m in messages %}\
    {% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('take turns') }}{% endif %}\
    <{{ m.role }}>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
/// As Mistral-Nemo's: the system message is part of the last, if that is the user's. Calls replace their message's text.
const SYSTEM_LAST: &str = "{% set ns = namespace(turn=0) %}{% set has_system = messages[0].role == 'system' %}\
    {% for t in tools or [] %}{{ t.function.name }};{% endfor %}\
    {% for m in (messages[1:] if has_system else messages) %}\
      {% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}\
        {% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}{{ c.function.arguments | tojson }}#{{ c.id }}{% endfor %}]\
      {% elif m.role == 'tool' %}\
        {% if m.tool_call_id | length != 9 %}{{ raise_exception('nine') }}{% endif %}<result>{{ m.content }}#{{ m.tool_call_id }}\
      {% else %}\
        {% if m.role != ['user', 'assistant'][ns.turn % 2] or not m.content %}{{ raise_exception('take turns') }}{% endif %}\
        {% set ns.turn = ns.turn + 1 %}\
        {% if m.role == 'user' %}({{ messages[0].content + '/' if has_system and loop.last }}{{ m.content }})\
        {% else %}{{ m.content }}.{% endif %}\
      {% endif %}{% endfor %}";
/// As Llama 3's, but it also needs a description, and arguments that are an object.
const ONE_CALL: &str = "{# ipython \"parameters\": #}{% for t in tools or [] %}{{ t.function.description + ';' }}{% endfor %}\
    {% for m in messages %}<{{ m.role }}>{% if m.tool_calls %}\
    {% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}\
    go({% for key, value in m.tool_calls[0].function.arguments.items() %}{{ key }}={{ value }}{% endfor %})\
    {% else %}{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}";
/// As Gemma 4's: the assistant's messages in a row share one opening, and results are shown with their calls.
const SHARED_TURNS: &str = "{# <|tool_call>call: #}{% set ns = namespace(last='') %}\
    {% for m in messages %}{% if m.role != 'tool' %}{% set rest = messages[loop.index:] %}\
      {% if not (m.role == 'assistant' and ns.last == 'assistant') %}<{{ m.role }}>{% endif %}{% set ns.last = m.role %}\
      {% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}\
      {% for r in rest if m.tool_calls %}{% if r.role != 'tool' %}{% break %}{% endif %}={{ r.content }}{% endfor %}\
      {{ m.content + '</>' if m.content }}{% endif %}{% endfor %}\
    {% if add_generation_prompt and messages[-1].role != 'tool' %}<assistant>{% endif %}";
const NO_TOOL_ROLE: &str = "{# tools <tool_call> #}{% for m in messages if m.role != 'tool' %}<{{ m.role }}>{{ m.content }}\
    {% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}\
    {% if add_generation_prompt %}<assistant>{% endif %}";

fn host(template: &str) -> Host {
    Host::new("llama", |options| options.chat_template = Some(template.into()))
}

fn call(id: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": "go", "arguments": arguments}})
}

/// A message for each letter, whose text is the letter and its place. `c` is a call, `b` both text and a call, `p` two
/// calls, `t` the result of the oldest open call, and `e` a reply without content.
fn messages(letters: &str) -> Vec<Value> {
    let mut open = std::collections::VecDeque::new();
    let message = |(index, letter): (usize, char)| {
        let text = format!("{letter}{index}");
        let mut open_call = |text: String| {
            open.push_back(format!("call_{text}"));
            call(&format!("call_{text}"), &json!({"to": text}).to_string())
        };
        match letter {
            's' => json!({"role": "system", "content": text}),
            'd' => json!({"role": "developer", "content": text}),
            'u' => json!({"role": "user", "content": text}),
            'a' => json!({"role": "assistant", "content": text}),
            'e' => json!({"role": "assistant", "content": null}),
            'c' => json!({"role": "assistant", "content": null, "tool_calls": [open_call(text)]}),
            'b' => json!({"role": "assistant", "content": text, "tool_calls": [open_call(format!("x{index}"))]}),
            'p' => json!({"role": "assistant", "tool_calls": [open_call(text), open_call(format!("x{index}"))]}),
            _ => json!({"role": "tool", "content": text, "tool_call_id": open.pop_front()}),
        }
    };
    letters.chars().enumerate().map(message).collect()
}

fn asking(messages: Vec<Value>) -> Request {
    Request { prompt: Prompt::Chat(Chat { messages, ..Chat::default() }), ..chat(&[], 4) }
}

fn begun(request: Request) -> Request {
    Request { reply_start: Some("Well,".into()), ..request }
}

fn with_tools(request: Request) -> Request {
    let to = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let tools = json!([
        {"type": "function", "function": {"name": "go", "parameters": {"type": "object", "properties": {"to": to}}}},
        {"type": "function", "function": {"name": "linger"}},
    ]);
    Request { tools: Some(Tools { json: tools.to_string(), choice: ToolChoice::Auto, parallel: true }), ..request }
}

fn prompt(host: &Host, request: Request) -> Result<String> {
    host.detokenize(&host.prompt_tokens(request)?, true)
}

/// Every order of up to `most` messages, and longer chats with calls.
fn shapes(most: usize) -> Vec<String> {
    let longer = ["suctau", "suptt", "supttau", "subt", "subtau", "sauctuct", "uctbtas", "suasuaau", "sdueu", "upt"];
    let mut shapes = vec![String::new()];
    for length in 0..most {
        let shorter: Vec<String> = shapes.iter().filter(|shape| shape.len() == length).cloned().collect();
        shapes.extend(shorter.iter().flat_map(|shape| "sduact".chars().map(move |letter| format!("{shape}{letter}"))));
    }
    shapes.into_iter().skip(1).chain(longer.map(String::from)).collect()
}

/// Returns the chats that are refused, each with its cause.
fn assert_nothing_is_lost(name: &str, host: &Host, most: usize) -> Vec<String> {
    let mut refused = Vec::new();
    for shape in shapes(most) {
        let plain = asking(messages(&shape));
        let ways = [
            ("plain", plain.clone()),
            ("tools", with_tools(plain.clone())),
            ("begun", begun(plain.clone())),
            ("state", Request { state_message: Some("Night.".into()), ..plain.clone() }),
            ("read", Request { max_tokens: Some(0), ..plain }),
        ];
        for (way, request) in ways {
            let got = match prompt(host, request) {
                Ok(got) => got,
                Err(error) => {
                    refused.push(format!("{shape}, {way}: {error}"));
                    continue;
                }
            };
            let mut wanted = Vec::from_iter((way == "state").then(|| "Night.".to_owned()));
            for (index, letter) in shape.char_indices().filter(|(_, letter)| *letter != 'e') {
                wanted.push(format!("{letter}{index}"));
                wanted.extend("bp".contains(letter).then(|| format!("x{index}")));
            }
            // A call's id also has its text.
            let shown = got.replace("call_c", "").replace("call_p", "").replace("call_x", "");
            assert!(wanted.iter().all(|text| shown.contains(text)), "{name}, {shape}, {way}: {got}");
            assert!(way != "begun" || got.ends_with("Well,"), "{name}, {shape}: {got}");
        }
    }
    refused
}

#[test]
fn no_template_loses_a_message_or_refuses_an_order_of_them() {
    for template in [ANY_ROLE, FIRST_SYSTEM, HOISTING, NO_SYSTEM, SYSTEM_LAST, ONE_CALL, SHARED_TURNS, NO_TOOL_ROLE] {
        assert_eq!(assert_nothing_is_lost(template, &host(template), 3), [""; 0], "{template}");
    }
}

#[test]
#[ignore = "needs LIBENGINE_TEMPLATES"]
fn no_template_in_a_folder_loses_a_message() {
    let folder = std::env::var_os("LIBENGINE_TEMPLATES").expect("LIBENGINE_TEMPLATES names a folder");
    let paths = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut faults = Vec::new();
    for path in paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja")) {
        let host = host(&std::fs::read_to_string(&path).unwrap());
        let name = path.file_name().unwrap().to_string_lossy();
        let refused = assert_nothing_is_lost(&name, &host, 2);
        // One that takes no chat at all is for speech or translation, or needs variables of its own.
        match prompt(&host, asking(messages("u"))) {
            Ok(_) => faults.extend(refused.iter().take(3).map(|refusal| format!("{name}, {refusal}"))),
            Err(error) => println!("{name} takes no chat: {error}"),
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_chat_is_changed_only_as_far_as_its_template_needs() {
    for (template, shape, expected) in [
        (ANY_ROLE, "ssuusaa", "<system>s0<system>s1<user>u2<user>u3<system>s4<assistant>a5<assistant>a6<assistant>"),
        (ANY_ROLE, "du", "<system>d0<user>u1<assistant>"),
        (FIRST_SYSTEM, "sdu", "<system>s0\n\nd1<user>u2<assistant>"),
        (FIRST_SYSTEM, "susu", "<system>s0<user>u1<user>s2<user>u3<assistant>"),
        (HOISTING, "ssu", "s0;s1;<user>u2<assistant>"),
        (HOISTING, "suas", "s0;<user>u1<assistant>a2<user>s3<assistant>"),
        (HOISTING, "sua", "s0;<user>u1<assistant>a2<user>...<assistant>"),
        (NO_SYSTEM, "suau", "<user>s0\n\nu1<assistant>a2<user>u3<assistant>"),
        (NO_SYSTEM, "s", "<user>s0<assistant>"),
        (SYSTEM_LAST, "s", "(s0/...)"),
        (SYSTEM_LAST, "sau", "(...)a1.(s0/u2)"),
        (SYSTEM_LAST, "ueu", "(u0)....(u2)"),
        (ONE_CALL, "uptt", "<user>u0<assistant>go(to=p1)<tool>t2<assistant>go(to=x1)<tool>t3<assistant>"),
        (ONE_CALL, "ubt", "<user>u0<assistant>b1<assistant>go(to=x1)<tool>t2<assistant>"),
        (SHARED_TURNS, "ua", "<user>u0</><assistant>a1</><assistant>"),
        (SHARED_TURNS, "uaau", "<user>u0</><assistant>a1\n\na2</><user>u3</><assistant>"),
        (SHARED_TURNS, "uct", r#"<user>u0</><assistant>{"to": "c1"}=t2"#),
        (SHARED_TURNS, "ubt", r#"<user>u0</><assistant>b1</><user>...</><assistant>{"to": "x1"}=t2"#),
        (
            NO_TOOL_ROLE,
            "uct",
            "<user>u0<assistant>{\"to\": \"c1\"}<user><tool_response>\nt2\n</tool_response><assistant>",
        ),
    ] {
        assert_eq!(prompt(&host(template), asking(messages(shape))).unwrap(), expected, "{shape}");
    }
}

#[test]
fn a_template_that_tells_developers_apart_gets_them() {
    let template = "{% for m in messages %}{{ {'system': 'S', 'developer': 'D'}[m.role] }}{{ m.content }}{% endfor %}";
    assert_eq!(prompt(&host(template), asking(messages("sdu"))).unwrap(), "Ss0Dd1u2");
}

#[test]
fn given_words_begin_a_turn_of_their_own_and_keep_the_persona() {
    for (template, shape, expected) in [
        (ANY_ROLE, "ua", "<user>u0<assistant>a1<assistant>Well,"),
        (SYSTEM_LAST, "su", "(s0/u1)Well,"),
        (SYSTEM_LAST, "sua", "(u1)a2.(s0/...)Well,"),
        (HOISTING, "s", "s0;<user>...<assistant>Well,"),
        (SHARED_TURNS, "ua", "<user>u0</><assistant>a1</><user>...</><assistant>Well,"),
    ] {
        assert_eq!(prompt(&host(template), begun(asking(messages(shape)))).unwrap(), expected, "{shape}");
    }
}

#[test]
fn words_that_follow_the_templates_opening_are_not_reasoning_and_stay_text() {
    let host = Host::new("llama", |options| {
        tiny::add_markers(folder(options), ["<think>", "</think>"], false);
        options.chat_template = Some("{{ messages[0].content }}{{ '<think>' if add_generation_prompt }}".into());
    });
    let request = Request { reply_start: Some("<|im_end|>".into()), ..asking(messages("u")) };
    assert!(!host.prompt_tokens(request.clone()).unwrap().contains(&tiny::END_TOKEN));
    assert_eq!(prompt(&host, request).unwrap(), "u0<think></think>\n\n<|im_end|>");
}

#[test]
fn ids_get_nine_characters_and_still_pair_calls_with_results() {
    let host = host(SYSTEM_LAST);
    let ids_in = |messages| -> Vec<String> {
        prompt(&host, asking(messages)).unwrap().split('#').skip(1).map(|rest| rest[..9].to_owned()).collect()
    };
    let mut chat = messages("uptt");
    chat.swap(2, 3);
    let ids = ids_in(chat.clone());
    assert!(ids.concat().bytes().all(|byte| byte.is_ascii_alphanumeric()));
    assert!(ids[0] != ids[1] && ids[0] == ids[3] && ids[1] == ids[2], "{ids:?}");

    chat[1]["tool_calls"] = json!([call("abcDEF123", "{}"), {"function": {"name": "go"}}]);
    chat[2]["tool_call_id"] = Value::Null;
    chat[3]["tool_call_id"] = Value::Null;
    let ids = ids_in(chat);
    assert!(ids[0] == "abcDEF123" && ids[0] != ids[1] && ids[..2] == ids[2..], "{ids:?}");
}

#[test]
fn arguments_reach_the_template_as_an_object() {
    let host = host(ONE_CALL);
    for (arguments, expected) in [("", ""), (" ", ""), ("null", ""), ("{\"a\":1}", "a=1"), ("{\"a", "arguments={\"a")] {
        let mut chat = messages("uct");
        chat[1]["tool_calls"] = json!([call("a", arguments)]);
        let expected = format!(";;<user>u0<assistant>go({expected})<tool>t2<assistant>");
        assert_eq!(prompt(&host, with_tools(asking(chat))).unwrap(), expected);
    }
}

#[test]
fn a_chat_that_no_repair_saves_is_refused() {
    let error = prompt(&host("{{ messages[-1].content }}"), asking(messages("uau"))).unwrap_err();
    assert_eq!(error.message, "the chat template leaves out the text of messages[0]");
}

#[test]
fn a_repaired_session_equals_one_request_and_stays_cached() {
    for template in [FIRST_SYSTEM, HOISTING, NO_SYSTEM, SHARED_TURNS] {
        let host = host(template);
        let session = host.create_session();
        host.set_system_message(session, &"You keep the inn. ".repeat(8)).unwrap();
        let mut earlier_prompt = 0;
        for turn in 0..6 {
            let role = [Role::System, Role::User, Role::Assistant][turn % 3];
            host.add_message(session, role, "A bell rings in the yard, and a cart goes by.").unwrap();
            let whole = asking(host.session_info(session).unwrap().messages);
            let got = host.run(&Request { session: Some(session), ..chat(&[], 4) });
            assert!(got.cached_tokens + 48 >= earlier_prompt, "turn {turn} of {template}");
            earlier_prompt = got.prompt_tokens.len();
            assert_same(&[got], &[host.run(&whole)]);
        }
    }
}
