//! The text that sentence-transformers puts before each text to embed, and before a reranker's query.

use std::ops::Range;

use super::{Encode, Text};
use crate::Result;

/// Most models have an empty one.
#[derive(Default)]
pub(crate) struct DefaultPrompt {
    words: String,
    /// How many of a text's first tokens its embedding leaves out.
    pub unpooled_tokens: usize,
}

impl DefaultPrompt {
    pub fn pooled(words: String) -> Self {
        Self { words, unpooled_tokens: 0 }
    }

    /// Its tokens are counted as sentence-transformers counts them: as a whole text, less a control token at the end.
    /// The count is the same for every text, even one whose first word merges with the prompt's last token.
    pub fn unpooled(words: String, model: &Text) -> Result<Self> {
        let mut tokens = model.encode(&words, Encode { add_start: true, parse_special: true })?;
        tokens.extend(model.closing_tokens());
        let ends_with_control = tokens.last().is_some_and(|&token| model.tokenizer.is_control(token));
        Ok(Self { words, unpooled_tokens: tokens.len() - usize::from(ends_with_control) })
    }

    /// The prompt and `text`, tokenized as one. The prompt is the model's own, so it may spell control tokens.
    pub fn encode_with(&self, text: &str, options: Encode, model: &Text) -> Result<Vec<u32>> {
        if self.words.is_empty() {
            return model.encode(text, options);
        }
        let means_token = |token: u32, spelling: Range<usize>| {
            options.parse_special || spelling.end <= self.words.len() || !model.tokenizer.is_control(token)
        };
        model.tokenizer.encode(&[self.words.as_str(), text].concat(), options.add_start, means_token)
    }
}
