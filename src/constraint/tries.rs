//! The vocabulary tries that all grammars of one model share. They are large and slow to build, so they are built on
//! first use and can be released.
//!
//! There is at most one set: tries that a grammar still holds after a release are taken up again, not rebuilt.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use super::parsers::ParserMaker;
use crate::error::catch_panic;
use crate::{Result, interrupt};

/// How often a thread that waits for another's build looks at its own interrupt.
const WAIT: Duration = Duration::from_millis(1);

/// Its lock is never held during a build.
#[derive(Default)]
pub struct SharedTries {
    state: Mutex<State>,
    build_ended: Condvar,
}

#[derive(Default)]
struct State {
    /// Keeps the tries while no grammar uses them.
    kept: Option<Arc<ParserMaker>>,
    alive: Weak<ParserMaker>,
    bytes: usize,
    is_building: bool,
}

impl SharedTries {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// If another thread is building them, this waits, and takes over if that thread fails.
    pub fn get_or_build(&self, build: impl FnOnce() -> Result<ParserMaker>) -> Result<Arc<ParserMaker>> {
        let mut state = self.state();
        while state.is_building {
            interrupt::check()?;
            state = self.build_ended.wait_timeout(state, WAIT).unwrap_or_else(PoisonError::into_inner).0;
        }
        if let Some(tries) = state.alive.upgrade() {
            state.kept = Some(tries.clone());
            return Ok(tries);
        }
        state.is_building = true;
        drop(state);
        let built = catch_panic(build).map(Arc::new);
        let kept = built.clone().ok();
        let alive = kept.as_ref().map_or_else(Weak::new, Arc::downgrade);
        let bytes = kept.as_ref().map_or(0, |tries| tries.bytes());
        *self.state() = State { kept, alive, bytes, is_building: false };
        self.build_ended.notify_all();
        built
    }

    pub fn release(&self) {
        let kept = self.state().kept.take();
        // They are freed outside the lock.
        drop(kept);
    }

    pub fn resident_bytes(&self) -> usize {
        let state = self.state();
        if state.alive.strong_count() > 0 { state.bytes } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use llguidance::toktrie::ApproximateTokEnv;

    use super::*;
    use crate::ErrorKind;
    use crate::interrupt::Interrupt;

    fn build() -> Result<ParserMaker> {
        ParserMaker::new(ApproximateTokEnv::single_byte_env())
    }

    #[test]
    fn released_tries_count_and_are_reused_until_their_last_user_is_gone() {
        let shared = SharedTries::default();
        let held = shared.get_or_build(build).unwrap();
        shared.release();
        assert!(shared.resident_bytes() > 0);
        assert!(Arc::ptr_eq(&held, &shared.get_or_build(build).unwrap()));
        drop(held);
        assert!(shared.resident_bytes() > 0);
        shared.release();
        assert_eq!(shared.resident_bytes(), 0);
    }

    #[test]
    fn a_build_blocks_no_other_call_and_one_that_fails_is_made_again() {
        let shared = &SharedTries::default();
        let raised = Interrupt::default();
        raised.raise();
        let (start, started) = channel();
        let (go_on, may_go_on) = channel();
        std::thread::scope(|scope| {
            let builder = scope.spawn(move || {
                shared.get_or_build(|| {
                    start.send(()).unwrap();
                    may_go_on.recv().unwrap();
                    Err(crate::error::error!(Cancelled, "its request was cancelled"))
                })
            });
            started.recv().unwrap();
            shared.release();
            let resident_bytes = shared.resident_bytes();
            let waited = raised.watch(|| shared.get_or_build(build));
            go_on.send(()).unwrap();
            assert_eq!(resident_bytes, 0);
            assert_eq!(waited.err().map(|error| error.kind), Some(ErrorKind::Cancelled));
            assert!(shared.get_or_build(build).is_ok() && builder.join().unwrap().is_err());
        });
    }
}
