//! Sessions: a conversation's history, with its KV kept between turns.
//!
//! The history is the truth. The KV is only a hold on the prefix cache, so losing it costs time and never a reply.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Engine;
use crate::Result;
use crate::error::{ensure, error};
use crate::headroom::{Claim, claim};
use crate::kv::Scope;
use crate::sched::{Job, SessionId};

/// How long the history was after a turn.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Mark {
    pub messages: usize,
    pub tokens: usize,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// The last turn's prompt and reply. A chat's are only a guide to the cache: its messages are rendered afresh.
    pub tokens: Vec<u32>,
    /// Empty in a session of raw text.
    pub messages: Vec<Value>,
    pub turns: Vec<Mark>,
    /// That of the last turn's adapter.
    pub scope: Scope,
}

impl History {
    /// Room to copy it, and to write it as JSON.
    pub fn claim_copy(&self) -> Result<Claim> {
        let text = |message: &Value| message["content"].as_str().map_or(0, str::len);
        let messages: usize = self.messages.iter().map(|message| 1024 + 4 * text(message)).sum();
        claim(32 * self.tokens.len() + messages, "the session's history")
    }
}

#[derive(Clone, Debug)]
pub struct SessionInfo {
    pub turns: usize,
    pub tokens: Vec<u32>,
    pub messages: Vec<Value>,
}

struct Session {
    history: Arc<History>,
    has_request: bool,
}

#[derive(Default)]
pub struct Sessions {
    last_id: u64,
    open: HashMap<SessionId, Session>,
}

impl Sessions {
    pub fn count(&self) -> usize {
        self.open.len()
    }

    pub fn add(&mut self, history: Arc<History>) -> SessionId {
        self.last_id += 1;
        self.open.insert(SessionId(self.last_id), Session { history, has_request: false });
        SessionId(self.last_id)
    }

    fn get(&mut self, id: SessionId) -> Result<&mut Session> {
        self.open.get_mut(&id).ok_or_else(|| error!(NotFound, "no session has the id {}", id.0))
    }

    fn get_idle(&mut self, id: SessionId) -> Result<&mut Session> {
        let session = self.get(id)?;
        ensure!(!session.has_request, Busy, "session {} has a request that has not ended", id.0);
        Ok(session)
    }

    pub fn history(&mut self, id: SessionId) -> Result<Arc<History>> {
        Ok(self.get(id)?.history.clone())
    }

    pub fn begin_turn(&mut self, id: SessionId) -> Result<Arc<History>> {
        self.get_idle(id)?.has_request = true;
        self.history(id)
    }

    pub fn end_turn(&mut self, id: SessionId) {
        self.open.entry(id).and_modify(|session| session.has_request = false);
    }

    /// Returns false if the session has been closed.
    pub fn add_turn(&mut self, id: SessionId, job: &Job, messages: Option<Vec<Value>>, reply: Option<Value>) -> bool {
        let Some(session) = self.open.get_mut(&id) else { return false };
        let history = Arc::make_mut(&mut session.history);
        job.tokens.clone_into(&mut history.tokens);
        history.scope = job.scope;
        if let Some(messages) = messages {
            history.messages.extend(messages);
            history.messages.extend(reply);
        }
        history.turns.push(Mark { messages: history.messages.len(), tokens: job.tokens.len() });
        true
    }
}

impl Engine {
    pub fn create_session(&self) -> SessionId {
        self.shared.mailbox().sessions.add(Arc::default())
    }

    /// A second session with the same turns so far, sharing their KV.
    pub fn fork_session(&self, id: SessionId) -> Result<SessionId> {
        self.driver.between_steps(|stepper| {
            let history = self.shared.mailbox().sessions.history(id)?;
            let fork = self.shared.mailbox().sessions.add(history.clone());
            stepper.scheduler.park_session(fork, history.scope, &history.tokens);
            Ok(fork)
        })
    }

    /// Keeps only the first `turns` turns.
    pub fn rewind_session(&self, id: SessionId, turns: usize) -> Result<()> {
        self.driver.between_steps(|stepper| {
            let mut mailbox = self.shared.mailbox();
            let history = Arc::make_mut(&mut mailbox.sessions.get_idle(id)?.history);
            let has = history.turns.len();
            ensure!(turns <= has, InvalidArgument, "cannot keep {turns} turns; session {} has {has}", id.0);
            history.turns.truncate(turns);
            let mark = history.turns.last().copied().unwrap_or_default();
            history.messages.truncate(mark.messages);
            history.tokens.truncate(mark.tokens);
            stepper.scheduler.park_session(id, history.scope, &history.tokens);
            Ok(())
        })
    }

    /// A request that it has goes on, and its KV stays in the prefix cache like any other.
    pub fn close_session(&self, id: SessionId) -> Result<()> {
        self.driver.between_steps(|stepper| {
            let mut mailbox = self.shared.mailbox();
            mailbox.sessions.get(id)?;
            mailbox.sessions.open.remove(&id);
            stepper.scheduler.drop_session(id);
            Ok(())
        })
    }

    pub fn session_info(&self, id: SessionId) -> Result<SessionInfo> {
        let history = self.shared.mailbox().sessions.history(id)?;
        let _room = history.claim_copy()?;
        Ok(SessionInfo {
            turns: history.turns.len(),
            tokens: history.tokens.clone(),
            messages: history.messages.clone(),
        })
    }
}
