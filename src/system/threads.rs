//! Starts our threads. They take none of the host's signals, and compute in the default floating-point mode.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use super::claim_address_space;
use super::relay::relay;
use crate::Result;
use crate::error::{catch_panic, error};
use crate::float_env::with_default_float_mode;

/// Begins the name of every thread of ours.
pub const THREAD_PREFIX: &str = "engine-";
/// Templates and JSON recurse; only the pages that they touch become resident.
const STACK_BYTES: usize = 64 << 20;
const WORKER_STACK_BYTES: usize = 2 << 20;

/// Starts a thread, which does not keep the floating-point mode that it inherits from the host's.
pub fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    spawn_with(name, STACK_BYTES, work)
}

/// [`spawn`], for one of many threads that run only kernels.
pub fn spawn_worker(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    spawn_with(name, WORKER_STACK_BYTES, work)
}

fn spawn_with<T: Send + 'static>(
    name: &str,
    stack_bytes: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    claim_address_space(stack_bytes, "a thread")?;
    let builder = Builder::new().name(name.into()).stack_size(stack_bytes);
    let run = || {
        IS_OWN_THREAD.set(true);
        with_default_float_mode(work)
    };
    relay(|| builder.spawn(run)).map_err(no_thread)
}

thread_local! {
    /// It has no destructor. `thread::current` would leave one on a host's thread, to run after the library is unloaded.
    static IS_OWN_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Whether this module has started the calling thread.
pub fn is_own_thread() -> bool {
    IS_OWN_THREAD.get()
}

/// Runs work that may recurse deeply, whatever the size of the caller's stack.
pub fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_stack(0, work)
}

/// The same, for work whose depth grows with its input.
pub fn on_stack<T: Send>(more_bytes: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    claim_address_space(STACK_BYTES + more_bytes, "a thread")?;
    let work = crate::interrupt::carried(|| {
        IS_OWN_THREAD.set(true);
        catch_panic(|| with_default_float_mode(work))
    });
    let builder = Builder::new().name(format!("{THREAD_PREFIX}call")).stack_size(STACK_BYTES + more_bytes);
    let run = || std::thread::scope(|scope| Ok(builder.spawn_scoped(scope, work)?.join()));
    relay(run).map_err(no_thread)?.expect("panics are caught on the thread")
}

/// How long a step may sleep and still wake by its deadline. Windows rounds a sleep up to its timer's tick, of up to
/// 16 ms, so there the thread only yields, and the step asks again.
pub fn safe_sleep_time(deadline: Option<Instant>) -> Duration {
    let Some(deadline) = deadline else { return Duration::MAX };
    if cfg!(windows) {
        std::thread::yield_now();
        return Duration::ZERO;
    }
    deadline.saturating_duration_since(Instant::now())
}

/// Work on a thread of its own while the caller does something else. Dropping it waits for the thread.
pub struct BackgroundTask<T> {
    thread: Option<JoinHandle<Result<T>>>,
    has_failed: Arc<AtomicBool>,
}

impl<T: Send + 'static> BackgroundTask<T> {
    pub fn start(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        let has_failed = Arc::<AtomicBool>::default();
        let flag = has_failed.clone();
        let thread = spawn("engine-beside", move || catch_panic(work).inspect_err(|_| flag.store(true, Relaxed)))?;
        Ok(Self { thread: Some(thread), has_failed })
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// Whether [`BackgroundTask::finish`] would return at once.
    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_some_and(JoinHandle::is_finished)
    }

    pub fn finish(mut self) -> Result<T> {
        self.thread.take().and_then(|thread| thread.join().ok()).expect("panics are caught on the thread")
    }
}

impl<T> Drop for BackgroundTask<T> {
    fn drop(&mut self) {
        drop(self.thread.take().map(JoinHandle::join));
    }
}

fn no_thread(cause: std::io::Error) -> crate::Error {
    error!(OutOfMemory, "cannot start a thread: {cause}")
}
