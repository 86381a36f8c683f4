//! Sessions: a conversation's history, with its KV kept between turns.
//!
//! The history is the truth. The KV is only a hold on the prefix cache, so losing it costs time and never a reply.
//!
//! Sessions lie in the mailbox, where only short changes are made. A host's call that takes longer works on a copy,
//! and holds [`Shared::lock_sessions`] so that no other call changes the original meanwhile.

mod dialogue;
mod edit;
mod history;
mod settings;
mod turn;

use std::collections::BTreeMap;
use std::sync::{MutexGuard, PoisonError};

pub use dialogue::{Dialogue, Past, take_chat};
pub use edit::{Role, SessionMessage};
pub use history::{History, Mark, Message, Persona, Transcript, claim_copy};
use serde_json::Value;
pub use settings::Settings;
use turn::Turn;
pub use turn::TurnEnd;

use super::mailbox::Command;
use super::saves::RestoredKv;
use super::{Engine, Shared};
use crate::Result;
use crate::error::{ensure, error};
use crate::sched::SessionId;

/// A copy of a session's completed turns.
#[derive(Clone, Debug)]
pub struct SessionInfo {
    pub turns: usize,
    pub tokens: Vec<u32>,
    pub messages: Vec<Value>,
    pub state_message: String,
}

/// What can be told of a session without copying it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SessionStatus {
    pub turns: usize,
    pub messages: usize,
    /// Whether it has a turn that has not ended.
    pub is_busy: bool,
    /// The date that its chat template sees, in seconds since 1970.
    pub unix_time: u64,
    pub restored_kv: RestoredKv,
}

struct SessionState {
    history: History,
    /// The latest turn, for as long as it can be interrupted.
    turn: Option<Turn>,
    restored_kv: RestoredKv,
}

impl SessionState {
    fn is_busy(&self) -> bool {
        self.turn.as_ref().is_some_and(Turn::is_running)
    }

    fn check_is_chat(&self) -> Result<()> {
        let is_raw = self.history.is_raw || self.turn.as_ref().is_some_and(Turn::is_running_on_raw_text);
        ensure!(!is_raw, InvalidArgument, "this session holds raw text, and has no messages");
        Ok(())
    }
}

#[derive(Default)]
pub struct Sessions {
    last_id: u64,
    open: BTreeMap<SessionId, SessionState>,
}

impl Sessions {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn add(&mut self, history: History) -> SessionId {
        self.last_id += 1;
        self.open
            .insert(SessionId(self.last_id), SessionState { history, turn: None, restored_kv: RestoredKv::NotSaved });
        SessionId(self.last_id)
    }

    /// Returns it, to be freed outside the mailbox's lock.
    pub fn remove(&mut self, id: SessionId) -> Result<Box<dyn Send>> {
        self.get(id)?;
        Ok(Box::new(self.open.remove(&id)))
    }

    fn get(&mut self, id: SessionId) -> Result<&mut SessionState> {
        self.open.get_mut(&id).ok_or_else(|| error!(NotFound, "no session has the id {}", id.0))
    }

    fn get_idle(&mut self, id: SessionId) -> Result<&mut SessionState> {
        let session = self.get(id)?;
        ensure!(!session.is_busy(), Busy, "session {} has a request that has not ended", id.0);
        Ok(session)
    }

    pub fn history(&mut self, id: SessionId) -> Result<History> {
        Ok(self.get(id)?.history.clone())
    }

    pub fn idle_history(&mut self, id: SessionId) -> Result<History> {
        Ok(self.get_idle(id)?.history.clone())
    }

    /// Returns whether the session is still open.
    pub fn set_restored_kv(&mut self, id: SessionId, restored_kv: RestoredKv) -> bool {
        let Ok(session) = self.get(id) else { return false };
        session.restored_kv = restored_kv;
        true
    }
}

impl Shared {
    /// Take it before the mailbox's lock.
    pub(super) fn lock_sessions(&self) -> MutexGuard<'_, ()> {
        self.session_calls.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Engine {
    pub fn create_session(&self) -> SessionId {
        self.shared().map_or(SessionId(0), |shared| shared.mailbox().sessions.add(History::new()))
    }

    /// A second session with the same turns so far, sharing their KV.
    pub fn fork_session(&self, id: SessionId) -> Result<SessionId> {
        self.command(|mailbox| {
            let history = mailbox.sessions.history(id)?;
            let fork = mailbox.sessions.add(history);
            mailbox.commands.push_back(Command::ParkSession(fork));
            Ok(fork)
        })
    }

    /// A request that it has goes on, and its KV stays in the prefix cache like any other.
    pub fn close_session(&self, id: SessionId) -> Result<()> {
        let calls = self.shared()?.lock_sessions();
        let mut mailbox = self.shared.mailbox();
        mailbox.check_running()?;
        let closed = mailbox.sessions.remove(id)?;
        drop(mailbox);
        drop(calls);
        drop(closed);
        self.park_session(id)
    }

    fn park_session(&self, id: SessionId) -> Result<()> {
        self.command(|mailbox| {
            mailbox.commands.push_back(Command::ParkSession(id));
            Ok(())
        })
    }

    pub fn session_info(&self, id: SessionId) -> Result<SessionInfo> {
        let history = self.shared()?.mailbox().sessions.history(id)?;
        let _room = claim_copy(history.fixed_bytes() + history.transcript.bytes(), history.message_count())?;
        Ok(SessionInfo {
            turns: history.transcript.turns().len(),
            tokens: history.tokens.to_vec(),
            messages: history.messages().map(|message| Value::clone(&message.value)).collect(),
            state_message: history.state.to_string(),
        })
    }

    pub fn session_status(&self, id: SessionId) -> Result<SessionStatus> {
        let mut mailbox = self.shared()?.mailbox();
        let session = mailbox.sessions.get(id)?;
        Ok(SessionStatus {
            turns: session.history.transcript.turns().len(),
            messages: session.history.message_count(),
            is_busy: session.is_busy(),
            unix_time: session.history.unix_time,
            restored_kv: session.restored_kv,
        })
    }
}
