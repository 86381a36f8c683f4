//! Who may touch the stepper, and when: the host's steps, the background thread, and calls that change the cache.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::Shared;
use super::options::LogLevel;
use super::request::Finish;
use super::stepper::{Outcome, Stepper};
use crate::error::{catch_panic, ensure};
use crate::float_env::with_default_float_mode;
use crate::{ErrorKind, Result};

/// How long the background thread works before it reads the clock for its duty, and lets other calls in.
const BACKGROUND_SLICE: Duration = Duration::from_millis(4);
/// How often to look at a GPU that is working, or at a stepper that another call holds.
const POLL: Duration = Duration::from_micros(50);

pub struct Driver {
    shared: Arc<Shared>,
    stepper: Mutex<Stepper>,
    is_stepping: AtomicBool,
    /// Calls that want the stepper; steps let them go first.
    waiting: AtomicUsize,
}

impl Driver {
    pub fn new(shared: Arc<Shared>, stepper: Stepper) -> Self {
        Self { shared, stepper: Mutex::new(stepper), is_stepping: AtomicBool::new(false), waiting: AtomicUsize::new(0) }
    }

    /// Runs `work` between two steps. It may leave the next step something to do.
    pub fn between_steps<T>(&self, work: impl FnOnce(&mut Stepper) -> Result<T>) -> Result<T> {
        self.waiting.fetch_add(1, Relaxed);
        let outcome = self.with_stepper(self.stepper.lock().unwrap_or_else(PoisonError::into_inner), |stepper| {
            let outcome = work(stepper);
            stepper.publish_stats();
            outcome
        });
        self.waiting.fetch_sub(1, Relaxed);
        self.shared.change(|_| ());
        outcome
    }

    /// After a bug or a lost device the stepper cannot be trusted, so every request ends and the engine only reports it.
    fn with_stepper<T>(
        &self,
        mut stepper: MutexGuard<Stepper>,
        work: impl FnOnce(&mut Stepper) -> Result<T>,
    ) -> Result<T> {
        self.shared.mailbox().failure.clone().map_or(Ok(()), Err)?;
        let outcome = catch_panic(|| with_default_float_mode(|| work(&mut stepper)));
        let mut warnings = std::mem::take(&mut stepper.memory.warnings);
        if let Some(error) =
            outcome.as_ref().err().filter(|error| matches!(error.kind, ErrorKind::Device | ErrorKind::Internal))
        {
            let error = error.clone().within("the engine has stopped");
            warnings.push(error.to_string());
            self.shared.change(|mailbox| {
                let mut ids: Vec<_> = mailbox.tickets.keys().copied().collect();
                ids.sort_unstable();
                ids.into_iter()
                    .for_each(|id| mailbox.end_unscheduled(id, Finish::Failed(error.clone()), self.shared.now_us()));
                mailbox.failure = Some(error);
            });
        }
        drop(stepper);
        warnings.iter().for_each(|warning| self.shared.options.log(LogLevel::Warning, warning));
        outcome
    }

    /// Calls that want the stepper go first. One that outlasts the deadline, such as a save, costs the step its turn.
    fn take_turn(&self, deadline: Option<Instant>) -> Option<MutexGuard<'_, Stepper>> {
        loop {
            // Work under the lock catches its panics, so the lock is never poisoned.
            if self.waiting.load(Relaxed) == 0
                && let Ok(stepper) = self.stepper.try_lock()
            {
                return Some(stepper);
            }
            if deadline.is_some_and(|deadline| Instant::now() + 2 * POLL > deadline) {
                return None;
            }
            std::thread::sleep(POLL);
        }
    }

    fn step_once(&self, deadline: Option<Instant>) -> Result<Outcome> {
        let Some(stepper) = self.take_turn(deadline) else { return Ok(Outcome::Busy) };
        self.with_stepper(stepper, |stepper| stepper.step(deadline))
    }

    /// Sleeps until the mail has changed since `changes`, or until a time.
    fn await_change(&self, changes: u64, until_us: Option<u64>) {
        let timeout = until_us.map(|until_us| Duration::from_micros(until_us.saturating_sub(self.shared.now_us())));
        drop(
            self.shared
                .wait_while(&self.shared.changed, timeout, |mailbox| mailbox.changes == changes && !mailbox.stopping),
        );
    }

    pub fn step(&self, budget: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        ensure!(!self.is_stepping.swap(true, Relaxed), Busy, "another step is running; steps may not overlap");
        let outcome = match budget.and_then(|budget| start.checked_add(budget)) {
            Some(deadline) => self.step_once(Some(deadline)).map(drop),
            None => self.step_one_pass(),
        };
        self.is_stepping.store(false, Relaxed);
        outcome
    }

    /// Waits for requests that are being prepared or collected, so that a loop of steps never spins.
    fn step_one_pass(&self) -> Result<()> {
        let completed = self.shared.mailbox().meter.stats.requests_completed;
        while let Outcome::Idle { changes, until_us } = self.step_once(None)? {
            let mailbox = self.shared.mailbox();
            if mailbox.tickets.is_empty() || mailbox.stopping || mailbox.meter.stats.requests_completed != completed {
                break;
            }
            drop(mailbox);
            self.await_change(changes, until_us);
        }
        Ok(())
    }

    pub fn step_until_stopped(&self, duty_percent: u32) {
        while !self.shared.mailbox().stopping {
            let Some(stepper) = self.take_turn(Some(Instant::now() + BACKGROUND_SLICE)) else { continue };
            let start = Instant::now();
            let Ok(outcome) = self.with_stepper(stepper, |stepper| stepper.step(Some(start + BACKGROUND_SLICE))) else {
                return;
            };
            let worked = start.elapsed();
            let gpu_is_working = outcome == Outcome::Busy && worked < BACKGROUND_SLICE;
            let rest =
                worked * (100 - duty_percent) / duty_percent + if gpu_is_working { POLL } else { Duration::ZERO };
            if !rest.is_zero() {
                drop(self.shared.wait_while(&self.shared.changed, Some(rest), |mailbox| !mailbox.stopping));
            }
            if let Outcome::Idle { changes, until_us } = outcome {
                self.await_change(changes, until_us);
            }
        }
    }
}
