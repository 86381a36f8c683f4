//! Fits texts that are only read into the context: one to embed, or a query with each of its documents.

use crate::Result;
use crate::engine::Shared;
use crate::engine::request::Request;
use crate::engine::task::{Pair, Task};
use crate::error::ensure;
use crate::headroom::claim;
use crate::text::Encode;

impl Shared {
    /// Drops tokens from the end, but keeps any closing tokens there, as the model was trained with them.
    pub(super) fn truncate(&self, tokens: &mut Vec<u32>) {
        let context = self.sizes.context_tokens;
        let closing = self.text.closing_tokens();
        let kept_end = if tokens.ends_with(closing) { closing.len().min(context - 1) } else { 0 };
        if tokens.len() > context {
            tokens.drain(context - kept_end..tokens.len() - kept_end);
        }
    }

    /// `prompt` is the start tokens and the query.
    pub(super) fn rerank_task(&self, prompt: &[u32], request: &Request) -> Result<Task> {
        let context = self.sizes.context_tokens;
        let (start, query) = prompt.split_at(self.text.start_tokens().len());
        let rules = self.text.pair_rules();
        let closing = self.text.closing_tokens();
        let added = start.len() + rules.separators.len() + closing.len();
        let room = context.saturating_sub(added);
        let _room = claim(request.documents.len() * prompt.len().min(context) * size_of::<u32>(), "the documents")?;

        let mut pairs = Vec::with_capacity(request.documents.len());
        for (index, document) in request.documents.iter().enumerate() {
            let document = self.text.encode(document, Encode::default())?;
            let length = added + query.len() + document.len();
            ensure!(
                length <= context || (request.truncate && room > 0),
                InvalidArgument,
                "document {index} is too long: with the query it has {length} tokens, and the context has room for \
                 {context}; shorten it, or set truncate"
            );
            let query_len = kept_of_query(query.len(), document.len(), room);
            let document = &document[..document.len().min(room - query_len)];
            pairs.push(Pair {
                tokens: [start, &query[..query_len], &rules.separators, document, closing].concat(),
                second_segment: rules.has_segments.then_some(start.len() + query_len + rules.separators.len()),
            });
        }
        let classifier = self.classifier.clone().expect("only a reranker takes documents");
        Ok(Task::Rerank { pairs, classifier })
    }
}

/// The longer text is cut first, and then both alike, as transformers does. The longer keeps an odd token.
fn kept_of_query(query: usize, document: usize, room: usize) -> usize {
    let share = if query > document { room.div_ceil(2) } else { room / 2 };
    query.min(share.max(room.saturating_sub(document)))
}
