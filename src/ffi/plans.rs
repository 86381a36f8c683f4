//! Plans that are made on a thread of ours, for a host that waits for its own threads as it exits.

use std::ffi::c_char;
use std::sync::{Arc, Mutex};

use super::barrier::guard;
use super::handles::{Table, lock, new_handle};
use super::library::{EnginePlanHandle, EngineStatus};
use super::options::{self, EngineOptions};
use super::output::required;
use super::sized;
use crate::Plan;
use crate::error::{ensure, error};
use crate::system::{BackgroundTask, Process};

struct Planning {
    process: Process,
    task: Mutex<Option<BackgroundTask<Plan>>>,
}

static PLANNINGS: Table<Arc<Planning>> = Table::new();

/// Returns at once, and does engine_plan's work on another thread. Call engine_plan_poll until that has ended.
/// Until then, keep `model_bytes`, the read callback with its data, and the library itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_plan_async(
    options: *const EngineOptions,
    planning: Option<&mut EnginePlanHandle>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || {
        let planning = required("planning", planning)?;
        // SAFETY: the host follows the header's rules.
        let (options, _) = unsafe { options::read(options) }?;
        let task = BackgroundTask::start(move || crate::plan(&options))?;
        *planning = new_handle();
        PLANNINGS.insert(*planning, Arc::new(Planning { process: Process::current(), task: Some(task).into() }));
        Ok(())
    })
}

/// Tells whether the work has ended. If so it fills `plan` or gives the work's error, and the handle is spent. Set
/// `plan->size` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_plan_poll(
    planning: EnginePlanHandle,
    plan: *mut Plan,
    is_ready: Option<&mut u32>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || {
        let is_ready = required("is_ready", is_ready)?;
        let stale = || error!(InvalidArgument, "the handle {planning:#x} is not of a plan that is being made");
        let found = PLANNINGS.get(planning).ok_or_else(stale)?;
        ensure!(found.process.is_current(), InvalidArgument, "this plan was started before a fork; start another");
        let finished = lock(&found.task).take_if(|task| task.is_finished());
        *is_ready = finished.is_some().into();
        let Some(task) = finished else { return Ok(()) };
        PLANNINGS.remove(planning);
        let outcome = task.finish();
        // SAFETY: the host follows the header's rules.
        unsafe { sized::fill(plan, || outcome) }
    })
}
