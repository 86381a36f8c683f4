//! What the engine keeps with each sequence of a request: what to ask of a pass for it, and what to make of the answer.

use std::ops::Range;
use std::sync::Arc;

use super::adapters::HeldAdapter;
use super::completion::Finish;
use super::embedding::check_finite;
use super::reply::ReplyState;
use super::task::{Prepared, Task};
use crate::backend::{Backend, Batch, Output, Pick};
use crate::error::error;
use crate::headroom::claim;
use crate::model::{Embedding, Pooling};
use crate::sample::{Adjuster, Choice, MAX_DRAFT_TOKENS, Speculation};
use crate::sched::{Chunk, Job};
use crate::text::Text;
use crate::{Error, Result};

/// The most tokens of a reply that room is set aside for.
const EXPECTED_TOKENS: usize = 4096;

/// What a sequence has produced so far. It takes no memory until the sequence first has a slot.
#[derive(Default)]
pub enum Produced {
    #[default]
    Nothing,
    Reply(Box<ReplyState>),
    /// The sum over the continuation's tokens so far.
    Score {
        logprob: f32,
    },
    /// The sum of the states pooled so far, and at the end the embedding.
    Embedding {
        settings: Embedding,
        sum: Vec<f32>,
    },
    /// What a reranker's embedding of a pair has become at its end.
    Relevance(f32),
}

pub struct SequenceData {
    pub request: Arc<Prepared>,
    /// It stays loaded for as long as the scheduler has the sequence, and so for any pass that the sequence is in.
    pub adapter: Option<HeldAdapter>,
    /// Whether its prompt is still to be pinned.
    pub wants_pin: bool,
    pub produced: Produced,
}

/// What a chunk's picks came to.
pub struct Taken {
    /// Where the rows end whose tokens were right; the rest were wrong guesses.
    pub right_end: usize,
    pub finish: Option<Finish>,
}

impl SequenceData {
    pub fn has_started(&self) -> bool {
        !matches!(self.produced, Produced::Nothing)
    }

    pub fn speculation(&self) -> Speculation {
        match &self.produced {
            Produced::Reply(reply) => reply.settings.speculation,
            Produced::Nothing | Produced::Score { .. } | Produced::Embedding { .. } | Produced::Relevance(_) => {
                Speculation::Off
            }
        }
    }

    pub fn reply(&mut self) -> Option<&mut ReplyState> {
        match &mut self.produced {
            Produced::Reply(reply) => Some(reply),
            Produced::Nothing | Produced::Score { .. } | Produced::Embedding { .. } | Produced::Relevance(_) => None,
        }
    }

    /// Takes the memory that the sequence needs while it runs.
    pub fn start(&mut self, index: usize, job: &mut Job, text: &Text, width: usize) -> Result<()> {
        self.produced = match &self.request.task {
            Task::Generate(generation) => {
                let expected_tokens = (job.max_len - job.prompt_len).min(EXPECTED_TOKENS);
                let _room = claim(ReplyState::bytes_needed(generation, job.prompt_len, expected_tokens), "the reply")?;
                job.tokens.reserve_exact(expected_tokens + MAX_DRAFT_TOKENS);
                job.draft.reserve_exact(MAX_DRAFT_TOKENS);
                let reply = ReplyState::new(generation.clone(), index, &job.tokens, text, expected_tokens);
                Produced::Reply(Box::new(reply))
            }
            Task::Score { .. } => Produced::Score { logprob: 0.0 },
            &Task::Embed(settings) => Produced::Embedding { settings, sum: vec![0.0; width] },
            Task::Rerank { .. } => {
                let settings = Embedding { pooling: Pooling::First, normalize: false };
                Produced::Embedding { settings, sum: vec![0.0; width] }
            }
        };
        Ok(())
    }

