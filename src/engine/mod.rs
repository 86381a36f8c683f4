//! The engine as hosts see it. Every method may be called from any thread.
//!
//! ```text
//! submit ─► prepare ─► mailbox ─► stepper: plan, run, commit ─► mailbox ─► poll
//! ```

mod adapters;
mod completion;
mod controls;
mod create;
mod devices;
mod driver;
mod embedding;
mod ended;
mod grammars;
mod handles;
mod hooks;
mod loading;
mod mailbox;
mod memory;
mod options;
mod pacing;
mod plan;
mod prepare;
mod reply;
mod request;
mod saves;
mod sequence;
mod session;
mod setup;
mod shared;
mod speculation;
mod stats;
mod stepper;
mod submit;
mod task;

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

pub use adapters::{AdapterChoice, AdapterId};
pub use completion::{Completion, Event, Finish, Piece, Score, Status, StreamedCall, Timings};
pub use create::plan;
pub use devices::{ListedGpu, gpus};
use driver::Driver;
pub use embedding::MAX_DOCUMENTS;
pub use handles::{Reply, Session};
#[cfg(feature = "internals")]
pub use hooks::{Hooks, WrapBackend};
pub use loading::Loading;
use mailbox::Mailbox;
pub use options::{Budget, Device, LoadProgress, Log, LogLevel, Options};
pub use plan::{Description, Plan, check_headers, describe};
pub use request::{MAX_CONTINUATIONS, MAX_STOPS, Prompt, Request};
pub use saves::{MAX_SAVED_SESSIONS, RestoredKv, Saved};
use session::Past;
pub use session::{Role, SessionInfo, SessionMessage, SessionStatus};
use shared::Shared;
pub use stats::Stats;
use stepper::Stepper;

use crate::Result;
use crate::error::ensure;
use crate::headroom::claim;
use crate::model::ModelInfo;
use crate::runner::Span;
use crate::sample::Sampling;
use crate::system::{Process, on_large_stack};
use crate::text::Encode;

/// What an engine runs, and on what.
#[derive(Clone, Debug)]
pub struct Info {
    pub model: ModelInfo,
    /// Never `Auto`.
    pub device: Device,
    pub device_name: String,
    /// Why this device was chosen.
    pub device_reason: String,
    /// Sixteen hex digits. Engines with the same id give the same bits for the same request and settings.
    pub arithmetic_id: String,
    pub context_tokens: usize,
    pub vocabulary: usize,
    pub layers: usize,
    pub has_chat_template: bool,
    /// What the model's files recommend, which requests get unless they say otherwise.
    pub sampling: Sampling,
}

/// A loaded model, and the requests that it runs. Dropping it ends its threads and frees all of its memory.
pub struct Engine {
    shared: Arc<Shared>,
    driver: Arc<Driver>,
    /// On a GPU, and from the first background duty on.
    stepping_thread: Mutex<Option<JoinHandle<()>>>,
    process: Process,
}

impl Engine {
    /// Loads a model, and blocks until it is ready.
    pub fn create(options: &Options, progress: &mut LoadProgress) -> Result<Self> {
        create::create(options, &hooks::Hooks::default(), progress)
    }

    /// The same, without reports of progress.
    pub fn load(options: &Options) -> Result<Self> {
        Self::create(options, &mut |_loaded| true)
    }

    fn assemble(shared: Arc<Shared>, stepper: Stepper) -> Result<Self> {
        let driver = Arc::new(Driver::new(shared.clone(), stepper));
        let engine = Self { shared, driver, stepping_thread: Mutex::default(), process: Process::current() };
        if engine.driver.needs_own_thread(&engine.shared.mailbox()) {
            engine.start_stepping_thread()?;
        }
        engine.shared.start_preparation_thread()?;
        Ok(engine)
    }

    /// A forked child has none of the engine's threads, and any of its locks may be held for ever.
    fn shared(&self) -> Result<&Arc<Shared>> {
        ensure!(self.process.is_current(), InvalidArgument, "this engine was created before a fork; create another");
        Ok(&self.shared)
    }

