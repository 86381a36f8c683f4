//! How far a reply's reasoning has come. It follows tokens alone, so it can run ahead of the text, into a draft.

use super::Text;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// Nothing but white space has come, so the reasoning may yet open.
    Undecided,
    Reasoning,
    Answer,
}

#[derive(Clone, Copy)]
pub struct ReasoningProgress {
    stage: Stage,
    /// The tokens between the markers; `None` if no reasoning has opened.
    tokens: Option<usize>,
}

impl ReasoningProgress {
    pub(super) fn new(stage: Stage) -> Self {
        Self { stage, tokens: (stage == Stage::Reasoning).then_some(0) }
    }

    /// Whether this token would open or close the reasoning, if it came next.
    pub fn is_marker(self, text: &Text, token: u32) -> bool {
        text.reasoning_markers().is_some_and(|[open, close]| match self.stage {
            Stage::Undecided => token == open,
            Stage::Reasoning => token == close,
            Stage::Answer => false,
        })
    }

    pub fn after(self, text: &Text, token: u32) -> Self {
        match self.stage {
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
        self.stage == Stage::Answer
    }

    /// Whether the reasoning, open or closed, has as many tokens as it may have.
    pub fn has_reached(self, limit: Option<usize>) -> bool {
        self.tokens.zip(limit).is_some_and(|(tokens, limit)| tokens >= limit)
    }

    pub fn must_close(self, limit: Option<usize>) -> bool {
        self.has_reached(limit) && !self.is_answering()
    }
}
