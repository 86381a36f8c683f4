//! The calls that a host can make, and what each must return.

use std::ops::Range;
use std::time::Duration;

use engine::tier::Home;
use engine::{AdapterChoice, Budget, Device, ErrorKind, Prompt, Request, RequestId, State};
use fastrand::Rng;

use crate::setup::{AMPLE_BYTES, one_in, one_of};
use crate::world::{Ended, Record, World};
use crate::{controls, requests, saves, sessions};

type Call = fn(&mut World, &mut Rng);

/// No seed leaves out a call that is made this often.
const ALWAYS: u32 = 10;

/// Each call, after how often it is made.
const CALLS: &[(u32, Call)] = &[
    (14, submit),
    (1, submit_and_shrink),
    (20, step_briefly),
    (4, step_whole_passes),
    (5, cancel),
    (1, flush),
    (2, controls::pause_briefly),
    (2, controls::set_threads),
    (1, controls::set_duty),
    (1, controls::run_neighbour),
    (5, set_budget),
    (1, set_layer_priority),
    (2, evict_layers),
    (1, clear_cache),
    (1, start_or_stop_trace),
    (5, load_adapter),
    (3, unload_adapter),
    (1, look_up_pin),
    (1, unpin),
    (9, sessions::take_turn),
    (2, sessions::interrupt),
    (1, sessions::configure),
    (2, sessions::add_to_chat),
    (1, sessions::answer_open_calls),
    (2, sessions::edit),
    (1, sessions::create),
    (1, sessions::fork),
    (1, sessions::rewind),
    (1, sessions::close),
    (3, saves::save),
    (3, saves::restore),
    (2, saves::cancel),
];

/// A seed leaves some calls out and favours others, which reaches states that an even mix seldom does.
pub fn draw_weights(rng: &mut Rng) -> Vec<u32> {
    let draw = |&(weight, _): &(u32, Call)| weight * rng.u32(if weight >= ALWAYS { 1..3 } else { 0..4 });
    CALLS.iter().map(draw).collect()
}

pub fn make_one(world: &mut World, weights: &[u32], rng: &mut Rng) {
    // The smallest steps after a whole pass stop anywhere from the planning of the next one to its first ops.
    if one_in(rng, 4) {
        step(world, None, 1);
        let most = one_of(rng, &[4, 30]);
        step(world, Some(Duration::ZERO), rng.usize(1..most));
    }
    let mut left = rng.u32(..weights.iter().sum::<u32>());
    for (&weight, (_, call)) in weights.iter().zip(CALLS) {
        if left < weight {
            return call(world, rng);
        }
        left -= weight;
    }
}

fn submit(world: &mut World, rng: &mut Rng) {
    let request = requests::draw(world.setup, rng);
    world.submit(request.clone(), request, rng);
}

/// The budget changes while requests are still being prepared.
fn submit_and_shrink(world: &mut World, rng: &mut Rng) {
    for _ in 0..3 {
        submit(world, rng);
    }
    let minimum = world.engine.stats().minimum_budget_bytes as usize;
    try_budget(world, minimum, None);
}

pub fn draw_step_budget(rng: &mut Rng) -> Duration {
    Duration::from_micros(if rng.bool() { 0 } else { rng.u64(..=300) })
}

fn step(world: &mut World, budget: Option<Duration>, count: usize) {
    world.journal.note(format!("{count} steps of {budget:?}"));
    for _ in 0..count {
        world.step(budget);
    }
}

fn step_briefly(world: &mut World, rng: &mut Rng) {
    let count = if rng.bool() { 1 } else { rng.usize(2..12) };
    step(world, Some(draw_step_budget(rng)), count);
}

fn step_whole_passes(world: &mut World, rng: &mut Rng) {
    step(world, None, rng.usize(1..4));
}

fn cancel(world: &mut World, rng: &mut Rng) {
    if let Some(ended) = rng.choice(&world.ended).filter(|_| one_in(rng, 8)) {
        world.engine.cancel(ended.completion.id).unwrap();
        assert_eq!(world.engine.status(ended.completion.id).unwrap().state, State::Completed);
    }
    if let Some((&id, record)) = rng.choice(&world.open) {
        cancel_reply(world, id, rng.usize(..record.replies.len()));
    }
}

/// A request's own id cancels all of its replies, and a later id that reply alone.
fn cancel_reply(world: &mut World, id: RequestId, index: usize) {
    let replies = &mut world.open.get_mut(&id).unwrap().replies;
    let cancelled = if index == 0 { &mut replies[..] } else { &mut replies[index..=index] };
    for reply in cancelled {
        reply.was_cancelled = true;
    }
    world.journal.note(format!("cancel {id:?} + {index}"));
    world.engine.cancel(RequestId(id.0 + index as u64)).unwrap();
    sessions::note_cancel(world, id);
}

fn flush(world: &mut World, _: &mut Rng) {
    world.journal.note("flush".into());
    world.engine.flush();
}

