//! Reasoning is kept apart from the answer, whoever opens it.

use engine::text::{ReplyParts, Text};
use engine::{Prompt, Request};
use serde_json::json;
use testkit::host::{Host, chat};

use crate::support::{Folder, WITH_SPECIAL};

fn with_markers(markers: [&str; 2], special: bool) -> Folder {
    let folder = Folder::new("llama");
    testkit::tiny::add_markers(folder.0.path(), markers, special);
    folder
}

/// Also checks that neither part ever takes back what it has shown.
fn parts(text: &Text, chat_prompt: Option<&str>, reply: &str, stop: &str) -> [String; 2] {
    let prompt = chat_prompt.map(|prompt| text.encode(prompt, WITH_SPECIAL).unwrap());
    let mut parts = ReplyParts::new(text, prompt.as_deref(), vec![stop.into()], 8);
    let mut shown = [String::new(), String::new()];
    for token in text.encode(reply, WITH_SPECIAL).unwrap().into_iter().map(Some).chain([None]) {
        match token {
            Some(token) => _ = parts.push(text, token),
            None => parts.finish(),
        }
        assert!(parts.reasoning().starts_with(&shown[0]) && parts.answer().starts_with(&shown[1]), "{reply:?}");
        shown = [parts.reasoning(), parts.answer()].map(str::to_owned);
    }
    shown
}

#[test]
fn think_tags_part_a_chat_reply() {
    let text = with_markers(["<think>", "</think>"], false).text();
    for (prompt, reply, expected) in [
        ("assistant\n", "\n<think>\n안녕\n\nhm 🙂\n</think>\n\nYes.\n\nNo", ["안녕\n\nhm 🙂", "Yes."]),
        ("assistant\n<think>\n", "hm\n</think>\n\n Yes", ["hm", "Yes"]),
        ("assistant\n<think>\n\n</think>\n\n", " Yes", ["", " Yes"]),
        ("<think><|im_end|>\n", "Yes <think>a</think>", ["", "Yes <think>a</think>"]),
        ("assistant\n", "<think>cut sh", ["cut sh", ""]),
        ("assistant\n", " ", ["", " "]),
    ] {
        assert_eq!(parts(&text, Some(prompt), reply, "\n\n"), expected, "{reply:?}");
    }
    assert_eq!(parts(&text, None, "<think>a</think>b", ""), ["", "<think>a</think>b"]);
}

#[test]
fn a_thought_channel_parts_a_chat_reply_and_loses_its_label() {
    let text = with_markers(["<|channel>", "<channel|>"], true).text();
    for (prompt, reply, expected) in [
        ("model\n", "<|channel>thought\nthought of it\n<channel|>Yes", ["thought of it", "Yes"]),
        ("model\n<|channel>thought\n", "thought\n<channel|>Yes", ["thought", "Yes"]),
        ("model\n<|channel>thought\n<channel|>", "Yes", ["", "Yes"]),
        ("model\n", "<|channel>thought\n<channel|>Yes", ["", "Yes"]),
    ] {
        assert_eq!(parts(&text, Some(prompt), reply, ""), expected, "{reply:?}");
    }
}

#[test]
fn a_hosts_template_can_open_reasoning_which_streams_and_is_stored_apart() {
    let folder = with_markers(["<think>", "</think>"], false);
    let host = Host::new("llama", |options| {
        options.model = folder.0.path().into();
        options.chat_template = Some("\u{feff}{{ bos_token }}{{ messages[-1].content }}<think>".into());
    });
    let session = host.create_session();
    let request = Request { stream: true, stream_reasoning: true, ..chat(&[("user", "Hello")], 6) };
    let done = host.run(&Request { session: Some(session), ..request.clone() });
    assert_eq!(host.detokenize(&done.prompt_tokens, true).unwrap(), "<|im_start|>Hello<think>");
    assert_eq!((&*done.reasoning, &*done.text), (host.detokenize(&done.tokens, false).unwrap().trim(), ""));
    let pieces: Vec<_> = std::iter::from_fn(|| host.poll_text()).collect();
    assert!(pieces.len() > 1 && pieces.iter().all(|piece| piece.is_reasoning));
    assert_eq!(pieces.into_iter().map(|piece| piece.text).collect::<String>(), done.reasoning);
    let stored = json!({"role": "assistant", "content": "", "reasoning_content": done.reasoning});
    assert_eq!(host.session_info(session).unwrap().messages[1], stored);

    host.run(&Request { stream_reasoning: false, ..request.clone() });
    assert_eq!(host.poll_text(), None);
    let raw = host.run(&Request { prompt: Prompt::Tokens(done.prompt_tokens), ..request });
    assert_eq!((raw.text.trim(), &*raw.reasoning), (&*done.reasoning, ""));
}
