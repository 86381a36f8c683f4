//! No step does much bookkeeping, however many requests wait or sessions exist. The scenes are those of
//! `engine-cli bench stalls`; here every step has a budget of 0, and its work is counted instead of timed.

#[path = "../cli/src/bench/scenes.rs"]
mod scenes;

use std::time::Duration;

use engine::{Batching, Engine, Options, Policy};
use testkit::heap::{self, Counting};
use testkit::host::Host;

use crate::scenes::{SCENES, Stage};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Measure {
    name: &'static str,
    /// A running total.
    read: fn(&Engine) -> u64,
    /// The most that one step may add to it.
    limit: u64,
}

const MEASURES: [Measure; 4] = [
    Measure { name: "units of work", read: |engine| engine.work_done(), limit: 4000 },
    Measure { name: "allocations", read: |_| heap::of_this_thread().allocations, limit: 1000 },
    Measure { name: "frees", read: |_| heap::of_this_thread().frees, limit: 1000 },
    Measure { name: "bytes allocated", read: |_| heap::of_this_thread().allocated_bytes, limit: 1 << 20 },
];

/// For each of [`MEASURES`], the most in any one step.
fn most_in_a_step(scene: &str, model: &str, change: fn(&mut Options), crowd_divisor: usize) -> [u64; 4] {
    let host = Host::new(model, change);
    let mut most = [0; 4];
    let mut step = || {
        host.await_preparation();
        let before = MEASURES.map(|measure| (measure.read)(&host));
        host.step(Some(Duration::ZERO))?;
        for (index, measure) in MEASURES.iter().enumerate() {
            most[index] = most[index].max((measure.read)(&host) - before[index]);
        }
        Ok(())
    };
    let play = SCENES.iter().find(|known| known.name == scene).unwrap().play;
    play(&mut Stage { engine: &host, step: &mut step, crowd_divisor, pause: Duration::ZERO }).unwrap();
    println!("{scene} on {model}, 1/{crowd_divisor} of the crowd: {most:?}");
    assert!(most[0] > 0, "{scene}: no work was counted");
    for (measure, most) in MEASURES.iter().zip(most) {
        assert!(most <= measure.limit, "{scene} on {model}: {most} {} in one step", measure.name);
    }
    most
}

/// Work that followed the crowd would grow eightfold.
fn assert_does_not_grow(scene: &str, model: &str, change: fn(&mut Options)) {
    let [small, large] = [8, 1].map(|divisor| most_in_a_step(scene, model, change, divisor));
    for (index, Measure { name, limit, .. }) in MEASURES.into_iter().enumerate() {
        let allowed = small[index] * 3 / 2 + limit / 32;
        assert!(large[index] <= allowed, "{scene} on {model}: {name} grow from {} to {}", small[index], large[index]);
    }
}

#[test]
fn a_long_queue_makes_no_step_longer() {
    assert_does_not_grow("queue", "llama", |_| ());
    assert_does_not_grow("queue", "mistral", |options| {
        options.policy = Policy::ShortestFirst;
        options.batching = Batching::THROUGHPUT;
    });
}

#[test]
fn nor_does_cancelling_it() {
    assert_does_not_grow("cancels", "llama", |_| ());
}

#[test]
fn nor_do_many_sessions_when_the_budget_halves() {
    assert_does_not_grow("sessions", "llama", |_| ());
}

#[test]
fn nor_do_many_sessions_in_a_save() {
    assert_does_not_grow("saves", "llama", |_| ());
}

#[test]
fn penalties_for_many_replies_come_in_small_pieces() {
    most_in_a_step("penalties", "llama", |_| (), 1);
}

#[test]
fn so_do_their_banned_phrases() {
    most_in_a_step("phrases", "llama", |_| (), 1);
}

#[test]
fn so_do_many_branches_of_a_long_prompt() {
    most_in_a_step("branches", "llama", |_| (), 1);
}

#[test]
fn so_does_the_return_of_memory() {
    most_in_a_step("regrowth", "gemma3", |_| (), 1);
}
