//! One reply as it is generated: the rule for each of its tokens, and its text, calls and log probabilities.
//!
//! A token joins the job at once, but becomes text only when it is *released*. Without a word filter that is at once too.

use std::collections::VecDeque;
use std::sync::Arc;

use serde_json::{Value, json};

use super::completion::{Completion, Finish};
use super::speculation::DraftState;
use super::task::Generation;
use crate::backend::{Batch, Output, Pick};
use crate::filter::{Ending, Freedom, NewToken, ReplyFilter, Verdict};
use crate::sample::{Adjuster, Choice, Context, MAX_DRAFT_TOKENS, Mask, TopToken, mask_words, random};
use crate::sched::Job;
use crate::schema;
use crate::text::{ReasoningProgress, ReplyParts, Text, call_format};
use crate::tools::{CallReader, NewArguments, ToolCall, ToolChoice};

/// Text that has settled since it was last streamed.
pub struct NewText<'a> {
    pub reasoning: &'a str,
    pub answer: &'a str,
}

pub struct ReplyState {
    pub settings: Arc<Generation>,
    /// About the memory that it takes.
    pub bytes: usize,
    seed: u64,
    pub draft_state: DraftState,
    /// Before the job's first token, and after its last.
    first_progress: ReasoningProgress,
    progress: ReasoningProgress,
    filter: Option<ReplyFilter>,
    /// What the grammar allows at each of this pass's outputs, if there is a filter too. The next one is first.
    freedoms: VecDeque<Freedom>,
    /// Set when the job's reply is to be cut to this many tokens. Until that is done, it takes no token.
    pub rewind_to: Option<usize>,
    released_tokens: usize,
    /// How many of the released tokens the host has been told of.
    pub published_tokens: usize,
    text: ReplyParts,
    call_reader: Option<CallReader>,
    calls: Vec<ToolCall>,
    /// Whether it has ended without a call that it had begun, or had to make.
    is_call_cut: bool,
    streamed_reasoning_bytes: usize,
    streamed_answer_bytes: usize,
    logprobs: Vec<f32>,
    /// `[token][top_logprobs]`.
    top_tokens: Vec<TopToken>,
    prompt_logprobs: Vec<f32>,
    /// `[prompt token from the second on][top_logprobs]`.
    prompt_top_tokens: Vec<TopToken>,
    pub first_token_us: Option<u64>,
    pub last_token_us: Option<u64>,
}

impl ReplyState {
    /// It has room for `expected_tokens`, so that a steady pass allocates nothing.
    pub fn new(settings: Arc<Generation>, index: usize, prompt: &[u32], text: &Text, expected_tokens: usize) -> Self {
        let seed = settings.seed.wrapping_add(index as u64);
        let new_reader = |toolset| {
            let salt = prompt.iter().fold(seed, |salt, &token| random(salt, token as usize));
            CallReader::new(toolset, settings.has_constraint, salt, expected_tokens)
        };
        let call_reader = settings.toolset.clone().map(new_reader);
        let stops = settings.stops.clone();
        let parts = ReplyParts::new(text, settings.is_chat.then_some(prompt), stops, expected_tokens);
        // A chat's reply starts a text of its own.
        let continued = if settings.is_chat { &[] } else { prompt };
        let scored_tokens = if settings.prompt_logprobs { prompt.len() } else { 0 };
        Self {
            first_progress: parts.progress(),
            progress: parts.progress(),
            filter: settings.filter.clone().map(|filter| ReplyFilter::new(filter, continued, text, expected_tokens)),
            freedoms: VecDeque::with_capacity(1 + MAX_DRAFT_TOKENS),
            rewind_to: None,
            released_tokens: 0,
            published_tokens: 0,
            bytes: Self::bytes_needed(&settings, prompt.len(), expected_tokens),
            seed,
            draft_state: DraftState::default(),
            text: if settings.has_constraint { parts.verbatim() } else { parts },
            call_reader,
            calls: Vec::new(),
            is_call_cut: false,
            streamed_reasoning_bytes: 0,
            streamed_answer_bytes: 0,
            logprobs: Vec::with_capacity(if settings.logprobs { expected_tokens } else { 0 }),
            top_tokens: Vec::with_capacity(settings.top_logprobs * expected_tokens),
            prompt_logprobs: Vec::with_capacity(scored_tokens),
            prompt_top_tokens: Vec::with_capacity(settings.top_logprobs * scored_tokens),
            first_token_us: None,
            last_token_us: None,
            settings,
        }
    }

