//! The calls that change how hard a running engine works: pausing, its threads and its duty. None of them waits for a
//! step, and none changes a reply.

use std::sync::PoisonError;

use super::Engine;
use super::options::{check_duty, threads_on};
use crate::Result;
use crate::error::within;
use crate::pool::MAX_THREADS;
use crate::system::spawn;

/// What the host has last asked for. The stepper follows it when it next reads the mail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Controls {
    pub threads: usize,
    /// `None` while the host steps.
    pub duty_percent: Option<u32>,
}

impl Controls {
    /// Only at a full duty does each step follow the last at once.
    pub fn rests_between_steps(self) -> bool {
        self.duty_percent != Some(100)
    }
}

impl Engine {
    /// Stops computing, and stops the clock that deadlines and timings go by. A step or a background slice that is
    /// running stops at its end. Every other call still works, and steps still end cancelled requests and give memory
    /// back. Pausing a paused engine does nothing.
    pub fn pause(&self) -> Result<()> {
        let shared = self.shared()?;
        shared.change(|_| shared.stopwatch.pause());
        Ok(())
    }

    /// Goes on where [`Engine::pause`] stopped. Resuming an engine that is not paused does nothing.
    pub fn resume(&self) -> Result<()> {
        let shared = self.shared()?;
        shared.change(|_| shared.stopwatch.resume());
        Ok(())
    }

    /// Changes [`super::Options::threads`] from the next step on. On the CPU, each thread beyond those that the engine
    /// was created with takes its scratch from the budget, and joins in after the running pass.
    pub fn set_threads(&self, threads: usize) -> Result<()> {
        let shared = self.shared()?;
        shared.mailbox().check_running()?;
        within("threads", threads, 1, MAX_THREADS)?;
        let bytes = shared.sizes.added_thread_bytes(threads);
        let no_room = |error: crate::Error| error.within(format_args!("there is no room for {threads} threads"));
        // Asked twice: a refusal should start no thread, and the budget may change while they start.
        shared.mailbox().promises.check_thread_bytes(bytes).map_err(no_room)?;
        if shared.options.workers.is_some() {
            threads_on(&shared.workers, Some(threads))?;
        } else {
            shared.workers.grow_to(threads)?;
        }
        shared.change(|mailbox| {
            mailbox.promises.check_thread_bytes(bytes).map_err(no_room)?;
            mailbox.meter.stats.memory_pending |= u64::from(bytes != mailbox.promises.thread_bytes);
            mailbox.promises.thread_bytes = bytes;
            mailbox.controls.threads = threads;
            Ok(())
        })
    }

    /// Changes [`super::Options::background_duty_percent`]. So a host that steps can hand that over to the engine's
    /// thread for a while, and take it back with `None`.
    pub fn set_background_duty(&self, percent: Option<u32>) -> Result<()> {
        let shared = self.shared()?;
        shared.mailbox().check_running()?;
        check_duty(percent)?;
        if percent.is_some() {
            self.start_stepping_thread()?;
        }
        shared.change(|mailbox| {
            mailbox.controls.duty_percent = percent;
            // A thread that waits for a reply may now have to step.
            mailbox.events.wake_all_listeners();
        });
        Ok(())
    }

    /// Does nothing if it has been started.
    pub(super) fn start_stepping_thread(&self) -> Result<()> {
        let mut thread = self.stepping_thread.lock().unwrap_or_else(PoisonError::into_inner);
        if thread.is_none() {
            let driver = self.driver.clone();
            *thread = Some(spawn("engine-step", move || driver.serve())?);
        }
        Ok(())
    }
}
