//! gpt-oss's channels, as reasoning, an answer and calls. The spellings are those of its template and its replies.

use std::collections::BTreeSet;

use engine::text::{Encode, ReplyParts};
use engine::{Completion, Constraint, Finish, Prompt, Request, Sampling, ToolChoice, Tools};
use serde_json::json;
use testkit::host::{Host, chat, folder};
use testkit::tiny;

const MARKERS: [&str; 7] =
    ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"];
const CHANNEL: u32 = 321;
const MESSAGE: u32 = 323;
const END: u32 = 324;
const CALL: u32 = 326;
const WITH_SPECIAL: Encode = Encode { add_start: false, parse_special: true };
const ANALYSIS: &str = "<|channel|>analysis<|message|>";
const NEXT: &str = "<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";
/// It shows a message's fields as they reach it, and begins the reasoning if `is_begun`.
const TEMPLATE: &str = "{# <|channel|> <|call|> functions. message.thinking #}\
    {% for tool in tools or [] %}{{ '// ' + tool.function.description }}{% endfor %}\
    {% for m in messages %}{{ m.thinking }}/{{ m.tool_calls[0].function.arguments if m.tool_calls else m.content }}|\
    {% endfor %}<|start|>assistant\
    {% if is_begun %}<|channel|>analysis<|message|>{% endif %}";

fn host() -> Host {
    Host::new("gpt-oss", |options| {
        tiny::add_markers(folder(options), MARKERS, true);
        options.chat_template = Some(TEMPLATE.into());
    })
}

fn calling(choice: ToolChoice) -> Request {
    let parameters = json!({"type": "object", "properties": {"to": {"const": "mill"}}, "required": ["to"]});
    let tools =
        ["go", "gone"].map(|name| json!({"type": "function", "function": {"name": name, "parameters": parameters}}));
    Request { tools: Some(Tools { json: json!(tools).to_string(), choice, parallel: true }), ..random_replies() }
}

/// Messages end after a few tokens.
fn random_replies() -> Request {
    Request {
        n: 64,
        sampling: Sampling::new(20.0, 0, 1.0, 0.0),
        logit_bias: vec![(END, 100.0), (CALL, 100.0)],
        logprobs: false,
        ..chat(&[("user", "Go.")], 600)
    }
}

fn replies(first: &Completion) -> impl Iterator<Item = &Completion> {
    [first].into_iter().chain(&first.others)
}

/// A reply's reasoning, and what follows that message up to the end token.
fn spelled_parts(host: &Host, reply: &Completion) -> (String, String) {
    assert_eq!(reply.finish, Finish::EndToken);
    let spelled = host.detokenize(&reply.tokens[..reply.tokens.len() - 1], true).unwrap();
    let (reasoning, rest) =
        spelled.strip_prefix(ANALYSIS).map_or(("", &spelled[..]), |rest| rest.split_once(NEXT).unwrap());
    (reasoning.trim().to_owned(), rest.to_owned())
}

#[test]
fn each_message_goes_to_the_part_that_its_header_names() {
    let folder = tempfile::tempdir().unwrap();
    tiny::write("gpt-oss", folder.path());
    tiny::add_markers(folder.path(), MARKERS, true);
    tiny::write_json(&folder.path().join("generation_config.json"), &json!({"eos_token_id": [END]}));
    let text = engine::model::load(folder.path(), None).unwrap().text;
    assert_eq!(text.end_tokens(), [tiny::END_TOKEN, 325, CALL]);

    let fresh = "<|start|>user<|message|>a=b<|end|><|start|>assistant";
    for (prompt, reply, expected) in [
        (fresh.into(), format!("{ANALYSIS}STOP, hm {NEXT}{FINAL}Yes.STOP no"), ["STOP, hm", "Yes."]),
        (fresh.into(), format!("{FINAL} Yes"), ["", " Yes"]),
        (fresh.into(), format!("{ANALYSIS}hm{FINAL}Yes"), ["hm", "Yes"]),
        (fresh.into(), format!("{ANALYSIS}hm{NEXT}<|channel|>fin"), ["hm", ""]),
        (
            fresh.into(),
            format!("<|channel|>commentary<|message|>Wait.{NEXT} to=functions.go<|channel|>commentary<|message|>{{}}"),
            ["", "Wait."],
        ),
        (fresh.into(), "<|channel|>analysis to=python code<|message|>1".into(), ["", ""]),
        (format!("{fresh}{ANALYSIS}"), format!("hm{NEXT}{FINAL}Yes"), ["hm", "Yes"]),
        (format!("{fresh}{FINAL}Well"), ", yes".into(), ["", ", yes"]),
        ("A template without headers".into(), "Yes".into(), ["", "Yes"]),
    ] {
        let prompt: String = prompt;
        let mut parts =
            ReplyParts::new(&text, Some(&text.encode(&prompt, WITH_SPECIAL).unwrap()), vec!["STOP".into()], 8);
        text.encode(&reply, WITH_SPECIAL).unwrap().into_iter().for_each(|token| _ = parts.push(&text, token));
        parts.finish();
        assert_eq!([parts.reasoning(), parts.answer()], expected, "{reply}");
    }
}

