//! What this machine has to spare, and threads.

use std::thread::{Builder, JoinHandle};

use sysinfo::System;

use crate::Result;
use crate::error::{catch_panic, error};
use crate::float_env::with_default_float_mode;
use crate::relay::relay;

/// Begins the name of every thread of ours.
pub const THREAD_PREFIX: &str = "engine-";
/// Templates and JSON recurse; only the pages that they touch become resident.
const STACK_BYTES: usize = 16 << 20;

/// Starts a thread, which does not keep the floating-point mode that it inherits from the host's.
pub fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    let builder = Builder::new().name(name.into()).stack_size(STACK_BYTES);
    relay(|| builder.spawn(|| with_default_float_mode(work))).map_err(no_thread)
}

/// Runs work that may recurse deeply, whatever the size of the caller's stack.
pub fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let work = || catch_panic(|| with_default_float_mode(work));
    let builder = Builder::new().name(format!("{THREAD_PREFIX}call")).stack_size(STACK_BYTES);
    let run = || std::thread::scope(|scope| Ok(builder.spawn_scoped(scope, work)?.join()));
    relay(run).map_err(no_thread)?.expect("panics are caught on the thread")
}

fn no_thread(cause: std::io::Error) -> crate::Error {
    error!(OutOfMemory, "cannot start a thread: {cause}")
}

/// RAM that can be taken without swapping, within any container limit.
pub fn available_ram_bytes() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    // The container's own count of free memory includes the page cache as used, so only resident memory is subtracted.
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(container) as usize
}

/// One thread per physical core that the process may use: a core's second thread adds no arithmetic or bandwidth.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    allowed.min(System::physical_core_count().unwrap_or(allowed)).max(1)
}
