//! Calls as models really write them. A model is made to write a given text, as far as the grammar lets it.
//!
//! The texts are what templates write for an assistant's call: small ones with each family's habits, and those in the
//! folder that `LIBENGINE_TEMPLATES` names.

use std::sync::{Arc, Mutex};

use engine::backend::{Batch, Input};
use engine::{Completion, Finish, Prompt, Request, ToolChoice, Tools};
use serde_json::{Value, json};
use testkit::host::{Host, add_call_piece, chat, folder};
use testkit::tiny;

use crate::faulty_backend::host_with_picks;

/// What the model wants to write, and how far it has got.
#[derive(Default)]
struct Script {
    wanted: Vec<u8>,
    prompt_len: usize,
    reply: Vec<u32>,
    spellings: Vec<Vec<u8>>,
}

impl Script {
    /// The longest token that goes on with the text, and that the mask allows. Where there is none, the reply ends, or
    /// else goes astray.
    fn pick(&mut self, batch: &Batch) -> u32 {
        for (position, Input::Token(token)) in (batch.spans[0].position..).zip(&batch.inputs) {
            if let Some(index) = position.checked_sub(self.prompt_len) {
                self.reply.truncate(index);
                self.reply.push(*token);
            }
        }
        let written: usize = self.reply.iter().map(|&token| self.spellings[token as usize].len()).sum();
        let rest = self.wanted.get(written..).unwrap_or_default();
        let mask = &batch.masks[batch.outputs[0].mask.clone()];
        let allowed = || (0..self.spellings.len()).filter(|token| mask[token / 32] >> (token % 32) & 1 == 1);
        let fitting =
            allowed().filter(|&token| !self.spellings[token].is_empty() && rest.starts_with(&self.spellings[token]));
        let longest = fitting.max_by_key(|&token| self.spellings[token].len());
        let ending = allowed().find(|&token| token == tiny::END_TOKEN as usize);
        longest.or(ending).or(allowed().next()).unwrap_or(0) as u32
    }
}

struct Model {
    host: Host,
    script: Arc<Mutex<Script>>,
}

/// The markers of every family.
const MARKERS: [&str; 18] = [
    "<tool_call>",
    "</tool_call>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<|python_tag|>",
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
];

impl Model {
    fn new(template: &str) -> Self {
        let script = Arc::<Mutex<Script>>::default();
        let shared = script.clone();
        let is_in_channels = template.contains("<|call|>");
        // The last one both ends a sentence and begins a call.
        let markers = if is_in_channels { MARKERS[11..].to_vec() } else { [&MARKERS[..11], &[". {\""]].concat() };
        let change = |options: &mut engine::Options| {
            tiny::add_markers(folder(options), markers, false);
            options.chat_template = Some(template.into());
        };
        let host = host_with_picks("llama", change, move |batch| shared.lock().unwrap().pick(batch));
        let text = engine::model::load(folder(&host.options), None).unwrap().text;
        script.lock().unwrap().spellings = (0..336).map(|token| text.token_bytes(token).to_vec()).collect();
        Self { host, script }
    }

    fn prompt(&self, request: Request) -> String {
        self.host.detokenize(&self.host.prompt_tokens(request).unwrap(), true).unwrap()
    }

