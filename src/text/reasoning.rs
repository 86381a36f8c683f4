//! Parts a chat reply into the reasoning that it may start with, and the answer.

use super::channels::{Channels, Place};
use super::progress::Stage;
use super::{ReasoningProgress, ReplyText, Text, Vocabulary};

/// How a model writes its reasoning: `open`, `label`, the reasoning itself, `close`, `separator`.
struct Spelling {
    open: &'static str,
    close: &'static str,
    label: &'static str,
    separator: &'static str,
}

const SPELLINGS: [Spelling; 3] = [
    Spelling { open: "<think>", close: "</think>", label: "", separator: "\n\n" },
    Spelling { open: "<|channel>", close: "<channel|>", label: "thought\n", separator: "" },
    Spelling { open: "[THINK]", close: "[/THINK]", label: "", separator: "" },
];
/// The opening token, its label and some white space fit in this many.
const OPENING_TOKENS: usize = 12;

#[derive(Clone, Copy)]
pub struct Markers {
    open: u32,
    close: u32,
    label: &'static str,
    separator: &'static str,
}

impl Markers {
    pub fn find(vocabulary: &Vocabulary) -> Option<Self> {
        let markers = |Spelling { open, close, label, separator }| {
            Some(Self { open: vocabulary.id(open)?, close: vocabulary.id(close)?, label, separator })
        };
        SPELLINGS.into_iter().find_map(markers)
    }

    /// If the prompt ends by opening the reasoning: the part of the label that is still to come.
    fn opened_by(self, text: &Text, prompt: &[u32]) -> Option<&'static str> {
        let after = prompt.iter().rev().take(OPENING_TOKENS).position(|&token| token == self.open)?;
        let written = text.decode(&prompt[prompt.len() - after..], true);
        let is_whole = written.strip_prefix(self.label).is_some_and(|rest| rest.trim().is_empty());
        if is_whole { Some("") } else { self.label.strip_prefix(&written) }
    }
}

/// The tokens around the reasoning that a reply may start with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Reasoning {
    /// `None` if the prompt has opened it.
    pub open: Option<u32>,
    pub close: u32,
    /// Between the reasoning and a constrained answer.
    pub separator: &'static str,
}

impl Text {
    pub(crate) fn marks_reasoning(&self, token: u32) -> bool {
        self.markers.is_some_and(|markers| token == markers.open || token == markers.close)
            || self.channels.is_some_and(|channels| channels.is_structure(token))
    }

    /// The tokens that open and close reasoning, if the model has them.
    pub(crate) fn reasoning_markers(&self) -> Option<[u32; 2]> {
        let markers = self.markers.map(|markers| [markers.open, markers.close]);
        markers.filter(|markers| markers.iter().all(|&token| self.tokenizer.model_has(token)))
    }

    /// What follows the opening token before the reasoning itself. It is often empty.
    pub(crate) fn reasoning_label(&self) -> &'static str {
        self.markers.map_or("", |markers| markers.label)
    }

    /// What must follow a chat's prompt for the next words to be the answer: the end of any reasoning that it opens.
    pub(super) fn way_to_answer(&self, prompt: &[u32]) -> String {
        match (self.channels, self.markers) {
            (Some(channels), _) => channels.after_prompt(self, prompt).way_to_answer(),
            (None, Some(markers)) => markers.opened_by(self, prompt).map_or(String::new(), |label| {
                [label, self.vocabulary().spelling(markers.close), markers.separator].concat()
            }),
            (None, None) => String::new(),
        }
    }

    /// `None` if the model has no reasoning, or the chat's prompt ends by closing it.
    pub(crate) fn reasoning_after(&self, prompt: &[u32]) -> Option<Reasoning> {
        if let Some(channels) = self.channels {
            return channels.reasoning_after(self, prompt);
        }
        let markers = self.markers.filter(|markers| self.tokenizer.model_has(markers.open.max(markers.close)))?;
        let is_blank = |token: u32| !self.marks_reasoning(token) && self.token_bytes(token).trim_ascii().is_empty();
        let is_closed =
            prompt.iter().rev().take(OPENING_TOKENS).find(|&&token| !is_blank(token)) == Some(&markers.close);
        let open = markers.opened_by(self, prompt).is_none().then_some(markers.open);
        (!is_closed).then_some(Reasoning { open, close: markers.close, separator: markers.separator })
    }
}

#[derive(Clone, Copy)]
enum Phase {
    /// Nothing but white space has come, so the reasoning may yet open.
    Undecided(Markers),
    Reasoning(Markers),
    AnswerAfterReasoning,
    Answer,
    InChannels(Channels, Place),
}

/// Both parts of one reply as its tokens arrive. Each only grows, and unless it is verbatim has no white space next
/// to a marker.
pub struct ReplyParts {
    phase: Phase,
    label: &'static str,
    reasoning: ReplyText,
    answer: ReplyText,
    is_verbatim: bool,
}

