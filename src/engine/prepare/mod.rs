//! Turns a submitted request into a [`Prepared`] one. Templates, tokenizing and compiling grammars cannot pause, so
//! they run on threads of their own, and stop when their request is cancelled or the engine is.
//!
//! Whatever is refused here becomes the request's completion.

mod prompt;
mod queue;
mod texts;
mod threads;
mod window;

use std::hash::BuildHasher;
use std::sync::Arc;

use prompt::Encoded;
pub use queue::{Lane, Preparation, PreparationQueue, Urgency};

use super::Shared;
use super::completion::Finish;
use super::grammars::NamedGrammar;
use super::mailbox::{Mailbox, Ready};
use super::request::{Prompt, Request};
use super::session::Past;
use super::task::{Generation, Prepared, Task};
use crate::constraint::GrammarSource;
use crate::error::{catch_panic, ensure};
use crate::filter::FilterSettings;
use crate::headroom::claim;
use crate::kv::Scope;
use crate::model::ModelKind;
use crate::sched::RequestId;
use crate::text::Encode;
use crate::tools::Toolset;
use crate::{Error, Result};

pub struct Submitted {
    pub id: RequestId,
    pub request: Request,
    pub arrival_us: u64,
    /// `None` without a session.
    pub past: Option<Past>,
    /// About the memory that preparing it takes.
    pub bytes: usize,
    pub scope: Scope,
}

impl Shared {
    fn work_on(&self, work: Preparation) {
        match work {
            Preparation::Tokenize(submitted) => self.prepare(*submitted),
            Preparation::Compile(ready) => self.compile(ready),
            Preparation::BuildMatcher(order) => {
                let built = order.build(&self.grammars);
                self.change(|mailbox| mailbox.matchers.push_back(built));
            }
            Preparation::Check(id, mut ended) => {
                ended.check();
                self.change(|mailbox| mailbox.end_checked(id, ended, self.now_us()));
            }
            Preparation::Transfer(transfer) => self.transfer(*transfer),
            Preparation::Free(garbage) => drop(garbage),
            Preparation::LimitGrammars { bytes } => self.grammars.keep_within(bytes),
        }
    }

    pub(super) fn prepare(&self, submitted: Submitted) {
        let id = submitted.id;
        let tokenized = catch_panic(|| self.tokenize(submitted));
        self.change(|mailbox| {
            if let Err(error) = tokenized.and_then(|ready| self.accept(mailbox, ready)) {
                self.refuse(mailbox, id, error);
            }
        });
    }

    fn refuse(&self, mailbox: &mut Mailbox, id: RequestId, error: Error) {
        mailbox.stop_request(id, &Finish::Failed(error), self.now_us());
    }

    /// Passes the request on to the next step, or first to the compiler if its grammar is not cached.
    fn accept(&self, mailbox: &mut Mailbox, ready: Box<Ready>) -> Result<()> {
        let accepted = mailbox.accept(&ready.request);
        if accepted != Ok(true) {
            mailbox.preparation.discard(ready);
            return accepted.map(drop);
        }
        let request = &ready.request;
        match request.task.grammar() {
            Some(grammar) if self.grammars.find(grammar).is_none() => {
                let urgency = Urgency::of_request(request.priority, request.id);
                mailbox.preparation.add(Lane::for_grammar(grammar.bytes()), urgency, Preparation::Compile(ready));
            }
            cached => {
                mailbox.meter.stats.grammar_cache_hits += u64::from(cached.is_some());
                mailbox.make_ready(ready);
            }
        }
        Ok(())
    }

    fn compile(&self, ready: Box<Ready>) {
        let grammar = ready.request.task.grammar().expect("only a request with a grammar is compiled");
        let was_cached = self.grammars.find(grammar).is_some();
        let outcome = catch_panic(|| self.grammars.find_or_compile(grammar).map(drop));
        self.change(|mailbox| {
            if let Err(error) = outcome {
                return self.refuse(mailbox, ready.request.id, error);
            }
            mailbox.meter.stats.grammar_cache_hits += u64::from(was_cached);
            mailbox.meter.stats.grammar_cache_misses += u64::from(!was_cached);
            mailbox.make_ready(ready);
        });
    }

