//! Who may touch the stepper, and when: the host's steps, the engine's own thread, and calls that change the cache.
//!
//! On the CPU, a step works on the caller's thread. On a GPU, a step with a budget only grants that much of the card's
//! time to the engine's thread, which waits for the card between one pass and the next so that the host need not.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::Shared;
use super::mailbox::{GrantUse, Mailbox};
use super::options::{Device, LogLevel};
use super::pacing::{Credit, Duty, Times, join_grants};
use super::stepper::{Outcome, StepMode, Stepped, Stepper};
use crate::Result;
use crate::backend::Limit;
use crate::error::{catch_panic, ensure};
use crate::float_env::with_default_float_mode;
use crate::weights::is_in_reader;

/// How long a step with a budget looks out for the end of another thread's call.
const PATIENCE: Duration = Duration::from_micros(200);
/// How long a whole-pass step sleeps on a paused engine. A loop of such steps must not spin, and the thread that steps
/// may be the only one that can resume.
const PAUSED_STEP: Duration = Duration::from_millis(10);

fn refuse_in_reader() -> Result<()> {
    ensure!(!is_in_reader(), Busy, "a read callback may not make a call that waits for a step; make it afterwards");
    Ok(())
}

pub struct Driver {
    shared: Arc<Shared>,
    stepper: Mutex<Stepper>,
    is_stepping: AtomicBool,
}

impl Driver {
    pub fn new(shared: Arc<Shared>, stepper: Stepper) -> Self {
        Self { shared, stepper: Mutex::new(stepper), is_stepping: AtomicBool::new(false) }
    }

    fn is_on_gpu(&self) -> bool {
        self.shared.info.device != Device::Cpu
    }

    /// Whether [`Driver::serve`] has anything to do.
    pub fn needs_own_thread(&self, mailbox: &Mailbox) -> bool {
        self.is_on_gpu() || mailbox.controls.duty_percent.is_some()
    }

    /// Runs `work` between two steps, after any commands in the mail. It may leave the next step something to do.
    pub fn between_steps<T>(&self, work: impl FnOnce(&mut Stepper) -> Result<T>) -> Result<T> {
        refuse_in_reader()?;
        self.shared.mailbox().access.callers += 1;
        let outcome = self.call(self.lock(), work);
        self.shared.change(|mailbox| mailbox.access.callers -= 1);
        outcome
    }

    /// Carries out the commands in the mail. While a card is working, it leaves them to the thread that waits for it,
    /// and inside a read callback to the step that made the call.
    pub fn run_commands(&self) -> Result<()> {
        if is_in_reader() {
            self.shared.change(|_| ());
            return Ok(());
        }
        if !self.is_on_gpu() {
            return self.between_steps(|_| Ok(()));
        }
        let outcome = self.stepper.try_lock().map_or(Ok(()), |stepper| self.call(stepper, |_| Ok(())));
        self.shared.change(|_| ());
        outcome
    }

    fn call<T>(&self, stepper: MutexGuard<Stepper>, work: impl FnOnce(&mut Stepper) -> Result<T>) -> Result<T> {
        self.with_stepper(stepper, |stepper| {
            stepper.run_commands();
            let outcome = work(stepper);
            stepper.publish();
            outcome
        })
    }

    /// Work under the lock catches its panics, so the lock is never poisoned.
    fn lock(&self) -> MutexGuard<'_, Stepper> {
        self.stepper.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After a fatal error the stepper cannot go on, so every request ends and the engine only reports it.
    fn with_stepper<T>(
        &self,
        mut stepper: MutexGuard<Stepper>,
        work: impl FnOnce(&mut Stepper) -> Result<T>,
    ) -> Result<T> {
        self.shared.mailbox().check_running()?;
        let outcome = catch_panic(|| with_default_float_mode(|| work(&mut stepper)));
        let mut warnings = stepper.take_warnings();
        if let Some(error) = outcome.as_ref().err().filter(|error| error.stops_the_engine()) {
            let error = error.clone().within("the engine has stopped");
            warnings.push(error.to_string());
            stepper.give_up(&error);
        }
        drop(stepper);
        for warning in warnings {
            self.shared.options.log(LogLevel::Warning, &warning);
        }
        outcome
    }