impl ReplyParts {
    /// Stop strings end only the answer. The continuation of raw text, which has no `chat_prompt`, is all answer.
    pub fn new(text: &Text, chat_prompt: Option<&[u32]>, stops: Vec<String>, expected_tokens: usize) -> Self {
        let (phase, label) = match (chat_prompt, text.channels, text.markers) {
            (None, _, _) | (_, None, None) => (Phase::Answer, ""),
            (Some(prompt), Some(channels), _) => (Phase::InChannels(channels, channels.after_prompt(text, prompt)), ""),
            (Some(prompt), None, Some(markers)) => match markers.opened_by(text, prompt) {
                Some(label) => (Phase::Reasoning(markers), label),
                None => (Phase::Undecided(markers), markers.label),
            },
        };
        let expected_reasoning = if matches!(phase, Phase::Answer) { 0 } else { expected_tokens };
        let reasoning = ReplyText::new(Vec::new(), expected_reasoning, false);
        Self {
            phase,
            label,
            reasoning,
            answer: ReplyText::new(stops, expected_tokens, chat_prompt.is_some()),
            is_verbatim: false,
        }
    }

    /// For an answer that a grammar has spelled out: any space that it starts with is its own.
    pub fn verbatim(mut self) -> Self {
        self.answer.is_at_start = false;
        self.is_verbatim = true;
        self
    }

    /// For following the reasoning from here on.
    pub fn progress(&self) -> ReasoningProgress {
        ReasoningProgress::new(match self.phase {
            Phase::Undecided(_) => Stage::Undecided,
            Phase::Reasoning(_) => Stage::Reasoning,
            Phase::AnswerAfterReasoning | Phase::Answer => Stage::Answer,
            Phase::InChannels(channels, place) => Stage::InChannels(channels, place),
        })
    }

    /// Whether this token would be where calls are written, if it came next: in the answer, or in messages of their own.
    pub fn may_be_call(&self, token: u32) -> bool {
        match self.phase {
            Phase::Undecided(markers) => token != markers.open,
            Phase::Reasoning(_) => false,
            Phase::AnswerAfterReasoning | Phase::Answer => true,
            Phase::InChannels(_, place) => matches!(place, Place::Header { .. } | Place::Arguments),
        }
    }

    /// True once a stop string has matched.
    pub fn push(&mut self, text: &Text, token: u32) -> bool {
        let is_blank = text.tokenizer.bytes(token, false).iter().all(u8::is_ascii_whitespace);
        match self.phase {
            Phase::InChannels(channels, place) => {
                self.phase = Phase::InChannels(channels, channels.after(text, place, token));
                match place {
                    _ if channels.is_structure(token) => {}
                    Place::Reasoning => _ = self.reasoning.push(text, token),
                    Place::Answer => return self.answer.push(text, token),
                    Place::Header { .. } | Place::Arguments => {}
                }
            }
            Phase::Undecided(markers) if token == markers.open => {
                self.answer.clear();
                self.phase = Phase::Reasoning(markers);
            }
            Phase::Reasoning(markers) if token == markers.close => {
                self.reasoning.finish();
                if self.is_verbatim {
                    self.phase = Phase::Answer;
                    self.answer.bytes_to_skip = markers.separator.len();
                } else {
                    self.phase = Phase::AnswerAfterReasoning;
                    self.answer.bytes_to_skip = 0;
                }
            }
            Phase::Reasoning(_) => _ = self.reasoning.push(text, token),
            // The blank line after the reasoning must not match a stop string.
            Phase::AnswerAfterReasoning if is_blank && self.answer.is_empty() => {}
            Phase::Undecided(_) | Phase::AnswerAfterReasoning | Phase::Answer => {
                if !is_blank && matches!(self.phase, Phase::Undecided(_)) {
                    self.phase = Phase::Answer;
                }
                return self.answer.push(text, token);
            }
        }
        false
    }

    /// For the token within which the answer's text ends: only its first bytes are text.
    pub fn push_start_of(&mut self, text: &Text, token: u32, bytes: usize) {
        self.answer.push_start_of(text, token, bytes);
    }

    /// Releases held text.
    pub fn finish(&mut self) {
        self.reasoning.finish();
        self.answer.finish();
        if matches!(self.phase, Phase::Undecided(_)) {
            self.phase = Phase::Answer;
        }
    }

    pub fn reasoning(&self) -> &str {
        let settled = self.reasoning.settled();
        if self.label.starts_with(settled) { "" } else { settled.strip_prefix(self.label).unwrap_or(settled).trim() }
    }

    pub fn answer(&self) -> &str {
        match self.phase {
            Phase::Undecided(_) | Phase::Reasoning(_) => "",
            Phase::AnswerAfterReasoning => self.answer.settled().trim_start(),
            Phase::Answer | Phase::InChannels(..) => self.answer.settled(),
        }
    }
}
