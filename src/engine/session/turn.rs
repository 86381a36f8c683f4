//! A session's turn, from its submission until it is part of the history or has been dropped.
//!
//! A turn keeps the transcript that it began with, so the history can be made from it again with any reply. That is
//! how a host interrupts a reply that the engine has long finished, but that the player has only begun to hear.

use std::sync::Arc;

use serde_json::Value;

use super::dialogue::Past;
use super::history::{Message, Persona, Transcript};
use super::{SessionState, Sessions};
use crate::Result;
use crate::engine::Engine;
use crate::engine::completion::Finish;
use crate::engine::mailbox::Command;
use crate::error::error;
use crate::kv::Scope;
use crate::sched::{RequestId, SessionId};
use crate::text::{check_text_size, message_text, text_message};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Running,
    /// It was cancelled, or has failed.
    Dropped,
    /// It is in the history, with its whole reply or with what was shown of it.
    Kept,
}

pub struct Turn {
    request: RequestId,
    stage: Stage,
    /// `None` for raw text.
    chat: Option<ChatTurn>,
    /// What the session goes back to if the turn fails.
    earlier_persona: Option<Persona>,
}

struct ChatTurn {
    /// With the turn's own messages, and without its reply.
    transcript: Transcript,
    /// The message that the reply continues.
    begun: Option<Message>,
    /// What the host has added since the turn began. It follows the reply.
    added: Vec<Message>,
    /// What the turn computed before it was dropped. An interrupt makes it the session's.
    dropped: Option<Computed>,
}

struct Computed {
    tokens: Arc<[u32]>,
    scope: Scope,
}

/// What a step knows of a turn's sequence when it ends.
pub struct TurnEnd {
    pub tokens: Arc<[u32]>,
    pub scope: Scope,
    pub is_complete: bool,
    /// As an assistant's message. `None` if it has no token.
    pub reply: Option<Value>,
}

impl Turn {
    pub fn is_running(&self) -> bool {
        self.stage == Stage::Running
    }

    pub fn is_running_on_raw_text(&self) -> bool {
        self.is_running() && self.chat.is_none()
    }

    pub fn note_added(&mut self, message: Message) {
        if let Some(chat) = &mut self.chat {
            chat.added.push(message);
        }
    }

    /// The host has set the persona since the turn began, so a failure must not undo that.
    pub fn note_new_persona(&mut self) {
        self.earlier_persona = None;
    }
}

impl ChatTurn {
    fn transcript_with(&self, reply: Option<Value>, tokens: usize) -> Transcript {
        let mut transcript = self.transcript.clone();
        let last = match (&self.begun, reply) {
            (Some(begun), Some(reply)) => Some(continued(begun, reply)),
            (None, reply) => reply.map(Message::of_our_own),
            (begun, None) => begun.clone(),
        };
        if let Some(message) = last {
            transcript.push(message);
        }
        transcript.end_turn(tokens);
        for message in &self.added {
            transcript.push(message.clone());
            transcript.end_turn(tokens);
        }
        transcript
    }
}

fn continued(begun: &Message, mut reply: Value) -> Message {
    let mut message = Value::clone(&begun.value);
    let [start, rest] = [&*begun.value, &reply].map(|part| message_text(part).unwrap_or_default());
    message["content"] = format!("{start}{rest}").into();
    if let Some(calls) = reply.get_mut("tool_calls") {
        message["tool_calls"] = calls.take();
    }
    Message::of_our_own(message)
}

impl Sessions {
    /// The persona changes at once, so that a cancel keeps it. Returns the turn before, to be freed outside the lock.
    /// A request that has no `past`, as it is malformed, only ends the time in which that one can be interrupted.
    pub fn begin_turn(&mut self, id: SessionId, request: RequestId, past: Option<&Past>) -> Option<Turn> {
        let session = self.get(id).ok()?;
        let Some(past) = past else { return session.turn.take() };
        let mut turn = Turn { request, stage: Stage::Running, chat: None, earlier_persona: None };
        if let Past::Chat(dialogue) = past {
            turn.earlier_persona = Some(std::mem::replace(&mut session.history.persona, dialogue.persona.clone()));
            let transcript = dialogue.transcript.clone();
            let begun = dialogue.begun.clone();
            turn.chat = Some(ChatTurn { transcript, begun, added: Vec::new(), dropped: None });
        }
        session.turn.replace(turn)
    }

