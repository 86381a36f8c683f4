//! Pausing, threads, the duty, shared workers, and models that come through a read callback.

use engine::{ErrorKind, Options, Source, WeightType, WorkerOptions, Workers};
use fastrand::Rng;
use testkit::host::{Host, assert_same, request, tokens};
use testkit::tiny_gguf::{self, Gguf};

use crate::setup::{AMPLE_BYTES, one_in, one_of};
use crate::world::{Journal, World};

const MOST_THREADS: usize = 3;

/// `family` is that of the model, unless its folder has been changed.
pub fn draw_options(options: &mut Options, family: Option<&str>, rng: &mut Rng, journal: &Journal) {
    if one_in(rng, 4) {
        journal.note("on shared workers".into());
        let workers = WorkerOptions { threads: Some(MOST_THREADS), ..WorkerOptions::default() };
        options.workers = Some(Workers::new(&workers).unwrap());
    }
    if let Some(family) = family.filter(|family| tiny_gguf::NAMES.contains(family) && rng.bool()) {
        let bytes = Gguf::new(family, WeightType::F32).to_bytes();
        let most = one_of(rng, &[1000, usize::MAX]);
        options.model = Source::reader(bytes.len() as u64, move |offset, out| {
            let count = out.len().min(most);
            out[..count].copy_from_slice(&bytes[offset as usize..][..count]);
            Ok(count)
        });
        options.model_read_once = one_in(rng, 3) && !family.starts_with("gemma4");
        journal.note(format!("through a reader, once: {}", options.model_read_once));
    }
}

/// Makes a few calls of any kind while the engine is paused.
pub fn pause_briefly(world: &mut World, rng: &mut Rng) {
    if world.engine.stats().is_paused == 1 {
        return;
    }
    world.journal.note("pause".into());
    world.engine.pause().unwrap();
    // This waits for any slice that is running. A pass that has been computed by then is still committed.
    world.engine.audit();
    let before = world.engine.stats();
    let weights = crate::calls::draw_weights(rng);
    for _ in 0..rng.usize(1..5) {
        crate::calls::make_one(world, &weights, rng);
        world.observe();
    }
    let after = world.engine.stats();
    assert!(after.batches <= before.batches + 1 && after.draft_passes == before.draft_passes, "a paused engine works");
    world.journal.note("resume".into());
    world.engine.resume().unwrap();
}

pub fn set_threads(world: &mut World, rng: &mut Rng) {
    let threads = one_of(rng, &[1, 1, 2, MOST_THREADS]);
    let outcome = world.engine.set_threads(threads);
    world.journal.note(format!("set {threads} threads: {outcome:?}"));
    if let Err(error) = outcome {
        assert!(error.kind == ErrorKind::OutOfMemory && world.budget_bytes < AMPLE_BYTES, "{error:?}");
    }
}

pub fn set_duty(world: &mut World, rng: &mut Rng) {
    if !world.setup.is_lockstep {
        let percent = rng.bool().then(|| rng.u32(50..=100));
        world.journal.note(format!("set the duty to {percent:?}"));
        world.engine.set_background_duty(percent).unwrap();
    }
}

/// A second engine takes the shared workers, perhaps in the middle of the first one's pass.
pub fn run_neighbour(world: &mut World, rng: &mut Rng) {
    let Some(workers) = &world.setup.options.workers else { return };
    world.journal.note("a second engine runs on the workers".into());
    let neighbour = Host::new("llama", |options| {
        options.workers = Some(workers.clone());
        options.threads = Some(MOST_THREADS);
    });
    let request = request(tokens(rng.usize(1..40), 1), 3);
    assert_same(&[neighbour.run(&request)], &[Host::new("llama", |_| ()).run(&request)]);
}
