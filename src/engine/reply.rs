//! A running request's side of a pass: what to ask of each output, and what to make of the answer.

use serde_json::Value;

use super::prepare::Encoded;
use super::request::{Completion, Finish, Request, Timings};
use crate::backend::{Output, Pick};
use crate::error::error;
use crate::sample::Choice;
use crate::sched::{Entry, Job, RequestId};
use crate::text::{ReplyText, Text};

pub struct Reply {
    /// Without its prompt and stop strings.
    pub request: Request,
    /// What a chat adds to its session.
    pub messages: Option<Vec<Value>>,
    seed: u64,
    dropped_messages: usize,
    text: ReplyText,
    streamed_bytes: usize,
    logprobs: Vec<f32>,
    prompt_logprobs: Vec<f32>,
    pub first_token_us: Option<u64>,
    pub last_token_us: Option<u64>,
}

impl Reply {
    pub fn new(mut request: Request, seed: u64, encoded: Encoded, expected_tokens: usize) -> Self {
        Self {
            text: ReplyText::new(std::mem::take(&mut request.stop), expected_tokens, encoded.messages.is_some()),
            logprobs: Vec::with_capacity(if request.logprobs { expected_tokens } else { 0 }),
            request,
            messages: encoded.messages,
            seed,
            dropped_messages: encoded.dropped_messages,
            streamed_bytes: 0,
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

    /// Text that has settled since the last call, if the request streams.
    pub fn take_piece(&mut self) -> &str {
        let settled = if self.request.stream { self.text.settled() } else { "" };
        &settled[std::mem::replace(&mut self.streamed_bytes, settled.len())..]
    }

    /// Releases any held text for [`Reply::take_piece`].
    pub fn end_text(&mut self) -> &str {
        self.text.finish();
        self.text.settled()
    }
}

pub fn into_completion(id: RequestId, entry: Entry<Reply>, finish: Finish, now_us: u64) -> Completion {
    let Entry { job: Job { mut tokens, prompt_len, arrival_us, .. }, data: reply, .. } = entry;
    let since_arrival = |at_us: u64| at_us.saturating_sub(arrival_us);
    Completion {
        id,
        finish,
        text: reply.text.settled().to_owned(),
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