    /// A step deals with every other error itself, so one that it returns has stopped the engine.
    fn step_with(&self, stepper: MutexGuard<Stepper>, mode: StepMode) -> Result<Stepped> {
        self.with_stepper(stepper, |stepper| stepper.step(mode))
    }

    /// Calls that want the stepper go first.
    fn step_after_callers(&self, mode: StepMode) -> Result<Stepped> {
        drop(self.shared.wait_while(&self.shared.changed, None, |mailbox| mailbox.access.callers > 0));
        self.step_with(self.lock(), mode)
    }

    /// Sleeps until the mail has changed since `changes`, or until a time.
    fn await_change(&self, changes: u64, until_us: Option<u64>) {
        let shared = &self.shared;
        let time = until_us.map(|until_us| Duration::from_micros(until_us.saturating_sub(shared.now_us())));
        let timeout = time.map(|time| shared.clock.begin_sleep(time));
        drop(shared.wait_while(&shared.changed, timeout, |mailbox| mailbox.changes == changes));
    }

    pub fn step(&self, budget: Option<Duration>) -> Result<()> {
        let start = Instant::now();
        refuse_in_reader()?;
        ensure!(!self.is_stepping.swap(true, Relaxed), Busy, "another step is running; steps may not overlap");
        let outcome = match budget.filter(|&budget| start.checked_add(budget).is_some()) {
            None => self.step_one_pass(),
            Some(budget) if self.is_on_gpu() => self.grant(budget, start),
            Some(budget) => self.step_until(start + budget),
        };
        self.is_stepping.store(false, Relaxed);
        outcome
    }

    /// Another thread's call that takes long, such as a save, costs the step its turn.
    fn step_until(&self, deadline: Instant) -> Result<()> {
        let patient_until = deadline.min(Instant::now() + PATIENCE);
        loop {
            let has_callers = self.shared.mailbox().access.callers > 0;
            if !has_callers && let Ok(stepper) = self.stepper.try_lock() {
                let limit = Limit { deadline: Some(deadline), device_time: None };
                return self.step_with(stepper, StepMode::Limited(limit)).map(drop);
            }
            if Instant::now() >= patient_until {
                return Ok(());
            }
            std::thread::yield_now();
        }
    }

    /// Waits for requests that are being prepared or collected, so that a loop of steps never spins.
    fn step_one_pass(&self) -> Result<()> {
        let shared = &self.shared;
        let completed = shared.mailbox().meter.stats.requests_completed;
        while let Outcome::Idle { changes, until_us } = self.step_after_callers(StepMode::OnePass)?.outcome {
            let mailbox = shared.mailbox();
            if mailbox.unfinished() == 0 || mailbox.stopping || mailbox.meter.stats.requests_completed != completed {
                break;
            }
            drop(mailbox);
            if shared.stopwatch.is_paused() {
                drop(shared.wait_while(&shared.changed, Some(PAUSED_STEP), |mailbox| mailbox.changes == changes));
                break;
            }
            self.await_change(changes, until_us);
        }
        Ok(())
    }

    /// Cancels and deadlines take effect before it returns, unless the card is still using the last step's time.
    fn grant(&self, budget: Duration, start: Instant) -> Result<()> {
        if let Ok(stepper) = self.stepper.try_lock() {
            self.with_stepper(stepper, |stepper| {
                stepper.read_mail_once();
                Ok(())
            })?;
        }
        let mut mailbox = self.shared.mailbox();
        mailbox.check_running()?;
        // Another thread may have set a duty since this step began.
        if mailbox.controls.duty_percent.is_none() {
            mailbox.access.grant = Some(join_grants(mailbox.access.grant.unwrap_or_default(), budget));
        }
        if mailbox.unfinished() > 0 {
            mailbox.meter.steps.record(start.elapsed().as_micros() as u64);
        }
        drop(mailbox);
        self.shared.changed.notify_all();
        Ok(())
    }

