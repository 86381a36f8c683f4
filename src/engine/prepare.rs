//! Turns a request into tokens. Templates and tokenizing cannot pause, so they run on a thread of their own.

use std::hash::BuildHasher;
use std::sync::Arc;

use serde_json::Value;

use super::Shared;
use super::adapters::HeldAdapter;
use super::reply::Reply;
use super::request::{Finish, Prompt, Request};
use super::session::History;
use crate::Result;
use crate::error::{catch_panic, ensure, error};
use crate::kv::Tier;
use crate::sched::{Job, RequestId};
use crate::text::{Chat, Encode, ReplyParts, Text};

pub struct Submitted {
    pub id: RequestId,
    pub request: Request,
    pub arrival_us: u64,
    pub history: Option<Arc<History>>,
    pub adapter: Option<HeldAdapter>,
}

pub struct Prepared {
    pub id: RequestId,
    pub job: Job,
    pub reply: Reply,
}

/// A prompt as the model will see it.
pub struct Encoded {
    pub tokens: Vec<u32>,
    /// The messages that it adds to its session's, if it is a chat.
    pub messages: Option<Vec<Value>>,
    pub dropped_messages: usize,
}

impl Shared {
    pub(super) fn prepare_until_stopped(&self) {
        loop {
            let mut mailbox =
                self.wait_while(&self.submissions, None, |mailbox| mailbox.submitted.is_empty() && !mailbox.stopping);
            let Some((_, submitted)) = mailbox.submitted.pop_first().filter(|_| !mailbox.stopping) else { return };
            drop(mailbox);
            let now_us = self.now_us();
            if submitted.request.deadline_us.is_some_and(|after_us| now_us - submitted.arrival_us >= after_us) {
                self.change(|mailbox| mailbox.end_unscheduled(submitted.id, Finish::Deadline, now_us));
            } else {
                self.prepare(submitted);
            }
        }
    }

    /// What it refuses becomes the request's completion.
    pub(super) fn prepare(&self, submitted: Submitted) {
        let id = submitted.id;
        let prepared = catch_panic(|| self.make_job(submitted));
        let mut mailbox = self.mailbox();
        let accepted = prepared.and_then(|prepared| {
            let job = &prepared.job;
            // A reply of unstated length is promised only its start.
            let promised_tokens = if prepared.reply.has_max_tokens() { job.max_len } else { job.prompt_len + 1 };
            let pages = self.sizes.peak_pages(promised_tokens);
            let (needed, budget) = (
                self.sizes.footprint.minimum_bytes(pages) + mailbox.adapters.bytes,
                mailbox.budget_bytes[Tier::Device as usize],
            );
            ensure!(
                needed <= budget,
                OutOfMemory,
                "a prompt and reply of {promised_tokens} tokens need a budget of {needed} bytes, and it is {budget}; \
                 shorten the prompt, lower max_tokens or raise the budget"
            );
            mailbox.accept(prepared, pages);
            Ok(())
        });
        if let Err(error) = accepted {
            mailbox.end_unscheduled(id, Finish::Failed(error), self.now_us());
        }
        drop(mailbox);
        self.changed.notify_all();
        self.announce_events();
    }

    fn make_job(&self, Submitted { id, mut request, arrival_us, history, adapter }: Submitted) -> Result<Prepared> {
        request.max_tokens = request.embedding.map_or(request.max_tokens, |_| Some(0));
        let context = self.sizes.context_tokens;
        let mut encoded = self.encode(&mut request, history.as_deref())?;
        let prompt_len = encoded.tokens.len();
        let most = context - usize::from(request.max_tokens != Some(0));
        ensure!(prompt_len > 0, InvalidArgument, "the prompt is empty");
        ensure!(
            prompt_len <= most,
            InvalidArgument,
            "the prompt is too long: it has {prompt_len} tokens, and the context of {context} has room for {most}"
        );
        let max_len = context.min(prompt_len.saturating_add(request.max_tokens.unwrap_or(usize::MAX)));
        let expected_tokens = (max_len - prompt_len).min(4096);
        encoded.tokens.reserve_exact(expected_tokens);
        let job = Job {
            tokens: std::mem::take(&mut encoded.tokens),
            prompt_len,
            max_len,
            priority: request.priority,
            arrival_us,
            deadline_us: request.deadline_us.map(|after_us| arrival_us.saturating_add(after_us)),
            scores_prompt: request.needs_every_row(),
            pools: request.embedding.is_some(),
            pins: request.pin,
            scope: HeldAdapter::scope(adapter.as_ref()),
        };
        let seed = request.seed.unwrap_or_else(|| self.seeds.hash_one(id));
        let chat_prompt = encoded.messages.as_ref().map(|_| &job.tokens[..]);
        let text = ReplyParts::new(&self.text, chat_prompt, std::mem::take(&mut request.stop), expected_tokens);
        Ok(Prepared { id, job, reply: Reply::new(request, seed, encoded, adapter, text, expected_tokens) })
    }

