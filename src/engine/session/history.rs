//! All that a session remembers. Copies share their contents, so a copy costs the same at any length.

use std::ops::Range;
use std::sync::Arc;

use rpds::VectorSync;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::settings::Settings;
use crate::Result;
use crate::engine::request::json_len;
use crate::error::ensure;
use crate::headroom::{Claim, claim};
use crate::kv::Scope;
use crate::text::{Text, check_message, is_system, message_text, text_message, unix_time_now};

/// A message that has passed [`check_message`].
#[derive(Clone)]
pub struct Message {
    pub value: Arc<Value>,
    /// About its length as JSON.
    pub bytes: usize,
}

impl Message {
    pub fn new(mut value: Value) -> Result<Self> {
        crate::json::mend_message(&mut value);
        check_message(&value)?;
        Ok(Self::of_our_own(value))
    }

    pub fn of_our_own(value: Value) -> Self {
        Self { bytes: json_len(&value), value: Arc::new(value) }
    }

    pub fn of_text(role: &str, text: String) -> Self {
        Self::of_our_own(text_message(role, text))
    }

    /// An error names the message by its index.
    pub fn list(values: Vec<Value>) -> Result<Vec<Self>> {
        let check = |(index, value)| Self::new(value).map_err(|error| error.within(format_args!("messages[{index}]")));
        values.into_iter().enumerate().map(check).collect()
    }

    pub fn role(&self) -> &str {
        self.value["role"].as_str().unwrap_or_default()
    }
}

/// Room to copy messages of this many bytes, and to write them as JSON.
pub fn claim_copy(bytes: usize, messages: usize) -> Result<Claim> {
    /// The longest that a token's id, or a byte of text, becomes in JSON.
    const MOST_GROWTH: usize = 6;
    /// A parsed message's table and its allocations.
    const MESSAGE_BYTES: usize = 1024;
    claim(MOST_GROWTH * bytes + MESSAGE_BYTES * messages, "the chat's messages")
}

/// How long the transcript and the tokens were after a turn.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Mark {
    pub messages: usize,
    pub tokens: usize,
}

#[derive(Clone)]
struct Entry {
    message: Message,
    exchange_start: usize,
}

/// The messages after the persona, and where each turn ends.
#[derive(Clone, Default)]
pub struct Transcript {
    messages: VectorSync<Entry>,
    turns: VectorSync<Mark>,
    bytes: usize,
}

impl Transcript {
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn at(&self, index: usize) -> &Message {
        &self.messages[index].message
    }

    /// Where the *exchange* that holds this message begins: a message, and the reply to it with its calls and results.
    pub fn exchange_start(&self, index: usize) -> usize {
        self.messages[index].exchange_start
    }

    pub fn last(&self) -> Option<&Message> {
        self.messages.last().map(|entry| &entry.message)
    }

    pub fn from(&self, start: usize) -> impl DoubleEndedIterator<Item = &Message> + ExactSizeIterator {
        (start..self.len()).map(|index| self.at(index))
    }

    pub fn turns(&self) -> impl ExactSizeIterator<Item = &Mark> {
        self.turns.iter()
    }

    pub fn push(&mut self, message: Message) {
        self.bytes += message.bytes;
        let answered = self.messages.last().filter(|last| match message.role() {
            "tool" => true,
            "assistant" => last.message.role() != "assistant",
            _ => false,
        });
        let exchange_start = answered.map_or(self.len(), |last| last.exchange_start);
        self.messages.push_back_mut(Entry { message, exchange_start });
    }

    pub fn end_turn(&mut self, tokens: usize) {
        self.add_mark(Mark { messages: self.len(), tokens });
    }

    pub fn add_mark(&mut self, mark: Mark) {
        self.turns.push_back_mut(mark);
    }

    /// For messages that did not come turn by turn: each of the assistant's ends one, and so does the last.
    pub fn mark_turns_at_replies(&mut self) {
        for end in 1..=self.len() {
            if end == self.len() || self.at(end - 1).role() == "assistant" {
                self.add_mark(Mark { messages: end, tokens: 0 });
            }
        }
    }

    /// Takes the last message back, and with it the end of its turn.
    pub fn reopen_last(&mut self) -> Option<Message> {
        let last = self.last()?.clone();
        self.truncate(self.len() - 1);
        while self.turns.last().is_some_and(|mark| mark.messages > self.len()) {
            self.turns.drop_last_mut();
        }
        Some(last)
    }

    fn truncate(&mut self, len: usize) {
        while self.len() > len {
            self.bytes -= self.at(self.len() - 1).bytes;
            self.messages.drop_last_mut();
        }
    }

    /// The message keeps its role.
    fn replace(&mut self, index: usize, message: Message) {
        self.bytes = self.bytes - self.at(index).bytes + message.bytes;
        self.messages.set_mut(index, Entry { message, exchange_start: self.exchange_start(index) });
    }

    /// A turn that loses all of its messages still counts.
    fn remove(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        let later: Vec<Message> = self.from(range.end).cloned().collect();
        self.truncate(range.start);
        for message in later {
            self.push(message);
        }
        for turn in (0..self.turns.len()).rev() {
            let mark = self.turns[turn];
            if mark.messages <= range.start {
                break;
            }
            let messages = mark.messages.saturating_sub(range.len()).max(range.start);
            self.turns.set_mut(turn, Mark { messages, ..mark });
        }
    }
}

