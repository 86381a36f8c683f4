//! How far a reply's reasoning has come. It follows tokens alone, so it can run ahead of the text, into a draft.

use super::Text;
use super::channels::{ChannelName, Channels, Place};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Nothing but white space has come, so the reasoning may yet open.
    Undecided,
    Reasoning,
    Answer,
    /// For a model whose reply is several messages.
    InChannels(Channels, Place),
}

impl Stage {
    fn is_reasoning(self) -> bool {
        matches!(self, Self::Reasoning | Self::InChannels(_, Place::Reasoning))
    }
}

#[derive(Clone, Copy)]
pub struct ReasoningProgress {
    stage: Stage,
    /// The tokens between the markers; `None` if no reasoning has opened.
    tokens: Option<usize>,
}

impl ReasoningProgress {
    pub(super) fn new(stage: Stage) -> Self {
        Self { stage, tokens: stage.is_reasoning().then_some(0) }
    }

    /// Whether this token would open or close the reasoning, or be part of a message's header, if it came next.
    pub fn is_marker(self, text: &Text, token: u32) -> bool {
        match self.stage {
            Stage::Undecided => text.reasoning_markers().is_some_and(|[open, _]| token == open),
            Stage::Reasoning => self.closing_token(text) == Some(token),
            Stage::Answer => false,
            Stage::InChannels(channels, place) => matches!(place, Place::Header { .. }) || channels.is_structure(token),
        }
    }

    pub fn closing_token(self, text: &Text) -> Option<u32> {
        text.channels.map(|channels| channels.end).or(text.reasoning_markers().map(|[_, close]| close))
    }

    /// Gives `ban` the tokens that may not come next once the reasoning has reached its limit and closed.
    pub fn forbid_more_reasoning(self, text: &Text, ban: impl FnOnce(&[u32])) {
        match (self.stage, text.reasoning_markers()) {
            // A model whose reasoning was cut short tends to close it once more.
            (Stage::Answer, Some(markers)) => ban(&markers),
            (Stage::InChannels(channels, Place::Header { name: ChannelName::ComesNext, .. }), _) => {
                ban(&[channels.analysis]);
            }
            _ => {}
        }
    }

    pub fn after(self, text: &Text, token: u32) -> Self {
        match self.stage {
            Stage::InChannels(channels, place) => {
                let next = channels.after(text, place, token);
                let counted = self.tokens.unwrap_or(0) + usize::from(place == Place::Reasoning);
                let tokens = if next == Place::Reasoning { Some(counted) } else { self.tokens };
                Self { stage: Stage::InChannels(channels, next), tokens }
            }
            Stage::Undecided if self.is_marker(text, token) => Self::new(Stage::Reasoning),
            Stage::Undecided if text.token_bytes(token).trim_ascii().is_empty() => self,
            Stage::Reasoning if !self.is_marker(text, token) => {
                Self { tokens: self.tokens.map(|tokens| tokens + 1), ..self }
            }
            Stage::Undecided | Stage::Reasoning | Stage::Answer => Self { stage: Stage::Answer, ..self },
        }
    }

    pub fn after_all(self, text: &Text, tokens: &[u32]) -> Self {
        tokens.iter().fold(self, |progress, &token| progress.after(text, token))
    }

    pub fn is_answering(self) -> bool {
        matches!(self.stage, Stage::Answer | Stage::InChannels(_, Place::Answer))
    }

    /// Whether the reasoning, open or closed, has as many tokens as it may have.
    pub fn has_reached(self, limit: Option<usize>) -> bool {
        self.tokens.zip(limit).is_some_and(|(tokens, limit)| tokens >= limit)
    }

    pub fn must_close(self, limit: Option<usize>) -> bool {
        self.has_reached(limit) && self.stage.is_reasoning()
    }
}
