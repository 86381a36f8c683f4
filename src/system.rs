//! What this machine has to spare, and threads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{Builder, JoinHandle};

use sysinfo::System;

use crate::Result;
use crate::error::{catch_panic, error};
use crate::float_env::with_default_float_mode;
use crate::headroom::claim;
use crate::relay::relay;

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
    claim(stack_bytes, "a thread")?;
    let builder = Builder::new().name(name.into()).stack_size(stack_bytes);
    relay(|| builder.spawn(|| with_default_float_mode(work))).map_err(no_thread)
}

/// Runs work that may recurse deeply, whatever the size of the caller's stack.
pub fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_stack(0, work)
}

/// The same, for work whose depth grows with its input.
pub fn on_stack<T: Send>(more_bytes: usize, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    claim(STACK_BYTES + more_bytes, "a thread")?;
    let work = || catch_panic(|| with_default_float_mode(work));
    let builder = Builder::new().name(format!("{THREAD_PREFIX}call")).stack_size(STACK_BYTES + more_bytes);
    let run = || std::thread::scope(|scope| Ok(builder.spawn_scoped(scope, work)?.join()));
    relay(run).map_err(no_thread)?.expect("panics are caught on the thread")
}

/// Work on a thread of its own while the caller does something else. Dropping it waits for the thread.
pub struct Beside<T> {
    thread: Option<JoinHandle<Result<T>>>,
    has_failed: Arc<AtomicBool>,
}

impl<T: Send + 'static> Beside<T> {
    pub fn start(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<Self> {
        let has_failed = Arc::<AtomicBool>::default();
        let flag = has_failed.clone();
        let thread = spawn("engine-beside", move || catch_panic(work).inspect_err(|_| flag.store(true, Relaxed)))?;
        Ok(Self { thread: Some(thread), has_failed })
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    pub fn finish(mut self) -> Result<T> {
        self.thread.take().and_then(|thread| thread.join().ok()).expect("panics are caught on the thread")
    }
}

impl<T> Drop for Beside<T> {
    fn drop(&mut self) {
        drop(self.thread.take().map(JoinHandle::join));
    }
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

/// One thread per fast physical core that the process may use, within any container limit. A core's second thread
/// adds no arithmetic or bandwidth, and an efficiency core would be the last to finish every stage.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let cores = fast_cores(|path| std::fs::read_to_string(path).ok()).or_else(System::physical_core_count);
    allowed.min(cores.unwrap_or(allowed)).max(1)
}

/// From Linux's description of the processors; `None` elsewhere.
fn fast_cores(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let status = read("/proc/thread-self/status")?;
    let allowed = cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    // Intel lists its efficiency cores; Arm gives each core a capacity.
    let atoms = read("/sys/devices/cpu_atom/cpus").and_then(|list| cpu_list(&list)).unwrap_or_default();
    let core = |cpu: usize| {
        let file = |name: &str| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{name}"));
        let capacity = file("cpu_capacity").and_then(|text| text.trim().parse().ok()).unwrap_or(1024);
        Some((file("topology/thread_siblings_list")?, if atoms.contains(&cpu) { 1 } else { capacity }))
    };
    let cores: BTreeMap<String, u32> = allowed.into_iter().filter_map(core).collect();
    let fastest = cores.values().max()?;
    Some(cores.values().filter(|&capacity| 2 * capacity > *fastest).count())
}

/// Reads a list such as `0-3,8`.
fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    Some(text.trim().split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Processors 0 to 7 are four cores of two threads; 8 to 11 are slower, in Intel's way or in Arm's.
    fn cores(allowed: &str, is_arm: bool) -> Option<usize> {
        fast_cores(|path| {
            let numbered = path.strip_prefix("/sys/devices/system/cpu/cpu").and_then(|rest| rest.split_once('/'));
            match numbered.map(|(cpu, file)| (cpu.parse::<usize>().unwrap(), file)) {
                Some((cpu, "cpu_capacity")) => is_arm.then(|| ["1024\n", "850\n", "400\n"][cpu / 4].into()),
                Some((cpu, _)) if cpu < 8 => Some(format!("{}-{}\n", cpu & !1, cpu | 1)),
                Some((cpu, _)) => Some(format!("{cpu}\n")),
                None if path.contains("atom") => (!is_arm).then(|| "8-11\n".into()),
                None => Some(format!("Name:\tgame\nCpus_allowed_list:\t{allowed}\n")),
            }
        })
    }

    #[test]
    fn default_threads_count_the_fast_cores_that_are_allowed() {
        for is_arm in [false, true] {
            assert_eq!(["0-11", "0-1,4,9", "8-10"].map(|allowed| cores(allowed, is_arm)), [4, 2, 3].map(Some));
        }
    }
}
