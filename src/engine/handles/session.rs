//! A conversation that closes when it is dropped.

use super::Reply;
use crate::Result;
use crate::engine::{Completion, Engine, Request, Role, SessionInfo};
use crate::sched::SessionId;

impl Engine {
    /// Opens a conversation, which keeps its history and its KV between turns.
    pub fn session(&self) -> Session<'_> {
        Session::of(self, self.create_session())
    }
}

/// A conversation, which takes one turn at a time. Dropping it closes it.
///
/// The engine's other calls on sessions, such as [`Engine::edit_message`], take its [`Session::id`].
pub struct Session<'a> {
    engine: &'a Engine,
    id: SessionId,
}

impl<'a> Session<'a> {
    /// Takes charge of an open session, such as one that a restore has given.
    pub fn of(engine: &'a Engine, id: SessionId) -> Self {
        Self { engine, id }
    }

    /// Opens what [`Session::save`] gave.
    pub fn restore(engine: &'a Engine, saved: &[u8]) -> Result<Self> {
        Ok(Self::of(engine, engine.restore_session(saved)?))
    }

    pub fn id(&self) -> SessionId {
        self.id
    }

    /// Runs the next turn to its end. The request holds only what is new.
    pub fn generate(&self, request: Request) -> Result<Completion> {
        self.engine.generate(self.turn(request))
    }

    /// Queues the next turn, whose text comes piece by piece.
    pub fn stream(&self, request: Request) -> Result<Reply> {
        self.engine.stream(self.turn(request))
    }

    /// Queues the next turn, and returns at once.
    pub fn start(&self, request: Request) -> Result<Reply> {
        self.engine.start(self.turn(request))
    }

    fn turn(&self, request: Request) -> Request {
        Request { session: Some(self.id), ..request }
    }

    /// Later turns take this request's system message, tools and settings for those that they leave out.
    pub fn configure(&self, settings: Request) -> Result<()> {
        self.engine.configure_session(self.id, settings)
    }

    /// Adds a message with no reply: a scripted line, something overheard, or a tool's result.
    pub fn add_message(&self, role: Role, text: &str) -> Result<()> {
        self.engine.add_message(self.id, role, text)
    }

    /// Gives this result to each of the last reply's calls that has none. If no call is open, nothing changes.
    pub fn answer_open_calls(&self, text: &str) -> Result<()> {
        self.engine.answer_open_calls(self.id, text)
    }

    /// Keeps the latest turn with `shown` as its reply, and cancels it if it still runs.
    pub fn interrupt(&self, shown: &str) -> Result<()> {
        self.engine.interrupt_session(self.id, shown)
    }

    /// A copy of the history.
    pub fn info(&self) -> Result<SessionInfo> {
        self.engine.session_info(self.id)
    }

    /// A second session with the same turns so far, sharing their KV.
    pub fn fork(&self) -> Result<Self> {
        Ok(Self::of(self.engine, self.engine.fork_session(self.id)?))
    }

    /// The completed turns as bytes. Without KV they are few, and the first turn after a restore recomputes it.
    pub fn save(&self, with_kv: bool) -> Result<Vec<u8>> {
        self.engine.save_session(self.id, with_kv)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        // An engine that has failed has no session left to close.
        let _ = self.engine.close_session(self.id);
    }
}