    /// The engine's own thread. It ends when the engine stops, or has failed and told every request why.
    pub fn serve(&self) {
        self.shared.workers.place_this_thread();
        let _told = self.follow_duty();
        self.shared.change(|mailbox| mailbox.access.grant_use = GrantUse::Over);
    }

    /// Goes round once for each change of the duty.
    fn follow_duty(&self) -> Result<()> {
        let shared = &self.shared;
        loop {
            let mut mailbox = shared.wait_while(&shared.changed, None, |mailbox| !self.needs_own_thread(mailbox));
            if mailbox.stopping {
                return Ok(());
            }
            if let Some(percent) = mailbox.controls.duty_percent {
                mailbox.access.grant = None;
                mailbox.access.grant_use = GrantUse::Over;
                shared.publish_change(mailbox);
                self.keep_duty(percent)?;
            } else {
                drop(mailbox);
                self.use_grants()?;
            }
        }
    }

    fn work_for(&self, slice: Times, make_mode: fn(Limit) -> StepMode) -> Result<Stepped> {
        let limit =
            Limit { deadline: Some(self.shared.clock.deadline_after(slice.host)), device_time: Some(slice.device) };
        self.step_after_callers(make_mode(limit))
    }

    fn use_grants(&self) -> Result<()> {
        let shared = &self.shared;
        let mut credit = Credit::default();
        loop {
            let has_duty = |mailbox: &Mailbox| mailbox.controls.duty_percent.is_some();
            let has_nothing_to_do =
                |mailbox: &Mailbox| !mailbox.has_time_to_use() && mailbox.commands.is_empty() && !has_duty(mailbox);
            let mut mailbox = shared.wait_while(&shared.changed, None, has_nothing_to_do);
            if mailbox.stopping || has_duty(&mailbox) {
                return Ok(());
            }
            if !mailbox.has_time_to_use() {
                drop(mailbox);
                self.between_steps(|_| Ok(()))?;
                continue;
            }
            let was_waiting = matches!(mailbox.access.grant_use, GrantUse::Waiting { .. });
            if let Some(budget) = mailbox.access.grant.take() {
                if was_waiting {
                    credit.forfeit();
                }
                credit.grant(budget);
            }
            mailbox.access.grant_use = GrantUse::Working;
            drop(mailbox);

            let Stepped { outcome, spent } = self.work_for(credit.slice(), StepMode::Granted)?;
            credit.charge(spent);
            let mut mailbox = shared.mailbox();
            mailbox.access.grant_use = match outcome {
                _ if credit.is_spent() => GrantUse::Over,
                Outcome::Busy => continue,
                Outcome::Idle { changes, .. } if changes != mailbox.changes || !mailbox.preparation.is_idle() => {
                    GrantUse::Waiting { changes }
                }
                Outcome::Idle { .. } => GrantUse::Over,
            };
            if mailbox.access.grant_use == GrantUse::Over {
                credit.forfeit();
            }
            drop(mailbox);
            shared.changed.notify_all();
        }
    }

    fn keep_duty(&self, percent: u32) -> Result<()> {
        let shared = &self.shared;
        let goes_on = |mailbox: &Mailbox| !mailbox.stopping && mailbox.controls.duty_percent == Some(percent);
        let mut duty = Duty::new(percent, self.is_on_gpu());
        let mut counted_until = shared.clock.now();
        while goes_on(&shared.mailbox()) {
            let Stepped { outcome, spent } = self.work_for(duty.slice(), StepMode::Background)?;
            let now = shared.clock.now();
            let rest = duty.rest_after(now - counted_until, spent);
            counted_until = now;
            // A change of the duty that came before the step is already counted in `changes`.
            if let Outcome::Idle { changes, until_us } = outcome
                && goes_on(&shared.mailbox())
            {
                self.await_change(changes, until_us);
            }
            let rest = rest.saturating_sub(shared.clock.now() - now);
            if !rest.is_zero() {
                drop(shared.wait_while(&shared.changed, Some(shared.clock.begin_sleep(rest)), goes_on));
            }
        }
        Ok(())
    }
}
