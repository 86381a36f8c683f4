//! Pausing, threads, the duty, and workers that engines share.

use std::ffi::c_char;

use super::barrier::guard;
use super::handles::{Table, new_handle, with_engine};
use super::input::{choice, count_if_set, slice};
use super::library::{EngineHandle, EngineStatus, EngineWorkersHandle};
use super::output::required;
use crate::error::error;
use crate::{Error, Result, WorkerOptions, WorkerPriority, Workers};

/// As any new thread has it.
pub const ENGINE_WORKER_PRIORITY_NORMAL: u32 = 0;
pub const ENGINE_WORKER_PRIORITY_LOW: u32 = 1;
pub const ENGINE_WORKER_PRIORITY_LOWEST: u32 = 2;
/// On Linux this needs the capability CAP_SYS_NICE, or a raised RLIMIT_NICE.
pub const ENGINE_WORKER_PRIORITY_HIGH: u32 = 3;

const PRIORITIES: &[(u32, WorkerPriority)] = &[
    (ENGINE_WORKER_PRIORITY_NORMAL, WorkerPriority::Normal),
    (ENGINE_WORKER_PRIORITY_LOW, WorkerPriority::Low),
    (ENGINE_WORKER_PRIORITY_LOWEST, WorkerPriority::Lowest),
    (ENGINE_WORKER_PRIORITY_HIGH, WorkerPriority::High),
];
const MOST_CPUS: usize = 1 << 16;

static WORKERS: Table<Workers> = Table::new();

/// Stops computing, and stops the clock that deadlines and timings go by. It returns at once; a step or a background
/// slice that is running stops at its end. Every other call still works, and steps still end cancelled requests and
/// give memory back. Pausing a paused engine does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn engine_pause(engine: EngineHandle, error: Option<&mut *const c_char>) -> EngineStatus {
    with_engine(engine, error, |engine| engine.pause())
}

/// Goes on where engine_pause stopped. Resuming an engine that is not paused does nothing.
#[unsafe(no_mangle)]
pub extern "C" fn engine_resume(engine: EngineHandle, error: Option<&mut *const c_char>) -> EngineStatus {
    with_engine(engine, error, |engine| engine.resume())
}

/// Changes the option `threads` from the next step on, which changes no reply. On the CPU, each thread beyond those that
/// the engine was created with takes its scratch from the budget, and joins in after the running pass.
///
/// ENGINE_ERROR_OUT_OF_MEMORY: the budget has no room for that scratch, or the system refuses a thread.
#[unsafe(no_mangle)]
pub extern "C" fn engine_set_threads(
    engine: EngineHandle,
    threads: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.set_threads(threads as usize))
}

/// Changes the option `background_duty_percent`. From 1 to 100 the engine steps on its own thread and refuses your
/// steps, and with 0 you step again.
#[unsafe(no_mangle)]
pub extern "C" fn engine_set_background_duty(
    engine: EngineHandle,
    percent: u32,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.set_background_duty((percent != 0).then_some(percent)))
}

/// Starts threads for up to 64 engines to share through the option `workers`. `threads` counts the thread that steps,
/// so one less is started; ENGINE_UNSET is one for each of `cpus`, or else for each core. `cpus` lists the logical
/// processors that they may run on, and may be empty. `priority` is an ENGINE_WORKER_PRIORITY_ value. Both also apply
/// to those engines' own stepping threads, and never to a thread of yours.
///
/// ENGINE_ERROR_UNSUPPORTED: the system does not grant the priority, or cannot bind threads to processors.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_workers_create(
    threads: u64,
    cpus: *const u32,
    cpu_count: u64,
    priority: u32,
    workers: Option<&mut EngineWorkersHandle>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || {
        let workers = required("workers", workers)?;
        // SAFETY: the list comes with its count.
        let cpus = unsafe { slice("cpus", cpus, cpu_count, MOST_CPUS) }?;
        let created = Workers::new(&WorkerOptions {
            threads: count_if_set(threads),
            cpus: cpus.iter().map(|&cpu| cpu as usize).collect(),
            priority: choice("priority", "ENGINE_WORKER_PRIORITY_", priority, PRIORITIES)?,
        })?;
        *workers = new_handle();
        WORKERS.insert(*workers, created);
        Ok(())
    })
}

/// Gives up the handle. Engines that use the workers go on, and the threads end with the last of them. Destroy all
/// workers before you unload the library.
#[unsafe(no_mangle)]
pub extern "C" fn engine_workers_destroy(
    workers: EngineWorkersHandle,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || WORKERS.remove(workers).map(drop).ok_or_else(|| stale(workers)))
}

/// `None` for the handle 0.
pub(super) fn find_workers(handle: EngineWorkersHandle) -> Result<Option<Workers>> {
    (handle != 0).then(|| WORKERS.get(handle).ok_or_else(|| stale(handle))).transpose()
}

fn stale(handle: EngineWorkersHandle) -> Error {
    error!(
        InvalidArgument,
        "the handle {handle:#x} is not a set of workers: it was never created, or has been destroyed"
    )
}