    /// Takes the prompt out of the request.
    pub(super) fn encode(&self, request: &mut Request, history: Option<&History>) -> Result<Encoded> {
        let empty = History::default();
        let history = history.unwrap_or(&empty);
        let raw = |tokens: &[u32]| {
            ensure!(history.messages.is_empty(), InvalidArgument, "this session is a chat; send it messages");
            Ok(Encoded { tokens: [&history.tokens, tokens].concat(), messages: None, dropped_messages: 0 })
        };
        let mut chat = match std::mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new())) {
            Prompt::Tokens(tokens) => return raw(&tokens),
            Prompt::Text(text) => {
                let options = Encode { add_start: history.tokens.is_empty(), parse_special: request.parse_special };
                let mut tokens = self.text.encode(&text, options)?;
                tokens.extend(request.embedding.iter().flat_map(|_| self.text.closing_tokens()));
                return raw(&tokens);
            }
            Prompt::Chat(chat) => chat,
            Prompt::ChatJson(json) => parse_chat(&json)?,
        };
        let is_raw = history.messages.is_empty() && !history.tokens.is_empty();
        ensure!(!is_raw, InvalidArgument, "this session holds raw text; send it text or tokens");
        ensure!(!chat.messages.is_empty(), InvalidArgument, "the prompt is empty: a chat needs at least one message");
        let added = if request.session.is_some() { chat.messages.clone() } else { Vec::new() };
        chat.messages.splice(..0, history.messages.iter().cloned());

        let context = self.sizes.context_tokens;
        let tokens = self.text.encode_chat(&chat)?;
        let room = context - request.max_tokens.unwrap_or(context / 4).min(context / 2);
        let (tokens, dropped_messages) = if request.drop_old_turns && tokens.len() > room {
            // Dropping a quarter of the context at a time keeps the cut still, and the cache useful, for many turns.
            let wanted = tokens.len().saturating_sub((tokens.len() - room).next_multiple_of(context.div_ceil(4)));
            drop_old_turns(&self.text, &chat, wanted)?.unwrap_or((tokens, 0))
        } else {
            (tokens, 0)
        };
        Ok(Encoded { tokens, messages: Some(added), dropped_messages })
    }
}

fn parse_chat(json: &str) -> Result<Chat> {
    let json = json.trim_start_matches('\u{feff}');
    let value =
        crate::json::parse(json).map_err(|cause| error!(InvalidArgument, "the chat is not valid JSON: {cause}"))?;
    let (messages, variables) = match value {
        Value::Object(mut variables) => (variables.remove("messages").unwrap_or_default(), variables),
        messages => (messages, Default::default()),
    };
    let Value::Array(messages) = messages else {
        return Err(error!(InvalidArgument, "a chat must be a list of messages, or an object with one as `messages`"));
    };
    Ok(Chat { messages, variables })
}

/// Drops the fewest turns that bring the chat to `wanted` tokens, but never the system prompt or the last turn.
fn drop_old_turns(text: &Text, chat: &Chat, wanted: usize) -> Result<Option<(Vec<u32>, usize)>> {
    let role = |index: usize| chat.messages[index]["role"].as_str();
    let system =
        (0..chat.messages.len()).take_while(|&index| matches!(role(index), Some("system" | "developer"))).count();
    let turn_starts: Vec<usize> =
        (system + 1..chat.messages.len()).filter(|&index| role(index) == Some("user")).collect();
    let encode_from = |start: usize| {
        let messages = [&chat.messages[..system], &chat.messages[start..]].concat();
        text.encode_chat(&Chat { messages, variables: chat.variables.clone() })
    };
    let too_long = turn_starts.partition_point(|&start| encode_from(start).is_ok_and(|tokens| tokens.len() > wanted));
    let start = turn_starts.get(too_long).or(turn_starts.last());
    start.map(|&start| Ok((encode_from(start)?, start - system))).transpose()
}