    /// At least what [`ReplyState::new`] and the job's tokens take.
    pub fn bytes_needed(settings: &Generation, prompt_len: usize, expected_tokens: usize) -> usize {
        const TEXT_BYTES_A_TOKEN: usize = 24;
        let each_token = size_of::<u32>() + size_of::<f32>();
        let each_reply_token = TEXT_BYTES_A_TOKEN + settings.top_logprobs * size_of::<TopToken>();
        let stop_bytes: usize = settings.stops.iter().map(String::len).sum();
        let scored_tokens = if settings.prompt_logprobs { prompt_len } else { 0 };
        (prompt_len + expected_tokens) * each_token
            + scored_tokens * settings.top_logprobs * size_of::<TopToken>()
            + expected_tokens * each_reply_token
            + stop_bytes * (1 + size_of::<usize>())
            + settings.filter.as_ref().map_or(0, |_| ReplyFilter::bytes_needed(expected_tokens))
    }

    /// The rule for the token after the one at `position`.
    pub fn choice(&self, position: usize) -> Choice {
        self.settings.sampling.choice(self.seed, position + 1)
    }

    /// The output that picks the token after `position`, which may lie in the draft. Its adjustments are added to the
    /// batch, and its mask is only given its room there.
    pub fn output(
        &self,
        job: &Job,
        position: usize,
        row: usize,
        text: &Text,
        adjuster: &mut Adjuster,
        batch: &mut Batch,
    ) -> Output {
        let settings = &*self.settings;
        adjuster.add_biases(&settings.logit_bias);
        adjuster.add_biases(&text.bans);
        let repetition = settings.sampling.repetition_penalty.unwrap_or(1.0);
        let guesses = &job.draft[..position + 1 - job.tokens.len()];
        adjuster.add_penalties(
            &settings.penalties,
            repetition,
            text,
            Context { known: &job.tokens, guesses, prompt_len: job.prompt_len },
        );
        let reply_len = position + 1 - job.prompt_len;
        if reply_len < settings.min_tokens {
            adjuster.ban_end_tokens(text);
            adjuster.ban(&settings.stop_tokens);
        }
        let progress = self.progress.after_all(text, guesses);
        if progress.has_reached(settings.max_reasoning_tokens) {
            progress.forbid_more_reasoning(text, |tokens| adjuster.ban(tokens));
        }
        let first_adjustment = batch.adjustments.len();
        batch.adjustments.extend(adjuster.drain());
        let first_mask_word = batch.masks.len();
        if settings.grammar.is_some()
            || progress.must_close(settings.max_reasoning_tokens)
            || self.filter.as_ref().is_some_and(|filter| filter.narrows(reply_len))
        {
            batch.masks.resize(first_mask_word + mask_words(adjuster.vocabulary()), u32::MAX);
        }
        Output {
            top_tokens: settings.top_logprobs,
            adjustments: first_adjustment..batch.adjustments.len(),
            mask: first_mask_word..batch.masks.len(),
            ..Output::new(row, self.choice(position), settings.logprobs)
        }
    }

    /// Whether [`ReplyState::narrow`] may have anything to do.
    pub fn narrows_masks(&self) -> bool {
        self.filter.is_some() || self.settings.max_reasoning_tokens.is_some()
    }

    /// Narrows the mask of [`ReplyState::output`], which has what any grammar allows. Call it for each output in order.
    pub fn narrow(&mut self, job: &Job, position: usize, text: &Text, mask: &mut Mask) {
        let guesses = &job.draft[..position + 1 - job.tokens.len()];
        if self.progress.after_all(text, guesses).must_close(self.settings.max_reasoning_tokens)
            && let Some(close) = self.progress.closing_token(text)
        {
            // A grammar does not allow it within a character, which is then finished first.
            mask.keep_only(close);
        }
        let Some(filter) = &self.filter else { return };
        let reply_len = position + 1 - job.prompt_len;
        if guesses.is_empty() {
            self.freedoms.clear();
        }
        if self.settings.grammar.is_some() {
            self.freedoms.push_back(Freedom::of(mask.count(), mask.vocabulary()));
        }
        if filter.narrows(reply_len) {
            filter.narrow(reply_len, mask);
        }
    }

    /// Takes the answer to [`ReplyState::output`]. Returns why the reply ends if it does.
    pub fn take_pick(&mut self, job: &mut Job, token: u32, pick: &Pick, text: &Text) -> Option<Finish> {
        if job.tokens.len() == job.max_len {
            return Some(Finish::MaxTokens);
        }
        if self.settings.logprobs {
            self.logprobs.push(pick.logprob);
            self.top_tokens.extend(&pick.top[..self.settings.top_logprobs]);
        }
        let must_close = self.progress.must_close(self.settings.max_reasoning_tokens);
        let freedom = self.freedoms.pop_front().unwrap_or(if must_close { Freedom::Forced } else { Freedom::Prose });
        self.take_token(job, token, freedom, text)
    }