    /// Adds the first of a chunk's outputs at `positions`, which end with the batch's rows, or for an embedding all of
    /// them. Returns how many it added.
    pub fn push_outputs(
        &self,
        job: &Job,
        positions: Range<usize>,
        text: &Text,
        adjuster: &mut Adjuster,
        batch: &mut Batch,
    ) -> usize {
        let position = positions.start;
        let row = batch.inputs.len() - positions.len();
        let output = match (&self.produced, job.tokens.get(position + 1)) {
            (Produced::Nothing | Produced::Relevance(_), _) => {
                unreachable!("a planned sequence has started, and not ended")
            }
            (Produced::Embedding { settings, sum }, _) => {
                let first_pooled = row + self.request.unpooled_tokens.saturating_sub(position);
                batch.pooled_ranges.push(settings.pooled_rows(first_pooled..batch.inputs.len()));
                batch.pooled_before.extend(sum);
                return positions.len();
            }
            (Produced::Reply(reply), Some(&next)) => {
                Output { top_tokens: reply.settings.top_logprobs, ..Output::new(row, Choice::Given(next), true) }
            }
            (Produced::Score { .. }, Some(&next)) => Output::new(row, Choice::Given(next), true),
            // Nothing follows a continuation, so its last row only shows that it has been computed.
            (Produced::Score { .. }, None) => Output::new(row, Choice::Greedy, false),
            (Produced::Reply(reply), None) => reply.output(job, position, row, text, adjuster, batch),
        };
        batch.outputs.push(output);
        1
    }

    /// Takes the answers to a chunk's outputs, for as long as they bear out the draft. Of the outputs that pick a
    /// token, only the first `masked` had their grammar's mask.
    pub fn take_picks(&mut self, job: &mut Job, chunk: &Chunk, picks: &[Pick], masked: usize, text: &Text) -> Taken {
        let known = job.tokens.len();
        for (position, pick) in chunk.outputs.clone().zip(picks) {
            let finish = self.take_pick(job, position, pick, text);
            let goes_back = self.reply().is_some_and(|reply| reply.rewind_to.is_some());
            let has_strayed = |guess: usize| guess + 1 == masked || job.draft.get(guess) != pick.token.as_ref();
            if finish.is_some() || goes_back || (position + 1).checked_sub(known).is_some_and(has_strayed) {
                return Taken { right_end: position + 1, finish };
            }
        }
        Taken { right_end: chunk.positions.end, finish: None }
    }

    fn take_pick(&mut self, job: &mut Job, position: usize, pick: &Pick, text: &Text) -> Option<Finish> {
        let Some(token) = pick.token else { return Some(Finish::Failed(not_finite(position))) };
        let is_scored = position + 1 < job.tokens.len();
        match &mut self.produced {
            Produced::Reply(reply) if is_scored => reply.take_score(pick),
            Produced::Reply(reply) => return reply.take_pick(job, token, pick, text),
            Produced::Score { logprob } if is_scored => *logprob += pick.logprob,
            Produced::Score { .. } => return Some(Finish::MaxTokens),
            Produced::Nothing | Produced::Embedding { .. } | Produced::Relevance(_) => {
                unreachable!("it asks for no picks")
            }
        }
        None
    }

    /// Takes the sum that the finished pass made of a chunk's outputs, as its pool number `pool`. The model's hidden
    /// states are `scale` times what the pass has summed.
    pub fn take_pooled(
        &mut self,
        job: &Job,
        chunk: &Chunk,
        backend: &mut dyn Backend,
        pool: usize,
        scale: f32,
    ) -> Result<Taken> {
        let Produced::Embedding { settings, sum } = &mut self.produced else { unreachable!("only embeddings pool") };
        backend.read_pooled_sum(pool, sum)?;
        let finish = match check_finite(sum) {
            Err(cause) => Some(Finish::Failed(cause)),
            Ok(()) if chunk.positions.end == job.prompt_len => {
                for x in sum.iter_mut() {
                    *x *= scale;
                }
                settings.finish(sum, job.prompt_len - self.request.unpooled_tokens);
                if let Task::Rerank { classifier, .. } = &self.request.task {
                    self.produced = Produced::Relevance(classifier.score(sum));
                }
                Some(Finish::MaxTokens)
            }
            Ok(()) => None,
        };
        Ok(Taken { right_end: chunk.positions.end, finish })
    }
}

fn not_finite(position: usize) -> Error {
    error!(BadFile, "the model's logits at position {position} are not finite; its weights may be damaged")
}