    /// The reply, if the model could write all of the text and end there. Its pieces must add up to it.
    fn write(&self, wanted: &str, request: &Request) -> Result<Completion, String> {
        let request = Request {
            stream: true,
            stream_tool_calls: true,
            max_tokens: Some(request.max_tokens.unwrap_or(wanted.len() + 1)),
            ..request.clone()
        };
        let mut script = self.script.lock().unwrap();
        script.wanted = wanted.into();
        script.prompt_len = self.host.prompt_tokens(request.clone()).unwrap().len();
        script.reply.clear();
        drop(script);

        let got = self.host.run(&request);
        let mut text = String::new();
        let mut calls = Vec::new();
        while let Some(piece) = self.host.poll_text() {
            if piece.call.is_some() {
                add_call_piece(&mut calls, piece);
            } else {
                assert!(calls.is_empty(), "text follows a call in {wanted}");
                text += &piece.text;
            }
        }
        let written = self.host.detokenize(&got.tokens, false).unwrap();
        if got.finish != Finish::EndToken || written.trim_end_matches("<|call|>") != wanted {
            return Err(format!("{:?} after {written:?}, not {wanted:?}", got.finish));
        }
        assert_eq!((&text, &calls), (&got.text, &got.tool_calls), "{wanted}");
        Ok(got)
    }

    /// What the template writes for the assistant's calls of `go`, up to the end of its turn.
    fn spelled(&self, calls: &[Value], tools: &Request) -> String {
        let call = |arguments| json!({"id": "abcdefghi", "function": {"name": "go", "arguments": arguments}});
        let calls: Vec<_> = calls.iter().map(call).collect();
        let messages = json!([{"role": "user", "content": "@Go@"}, {"role": "assistant", "tool_calls": calls}]);
        let prompt = Prompt::ChatJson(messages.to_string());
        let whole = self.prompt(Request { prompt, max_tokens: Some(0), ..tools.clone() });
        let turn = whole.rsplit_once("@Go@").unwrap().1;
        let openings =
            ["<tool_call>", "<|tool_call>", "[TOOL_CALLS]", "<|tool_call_start|>", " to=functions", "{\"name"];
        let start = openings.iter().filter_map(|opening| turn.find(opening)).min().unwrap();
        let closings = ["</tool_call>", "<tool_call|>", "<|tool_call_end|>", "}]", "}"];
        let end = closings.iter().filter_map(|closing| Some(turn.rfind(closing)? + closing.len())).max().unwrap();
        turn[start..end].to_owned()
    }
}

const HERMES: &str = r#"{# tools #}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}
{{- '\n' if not loop.first }}<tool_call>
{"name": "go", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endfor %}"#;
const LLAMA: &str = r#"{# ipython #}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}
{"name": "go", "parameters": {{ c.function.arguments | tojson }}}{% endfor %}{% endfor %}"#;
const MISTRAL: &str = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}\
    [TOOL_CALLS]go[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}";
const TAGS: &str = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ '\\n' if not loop.first }}\
    <tool_call>\n<function=go>\n{% for name, value in c.function.arguments | items %}<parameter={{ name }}>\n\
    {{ value | tojson if value is mapping or (value is sequence and value is not string) else value }}\n</parameter>\n\
    {% endfor %}</function>\n</tool_call>{% endfor %}{% endfor %}";
const BARE_KEYS: &str = r#"{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ show(x) }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ ',' if not loop.first }}{{ show(x) }}{% endfor %}]
{%- elif v is none %}None{% else %}{{ v | tojson }}{% endif %}{% endmacro %}
{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}
<|tool_call>call:go{{ show(c.function.arguments) }}<tool_call|>{% endfor %}{% endfor %}"#;
const PYTHON: &str = "{# List of tools: #}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}<|tool_call_start|>[\
    {% for c in m.tool_calls %}{{ ', ' if not loop.first }}go({% for name, value in c.function.arguments | items %}\
    {{ ', ' if not loop.first }}{{ name }}={{ ([value] | string)[1:-1] }}{% endfor %}){% endfor %}]<|tool_call_end|>\
    {% endif %}{% endfor %}";
const FAMILIES: [&str; 6] = [HERMES, LLAMA, MISTRAL, TAGS, BARE_KEYS, PYTHON];

fn offering(parameters: &Value, choice: ToolChoice) -> Request {
    let tools = json!([
        {"type": "function", "function": {"name": "go", "description": "Walks.", "parameters": parameters}},
        {"type": "function", "function": {"name": "gone"}},
    ]);
    let tools = Some(Tools { json: tools.to_string(), choice, parallel: true });
    Request { tools, max_tokens: None, logprobs: false, ..chat(&[("user", "Go.")], 0) }
}