    fn tokenize(&self, Submitted { id, mut request, arrival_us, past, bytes, scope }: Submitted) -> Result<Box<Ready>> {
        let _room = claim(bytes, "preparing a request")?;
        if let Prompt::Text(text) = &request.prompt
            && !request.truncate
        {
            let context = self.sizes.context_tokens;
            ensure!(
                !self.text.is_surely_over(text, context),
                InvalidArgument,
                "the prompt is too long: its {} bytes are more tokens than the context of {context} has room for",
                text.len()
            );
        }
        let past = past.map_or_else(|| Past::none(&mut request), Ok)?;
        let Encoded { tokens: mut prompt, starts_message, dropped_messages, toolset, unpooled_tokens } =
            self.encode(&mut request, past)?;
        ensure!(!prompt.is_empty(), InvalidArgument, "the prompt is empty");
        let Request { priority, pin, .. } = request;
        let task = if let Some(embedding) = request.embedding {
            Task::Embed(embedding)
        } else if !request.documents.is_empty() {
            let task = self.rerank_task(&prompt, &request)?;
            // Each pair has its own copy of the query, which may have been cut.
            prompt.truncate(1);
            task
        } else if !request.continuations.is_empty() {
            Task::Score { continuations: self.encode_continuations(&request.continuations, starts_message)? }
        } else {
            Task::Generate(Arc::new(self.generation(id, request, starts_message.then_some(&prompt), toolset)?))
        };
        self.check_length(prompt.len(), &task)?;
        let request = Arc::new(Prepared {
            id,
            spare_prompt: if task.sequences() > 1 { prompt.clone() } else { Vec::new() },
            task,
            prompt_len: prompt.len(),
            unpooled_tokens: unpooled_tokens.min(prompt.len() - 1),
            context_tokens: self.sizes.context_tokens,
            is_for_encoder: self.info.model.kind != ModelKind::Decoder,
            priority,
            arrival_us,
            scope,
            pin,
            dropped_messages,
        });
        Ok(Box::new(Ready { first_job: request.job(0, prompt), request }))
    }

    fn generation(
        &self,
        id: RequestId,
        mut request: Request,
        chat_prompt: Option<&Vec<u32>>,
        toolset: Option<Toolset>,
    ) -> Result<Generation> {
        let toolset = toolset.filter(|_| request.max_tokens != Some(0)).map(Arc::new);
        let filter = self.filter_settings(&mut request, toolset.as_deref())?;
        let has_constraint = request.constraint.is_some();
        let grammar = (has_constraint || toolset.is_some()).then(|| {
            let reasoning = chat_prompt.and_then(|prompt| self.text.reasoning_after(prompt));
            Arc::new(NamedGrammar::new(GrammarSource::new(request.constraint, toolset.clone(), reasoning)))
        });
        Ok(Generation {
            replies: request.n,
            max_tokens: request.max_tokens,
            min_tokens: request.min_tokens,
            ignore_eos: request.ignore_eos && grammar.is_none(),
            stops: request.stop,
            stop_tokens: request.stop_token_ids,
            max_reasoning_tokens: request.max_reasoning_tokens,
            filter,
            sampling: request.sampling.or(self.info.sampling),
            seed: request.seed.unwrap_or_else(|| self.seeds.hash_one(id)),
            penalties: request.penalties,
            logit_bias: request.logit_bias,
            speculation: request.speculation.unwrap_or(self.options.speculation),
            stream: request.stream,
            stream_reasoning: request.stream_reasoning,
            stream_tool_calls: request.stream_tool_calls,
            logprobs: request.logprobs || request.top_logprobs > 0,
            top_logprobs: request.top_logprobs,
            prompt_logprobs: request.prompt_logprobs,
            is_chat: chat_prompt.is_some(),
            grammar,
            has_constraint,
            toolset,
        })
    }

    /// Takes the banned phrases out of the request.
    fn filter_settings(&self, request: &mut Request, toolset: Option<&Toolset>) -> Result<Option<Arc<FilterSettings>>> {
        let phrases = std::mem::take(&mut request.banned_phrases);
        if phrases.is_empty() {
            return Ok(None);
        }
        let biases = request.logit_bias.iter().chain(&self.text.bans);
        Ok(Some(Arc::new(FilterSettings {
            list: self.phrase_lists.find_or_build(phrases, &self.text, self.info.vocabulary)?,
            stops: request.stop.clone(),
            wording: toolset.into_iter().flat_map(Toolset::wording).chain([self.text.reasoning_label()]).collect(),
            forbidden_tokens: biases.filter(|(_, bias)| *bias == f32::NEG_INFINITY).map(|&(token, _)| token).collect(),
        })))
    }

    fn encode_continuations(&self, continuations: &[String], starts_reply: bool) -> Result<Vec<Vec<u32>>> {
        let encode = |(index, text): (usize, &String)| {
            let tokens =
                if starts_reply { self.text.encode(text, Encode::default()) } else { self.text.encode_within(text) }?;
            ensure!(!tokens.is_empty(), InvalidArgument, "continuation {index} is empty");
            Ok(tokens)
        };
        continuations.iter().enumerate().map(encode).collect()
    }

    fn check_length(&self, prompt_len: usize, task: &Task) -> Result<()> {
        let context = self.sizes.context_tokens;
        let (length, most) = match task {
            Task::Generate(generation) => (prompt_len, context - usize::from(generation.max_tokens != Some(0))),
            Task::Score { .. } | Task::Embed(_) => (prompt_len + task.most_tokens_after_prompt().unwrap_or(0), context),
            Task::Rerank { .. } => return Ok(()),
        };
        let remedy = if matches!(task, Task::Embed(_)) { "; shorten it, or set truncate" } else { "" };
        ensure!(
            length <= most,
            InvalidArgument,
            "the prompt is too long: it has {length} tokens, and the context of {context} has room for {most}{remedy}"
        );
        Ok(())
    }
}
