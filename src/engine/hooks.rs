//! What tests put in place of the real thing, and the calls by which they look inside an engine.

use std::sync::Arc;

#[cfg(feature = "internals")]
use super::Engine;
use crate::backend::Backend;
use crate::clock::{SharedClock, SystemClock};

pub type WrapBackend = Arc<dyn Fn(Box<dyn Backend>) -> Box<dyn Backend> + Send + Sync>;

#[derive(Clone)]
pub struct Hooks {
    pub clock: SharedClock,
    /// Gets the back end of the main model, and that of any draft model.
    pub wrap_backend: Option<WrapBackend>,
    /// For a test that creates hundreds of engines on the stand-in driver.
    pub skips_self_test: bool,
    /// Takes the place of what the trial of a GPU against the CPU has measured.
    pub speed_ratio: Option<f64>,
}

impl Default for Hooks {
    fn default() -> Self {
        Self { clock: Arc::new(SystemClock), wrap_backend: None, skips_self_test: false, speed_ratio: None }
    }
}

#[cfg(feature = "internals")]
impl Engine {
    pub fn create_with(
        options: &super::Options,
        hooks: Hooks,
        progress: &mut super::LoadProgress,
    ) -> crate::Result<Self> {
        super::create::create(options, &hooks, progress)
    }

    /// Panics unless every request, page, matcher and byte is accounted for. An engine that has stopped is not checked.
    pub fn audit(&self) {
        let audited = self.driver.between_steps(|stepper| {
            stepper.audit();
            Ok(true)
        });
        if let Err(error) = audited {
            assert!(error.message.starts_with("the engine has stopped"), "{error}");
        }
    }

    /// Blocks until no request or grammar is being prepared.
    pub fn await_preparation(&self) {
        drop(self.shared.wait_while(&self.shared.changed, None, |mailbox| !mailbox.preparation.is_idle()));
    }

    /// Blocks until the engine's thread has used the time that steps have granted it, or has nothing to do.
    pub fn await_rest(&self) {
        drop(
            self.shared.wait_while(&self.shared.changed, None, |mailbox| {
                mailbox.failure.is_none() && mailbox.has_time_to_use()
            }),
        );
    }

    /// The card's time that the engine has used so far.
    pub fn device_busy(&self) -> crate::Result<std::time::Duration> {
        self.driver.between_steps(|stepper| Ok(stepper.usage().device_busy))
    }

    /// The bookkeeping done so far: a measure of steps' time that needs no clock.
    pub fn work_done(&self) -> u64 {
        self.driver.between_steps(|stepper| Ok(stepper.work_done())).unwrap_or(0)
    }
}
