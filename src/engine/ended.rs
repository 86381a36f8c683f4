//! Sequences and requests that have ended, until the host polls them.
//!
//! A step only moves a sequence's results here. Turning them into a [`Completion`], and freeing them, takes time that
//! grows with the request, so the call that polls does it.

use super::completion::{Completion, Finish, Score, Timings};
use super::saves::Transferred;
use super::sequence::{Produced, SequenceData};
use super::task::Task;
use crate::error::catch_panic;
use crate::sched::{Entry, RequestId};

pub struct EndedSequence {
    pub finish: Finish,
    /// `None` for one that the scheduler never had.
    results: Option<Box<Results>>,
    transferred: Option<Box<Transferred>>,
}

struct Results {
    produced: Produced,
    /// The request's prompt, without any continuation.
    prompt: Vec<u32>,
    reply: Vec<u32>,
    continuation_tokens: usize,
    cached_tokens: usize,
    dropped_messages: usize,
    preemptions: u32,
    schema_error: Option<String>,
    timings: Timings,
}

impl EndedSequence {
    pub fn without_results(finish: Finish) -> Self {
        Self { finish, results: None, transferred: None }
    }

    pub fn of_transfer(transferred: Transferred) -> Self {
        Self { finish: Finish::Done, results: None, transferred: Some(Box::new(transferred)) }
    }

    /// Takes what the entry has produced. It keeps its tokens, by which its pages are cached.
    pub fn take_from(entry: &mut Entry<SequenceData>, index: usize, finish: Finish, now_us: u64) -> Self {
        let since_arrival = |at_us: u64| at_us.saturating_sub(entry.job.arrival_us);
        let first_token_us = entry.data.reply().and_then(|reply| reply.first_token_us);
        let request = &entry.data.request;
        // A reranker's sequences each have a prompt of their own.
        let is_pair = matches!(request.task, Task::Rerank { .. });
        let prompt_len = if is_pair { entry.job.prompt_len } else { request.prompt_len };
        let continuation_tokens = entry.job.prompt_len - prompt_len;
        // Continuations come back as one completion, with one prompt.
        let prompt_len = if continuation_tokens > 0 && index > 0 { 0 } else { prompt_len };
        let is_unchecked = matches!(&entry.data.produced, Produced::Reply(reply) if reply.has_schemas());
        let results = Results {
            prompt: entry.job.tokens[..prompt_len].to_vec(),
            reply: entry.job.reply().to_vec(),
            continuation_tokens,
            cached_tokens: entry.cached_tokens.min(prompt_len),
            dropped_messages: request.dropped_messages,
            preemptions: entry.preemptions,
            schema_error: is_unchecked.then(|| "the reply was stopped before it could be checked".to_owned()),
            timings: Timings {
                queued_us: since_arrival(entry.started_us.unwrap_or(now_us)),
                first_token_us: first_token_us.map_or(0, since_arrival),
                total_us: since_arrival(now_us),
            },
            produced: std::mem::take(&mut entry.data.produced),
        };
        Self { finish, results: Some(Box::new(results)), transferred: None }
    }

    /// Whether it is to go through [`EndedSequence::check`]. One that is cancelled or has failed ends at once instead.
    pub fn needs_check(&self) -> bool {
        self.finish.is_complete() && self.results.as_ref().is_some_and(|results| results.schema_error.is_some())
    }

    /// The size of the schemas that a check reads.
    pub fn schema_bytes(&self) -> usize {
        match self.results.as_ref().map(|results| &results.produced) {
            Some(Produced::Reply(reply)) => reply.settings.grammar.as_ref().map_or(0, |grammar| grammar.bytes()),
            _ => 0,
        }
    }

    /// Holds the reply against its schemas. A preparation thread does this.
    pub fn check(&mut self) {
        let Some(results) = &mut self.results else { return };
        let Produced::Reply(reply) = &results.produced else { return };
        let checked = catch_panic(|| Ok(reply.check_schemas(&self.finish)));
        results.schema_error = checked.unwrap_or_else(|bug| Err(bug.message)).err();
        if results.schema_error.is_some() && self.finish == Finish::EndToken {
            self.finish = Finish::SchemaMismatch;
        }
    }

    /// About the memory that its results take.
    pub fn bytes(&self) -> usize {
        let Some(results) = &self.results else { return 0 };
        let produced = match &results.produced {
            Produced::Reply(reply) => reply.bytes,
            Produced::Embedding { sum, .. } => size_of_val(&sum[..]),
            Produced::Nothing | Produced::Score { .. } | Produced::Relevance(_) => 0,
        };
        size_of_val(&results.prompt[..]) + size_of_val(&results.reply[..]) + produced
    }

    fn into_completion(self, id: RequestId) -> Completion {
        let mut completion = Completion::empty(id, self.finish);
        if let Some(transferred) = self.transferred {
            completion.saved = transferred.saved;
            completion.sessions = transferred.sessions;
        }
        let Some(results) = self.results.map(|boxed| *boxed) else { return completion };
        completion.prompt_tokens = results.prompt;
        completion.tokens = results.reply;
        completion.cached_tokens = results.cached_tokens;
        completion.dropped_messages = results.dropped_messages;
        completion.preemptions = results.preemptions;
        completion.timings = results.timings;
        completion.schema_error = results.schema_error;
        match results.produced {
            Produced::Reply(reply) => reply.write_into(&mut completion),
            Produced::Score { logprob } => {
                completion.scores.push(Score { logprob, tokens: results.continuation_tokens })
            }
            Produced::Relevance(score) => completion.relevance.push(score),
            Produced::Embedding { sum, .. } if completion.finish.is_complete() => completion.embedding = sum,
            Produced::Embedding { .. } | Produced::Nothing => {}
        }
        completion
    }
}

pub struct EndedRequest {
    pub id: RequestId,
    /// Whether its sequences are continuations or documents, whose scores make one completion, or else replies.
    pub is_scoring: bool,
    /// In order, and at least one.
    pub sequences: Vec<EndedSequence>,
    pub total_us: u64,
    /// What it counts for against the limit on the queue's memory.
    pub bytes: usize,
}

impl EndedRequest {
    /// Hosts check only the first reply's status, so any failure is reported there. Scores are whole or absent.
    pub fn finish(&self) -> &Finish {
        let finishes = || self.sequences.iter().map(|sequence| &sequence.finish);
        let failure = finishes().find(|finish| matches!(finish, Finish::Failed(_)));
        let cut_short = finishes().find(|finish| self.is_scoring && !finish.is_complete());
        failure.or(cut_short).unwrap_or(&self.sequences[0].finish)
    }

    pub fn into_completion(self) -> Completion {
        let finish = self.finish().clone();
        let mut completions = self.sequences.into_iter().map(|sequence| sequence.into_completion(self.id));
        let mut first = completions.next().expect("a request has a sequence");
        if self.is_scoring {
            for other in completions {
                first.scores.extend(other.scores);
                if !other.relevance.is_empty() {
                    first.relevance.extend(other.relevance);
                    first.prompt_tokens.extend(other.prompt_tokens);
                }
            }
        } else {
            first.others.extend(completions);
        }
        if !finish.is_complete() {
            first.scores.clear();
            first.relevance.clear();
        }
        first.finish = finish;
        first.timings.total_us = self.total_us;
        first
    }
}
