//! Engines on the stand-in driver.

use std::time::Duration;

use engine::weights::WeightType;
use engine::{Budget, Completion, Device, Options, Request};
use tempfile::TempDir;
use testkit::host::{Host, request, tokens};
use testkit::stand_in::{Counters, StandIn};
use testkit::tiny;

/// Small enough that a few requests fill it, and that scratch does not dwarf the tiny layers.
pub fn small(options: &mut Options) {
    (options.device, options.slots, options.chunk_tokens) = (Device::Cuda, 4, Some(32));
    (options.context_tokens, options.quantize) = (Some(1024), Some(WeightType::Q8_0));
}

pub fn on_cuda(model: &str, change: impl FnOnce(&mut Options)) -> Host {
    Host::new(model, |options| {
        small(options);
        change(options);
    })
}

/// A tiny model's folder. If the model has two layers, they are repeated up to `layers`.
pub fn deepened(name: &str, layers: usize) -> TempDir {
    let (model, folder) = (tiny::get(name), TempDir::new().unwrap());
    if model.config["num_hidden_layers"] == 2 {
        model.deepened(layers).write(folder.path());
    } else {
        model.write(folder.path());
    }
    folder
}

pub fn vram(bytes: u64) -> Budget {
    Budget { vram_bytes: Some(bytes as usize), ram_bytes: None }
}

pub fn trio() -> Vec<Request> {
    (0..3).map(|seed| request(tokens(10 + 17 * seed, seed as u64), 8)).collect()
}

/// No budget, the smallest, and one that is about a pass on the default card.
pub const STEP_BUDGETS: [Option<Duration>; 3] = [None, Some(Duration::ZERO), Some(Duration::from_micros(200))];

/// The modelled card's own count.
pub fn busy_time(stand_in: &StandIn) -> Duration {
    Duration::from_nanos(stand_in.counters().busy_nanoseconds)
}

pub fn share_in_graphs(before: Counters, after: Counters) -> f64 {
    (after.graph_kernels - before.graph_kernels) as f64 / (after.launches - before.launches) as f64
}

/// Slows the card down until a pass of a tiny model takes about `pass_time`. `work` returns how many passes it ran.
pub fn scale_card(stand_in: &StandIn, pass_time: Duration, mut work: impl FnMut() -> u32) {
    const TRIAL_BYTES: u64 = 10 << 20;
    stand_in.change(|settings| settings.block_bytes = TRIAL_BYTES);
    let before = busy_time(stand_in);
    let passes = work();
    let factor = (pass_time * passes).div_duration_f64(busy_time(stand_in) - before);
    stand_in.change(|settings| settings.block_bytes = (TRIAL_BYTES as f64 * factor) as u64);
}

/// Steps to the end. Once memory has settled, the driver's own count must keep to the budget at every moment.
pub fn finish_within_budget(host: &Host, stand_in: &StandIn) -> Vec<Completion> {
    loop {
        let was_settled = host.stats().memory_pending == 0 || host.stats().vram_bytes <= host.stats().vram_budget_bytes;
        stand_in.change(|_| ());
        let unfinished = host.step(host.budget).unwrap();
        let (stats, counters) = (host.stats(), stand_in.counters());
        assert_eq!(counters.vram_used_bytes, stats.vram_bytes, "the engine's count is the driver's");
        assert!(!was_settled || counters.vram_peak_bytes <= stats.vram_budget_bytes, "{counters:?} {stats:?}");
        if unfinished == 0 {
            return host.run_all(&[]);
        }
    }
}
