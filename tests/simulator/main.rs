//! The whole engine under a random mix of calls. A seed chooses a model, the options and every call.
//!
//! | File | Job | A new feature adds |
//! |---|---|---|
//! | `setup.rs` | the model and the engine's options | its option |
//! | `requests.rs` | random requests | its request field |
//! | `calls.rs` | the table of calls, and what each must return | its call |
//! | `sessions.rs`, `saves.rs` | the calls on sessions | |
//! | `conversation.rs` | what each session must hold | |
//! | `encoders.rs` | the model and the requests of seeds with an encoder or a reranker | |
//! | `world.rs` | the engine and what its host knows of it | |
//! | `invariants.rs` | what holds after every call, and at the end | what it counts and gives back |
//! | `solo.rs` | each completion against its request run alone | its part of a completion |
//!
//! `LIBENGINE_SEEDS` is one seed, or a range such as `0..1000`. A seed always makes the same choices, but steps and
//! deadlines follow the clock, so a failure may need `LIBENGINE_REPEATS` runs to show again.

mod calls;
mod controls;
mod conversation;
mod encoders;
mod invariants;
mod requests;
mod saves;
mod sessions;
mod setup;
mod solo;
mod world;

use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use engine::Device;
use fastrand::Rng;

use crate::setup::Setup;
use crate::world::{Journal, World};

/// A seed takes about a second at most, so one that is still running after this long hangs.
const HANG: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
enum Models {
    Decoders,
    Encoders,
}

fn simulate(seed: u64, device: Device, models: Models, journal: Journal) {
    let mut rng = Rng::with_seed(seed);
    let mut setup = Setup::draw(seed, device, &mut rng, &journal);
    if models == Models::Encoders {
        encoders::replace_model(&mut setup, seed, &mut rng, &journal);
    }
    let mut world = World::new(&setup, journal);
    let weights = calls::draw_weights(&mut rng);
    for _ in 0..setup.size.calls {
        // Each call has a generator of its own, so that a difference in timing does not change all later choices.
        calls::make_one(&mut world, &weights, &mut rng.fork());
        world.observe();
    }
    world.finish_requests(&mut rng);
    let ended = invariants::give_everything_back(world);
    solo::compare_all(&setup, &ended);
    invariants::assert_no_new_panic();
}

/// Prints the journal of a seed that fails.
fn passes(seed: u64, device: Device, models: Models) -> bool {
    let journal = Journal::default();
    let (sender, receiver) = mpsc::channel();
    let own_journal = journal.clone();
    let thread = std::thread::spawn(move || {
        simulate(seed, device, models, own_journal);
        sender.send(()).unwrap();
    });
    let outcome = receiver.recv_timeout(HANG);
    if outcome.is_err() {
        invariants::forget_panics();
        println!("seed {seed} failed after these calls:\n{}\n", journal.text());
    }
    assert!(outcome != Err(RecvTimeoutError::Timeout), "seed {seed} hangs");
    thread.join().is_ok()
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("LIBENGINE_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("LIBENGINE_SEEDS is a number, or a range such as 0..1000");
    Some(match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

fn run_seeds(test: &str, device: Device, models: Models, default_seeds: Range<u64>) {
    invariants::count_panics();
    let seeds = chosen_seeds().unwrap_or(default_seeds);
    assert!(!seeds.is_empty(), "LIBENGINE_SEEDS names no seed");
    let repeats: usize = std::env::var("LIBENGINE_REPEATS").map_or(1, |count| count.parse().unwrap());
    let failed: Vec<u64> = seeds.filter(|&seed| !(0..repeats).all(|_| passes(seed, device, models))).collect();
    if let Some(first) = failed.first() {
        panic!(
            "these seeds failed: {failed:?}. To run the first again:\n\
             LIBENGINE_SEEDS={first} LIBENGINE_REPEATS=20 scripts/test --test simulator {test}"
        );
    }
}

#[test]
fn on_the_cpu() {
    run_seeds("on_the_cpu", Device::Cpu, Models::Decoders, 0..68);
    run_seeds("on_the_cpu", Device::Cpu, Models::Encoders, 0..24);
}

#[test]
#[cfg_attr(
    not(all(target_os = "linux", target_arch = "x86_64")),
    ignore = "the stand-in driver needs Linux on x86-64, so CUDA is NOT simulated here"
)]
fn through_the_stand_in() {
    run_seeds("through_the_stand_in", Device::Cuda, Models::Decoders, 0..testkit::tiny::NAMES.len() as u64);
    run_seeds("through_the_stand_in", Device::Cuda, Models::Encoders, 0..6);
}

#[test]
#[cfg_attr(
    not(all(target_os = "linux", target_arch = "x86_64")),
    ignore = "lavapipe is installed only for Linux on x86-64, so Vulkan is NOT simulated here"
)]
fn on_lavapipe() {
    run_seeds("on_lavapipe", Device::Vulkan, Models::Decoders, 0..6);
    run_seeds("on_lavapipe", Device::Vulkan, Models::Encoders, 0..2);
}
