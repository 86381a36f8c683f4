//! gpt-oss's replies, which are several messages. Each has a header, whose channel says what its body is:
//!
//! ```text
//! <|channel|>analysis<|message|>REASONING<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
//! <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
//! ```
//! The prompt ends with the first `<|start|>assistant`. A recipient may also come before `<|channel|>`.

use super::{Reasoning, Text, Tokenizer};
use crate::lark::Lark;

pub const CHANNEL: &str = "<|channel|>";
pub const MESSAGE: &str = "<|message|>";
const ANALYSIS: &str = "analysis";
/// These two end a reply. `<|end|>` ends only a message.
const LAST_TOKENS: [&str; 2] = ["<|return|>", "<|call|>"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Channels {
    start: u32,
    channel: u32,
    constrain: u32,
    message: u32,
    pub end: u32,
    last: [u32; 2],
    /// The first token of the reasoning channel's name.
    pub analysis: u32,
}

/// Where in a reply its next token will be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Header {
        name: ChannelName,
        has_recipient: bool,
    },
    Reasoning,
    /// The `final` channel, or commentary that is not addressed to a tool.
    Answer,
    Arguments,
}

impl Place {
    /// As [`Text::way_to_answer`].
    pub(super) fn way_to_answer(self) -> String {
        match self {
            Self::Header { .. } => format!("{CHANNEL}final{MESSAGE}"),
            Self::Reasoning | Self::Arguments => format!("<|end|><|start|>assistant{CHANNEL}final{MESSAGE}"),
            Self::Answer => String::new(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChannelName {
    NotYet,
    ComesNext,
    Analysis,
    Other,
}

const NEW_HEADER: Place = Place::Header { name: ChannelName::NotYet, has_recipient: false };

impl Channels {
    pub fn find(tokenizer: &Tokenizer) -> Option<Self> {
        let id = |spelling| tokenizer.vocabulary().id(spelling).filter(|&token| tokenizer.model_has(token));
        Some(Self {
            start: id("<|start|>")?,
            channel: id(CHANNEL)?,
            constrain: id("<|constrain|>")?,
            message: id(MESSAGE)?,
            end: id("<|end|>")?,
            last: [id(LAST_TOKENS[0])?, id(LAST_TOKENS[1])?],
            analysis: *tokenizer.encode_within(ANALYSIS).ok()?.first()?,
        })
    }

    /// Some of the model's files leave out `<|call|>`, and in other families `<|end|>` ends a reply.
    pub fn correct_end_tokens(self, end_tokens: &mut Vec<u32>) {
        end_tokens.retain(|&token| token != self.end);
        end_tokens.extend(self.last);
    }

    pub fn is_structure(self, token: u32) -> bool {
        [self.start, self.channel, self.constrain, self.message, self.end].contains(&token)
    }

    pub fn after(self, text: &Text, place: Place, token: u32) -> Place {
        if token == self.start || token == self.end {
            return NEW_HEADER;
        }
        let Place::Header { name, has_recipient } = place else {
            // A model sometimes goes on to another channel without ending its message.
            return if token == self.channel { self.after(text, NEW_HEADER, token) } else { place };
        };
        if token == self.message {
            return match name {
                _ if has_recipient => Place::Arguments,
                ChannelName::Analysis => Place::Reasoning,
                ChannelName::NotYet | ChannelName::ComesNext | ChannelName::Other => Place::Answer,
            };
        }
        let bytes = text.token_bytes(token).trim_ascii_start();
        let name = match (name, bytes.first()) {
            _ if token == self.channel => ChannelName::ComesNext,
            // The three channels' names start with different letters.
            (ChannelName::ComesNext, Some(b'a')) => ChannelName::Analysis,
            (ChannelName::ComesNext, Some(_)) => ChannelName::Other,
            _ => name,
        };
        Place::Header { name, has_recipient: has_recipient || bytes.contains(&b'=') }
    }

    /// Under a template that writes no headers, the whole reply is the answer.
    pub fn after_prompt(self, text: &Text, prompt: &[u32]) -> Place {
        let Some(start) = prompt.iter().rposition(|&token| token == self.start) else { return Place::Answer };
        prompt[start..].iter().fold(NEW_HEADER, |place, &token| self.after(text, place, token))
    }

    /// As [`Text::reasoning_after`].
    pub(super) fn reasoning_after(self, text: &Text, prompt: &[u32]) -> Option<Reasoning> {
        let open = match self.after_prompt(text, prompt) {
            Place::Header { .. } => Some(self.channel),
            Place::Reasoning => None,
            Place::Answer | Place::Arguments => return None,
        };
        Some(Reasoning { open, close: self.end, separator: "" })
    }

    /// The grammar of a whole reply. `answer` is what its answer must be, and `None` if it must be a call. `call`
    /// is from [`Channels::call`]. Without `reasoning`, the prompt has begun the answer.
    pub fn reply(self, reasoning: Option<Reasoning>, answer: Option<Answer>, call: Option<&str>) -> String {
        let any_text = format!("{}?", Lark::TEXT);
        let next = self.next_message();
        let mut options = Vec::new();
        let begun = |channel| if reasoning.is_some() { self.header(channel) } else { String::new() };
        match answer {
            Some(Answer::Rule(rule)) => options.push(format!("{} {rule}", begun("final"))),
            Some(Answer::AnyText) => {
                options.push(format!("{} {any_text}", begun("final")));
                options.extend(call.map(|call| format!("{} {any_text} {next} {call}", begun("commentary"))));
            }
            None => {}
        }
        options.extend(call.map(|call| if reasoning.is_some() { call.to_owned() } else { format!("{next} {call}") }));
        let thought = match reasoning {
            Some(Reasoning { open: Some(_), .. }) => format!("({} {any_text} {next})?", self.header(ANALYSIS)),
            Some(Reasoning { open: None, .. }) => format!("{any_text} {next}"),
            None => String::new(),
        };
        format!("{thought} ({})", options.join(" | "))
    }

    /// The grammar of a call from its header on: as the model writes it, or as its template does.
    pub fn call(self, name: &str, arguments: &str) -> String {
        let [channel, constrain, message] = [self.channel, self.constrain, self.message].map(Lark::token);
        let recipient_last = format!("{channel} {}", Lark::literal(&format!("commentary to=functions.{name} ")));
        let recipient_first = format!("{} {channel} \"commentary \"", Lark::literal(&format!(" to=functions.{name}")));
        format!("({recipient_last} | {recipient_first}) {constrain}? \"json\" {message} {arguments}")
    }

    fn header(self, channel: &str) -> String {
        format!("{} {} {}", Lark::token(self.channel), Lark::literal(channel), Lark::token(self.message))
    }

    fn next_message(self) -> String {
        format!("{} {} \"assistant\"", Lark::token(self.end), Lark::token(self.start))
    }
}

/// What a grammar lets an answer be.
#[derive(Clone, Copy)]
pub enum Answer<'a> {
    AnyText,
    Rule(&'a str),
}
