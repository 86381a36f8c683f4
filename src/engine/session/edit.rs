//! The calls that read and change a session's messages. None of them computes anything: the next turn takes from the
//! prefix cache whatever start of its prompt has not changed.

use std::sync::Arc;

use serde_json::Value;

use super::SessionState;
use super::dialogue::parse_chat;
use super::history::{History, Message, Persona};
use super::settings::Settings;
use crate::Result;
use crate::engine::{Engine, Request};
use crate::error::{ensure, error};
use crate::headroom::claim;
use crate::sched::SessionId;
use crate::text::{check_text_size, message_text, text_message};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    /// The result of a call.
    Tool,
}

impl Role {
    const ALL: [Self; 4] = [Self::System, Self::User, Self::Assistant, Self::Tool];

    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.name() == name)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SessionMessage {
    /// A developer's message counts as a system message.
    pub role: Role,
    pub text: String,
    pub reasoning: String,
    /// In the OpenAI shape.
    pub tool_calls: Vec<Value>,
}

/// Negative indices count from the end.
fn find_message(history: &History, index: i64) -> Result<usize> {
    let count = history.message_count();
    let found = usize::try_from(if index < 0 { index + count as i64 } else { index });
    let found = found.ok().filter(|&found| found < count);
    found.ok_or_else(|| error!(InvalidArgument, "there is no message {index}; the session has {count}"))
}

/// The last reply's calls that have no result yet. None is open once any other message has followed.
fn open_calls(history: &History) -> impl Iterator<Item = &Value> {
    let results = history.transcript.from(0).rev().take_while(|message| message.role() == "tool").count();
    let reply = history.transcript.from(0).nth_back(results);
    let calls = reply.and_then(|reply| reply.value["tool_calls"].as_array());
    calls.into_iter().flatten().skip(results).take_while(|call| call.is_object())
}

/// Gives the first `count` open calls this result, each as a turn of its own.
fn add_results(history: &mut History, count: usize, text: &str) {
    let result_of = |call: &Value| {
        let mut message = text_message("tool", text.to_owned());
        message["tool_call_id"] = call["id"].clone();
        message["name"] = call["function"]["name"].clone();
        Message::of_our_own(message)
    };
    let results: Vec<Message> = open_calls(history).take(count).map(result_of).collect();
    for result in results {
        history.transcript.push(result);
        history.transcript.end_turn(history.tokens.len());
    }
}

impl SessionState {
    fn set_persona(&mut self, messages: Arc<[Message]>) {
        self.history.persona = Persona::lasting(messages);
        if let Some(turn) = &mut self.turn {
            turn.note_new_persona();
        }
    }

    fn add(&mut self, message: Message) {
        if message.role() == "system" && self.history.transcript.is_empty() {
            return self.set_persona(self.history.persona.messages.iter().cloned().chain([message]).collect());
        }
        if let Some(turn) = &mut self.turn {
            turn.note_added(message.clone());
        }
        self.history.transcript.push(message);
        self.history.transcript.end_turn(self.history.tokens.len());
    }
}

impl Engine {
    /// For a short change, which may come while the session has a turn.
    fn change_session<T>(&self, id: SessionId, change: impl FnOnce(&mut SessionState) -> Result<T>) -> Result<T> {
        let _calls = self.shared()?.lock_sessions();
        change(self.shared.mailbox().sessions.get(id)?)
    }

    /// For a change to past turns, which is made on a copy. The session must have no turn.
    fn edit_history(&self, id: SessionId, edit: impl FnOnce(&mut History) -> Result<()>) -> Result<()> {
        let shared = self.shared()?;
        let _calls = shared.lock_sessions();
        let mut mailbox = shared.mailbox();
        mailbox.check_running()?;
        let mut history = mailbox.sessions.idle_history(id)?;
        drop(mailbox);
        edit(&mut history).map_err(|error| error.within(format_args!("session {}", id.0)))?;

        let mut mailbox = shared.mailbox();
        let session = mailbox.sessions.get(id)?;
        let unneeded = (std::mem::replace(&mut session.history, history), session.turn.take());
        drop(mailbox);
        drop(unneeded);
        Ok(())
    }

    /// Keeps only the first `turns` turns.
    pub fn rewind_session(&self, id: SessionId, turns: usize) -> Result<()> {
        self.edit_history(id, |history| history.keep_first_turns(turns))?;
        self.park_session(id)
    }

    /// Negative indices count from the end, so -1 is the last message.
    pub fn session_message(&self, id: SessionId, index: i64) -> Result<SessionMessage> {
        let history = self.shared()?.mailbox().sessions.history(id)?;
        let message = history.message(find_message(&history, index)?);
        let _room = claim(2 * message.bytes, "the message")?;
        Ok(SessionMessage {
            role: Role::from_name(message.role()).unwrap_or(Role::System),
            text: message_text(&message.value)?.into_owned(),
            reasoning: message.value["reasoning_content"].as_str().unwrap_or_default().to_owned(),
            tool_calls: message.value["tool_calls"].as_array().cloned().unwrap_or_default(),
        })
    }