#[test]
fn a_required_call_has_either_order_of_its_header_and_comes_back_parsed() {
    let host = host();
    let mut headers = BTreeSet::new();
    let got = host.run(&Request { logit_bias: vec![(END, 100.0), (CHANNEL, 20.0)], ..calling(ToolChoice::Required) });
    for reply in replies(&got) {
        let (reasoning, rest) = spelled_parts(&host, reply);
        let [call] = &reply.tool_calls[..] else { panic!("{rest}") };
        assert_eq!((&reply.reasoning, &reply.text[..], &call.arguments[..]), (&reasoning, "", r#"{"to": "mill"}"#));
        let header = rest.strip_suffix(r#"json<|message|>{"to": "mill"}"#).unwrap();
        headers.insert(header.replace(&format!(".{}", call.name), ".NAME").replace("<|constrain|>", ""));
    }
    let expected = [" to=functions.NAME<|channel|>commentary ", "<|channel|>commentary to=functions.NAME "];
    assert_eq!(headers, expected.map(str::to_owned).into());
    assert!(replies(&got).any(|reply| !reply.reasoning.is_empty()));
}

#[test]
fn under_auto_a_reply_is_an_answer_or_a_call_and_only_its_text_is_streamed() {
    let host = host();
    let mut asked = Request { n: 128, stream: true, ..calling(ToolChoice::Auto) };
    asked.logit_bias.extend([(CHANNEL, 60.0), (MESSAGE, 60.0)]);
    let got = host.run(&asked);
    let mut streamed = vec![String::new(); 128];
    while let Some(piece) = host.poll_text() {
        streamed[piece.index] += &piece.text;
    }
    assert!(replies(&got).map(|reply| &reply.text).eq(&streamed));
    let mut kinds = BTreeSet::new();
    for reply in replies(&got) {
        let (reasoning, rest) = spelled_parts(&host, reply);
        let preamble =
            rest.strip_prefix("<|channel|>commentary<|message|>").map(|rest| rest.split_once(NEXT).unwrap().0);
        let answer = rest.strip_prefix(FINAL);
        assert_eq!((&reply.reasoning, &reply.text[..]), (&reasoning, answer.or(preamble).unwrap_or("")));
        assert_eq!(reply.tool_calls.len(), usize::from(answer.is_none()), "{rest}");
        kinds.insert((answer.is_some(), preamble.is_some()));
    }
    assert_eq!(kinds.len(), 3, "an answer, a call, and a call after text");
}

#[test]
fn a_constraint_holds_the_final_message_alone() {
    let host = host();
    let constraint = Some(Constraint::Choices(vec![" yes".into()]));
    let got = host.run(&Request { constraint: constraint.clone(), ..random_replies() });
    for reply in replies(&got) {
        assert_eq!(spelled_parts(&host, reply), (reply.reasoning.clone(), format!("{FINAL} yes")));
        assert_eq!(reply.text, " yes");
    }
    assert!(replies(&got).any(|reply| !reply.reasoning.is_empty()));
    let got = host.run(&Request { constraint, ..calling(ToolChoice::Auto) });
    let kinds: BTreeSet<_> = replies(&got).map(|reply| (&reply.text[..], reply.tool_calls.len())).collect();
    assert_eq!(kinds, [("", 1), (" yes", 0)].into());
}

#[test]
fn a_limit_ends_the_analysis_and_no_other_can_begin() {
    let host = host();
    let begun = json!({"messages": [{"role": "user", "content": "Go."}], "is_begun": true});
    let limited =
        Request { prompt: Prompt::ChatJson(begun.to_string()), max_reasoning_tokens: Some(3), ..chat(&[], 60) };
    let got = host.run(&Request {
        constraint: Some(Constraint::Choices(vec!["yes".into()])),
        logit_bias: vec![(host.tokenize("z", WITH_SPECIAL).unwrap()[0], 100.0)],
        ..limited.clone()
    });
    assert_eq!(host.detokenize(&got.tokens[..got.tokens.len() - 1], true).unwrap(), format!("zzz{NEXT}{FINAL}yes"));
    assert_eq!((&got.reasoning[..], &got.text[..]), ("zzz", "yes"));

    // This model likes nothing better than to name the channel again.
    let analysis = host.tokenize("analysis", WITH_SPECIAL).unwrap()[0];
    let sampling = Sampling::new(20.0, 0, 1.0, 0.0);
    let logit_bias = vec![(analysis, 100.0), (CHANNEL, 100.0)];
    let got = host.run(&Request {
        sampling,
        logit_bias,
        max_reasoning_tokens: Some(0),
        max_tokens: Some(200),
        ignore_eos: true,
        ..limited
    });
    let follows = |pair: [u32; 2]| got.tokens.windows(2).any(|tokens| tokens == pair);
    assert!(got.tokens[0] == END && follows([analysis, CHANNEL]) && !follows([CHANNEL, analysis]), "{:?}", got.tokens);
}

#[test]
fn a_chat_with_calls_takes_the_form_that_the_template_needs() {
    let host = host();
    let call = json!({"function": {"name": "go", "arguments": "{}"}});
    let asked = |calls| {
        let message = json!({"role": "assistant", "reasoning_content": "Hm.", "content": "Wait.", "tool_calls": calls});
        let prompt = Prompt::ChatJson(json!([message, {"role": "tool", "content": "<|end|>"}]).to_string());
        host.run(&Request { prompt, n: 1, max_tokens: Some(0), ..calling(ToolChoice::Auto) })
    };
    let prompt = asked(json!([call])).prompt_tokens;
    assert_eq!(host.detokenize(&prompt, true).unwrap(), "// // /Wait.|Hm./{}|/<|end|>|<|start|>assistant");
    assert!(!prompt.contains(&END));
    let prompt = host.detokenize(&asked(json!([call, call])).prompt_tokens, true).unwrap();
    assert_eq!(prompt, "// // /Wait.|Hm./{}|/<|end|>|/{}|<|start|>assistant");
}
