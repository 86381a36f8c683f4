//! What holds after every call, and once the host has let go of everything.

use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use engine::Stats;
use engine::tier::Home;
use fastrand::Rng;

use crate::setup::AMPLE_BYTES;
use crate::world::{Ended, World};
use crate::{calls, sessions};

/// Beside a background thread, each of these steps is a wait of a millisecond.
const MOST_STEPS_TO_SETTLE: usize = 20_000;

/// Panics in the library, on any thread. The engine recovers from many of them, but each is a bug.
static PANICS: AtomicUsize = AtomicUsize::new(0);

pub fn count_panics() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if panic.location().is_some_and(|location| location.file().starts_with("src")) {
                PANICS.fetch_add(1, Relaxed);
            }
            print(panic);
        }));
    });
}

/// The two tests share the count, so run one alone to be sure whose panic it was.
pub fn assert_no_new_panic() {
    assert_eq!(PANICS.swap(0, Relaxed), 0, "the library has panicked");
}

/// Drops the count that a failed seed has left.
pub fn forget_panics() {
    PANICS.store(0, Relaxed);
}

pub fn check(world: &World) {
    assert_no_new_panic();
    world.engine.audit();
    let stats = world.engine.stats();
    check_memory(world, &stats);
    assert!(stats.slots_used <= stats.slots, "{stats:?}");
    let known = world.sessions.len();
    assert!((known..=known + world.saves.unclaimed_sessions).contains(&(stats.sessions as usize)), "{stats:?}");
    if world.setup.is_lockstep {
        assert_eq!(world.engine.unfinished(), world.unfinished());
        assert_eq!(stats.requests_completed, (world.ended.len() + world.saves.completed) as u64);
        assert!(stats.queue_length <= world.unfinished() as u64, "{stats:?}");
    }
}

fn device_bytes(world: &World, stats: &Stats) -> u64 {
    if world.setup.card.is_some() { stats.vram_bytes } else { stats.ram_bytes }
}

fn check_memory(world: &World, stats: &Stats) {
    let device_bytes = device_bytes(world, stats);
    let parts = stats.weight_bytes + stats.kv_bytes + stats.scratch_bytes + stats.adapter_bytes;
    assert_eq!(parts, device_bytes, "{stats:?}");
    let layers = stats.layers_in_vram + stats.layers_in_ram + stats.layers_in_file;
    assert_eq!(layers, world.engine.info().layers as u64);
    if stats.memory_pending == 0 {
        assert!(device_bytes <= world.budget_bytes as u64, "over the budget: {stats:?}");
        assert!(stats.ram_bytes <= stats.ram_budget_bytes, "over the RAM budget: {stats:?}");
        assert!((stats.pages_in_use + stats.pages_cached) * stats.page_bytes <= stats.kv_bytes, "{stats:?}");
    }
    if let Some(card) = world.setup.card.as_ref().filter(|_| world.setup.is_lockstep) {
        // A draft model may not yet have taken all that is set aside for it.
        let counted = stats.vram_bytes - stats.draft_model_bytes..=stats.vram_bytes;
        let used_bytes = card.used_bytes(1 + u64::from(world.setup.options.draft_model.is_some()));
        assert!(counted.contains(&used_bytes), "the driver counts {used_bytes}: {stats:?}");
    }
}

/// A step without a time budget leaves no cancel for later, and no change of budget.
pub fn check_after_a_whole_pass(world: &World) {
    for (id, record) in &world.open {
        assert!(!record.replies[0].was_cancelled, "{id:?} has outlived its cancel by a step");
    }
    let stats = world.engine.stats();
    assert!(device_bytes(world, &stats) <= world.budget_bytes as u64, "over the budget after a whole pass: {stats:?}");
}

/// Lets go of all that the host holds, which must leave the engine as it began, and then drops the engine.
pub fn give_everything_back(mut world: World) -> Vec<Ended> {
    let rng = &mut Rng::with_seed(0);
    while !world.sessions.is_empty() || !world.pins.is_empty() || !world.adapters.is_empty() {
        sessions::close(&mut world, rng);
        calls::unpin(&mut world, rng);
        calls::unload_adapter(&mut world, rng);
    }
    assert!(calls::try_budget(&mut world, AMPLE_BYTES, Some(AMPLE_BYTES)));
    world.engine.evict_layers(0..world.engine.info().layers, Home::Device).unwrap();
    world.engine.clear_cache().unwrap();
    world.engine.set_threads(world.at_start.threads as usize).unwrap();

    let expected = Holdings { kv_bytes: 0, ..Holdings::of(&world.at_start) };
    let steps = if world.setup.is_lockstep { 2 } else { MOST_STEPS_TO_SETTLE };
    for _ in 0..steps {
        if Holdings::of(&world.engine.stats()) != expected {
            world.step(None);
        }
    }
    assert_eq!(Holdings::of(&world.engine.stats()), expected, "what the engine holds at the end");

    let World { engine, ended, setup, .. } = world;
    drop(engine);
    if let Some(card) = &setup.card {
        assert_eq!(card.live_objects(), 0, "objects left on the card");
    }
    ended
}

#[derive(Debug, PartialEq)]
struct Holdings {
    sessions: u64,
    scratch_bytes: u64,
    pages: u64,
    kv_bytes: u64,
    adapter_bytes: u64,
    weight_bytes: u64,
    draft_model_bytes: u64,
    minimum_budget_bytes: u64,
    memory_pending: u64,
    slots_used: u64,
    queue_length: u64,
}

impl Holdings {
    fn of(stats: &Stats) -> Self {
        Self {
            sessions: stats.sessions,
            scratch_bytes: stats.scratch_bytes,
            pages: stats.pages_in_use + stats.pages_cached + stats.pages_in_ram,
            kv_bytes: stats.kv_bytes,
            adapter_bytes: stats.adapter_bytes,
            weight_bytes: stats.weight_bytes,
            draft_model_bytes: stats.draft_model_bytes,
            minimum_budget_bytes: stats.minimum_budget_bytes,
            memory_pending: stats.memory_pending,
            slots_used: stats.slots_used,
            queue_length: stats.queue_length,
        }
    }
}