fn object(properties: Value, required: &[&str]) -> Value {
    json!({"type": "object", "properties": properties, "required": required})
}

/// A tool's parameters, arguments that fit them, and arguments that do not.
struct Case {
    parameters: Value,
    good: Vec<Value>,
    bad: Vec<Value>,
}

fn cases() -> Vec<Case> {
    let spot =
        object(json!({"x": {"type": "integer"}, "name": {"type": "string"}, "lit": {"type": "boolean"}}), &["x"]);
    let pet = |kind: &str, detail: &str| {
        object(json!({"kind": {"const": kind}, detail: {"type": "integer"}}), &["kind", detail])
    };
    let definitions = json!({
        "Mood": {"type": "string", "enum": ["calm", "cross"], "title": "Mood"},
        "Spot": spot,
        "Tree": object(json!({"leaf": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/Tree"}}}), &[]),
    });
    let one = |schema: Value, good: Value, bad: Value| {
        let mut parameters = object(json!({"v": schema}), &["v"]);
        if parameters.to_string().contains("$defs") {
            parameters["$defs"] = definitions.clone();
        }
        let each = |values: Value| values.as_array().unwrap().iter().map(|value| json!({"v": value})).collect();
        Case { parameters, good: each(good), bad: each(bad) }
    };
    let all = |parameters: Value, good: Value, bad: Value| {
        let each = |values: Value| values.as_array().unwrap().clone();
        Case { parameters, good: each(good), bad: each(bad) }
    };
    let text = json!({"type": "string"});
    vec![
        one(text.clone(), json!(["", "12", "null", "a \"b\", c}) é🙂", "one\n<two>\n"]), json!([])),
        one(
            json!({"anyOf": [text, {"type": "null"}], "default": null}),
            json!(["Paris", null, "nullable", "7"]),
            json!([]),
        ),
        one(json!({"type": ["string", "integer"], "minimum": 5}), json!(["x", 7, "3", "7 up"]), json!([])),
        one(json!({"type": ["number", "boolean", "null"]}), json!([-1.5, true, false, null]), json!(["x"])),
        one(
            json!({"enum": ["a", "1", 2, null, {"b": ["c"]}]}),
            json!(["a", "1", 2, null, {"b": ["c"]}]),
            json!(["b", 3]),
        ),
        one(json!({"$ref": "#/$defs/Mood", "description": "How."}), json!(["cross"]), json!(["glad"])),
        one(json!({"allOf": [{"$ref": "#/$defs/Mood"}]}), json!(["calm"]), json!(["glad"])),
        one(
            json!({"anyOf": [{"$ref": "#/$defs/Spot"}, {"type": "null"}]}),
            json!([{"lit": true, "name": "inn", "x": 1}, {"x": 2}, null]),
            json!([{"name": "inn"}, {"x": 1, "y": 2}]),
        ),
        one(
            json!({"$ref": "#/$defs/Tree"}),
            json!([{"kids": [{}, {"kids": [], "leaf": "a"}]}]),
            json!([{"kids": [1]}]),
        ),
        one(json!({"type": "array", "items": text, "maxItems": 2}), json!([[], ["a", "b"]]), json!([["a", "b", "c"]])),
        one(
            json!({"type": "array", "prefixItems": [text, {"type": "boolean"}], "items": false, "minItems": 2}),
            json!([["a", true]]),
            json!([["a"], ["a", true, 1]]),
        ),
        one(
            json!({"type": "object", "additionalProperties": text}),
            json!([{}, {"a b": "c", "d": ""}]),
            json!([{"a": 1}]),
        ),
        one(json!({"description": "Anything."}), json!(["x", 1, [null, {"a": ["b", false]}]]), json!([])),
        one(json!({"type": "string", "pattern": "^[A-C]{2}$"}), json!(["AB"]), json!(["ABC"])),
        one(json!({"type": "string", "pattern": "@", "maxLength": 4}), json!(["a@b"]), json!(["ab", "ab@cd"])),
        one(json!({"type": "string", "format": "date"}), json!(["2024-02-29"]), json!(["2024-13-01"])),
        one(json!({"type": "string", "format": "uri"}), json!(["https://a.example/b?c=1#d"]), json!(["a b"])),
        one(json!({"type": "string", "minLength": 40}), json!(["lines\n".repeat(7) + "."]), json!(["short"])),
        one(
            json!({"anyOf": [pet("cat", "lives"), pet("dog", "tricks")]}),
            json!([{"tricks": 2, "kind": "dog"}]),
            json!([{"kind": "cat", "tricks": 2}]),
        ),
        all(
            object(json!({"b": text, "a": {"type": "integer"}, "c": {"type": "boolean"}}), &["a"]),
            json!([{"c": true, "a": 1, "b": "x"}, {"a": 1}, {"a": 1, "b": "x"}]),
            json!([{"b": "x", "c": true}, {"a": 1, "d": 2}]),
        ),
        all(
            object(json!({"$filter": text, "first name": text, "@id": text, "größe": text, "a[0]": text}), &[]),
            json!([{"größe": "a", "$filter": "x eq 1", "first name": "b", "@id": "c", "a[0]": "d"}, {}]),
            json!([]),
        ),
        all(json!({"type": "object", "additionalProperties": false}), json!([{}]), json!([{"a": 1}])),
        all(json!({"type": "object", "properties": {}}), json!([{}]), json!([{"a": 1}])),
        all(
            json!({"type": "object", "properties": {"a": text, "b": text}, "additionalProperties": {"type": "integer"}}),
            json!([{"b": "1", "more": 2}]),
            json!([{"more": "x"}]),
        ),
        all(json!({"$ref": "#/$defs/Spot", "$defs": definitions}), json!([{"name": "7", "x": 7}]), json!([{}])),
        all(
            json!({"anyOf": [pet("cat", "lives"), pet("dog", "tricks")]}),
            json!([{"lives": 9, "kind": "cat"}]),
            json!([{"kind": "cat", "tricks": 2}]),
        ),
    ]
}

fn arguments_of(reply: &Completion) -> Vec<Value> {
    let parse = |call: &engine::ToolCall| serde_json::from_str(&call.arguments).unwrap_or_else(|_| panic!("{call:?}"));
    reply.tool_calls.iter().map(parse).collect()
}

/// Returns what went wrong.
fn check_cases(model: &Model) -> Vec<String> {
    let mut faults = Vec::new();
    for (index, Case { parameters, good, bad }) in cases().into_iter().enumerate() {
        let choice = if index % 2 == 0 { ToolChoice::Auto } else { ToolChoice::Required };
        let request = offering(&parameters, choice);
        for arguments in good {
            let calls = [arguments];
            match model.write(&model.spelled(&calls, &request), &request) {
                Ok(reply) if arguments_of(&reply) == calls && reply.text.is_empty() => {}
                Ok(reply) => faults.push(format!("{} became {:?} and {:?}", calls[0], reply.tool_calls, reply.text)),
                Err(fault) => faults.push(fault),
            }
        }
        for arguments in bad {
            let spelled = model.spelled(&[arguments], &request);
            faults.extend(model.write(&spelled, &request).ok().map(|_| format!("{spelled} does not fit {parameters}")));
        }
    }
    faults
}

#[test]
fn every_type_of_argument_is_taken_as_each_familys_template_writes_it() {
    for template in FAMILIES {
        assert_eq!(check_cases(&Model::new(template)), [""; 0], "{template}");
    }
}

#[test]
#[ignore = "needs LIBENGINE_TEMPLATES"]
fn calls_are_taken_as_the_released_templates_in_a_folder_write_them() {
    let folder = std::env::var_os("LIBENGINE_TEMPLATES").expect("LIBENGINE_TEMPLATES names a folder");
    let families = ["Qwen", "Hermes", "gemma-4", "granite-4", "LFM2", "Llama-3.", "istral", "gpt-oss"];
    let mut faults = Vec::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_name().unwrap().to_string_lossy();
        // LFM2.5-VL does not load, and its template leaves the quotes within a string unescaped.
        let is_supported = families.iter().any(|family| name.contains(family)) && !name.contains("-VL");
        let model = is_supported.then(|| Model::new(&std::fs::read_to_string(&path).unwrap()));
        if let Some(model) = model.filter(|model| model.host.prompt_tokens(chat(&[("user", "Go.")], 1)).is_ok()) {
            println!("{name}");
            faults.extend(check_cases(&model).into_iter().map(|fault| format!("{name}: {fault}")));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn to_somewhere(choice: ToolChoice) -> Request {
    offering(&object(json!({"to": {"type": "string"}, "by": {"type": "integer"}}), &["to"]), choice)
}

#[test]
fn several_calls_stream_one_after_another_and_no_argument_comes_twice() {
    let request = to_somewhere(ToolChoice::Auto);
    for template in [HERMES, MISTRAL, TAGS, BARE_KEYS, PYTHON] {
        let model = Model::new(template);
        let calls = [json!({"by": 1, "to": "mill"}), json!({"to": "inn"})];
        let spelled = model.spelled(&calls, &request);
        let reply = model.write(&format!("Off I go.\n{spelled}"), &request).unwrap();
        assert_eq!((&reply.text[..], &arguments_of(&reply)[..]), ("Off I go.\n", &calls[..]));
        assert_ne!(reply.tool_calls[0].id, reply.tool_calls[1].id);

        let twice = model.spelled(&[json!({"by": "inn", "to": "mill"})], &request).replace("by", "to");
        assert!(model.write(&twice, &request).is_err(), "{twice}");
    }
}

#[test]
fn a_string_streams_before_its_call_is_whole() {
    let request = to_somewhere(ToolChoice::Required);
    for template in FAMILIES {
        let model = Model::new(template);
        let spelled = model.spelled(&[json!({"to": "zzzzzzzzzzzzzzzzzzzz"})], &request);
        let whole = model.write(&spelled, &request).unwrap();
        let z = model.host.tokenize("z", Default::default()).unwrap()[0];
        let max_tokens = whole.tokens.iter().position(|&token| token == z).map(|first| first + 5);

        model.script.lock().unwrap().reply.clear();
        let cut = model.host.run(&Request { max_tokens, stream_tool_calls: true, ..request.clone() });
        let mut calls = Vec::new();
        std::iter::from_fn(|| model.host.poll_text()).for_each(|piece| add_call_piece(&mut calls, piece));
        assert!(cut.tool_calls.is_empty() && cut.text.is_empty());
        assert!(cut.schema_error.is_some_and(|cause| cause.contains("cut short")));
        assert_eq!((&calls[0].id, &calls[0].name[..]), (&whole.tool_calls[0].id, "go"));
        assert_eq!(calls[0].arguments.replace(' ', ""), r#"{"to":"zzzzz"#);
    }
}

#[test]
fn a_function_tag_opens_a_call_by_itself() {
    let model = Model::new(TAGS);
    let request = to_somewhere(ToolChoice::Auto);
    let bare = "<function=go>\n<parameter=to>\nmill\n</parameter>\n</function>";
    for (spelled, text, calls) in [
        (bare.to_owned(), "", 1),
        (format!("Fine.\n{bare}\n</tool_call>"), "Fine.\n", 1),
        (format!("{bare}\n{bare}\n</tool_call>\n<tool_call>\n{bare}\n</tool_call>\n{bare}"), "", 4),
        (
            "Write <function=other>\nor <function=go> or <func".into(),
            "Write <function=other>\nor <function=go> or <func",
            0,
        ),
    ] {
        let reply = model.write(&spelled, &request).unwrap();
        assert_eq!((&reply.text[..], arguments_of(&reply)), (text, vec![json!({"to": "mill"}); calls]));
    }
}

#[test]
fn llamas_calls_have_many_spellings_and_its_other_json_stays_text() {
    let model = Model::new(LLAMA);
    for spelled in [
        r#"{"name":"go","parameters":{"by":1,"to":"mill"}}"#,
        r#"{"type": "function", "name": "go", "parameters": {"to": "mill", "by": 1}}"#,
        r#"{"type":"function","name":"go","arguments":{"to":"mill", "by":1}}"#,
        r#"<|python_tag|>{"type": "function", "name": "go", "parameters": {"to": "mill", "by": 1}}"#,
        r#"<|python_tag|>{"name":"go","parameters":{"to":"mill","by":1}}"#,
        "{\n    \"name\": \"go\",\n    \"parameters\": {\"to\": \"mill\", \"by\": 1}\n}",
    ] {
        for (choice, text) in [(ToolChoice::Required, ""), (ToolChoice::Auto, ""), (ToolChoice::Auto, "So be it. ")] {
            let reply = model.write(&format!("{text}{spelled}"), &to_somewhere(choice)).unwrap();
            assert_eq!((&reply.text[..], arguments_of(&reply)), (text, vec![json!({"to": "mill", "by": 1})]));
        }
    }
    for prose in [
        r#"Here is the record: {"name": "Alice", "age": 30}. Anything else?"#,
        r#"{"name": "go", "players": 2} is a game, as is {"name": "gon", "parameters": {}}"#,
        r#"It begins {"name": "go"#,
    ] {
        let reply = model.write(prose, &to_somewhere(ToolChoice::Auto)).unwrap();
        assert_eq!((&reply.text[..], reply.tool_calls.len()), (prose, 0));
    }
}

#[test]
fn a_stop_string_ends_held_text_but_not_a_call() {
    let model = Model::new(LLAMA);
    let request = Request { stop: vec!["name".into()], ..to_somewhere(ToolChoice::Auto) };
    let reply = model.write(r#"{"name": "go", "parameters": {"to": "name"}}"#, &request).unwrap();
    assert_eq!(arguments_of(&reply), [json!({"to": "name"})]);

    let mut script = model.script.lock().unwrap();
    script.wanted = r#"See {"name": "Alice"} now"#.into();
    script.reply.clear();
    drop(script);
    let reply = model.host.run(&request);
    assert_eq!((reply.finish, &reply.text[..]), (Finish::StopString, "See {\""));
}

#[test]
fn a_name_that_holds_its_familys_sign_is_quoted() {
    let request = offering(&object(json!({"a:b=c": {"type": "integer"}}), &["a:b=c"]), ToolChoice::Required);
    for (template, spelled) in [
        (BARE_KEYS, r#"<|tool_call>call:go{"a:b=c":1}<tool_call|>"#),
        (PYTHON, r#"<|tool_call_start|>[go("a:b=c"=1)]<|tool_call_end|>"#),
    ] {
        assert_eq!(arguments_of(&Model::new(template).write(spelled, &request).unwrap()), [json!({"a:b=c": 1})]);
    }
}

#[test]
fn a_tool_that_no_arguments_fit_leaves_the_others_usable() {
    let request = offering(&object(json!({"to": {"enum": []}}), &["to"]), ToolChoice::Required);
    let spelled = "<tool_call>\n{\"name\": \"gone\", \"arguments\": {}}\n</tool_call>";
    assert_eq!(Model::new(HERMES).write(spelled, &request).unwrap().tool_calls[0].name, "gone");
}
