//! A running request's side of a pass: what to ask of each output, and what to make of the answer.

use serde_json::Value;

use super::adapters::HeldAdapter;
use super::embedding::check_finite;
use super::prepare::Encoded;
use super::request::{Completion, Finish, Request, Timings};
use crate::backend::{Output, Pick};
use crate::error::error;
use crate::sample::Choice;
use crate::sched::{Entry, Job, RequestId};
use crate::text::{ReplyParts, Text};

pub struct Reply {
    /// Without its prompt and stop strings.
    pub request: Request,
    /// What a chat adds to its session.
    pub messages: Option<Vec<Value>>,
    seed: u64,
    dropped_messages: usize,
    pub adapter: Option<HeldAdapter>,
    text: ReplyParts,
    /// Of the reasoning and of the answer.
    streamed_bytes: [usize; 2],
    /// The sum of the states pooled so far; empty before the first.
    pub pooled: Vec<f32>,
    logprobs: Vec<f32>,
    prompt_logprobs: Vec<f32>,
    pub first_token_us: Option<u64>,
    pub last_token_us: Option<u64>,
}

impl Reply {
    pub fn new(
        request: Request,
        seed: u64,
        encoded: Encoded,
        adapter: Option<HeldAdapter>,
        text: ReplyParts,
        expected_tokens: usize,
    ) -> Self {
        Self {
            adapter,
            text,
            pooled: Vec::new(),
            logprobs: Vec::with_capacity(if request.logprobs { expected_tokens } else { 0 }),
            request,
            messages: encoded.messages,
            seed,
            dropped_messages: encoded.dropped_messages,
            streamed_bytes: [0; 2],
            prompt_logprobs: Vec::new(),
            first_token_us: None,
            last_token_us: None,
        }
    }

    pub fn has_max_tokens(&self) -> bool {
        self.request.max_tokens.is_some()
    }

    /// The output for the row at `position`: it scores the next token if that is known, and otherwise picks it.
    pub fn output(&self, job: &Job, position: usize, row: usize) -> Output {
        match job.tokens.get(position + 1) {
            Some(&known) => Output { row, choice: Choice::Given(known), wants_logprob: true },
            None => {
                let choice = self.request.sampling.choice(self.seed, position + 1);
                Output { row, choice, wants_logprob: self.request.logprobs }
            }
        }
    }

    /// Takes the answer to [`Reply::output`]. Returns the reply's next token, and why it ends if it does.
    pub fn take_pick(&mut self, job: &Job, position: usize, pick: Pick, text: &Text) -> (Option<u32>, Option<Finish>) {
        let Some(token) = pick.token else {
            let cause =
                error!(BadFile, "the model's logits at position {position} are not finite; its weights may be damaged");
            return (None, Some(Finish::Failed(cause)));
        };
        if position + 1 < job.tokens.len() {
            self.prompt_logprobs.push(pick.logprob);
            return (None, None);
        }
        if job.tokens.len() == job.max_len {
            return (None, Some(Finish::MaxTokens));
        }
        if self.request.logprobs {
            self.logprobs.push(pick.logprob);
        }
        let generated = job.tokens.len() + 1 - job.prompt_len;
        let finish = if !self.request.ignore_eos && text.end_tokens().contains(&token) {
            Some(Finish::EndToken)
        } else if self.text.push(text, token) {
            Some(Finish::StopString)
        } else if Some(generated) == self.request.max_tokens {
            Some(Finish::MaxTokens)
        } else {
            (job.tokens.len() + 1 == job.max_len).then_some(Finish::ContextFull)
        };
        (Some(token), finish)
    }

    /// Call once `pooled` includes the states before `end`. Returns why the request ends if it does.
    pub fn take_pooled(&mut self, job: &Job, end: usize) -> Option<Finish> {
        if let Err(cause) = check_finite(&self.pooled) {
            return Some(Finish::Failed(cause));
        }
        self.request.embedding.filter(|_| end == job.prompt_len)?.finish(&mut self.pooled, job.prompt_len);
        Some(Finish::MaxTokens)
    }

    /// The reasoning and the answer that have settled since the last call, as far as the request streams them.
    pub fn take_pieces(&mut self) -> [&str; 2] {
        let reasoning = if self.request.stream_reasoning { self.text.reasoning() } else { "" };
        let settled = [reasoning, if self.request.stream { self.text.answer() } else { "" }];
        [0, 1].map(|part| &settled[part][std::mem::replace(&mut self.streamed_bytes[part], settled[part].len())..])
    }

    /// Releases any held text for [`Reply::take_pieces`].
    pub fn end_text(&mut self) -> &ReplyParts {
        self.text.finish();
        &self.text
    }
}

pub fn into_completion(id: RequestId, entry: Entry<Reply>, finish: Finish, now_us: u64) -> Completion {
    let Entry { job: Job { mut tokens, prompt_len, arrival_us, .. }, data: reply, .. } = entry;
    let since_arrival = |at_us: u64| at_us.saturating_sub(arrival_us);
    Completion {
        id,
        embedding: if finish.is_complete() { reply.pooled } else { Vec::new() },
        finish,
        text: reply.text.answer().to_owned(),
        reasoning: reply.text.reasoning().to_owned(),
        tokens: tokens.split_off(prompt_len),
        prompt_tokens: tokens,
        logprobs: reply.logprobs,
        prompt_logprobs: reply.prompt_logprobs,
        cached_tokens: entry.cached_tokens,
        dropped_messages: reply.dropped_messages,
        preemptions: entry.preemptions,
        timings: Timings {
            queued_us: since_arrival(entry.started_us.unwrap_or(now_us)),
            first_token_us: reply.first_token_us.map_or(0, since_arrival),
            total_us: since_arrival(now_us),
        },
    }
}