    /// Takes the answer for a token of the prompt.
    pub fn take_score(&mut self, pick: &Pick) {
        self.prompt_logprobs.push(pick.logprob);
        self.prompt_top_tokens.extend(&pick.top[..self.settings.top_logprobs]);
    }

    /// Takes tokens that the grammar leaves no choice about. Returns why the reply ends if it does.
    pub fn take_forced(&mut self, job: &mut Job, tokens: impl Iterator<Item = u32>, text: &Text) -> Option<Finish> {
        for token in tokens {
            let finish = self.take_token(job, token, Freedom::Forced, text);
            if finish.is_some() || self.rewind_to.is_some() {
                return finish;
            }
        }
        None
    }

    fn take_token(&mut self, job: &mut Job, token: u32, freedom: Freedom, text: &Text) -> Option<Finish> {
        job.tokens.push(token);
        self.draft_state.lookup.learn(&job.tokens);
        let chosen_finish = self.finish_by(token, text);
        let cut_finish = if Some(job.reply().len()) == self.settings.max_tokens {
            Some(Finish::MaxTokens)
        } else {
            (job.tokens.len() == job.max_len).then_some(Finish::ContextFull)
        };
        let ending = match (&chosen_finish, &cut_finish) {
            (Some(_), _) => Ending::Chosen,
            (None, Some(_)) => Ending::Cut,
            (None, None) => Ending::GoesOn,
        };
        let verdict = self.ask_filter(token, freedom, ending, text);
        self.progress = self.progress.after(text, token);
        match verdict {
            Verdict::Keep => {}
            Verdict::TakeBack { len } => {
                self.go_back(job, len, text);
                return None;
            }
            Verdict::Fail(error) => return Some(Finish::Failed(error)),
        }
        let finish = self.release(job, text).or(chosen_finish).or(cut_finish);
        if finish.is_some() && self.released_tokens < job.reply().len() {
            self.go_back(job, self.released_tokens, text);
        }
        finish
    }

    /// Why the token ends the reply, if it does by itself. It then adds no text.
    fn finish_by(&self, token: u32, text: &Text) -> Option<Finish> {
        if !self.settings.ignore_eos && text.end_tokens().contains(&token) {
            Some(Finish::EndToken)
        } else {
            self.settings.stop_tokens.contains(&token).then_some(Finish::StopString)
        }
    }

    fn ask_filter(&mut self, token: u32, freedom: Freedom, ending: Ending, text: &Text) -> Verdict {
        let Some(filter) = &mut self.filter else { return Verdict::Keep };
        let Generation { toolset, has_constraint, .. } = &*self.settings;
        let is_answering = self.progress.is_answering();
        let marks_call = toolset.is_some()
            && self.progress.after(text, token).is_answering()
            && call_format::marker(text, text.vocabulary().spelling(token)) == Some(token);
        let is_text = ending != Ending::Chosen && !marks_call && !self.progress.is_marker(text, token);
        let bytes = if is_text { text.token_bytes(token) } else { &[] };
        let must_call = toolset.as_ref().is_some_and(|toolset| toolset.source.choice != ToolChoice::Auto);
        filter.push(NewToken {
            id: token,
            bytes,
            freedom,
            // White space at the start of an answer is dropped, and stop strings do not match within calls.
            heeds_stops: is_answering && toolset.is_none() && !bytes.trim_ascii().is_empty(),
            is_constrained: *has_constraint || must_call || self.call_reader.as_ref().is_some_and(CallReader::is_open),
            ending,
        })
    }

    /// Turns the tokens that any filter has released into text, up to a stop string.
    fn release(&mut self, job: &Job, text: &Text) -> Option<Finish> {
        let end = self.filter.as_ref().map_or(job.reply().len(), ReplyFilter::released);
        for &token in &job.reply()[self.released_tokens..end] {
            self.released_tokens += 1;
            if self.finish_by(token, text).is_none() && self.push_text(token, text) {
                return Some(Finish::StopString);
            }
        }
        None
    }

    /// Forgets all but the reply's first `len` tokens. The step cuts the job, since its KV goes with it.
    fn go_back(&mut self, job: &Job, len: usize, text: &Text) {
        self.rewind_to = Some(len);
        self.progress = self.first_progress.after_all(text, &job.reply()[..len]);
        self.draft_state.lookup.forget_match();
        self.keep_logprobs(len);
    }

    fn keep_logprobs(&mut self, tokens: usize) {
        self.logprobs.truncate(tokens);
        self.top_tokens.truncate(tokens * self.settings.top_logprobs);
    }

