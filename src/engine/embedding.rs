//! A prompt as one vector: its final normalized hidden states, pooled. A reranker's scores are made from such vectors.

use std::ops::Range;

use super::request::{Prompt, Request};
use crate::Result;
use crate::error::{ensure, within};
use crate::model::{Embedding, ModelKind, Pooling};
use crate::text::MAX_TEXT_BYTES;

pub const MAX_DOCUMENTS: usize = 1024;

impl Request {
    /// Refuses what this kind of model cannot do, and options that mean nothing for an embedding or a reranking.
    pub(super) fn check_task(&self, kind: ModelKind) -> Result<()> {
        let reranks = !self.documents.is_empty();
        let embeds = self.embedding.is_some();
        ensure!(
            kind != ModelKind::Reranker || (reranks && !embeds),
            Unsupported,
            "this model is a reranker: it cannot generate text or give embeddings; send it a query and documents"
        );
        ensure!(
            kind == ModelKind::Reranker || !reranks,
            Unsupported,
            "this model is not a reranker, so it cannot score documents"
        );
        ensure!(
            kind != ModelKind::Encoder || embeds,
            Unsupported,
            "this model is an encoder: it cannot generate text; ask it for an embedding"
        );
        ensure!(
            kind != ModelKind::Decoder || self.embedding.is_none_or(|embedding| embedding.pooling != Pooling::First),
            InvalidArgument,
            "the first token of a decoder sees no other, so it cannot be pooled; use the mean or the last"
        );
        ensure!(
            kind == ModelKind::Decoder || !self.pin,
            InvalidArgument,
            "this model keeps no KV, so none can be pinned"
        );
        let is_chat = matches!(self.prompt, Prompt::Chat(_) | Prompt::ChatJson(_));
        let can_truncate = reranks || (embeds && !is_chat);
        ensure!(can_truncate || !self.truncate, InvalidArgument, "truncate is for documents, and for text to embed");
        if reranks { self.check_documents() } else { Ok(()) }
    }

    fn check_documents(&self) -> Result<()> {
        within("the number of documents", self.documents.len(), 1, MAX_DOCUMENTS)?;
        within("the bytes of all documents", self.documents.iter().map(String::len).sum(), 0, MAX_TEXT_BYTES)?;
        ensure!(matches!(self.prompt, Prompt::Text(_)), InvalidArgument, "documents need raw text as their query");
        let shapes_a_reply = self.n > 1 || self.constraint.is_some() || self.prompt_logprobs;
        ensure!(
            !shapes_a_reply && self.session.is_none() && self.continuations.is_empty(),
            InvalidArgument,
            "documents cannot have n, a constraint, prompt_logprobs, a session or continuations"
        );
        Ok(())
    }
}

impl Embedding {
    /// Those of a chunk's output rows that are summed.
    pub(super) fn pooled_rows(self, rows: Range<usize>) -> Range<usize> {
        match self.pooling {
            Pooling::Mean => rows,
            Pooling::First => rows.start..rows.start + 1,
            Pooling::Last => rows.end - 1..rows.end,
        }
    }

    /// Turns the sum of the pooled states of a prompt into its embedding.
    pub(super) fn finish(self, sum: &mut [f32], pooled_tokens: usize) {
        let divisor = match self.pooling {
            _ if self.normalize => sum.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>().sqrt().max(1e-12),
            Pooling::Mean => pooled_tokens as f64,
            Pooling::First | Pooling::Last => 1.0,
        };
        for x in sum.iter_mut() {
            *x = (f64::from(*x) / divisor) as f32;
        }
    }
}

pub(super) fn check_finite(sum: &[f32]) -> Result<()> {
    let is_finite = sum.iter().all(|x| x.is_finite());
    ensure!(is_finite, BadFile, "the model's hidden state is not finite; its weights may be damaged");
    Ok(())
}