    fn session_of(&mut self, id: SessionId, request: RequestId) -> Option<&mut SessionState> {
        self.get(id).ok().filter(|session| session.turn.as_ref().is_some_and(|turn| turn.request == request))
    }

    /// Frees the session for its next turn, unless this one has already ended.
    pub fn drop_turn(&mut self, id: SessionId, request: RequestId, finish: &Finish) {
        let Some(SessionState { history, turn: Some(turn), .. }) = self.session_of(id, request) else { return };
        if !turn.is_running() {
            return;
        }
        turn.stage = Stage::Dropped;
        if matches!(finish, Finish::Failed(_))
            && let Some(persona) = turn.earlier_persona.as_mut()
        {
            // An interrupt that had not yet heard of the failure swaps them back.
            std::mem::swap(&mut history.persona, persona);
        } else {
            turn.earlier_persona = None;
        }
    }

    /// For a turn that has been dropped as it was refused. An interrupt must not put into the history what made it fail.
    pub fn forget_turn(&mut self, id: SessionId, request: RequestId) -> Option<Turn> {
        self.session_of(id, request)?.turn.take_if(|turn| turn.stage == Stage::Dropped)
    }

    /// Returns whether the sequence's tokens have become the session's.
    pub fn end_turn(&mut self, id: SessionId, request: RequestId, end: &mut TurnEnd) -> bool {
        let Some(SessionState { history, turn: Some(turn), .. }) = self.session_of(id, request) else { return false };
        if turn.is_running() && end.is_complete {
            turn.stage = Stage::Kept;
            turn.earlier_persona = None;
            match &turn.chat {
                Some(chat) => history.transcript = chat.transcript_with(end.reply.take(), end.tokens.len()),
                None => {
                    history.is_raw = true;
                    history.transcript.end_turn(end.tokens.len());
                }
            }
        }
        if turn.stage == Stage::Kept {
            history.tokens = end.tokens.clone();
            history.scope = end.scope;
        } else if let Some(chat) = &mut turn.chat {
            chat.dropped = Some(Computed { tokens: end.tokens.clone(), scope: end.scope });
        }
        turn.stage == Stage::Kept
    }

    /// Returns the turn's request.
    fn interrupt(&mut self, id: SessionId, reply: Option<Value>) -> Result<RequestId> {
        let session = self.get(id)?;
        session.check_is_chat()?;
        let SessionState { history, turn: Some(Turn { request, stage, chat: Some(chat), earlier_persona }), .. } =
            session
        else {
            return Err(error!(
                InvalidArgument,
                "session {} has no reply to interrupt: it has had no turn since it was opened or edited, or its last \
                 turn was refused",
                id.0
            ));
        };
        if let Some(persona) = earlier_persona.take().filter(|_| *stage == Stage::Dropped) {
            history.persona = persona;
        }
        if let Some(Computed { tokens, scope }) = chat.dropped.take() {
            history.tokens = tokens;
            history.scope = scope;
        }
        *stage = Stage::Kept;
        history.transcript = chat.transcript_with(reply, history.tokens.len());
        Ok(*request)
    }
}

impl Engine {
    /// Keeps the session's latest turn with `shown` as its reply, and cancels the turn if it still runs. The result is
    /// the same however far the engine has got, and the next turn may be submitted at once.
    pub fn interrupt_session(&self, id: SessionId, shown: &str) -> Result<()> {
        let shared = self.shared()?;
        check_text_size("the shown text", shown)?;
        let reply = (!shown.is_empty()).then(|| text_message("assistant", shown.to_owned()));
        let _calls = shared.lock_sessions();
        shared.change(|mailbox| {
            let request = mailbox.sessions.interrupt(id, reply)?;
            mailbox.stop_request(request, &Finish::Cancelled, shared.now_us());
            mailbox.commands.push_back(Command::ParkSession(id));
            Ok(())
        })
    }
}
