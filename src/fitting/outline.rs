//! A chat with a short label in place of each text and of each call's arguments. What a template makes of it shows
//! whether it would lose any of the chat, whatever the chat's words are.

use serde_json::{Value, json};

use super::message::Message;
use crate::Result;
use crate::error::{ensure, error};

/// Around a label's number. Templates trim, quote and change the case of text, and none of that changes a label.
const FENCE: &str = "@@";

pub struct Outline {
    pub messages: Vec<Message>,
    labels: Vec<Label>,
}

struct Label {
    /// The index of its message.
    message: usize,
    /// `the text` or `a call`.
    part: &'static str,
    /// Whether it is a system message that others come before.
    is_late_system: bool,
}

impl Outline {
    pub fn of(messages: &[Message]) -> Self {
        let mut outline = Self { messages: Vec::new(), labels: Vec::new() };
        let mut has_begun = false;
        for (index, message) in messages.iter().enumerate() {
            has_begun |= !message.role.is_system();
            let is_late_system = has_begun && message.role.is_system();
            let mut label = |part| {
                outline.labels.push(Label { message: index, part, is_late_system });
                format!("{FENCE}{}{FENCE}", outline.labels.len() - 1)
            };
            let text = if message.text.is_empty() { String::new() } else { label("the text") };
            let mut calls = message.calls.clone();
            for arguments in calls.iter_mut().map(|call| &mut call["function"]["arguments"]) {
                let label = Value::from(label("a call"));
                *arguments = if arguments.is_object() { json!({"label": label}) } else { label };
            }
            let fields = message.fields.clone();
            outline.messages.push(Message { text, calls, fields, ..Message::new(message.role, "") });
        }
        outline
    }

    /// Refuses a prompt that lacks a label, or has moved a late system message to the front. Returns whether the last
    /// label is also the last to be shown.
    pub fn check(&self, prompt: &str) -> Result<bool> {
        let mut places = vec![None; self.labels.len()];
        for (place, piece) in prompt.split(FENCE).enumerate() {
            if let Some(found) = piece.parse().ok().and_then(|number: usize| places.get_mut(number)) {
                *found = Some(place);
            }
        }
        let mut last_place = 0;
        for (Label { message, part, is_late_system }, &place) in self.labels.iter().zip(&places) {
            let place = place
                .ok_or_else(|| error!(InvalidArgument, "the chat template leaves out {part} of messages[{message}]"))?;
            ensure!(
                !is_late_system || place > last_place,
                InvalidArgument,
                "the chat template moves messages[{message}] before earlier ones"
            );
            last_place = place;
        }
        Ok(places.iter().flatten().all(|&place| place <= last_place))
    }
}
