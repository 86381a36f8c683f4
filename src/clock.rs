//! The time by which work is paced, which a test can replace with a simulated one, and the time that requests go by.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub trait Clock: Send + Sync {
    fn now(&self) -> Instant;

    /// Called before a timed sleep; returns how long the thread must really sleep. A simulated clock jumps ahead
    /// instead and returns zero.
    fn begin_sleep(&self, time: Duration) -> Duration;

    /// The real time at which work on the host must stop if it is to take `time` by this clock.
    fn deadline_after(&self, time: Duration) -> Instant {
        Instant::now() + time
    }
}

pub type SharedClock = Arc<dyn Clock>;

pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn begin_sleep(&self, time: Duration) -> Duration {
        time
    }
}

/// Counts the time for which an engine has not been paused. It never runs backwards.
pub struct Stopwatch {
    clock: SharedClock,
    started: Instant,
    pauses: Mutex<Pauses>,
}

#[derive(Default)]
struct Pauses {
    /// The length of those that have ended.
    earlier: Duration,
    current_since: Option<Instant>,
}

impl Stopwatch {
    pub fn start(clock: SharedClock) -> Self {
        Self { started: clock.now(), clock, pauses: Mutex::default() }
    }

    pub fn elapsed(&self) -> Duration {
        let pauses = self.pauses();
        let until = pauses.current_since.unwrap_or_else(|| self.clock.now());
        (until - self.started).saturating_sub(pauses.earlier)
    }

    pub fn is_paused(&self) -> bool {
        self.pauses().current_since.is_some()
    }

    pub fn paused_time(&self) -> Duration {
        let pauses = self.pauses();
        pauses.earlier + pauses.current_since.map_or(Duration::ZERO, |since| self.clock.now() - since)
    }

    pub fn pause(&self) {
        self.pauses().current_since.get_or_insert_with(|| self.clock.now());
    }

    pub fn resume(&self) {
        let mut pauses = self.pauses();
        if let Some(since) = pauses.current_since.take() {
            pauses.earlier += self.clock.now() - since;
        }
    }

    fn pauses(&self) -> MutexGuard<'_, Pauses> {
        self.pauses.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