    /// Replaces the whole history with messages in the OpenAI shape. Each of the assistant's ends a turn.
    pub fn set_session_messages(&self, id: SessionId, messages: Vec<Value>) -> Result<()> {
        let messages = Message::list(messages)?;
        self.edit_history(id, |history| {
            let unchanged = history.messages().zip(&messages).take_while(|(old, new)| old.value == new.value).count();
            if history.is_raw {
                history.tokens = Arc::default();
            } else if unchanged < history.message_count() {
                history.forget_tokens_from(unchanged, &self.shared.text);
            }
            history.set_messages(messages);
            history.persona.lasting = history.persona.messages.len();
            history.is_raw = false;
            history.transcript.mark_turns_at_replies();
            Ok(())
        })
    }

    /// The same, from JSON text.
    pub fn set_session_messages_json(&self, id: SessionId, json: &str) -> Result<()> {
        let chat = parse_chat(json)?;
        ensure!(chat.variables.is_empty(), InvalidArgument, "a history is a list of messages, with no other fields");
        self.set_session_messages(id, chat.messages)
    }

    /// Replaces the system messages that the chat begins with. A turn that runs keeps the old ones.
    pub fn set_system_message(&self, id: SessionId, text: &str) -> Result<()> {
        check_text_size("the system message", text)?;
        let message = Message::of_text("system", text.to_owned());
        self.change_session(id, |session| {
            session.check_is_chat()?;
            session.set_persona(Arc::new([message]));
            Ok(())
        })
    }

    /// Sets what the model is told at the end of each later prompt, such as the time of day. It never becomes a
    /// message, so changing it recomputes only the last exchange.
    pub fn set_state_message(&self, id: SessionId, text: &str) -> Result<()> {
        check_text_size("the state message", text)?;
        let state = Arc::from(text);
        self.change_session(id, |session| {
            session.check_is_chat()?;
            session.history.state = state;
            Ok(())
        })
    }

    /// Adds a message as a turn of its own, with no reply. While a turn runs, it will follow that turn's reply.
    /// A tool's message answers the first of the last reply's calls that has no result yet.
    pub fn add_message(&self, id: SessionId, role: Role, text: &str) -> Result<()> {
        check_text_size("the message", text)?;
        if role == Role::Tool {
            return self.edit_history(id, |history| {
                let has_open_call = open_calls(history).next().is_some();
                ensure!(has_open_call, InvalidArgument, "the session does not end with a call that lacks a result");
                add_results(history, 1, text);
                Ok(())
            });
        }
        let message = Message::of_text(role.name(), text.to_owned());
        self.change_session(id, |session| {
            session.check_is_chat()?;
            session.add(message);
            Ok(())
        })
    }

    /// Gives this result to each of the last reply's calls that has none, since many templates take no turn after a
    /// call without one. If no call is open, nothing changes.
    pub fn answer_open_calls(&self, id: SessionId, text: &str) -> Result<()> {
        check_text_size("the result", text)?;
        let history = self.shared()?.mailbox().sessions.idle_history(id)?;
        // Even an empty edit would end the time in which the latest turn can be interrupted.
        if open_calls(&history).next().is_none() {
            return Ok(());
        }
        self.edit_history(id, |history| {
            let count = open_calls(history).count();
            let _room = claim(count.saturating_mul(text.len()), "the results")?;
            add_results(history, count, text);
            Ok(())
        })
    }

    /// Changes a message's text. It keeps its role and any calls, and loses any reasoning.
    pub fn edit_message(&self, id: SessionId, index: i64, text: &str) -> Result<()> {
        check_text_size("the message", text)?;
        self.edit_history(id, |history| {
            let index = find_message(history, index)?;
            let mut fields = history.message(index).value.as_object().cloned().unwrap_or_default();
            fields.insert("content".into(), text.into());
            fields.shift_remove("reasoning_content");
            history.forget_tokens_from(index, &self.shared.text);
            history.replace_message(index, Message::of_our_own(fields.into()));
            Ok(())
        })
    }

    pub fn remove_messages(&self, id: SessionId, first: i64, count: usize) -> Result<()> {
        self.edit_history(id, |history| {
            let start = find_message(history, first)?;
            let most = history.message_count() - start;
            ensure!(count <= most, InvalidArgument, "cannot remove {count} messages from {first} on; there are {most}");
            history.forget_tokens_from(start, &self.shared.text);
            history.remove_messages(start..start + count);
            Ok(())
        })
    }

    /// Makes the request's tools and settings the session's, in place of any before. Each later turn takes them for
    /// the fields that it leaves at their defaults. A `system_message` or `state_message` in it is set too.
    pub fn configure_session(&self, id: SessionId, mut request: Request) -> Result<()> {
        let shared = self.shared()?;
        request.session = Some(id);
        request.check(shared.info.vocabulary)?;
        let system = request.system_message.take().map(|text| Message::of_text("system", text));
        let state = request.state_message.take().map(Arc::from);
        let settings = Arc::new(Settings::new(request, shared)?);
        let unneeded = self.change_session(id, |session| {
            if system.is_some() || state.is_some() {
                session.check_is_chat()?;
            }
            if let Some(message) = system {
                session.set_persona(Arc::new([message]));
            }
            if let Some(state) = state {
                session.history.state = state;
            }
            Ok(session.history.settings.replace(settings))
        });
        unneeded.map(drop)
    }
}