fn set_budget(world: &mut World, rng: &mut Rng) {
    let stats = world.engine.stats();
    let minimum = stats.minimum_budget_bytes as usize;
    let some_pages = rng.usize(..48) * stats.page_bytes as usize;
    let some_layers = rng.usize(..=world.at_start.weight_bytes as usize);
    let choices =
        [minimum - 1, minimum, minimum, minimum + some_pages, minimum + some_pages + some_layers, AMPLE_BYTES];
    let bytes = one_of(rng, &choices);
    let is_set = try_budget(world, bytes, one_of(rng, &[None, Some(0), Some(some_layers), Some(AMPLE_BYTES)]));
    assert!(!world.setup.is_lockstep || is_set == (bytes >= minimum), "{bytes} beside a minimum of {minimum}");
}

/// Returns whether the engine took it. The CPU has no `ram_beside_gpu`.
pub fn try_budget(world: &mut World, device_bytes: usize, ram_beside_gpu: Option<usize>) -> bool {
    let budget = match world.setup.options.device {
        Device::Cuda | Device::Vulkan => Budget { vram_bytes: Some(device_bytes), ram_bytes: ram_beside_gpu },
        Device::Cpu | Device::Auto => Budget { vram_bytes: None, ram_bytes: Some(device_bytes) },
    };
    let outcome = world.engine.set_budget(budget);
    world.journal.note(format!("set {budget:?}: {outcome:?}"));
    match &outcome {
        Ok(()) => world.budget_bytes = device_bytes,
        Err(error) => assert_eq!(error.kind, ErrorKind::OutOfMemory),
    }
    outcome.is_ok()
}

fn draw_layers(world: &World, rng: &mut Rng) -> Range<usize> {
    let count = world.engine.info().layers;
    let start = rng.usize(..count);
    start..rng.usize(start + 1..=count)
}

fn set_layer_priority(world: &mut World, rng: &mut Rng) {
    let layers = draw_layers(world, rng);
    let priority = rng.i32(-1..=1);
    world.journal.note(format!("give layers {layers:?} priority {priority}"));
    world.engine.set_layer_priority(layers, priority).unwrap();
}

fn evict_layers(world: &mut World, rng: &mut Rng) {
    let layers = draw_layers(world, rng);
    let home = one_of(rng, &[Home::Device, Home::Device, Home::Host, Home::File]);
    world.journal.note(format!("keep layers {layers:?} at or below {home:?}"));
    let is_allowed = home == Home::Device || !world.setup.options.model_read_once;
    assert_eq!(world.engine.evict_layers(layers, home).is_ok(), is_allowed);
}

fn clear_cache(world: &mut World, _: &mut Rng) {
    world.journal.note("clear the cache".into());
    world.engine.clear_cache().unwrap();
}

fn start_or_stop_trace(world: &mut World, rng: &mut Rng) {
    if one_in(rng, 3) {
        world.journal.note("start a trace".into());
        world.engine.start_trace().unwrap();
    } else {
        world.journal.note("stop any trace".into());
        world.engine.stop_trace().unwrap();
    }
}

fn load_adapter(world: &mut World, rng: &mut Rng) {
    if world.adapters.len() == 3 || world.setup.adapters.is_empty() {
        return;
    }
    let index = rng.usize(..world.setup.adapters.len());
    let outcome = world.engine.load_adapter(world.setup.adapters[index].as_path());
    world.journal.note(format!("load adapter {index}: {outcome:?}"));
    match outcome {
        Ok(id) => world.adapters.push((id, index)),
        Err(error) => assert!(error.kind == ErrorKind::OutOfMemory && world.budget_bytes < AMPLE_BYTES, "{error:?}"),
    }
}

pub fn unload_adapter(world: &mut World, rng: &mut Rng) {
    let Some(index) = rng.choice(0..world.adapters.len()) else { return };
    let (id, _) = world.adapters.swap_remove(index);
    world.journal.note(format!("unload {id:?}"));
    world.engine.unload_adapter(id).unwrap();
    let adapter = Some(AdapterChoice { id, scale: 1.0 });
    let late = Request { adapter, ..Request::new(Prompt::Tokens(vec![10])) };
    assert!(world.engine.submit(late).is_err(), "{id:?} can still be named");
    if rng.bool() {
        let uses_it = |record: &Record| record.request.adapter.is_some_and(|choice| choice.id == id);
        let users: Vec<_> = world.open.iter().filter(|(_, record)| uses_it(record)).map(|(&id, _)| id).collect();
        for user in users {
            cancel_reply(world, user, 0);
        }
    }
}

/// A pinned prompt stays cached, whatever else has happened.
fn look_up_pin(world: &mut World, rng: &mut Rng) {
    let Some(&index) = rng.choice(&world.pins) else { return };
    let Ended { record, completion } = &world.ended[index];
    if record.adapter.is_some() || !record.request.continuations.is_empty() {
        return;
    }
    world.journal.note(format!("look up the pin of {:?}", completion.id));
    let longer = [&completion.prompt_tokens[..], &[10]].concat();
    let (cached, _) = world.engine.cached_tokens(Request::new(Prompt::Tokens(longer))).unwrap();
    assert_eq!(cached, completion.prompt_tokens.len(), "the pin of {:?}", completion.id);
}

pub fn unpin(world: &mut World, rng: &mut Rng) {
    let Some(index) = rng.choice(0..world.pins.len()) else { return };
    let id = world.ended[world.pins.swap_remove(index)].completion.id;
    world.journal.note(format!("unpin {id:?}"));
    world.engine.unpin(id).unwrap();
    assert_eq!(world.engine.unpin(id).unwrap_err().kind, ErrorKind::NotFound);
}