    /// Changes the mail, and has any commands that this adds carried out.
    fn command<T>(&self, post: impl FnOnce(&mut Mailbox) -> Result<T>) -> Result<T> {
        let mut mailbox = self.shared()?.mailbox();
        mailbox.check_running()?;
        let outcome = post(&mut mailbox)?;
        drop(mailbox);
        self.driver.run_commands()?;
        Ok(outcome)
    }

    pub fn info(&self) -> &Info {
        &self.shared.info
    }

    /// Works for about `budget`, or with `None` through one pass. Returns how many requests have not yet ended.
    ///
    /// On a GPU the budget is the card's time. The call returns at once, and a thread of the engine's uses it.
    /// While the engine is paused, a step computes nothing, and one without a budget may sleep for 10 ms.
    pub fn step(&self, budget: Option<Duration>) -> Result<usize> {
        let mailbox = self.shared()?.mailbox();
        // Its requests may never end, so a loop of steps would not either.
        ensure!(!mailbox.stopping, InvalidArgument, "this engine has been stopped");
        let in_background = mailbox.controls.duty_percent.is_some();
        drop(mailbox);
        ensure!(!in_background, InvalidArgument, "this engine steps on its own thread; poll or wait instead");
        self.driver.step(budget)?;
        Ok(self.unfinished())
    }

    pub fn stats(&self) -> Stats {
        let Ok(shared) = self.shared() else { return Stats::default() };
        Stats {
            is_paused: shared.stopwatch.is_paused().into(),
            paused_us: shared.stopwatch.paused_time().as_micros() as u64,
            ..shared.mailbox().stats()
        }
    }

    pub fn tokenize(&self, text: &str, options: Encode) -> Result<Vec<u32>> {
        self.shared.text.encode(text, options)
    }

    /// `show_special` spells out control tokens. Bytes that are not UTF-8 become U+FFFD.
    pub fn detokenize(&self, tokens: &[u32], show_special: bool) -> Result<String> {
        request::check_tokens(tokens, self.shared.info.vocabulary)?;
        let _room = claim(64 * tokens.len(), "the text")?;
        Ok(self.shared.text.decode(tokens, show_special))
    }

    /// What a token adds to a text: perhaps part of a character, and nothing for a control token.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.shared.text.token_bytes(token)
    }

    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> &[u32] {
        self.shared.text.end_tokens()
    }

    /// The request's prompt as the model would see it.
    pub fn prompt_tokens(&self, mut request: Request) -> Result<Vec<u32>> {
        self.encode_now(&mut request)
    }

    /// The request is left with its session's settings.
    fn encode_now(&self, request: &mut Request) -> Result<Vec<u32>> {
        let shared = self.shared()?;
        request.check(shared.info.vocabulary)?;
        let history = request.session.map(|session| shared.mailbox().sessions.history(session)).transpose()?;
        let past = match history {
            Some(history) => shared.join_session(request, &history)??,
            None => Past::none(request)?,
        };
        Ok(on_large_stack(|| shared.encode(request, past))?.tokens)
    }

    /// Records steps, ops and transfers until [`Engine::stop_trace`]. On a GPU, each op is then waited for.
    pub fn start_trace(&self) -> Result<()> {
        self.shared()?;
        self.driver.between_steps(|stepper| {
            stepper.trace.start();
            Ok(())
        })
    }

    pub fn stop_trace(&self) -> Result<Vec<Span>> {
        self.shared()?;
        self.driver.between_steps(|stepper| Ok(stepper.trace.stop()))
    }

    /// Finishes any saves to files, and then ends the engine's threads and wakes every call that waits in it. Dropping
    /// does this too. From a callback, it cancels those saves instead.
    pub fn stop(&self) {
        if let Ok(shared) = self.shared() {
            shared.stop();
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let stepping_thread = self.stepping_thread.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        if !self.process.is_current() {
            // Freeing it would wait for threads that the child does not have.
            std::mem::forget((self.driver.clone(), stepping_thread));
            return;
        }
        self.shared.stop();
        drop(stepping_thread.map(JoinHandle::join));
        self.shared.join_preparation_threads();
    }
}