    /// How many of the job's reply tokens the host gets. Any others are dropped if the reply is cancelled or fails.
    pub fn released_tokens(&self) -> usize {
        self.released_tokens
    }

    /// True once a stop string has matched, which it cannot within calls.
    fn push_text(&mut self, token: u32, text: &Text) -> bool {
        match &mut self.call_reader {
            Some(reader) => reader.push(text, token, &mut self.text),
            None => self.text.push(text, token),
        }
    }

    fn answer(&self) -> &str {
        self.text.answer()
    }

    /// What has settled since the last call, as far as the request streams it.
    pub fn take_new_text(&mut self) -> NewText<'_> {
        let reasoning_end = if self.settings.stream_reasoning { self.text.reasoning().len() } else { 0 };
        let answer_end = if self.settings.stream { self.answer().len() } else { 0 };
        let reasoning_start = std::mem::replace(&mut self.streamed_reasoning_bytes, reasoning_end);
        let answer_start = std::mem::replace(&mut self.streamed_answer_bytes, answer_end);
        NewText {
            reasoning: &self.text.reasoning()[reasoning_start..reasoning_end],
            answer: &self.answer()[answer_start..answer_end],
        }
    }

    /// The same for its calls, which follow the text.
    pub fn take_new_arguments(&mut self) -> impl Iterator<Item = NewArguments<'_>> {
        let reader = self.call_reader.as_mut().filter(|_| self.settings.stream_tool_calls);
        reader.into_iter().flat_map(CallReader::take_new_arguments)
    }

    /// Takes any calls, and releases any held text for [`ReplyState::take_new_text`].
    pub fn end_text(&mut self, finish: &Finish, text: &Text) {
        if let Some(reader) = &mut self.call_reader {
            self.is_call_cut = reader.finish(text, *finish == Finish::EndToken, &mut self.text);
            self.calls = reader.calls();
        }
        self.text.finish();
    }

    /// The schema that the answer must fit. A reply of calls has no answer.
    fn answer_schema(&self) -> Option<&str> {
        self.settings.grammar.as_ref()?.json_schema().filter(|_| self.calls.is_empty())
    }

    /// Whether it has anything for [`ReplyState::check_schemas`].
    pub fn has_schemas(&self) -> bool {
        self.answer_schema().is_some() || !self.calls.is_empty() || self.is_call_cut
    }

    /// Says why the ended reply does not fit its schemas. It is too slow for a step.
    pub fn check_schemas(&self, finish: &Finish) -> Result<(), String> {
        if let Some(toolset) = &self.settings.toolset {
            for call in &self.calls {
                toolset.check(call)?;
            }
        }
        if self.is_call_cut {
            return Err("tools: the reply was cut short before its call was whole".to_owned());
        }
        let Some(json) = self.answer_schema() else { return Ok(()) };
        let schema = schema::parse(json).map_err(|error| error.message)?;
        // The start of a number is a number too, but it may not be the one that was meant.
        let may_go_on = self.answer().ends_with(|last: char| last.is_ascii_digit());
        match (schema::check(&schema, self.answer()), finish) {
            (outcome, Finish::EndToken) => outcome.map_err(|cause| format!("json_schema: {cause}")),
            (Ok(()), _) if !may_go_on => Ok(()),
            _ => Err("json_schema: the reply was cut short".to_owned()),
        }
    }

    /// As a chat holds it. Templates find reasoning under this name, and decide themselves how long to keep it.
    pub fn to_message(&self) -> Value {
        let mut message = json!({"role": "assistant", "content": self.answer()});
        if !self.text.reasoning().is_empty() {
            message["reasoning_content"] = self.text.reasoning().into();
        }
        if !self.calls.is_empty() {
            message["content"] = self.answer().trim_end().into();
            message["tool_calls"] = self.calls.iter().map(ToolCall::to_json).collect();
        }
        message
    }

    pub fn write_into(mut self, completion: &mut Completion) {
        completion.tokens.truncate(self.released_tokens);
        self.keep_logprobs(self.released_tokens);
        completion.text = self.answer().to_owned();
        completion.reasoning = self.text.reasoning().to_owned();
        let rows = |top: &[TopToken]| top.chunks(self.settings.top_logprobs.max(1)).map(Vec::from).collect();
        completion.top_logprobs = rows(&self.top_tokens);
        completion.prompt_top_logprobs = rows(&self.prompt_top_tokens);
        completion.logprobs = self.logprobs;
        completion.prompt_logprobs = self.prompt_logprobs;
        completion.tool_calls = self.calls;
    }
}
