//! Creating and destroying engines.

use std::ffi::c_char;

use super::barrier::{guard, refuse_in_callback};
use super::controls::engine_workers_destroy;
use super::handles::{self, Instance, Stage};
use super::library::{ENGINE_OK, EngineHandle, EngineStatus};
use super::logs::engine_log_destroy;
use super::options::{self, EngineOptions};
use super::output::{put, required};
use super::sized;
use crate::error::ensure;
use crate::{Engine, Loading, Plan};

/// Loads a model, and blocks until it is ready. After a failure nothing is left allocated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_create(
    options: *const EngineOptions,
    engine: Option<&mut EngineHandle>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || {
        let engine = required("engine", engine)?;
        // SAFETY: the host follows the header's rules.
        let (options, progress) = unsafe { options::read(options) }?;
        let created = Engine::create(&options, &mut |loaded| progress.as_ref().is_none_or(|report| report(loaded)))?;
        *engine = handles::register(Instance::ready(created));
        Ok(())
    })
}

/// Returns at once, and loads on another thread. Until engine_load_progress says that it is ready, the engine gives
/// ENGINE_ERROR_BUSY; engine_destroy cancels the load. `on_progress` must be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_create_async(
    options: *const EngineOptions,
    engine: Option<&mut EngineHandle>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || {
        let engine = required("engine", engine)?;
        // SAFETY: the host follows the header's rules.
        let (options, progress) = unsafe { options::read(options) }?;
        ensure!(progress.is_none(), InvalidArgument, "on_progress is for engine_create; use engine_load_progress");
        *engine = handles::register(Instance::loading(Loading::start(options)?));
        Ok(())
    })
}

/// Gives the share that is loaded, from 0 to 1, and whether the engine can be used. If the load has failed, this and
/// every other call give its error; the engine must still be destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn engine_load_progress(
    engine: EngineHandle,
    loaded: Option<&mut f32>,
    is_ready: Option<&mut u32>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || {
        handles::with_instance(engine, |instance| {
            let stage = instance.stage()?;
            put(loaded, if let Stage::Loading(share) = stage { share } else { 1.0 });
            put(is_ready, matches!(stage, Stage::Ready(_)).into());
            Ok(())
        })
    })
}

/// Ends the engine's threads and frees its memory; unfinished requests are dropped, but a save to a file is finished
/// first. It wakes calls that other threads have in the engine, and waits for them to return. Destroy every engine
/// before you unload the library.
#[unsafe(no_mangle)]
pub extern "C" fn engine_destroy(engine: EngineHandle, error: Option<&mut *const c_char>) -> EngineStatus {
    guard(error, || refuse_in_callback("engine_destroy").and_then(|()| handles::destroy(engine)))
}

/// Destroys the engine, the workers or the log that `*handle` names, and ignores any other value. It has the shape of a
/// runtime's cleanup hook, which can be registered before the handle is known.
#[unsafe(no_mangle)]
pub extern "C" fn engine_release(handle: Option<&u64>) {
    if let Some(&handle) = handle
        && engine_destroy(handle, None) != ENGINE_OK
        && engine_workers_destroy(handle, None) != ENGINE_OK
    {
        engine_log_destroy(handle, None);
    }
}

/// Tells what engine_create would need with these options, without reading the weights. Set `plan->size` first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_plan(
    options: *const EngineOptions,
    plan: *mut Plan,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    // SAFETY: the host follows the header's rules.
    guard(error, || unsafe { sized::fill(plan, || crate::plan(&options::read(options)?.0)) })
}
