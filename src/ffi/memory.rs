//! The prefix cache, budgets and layers.

use std::ffi::c_char;
use std::ops::Range;

use super::handles::with_engine;
use super::input::choice;
use super::library::{EngineHandle, EngineRequestId, EngineStatus};
use super::options::budget;
use super::output::put;
use super::request::{self, EngineRequest};
use crate::RequestId;
use crate::tier::Home;

/// VRAM, or RAM on the CPU.
pub const ENGINE_TIER_DEVICE: u32 = 0;
/// RAM beside a GPU.
pub const ENGINE_TIER_RAM: u32 = 1;
/// The model's file, from which each pass reads the layer again.
pub const ENGINE_TIER_FILE: u32 = 2;

const TIERS: &[(u32, Home)] =
    &[(ENGINE_TIER_DEVICE, Home::Device), (ENGINE_TIER_RAM, Home::Host), (ENGINE_TIER_FILE, Home::File)];

/// Tells how many of a request's prompt tokens would come from the cache now, and how many it has, without submitting
/// it. It blocks while it tokenizes, and runs between steps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn engine_cached_tokens(
    engine: EngineHandle,
    request: *const EngineRequest,
    cached_tokens: Option<&mut u64>,
    prompt_tokens: Option<&mut u64>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        // SAFETY: the host follows the header's rules.
        let (cached, all) = engine.cached_tokens(unsafe { request::read(request, engine.info().model.embedding) }?)?;
        put(cached_tokens, cached as u64);
        put(prompt_tokens, all as u64);
        Ok(())
    })
}

/// Releases the prompt that a completed request with `pin` holds. Runs between steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_unpin(
    engine: EngineHandle,
    id: EngineRequestId,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.unpin(RequestId(id)))
}

/// Drops all cached KV that no request, session or pin holds. Runs between steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_clear_cache(engine: EngineHandle, error: Option<&mut *const c_char>) -> EngineStatus {
    with_engine(engine, error, |engine| engine.clear_cache())
}

/// Changes the budgets while requests run; ENGINE_UNSET leaves one as it is. Memory moves over the next steps, so keep
/// stepping until the stats' `memory_pending` is 0. Replies may slow down, but do not change.
///
/// ENGINE_ERROR_OUT_OF_MEMORY: the budget is below the stats' `minimum_budget_bytes`.
#[unsafe(no_mangle)]
pub extern "C" fn engine_set_budget(
    engine: EngineHandle,
    vram_bytes: u64,
    ram_bytes: u64,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.set_budget(budget(vram_bytes, ram_bytes)))
}

fn layers(first: u64, count: u64) -> Range<usize> {
    first as usize..first.saturating_add(count) as usize
}

/// When not all layers fit, those with a lower number stay on the device. All start at 0. Runs between steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_set_layer_priority(
    engine: EngineHandle,
    first_layer: u64,
    layer_count: u64,
    priority: i32,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| engine.set_layer_priority(layers(first_layer, layer_count), priority))
}

/// Keeps layers in an ENGINE_TIER_ or a slower one, whatever room there is; ENGINE_TIER_DEVICE lets them return.
/// They move over the next steps, as after engine_set_budget. Runs between steps.
#[unsafe(no_mangle)]
pub extern "C" fn engine_evict_layers(
    engine: EngineHandle,
    first_layer: u64,
    layer_count: u64,
    tier: u32,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    with_engine(engine, error, |engine| {
        let home = choice("tier", "ENGINE_TIER_", tier, TIERS)?;
        engine.evict_layers(layers(first_layer, layer_count), home)
    })
}