/// The system messages that a chat begins with. They are never dropped to fit the context.
#[derive(Clone, Default)]
pub struct Persona {
    pub messages: Arc<[Message]>,
    /// How many of the first of them a call has set, and not a turn. They outlast a rewind to the start.
    pub lasting: usize,
}

impl Persona {
    pub fn lasting(messages: Arc<[Message]>) -> Self {
        Self { lasting: messages.len(), messages }
    }

    pub fn forget_what_turns_added(&mut self) {
        self.messages = self.messages.iter().take(self.lasting).cloned().collect();
    }
}

#[derive(Clone)]
pub struct History {
    pub persona: Persona,
    /// It never begins with a system message.
    pub transcript: Transcript,
    /// Whether the turns were text or tokens, and not a chat.
    pub is_raw: bool,
    /// The last turn's prompt and reply. A chat's are only a guide to the cache: its messages are rendered afresh.
    pub tokens: Arc<[u32]>,
    /// That of the last turn's adapter.
    pub scope: Scope,
    /// What the model is told at each turn, and what never becomes a message.
    pub state: Arc<str>,
    pub settings: Option<Arc<Settings>>,
    /// The date that its template sees, so that the prompt does not change at midnight.
    pub unix_time: u64,
}

impl History {
    pub fn new() -> Self {
        Self {
            persona: Persona::default(),
            transcript: Transcript::default(),
            is_raw: false,
            tokens: Arc::default(),
            scope: Scope::PLAIN,
            state: Arc::default(),
            settings: None,
            unix_time: unix_time_now(),
        }
    }

    pub fn is_chat(&self) -> bool {
        self.message_count() > 0 || !self.state.is_empty()
    }

    pub fn message_count(&self) -> usize {
        self.persona.messages.len() + self.transcript.len()
    }

    pub fn messages(&self) -> impl Iterator<Item = &Message> {
        self.persona.messages.iter().chain(self.transcript.from(0))
    }

    /// The persona's messages count first.
    pub fn message(&self, index: usize) -> &Message {
        match index.checked_sub(self.persona.messages.len()) {
            None => &self.persona.messages[index],
            Some(index) => self.transcript.at(index),
        }
    }

    /// About the bytes of all but the transcript.
    pub fn fixed_bytes(&self) -> usize {
        let persona: usize = self.persona.messages.iter().map(|message| message.bytes).sum();
        let settings = self.settings.as_ref().map_or(0, |settings| settings.prompt_bytes());
        size_of_val(&self.tokens[..]) + persona + self.state.len() + settings
    }

    /// Replaces every message, and leaves no turn.
    pub fn set_messages(&mut self, mut messages: Vec<Message>) {
        let rest = messages.split_off(count_leading_system(messages.iter()));
        self.persona = Persona { messages: messages.into(), lasting: 0 };
        self.transcript = Transcript::default();
        for message in rest {
            self.transcript.push(message);
        }
    }

    pub fn replace_message(&mut self, index: usize, message: Message) {
        match index.checked_sub(self.persona.messages.len()) {
            None => Arc::make_mut(&mut self.persona.messages)[index] = message,
            Some(index) => self.transcript.replace(index, message),
        }
    }

    pub fn remove_messages(&mut self, range: Range<usize>) {
        let mut persona = self.persona.messages.to_vec();
        let split = persona.len();
        persona.drain(range.start.min(split)..range.end.min(split));
        self.persona.lasting -= range.end.min(self.persona.lasting).saturating_sub(range.start);
        self.transcript.remove(range.start.saturating_sub(split)..range.end.saturating_sub(split));
        let uncovered = count_leading_system(self.transcript.from(0));
        persona.extend(self.transcript.from(0).take(uncovered).cloned());
        self.transcript.remove(0..uncovered);
        self.persona.messages = persona.into();
    }

    /// Cuts the tokens before a message that is about to change or go, so that no save holds its text.
    pub fn forget_tokens_from(&mut self, index: usize, text: &Text) {
        /// So much of a message's start is looked for. Where it also occurs earlier, more is cut than need be.
        const SOUGHT_BYTES: usize = 32;
        let words = message_text(&self.message(index).value).unwrap_or_default();
        let words = words.trim().as_bytes();
        let sought = &words[..words.len().min(SOUGHT_BYTES)];
        let mut spelled = Vec::new();
        let mut token_ends = Vec::new();
        for &token in self.tokens.iter() {
            spelled.extend_from_slice(text.token_bytes(token));
            token_ends.push(spelled.len());
        }
        let start = (0..spelled.len()).find(|&start| spelled[start..].starts_with(sought)).unwrap_or(0);
        self.tokens = self.tokens[..token_ends.partition_point(|&end| end <= start)].into();
    }

    pub fn keep_first_turns(&mut self, turns: usize) -> Result<()> {
        let has = self.transcript.turns.len();
        ensure!(turns <= has, InvalidArgument, "cannot keep {turns} turns; it has {has}");
        while self.transcript.turns.len() > turns {
            self.transcript.turns.drop_last_mut();
        }
        let mark = self.transcript.turns.last().copied().unwrap_or_default();
        self.transcript.truncate(mark.messages);
        self.tokens = self.tokens.iter().take(mark.tokens).copied().collect();
        if turns == 0 {
            self.is_raw = false;
            self.persona.forget_what_turns_added();
        }
        Ok(())
    }
}

pub fn count_leading_system<'a>(messages: impl Iterator<Item = &'a Message>) -> usize {
    messages.take_while(|message| is_system(&message.value)).count()
}
