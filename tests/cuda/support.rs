//! Engines on the stand-in driver.

use std::time::Duration;

use engine::{Completion, Device, Options};
pub use testkit::gpu_engines::{STEP_BUDGETS, deepened, trio, vram};
use testkit::host::Host;
use testkit::stand_in::{Counters, StandIn};

pub fn small(options: &mut Options) {
    testkit::gpu_engines::small_on(Device::Cuda, options);
}

pub fn on_cuda(model: &str, change: impl FnOnce(&mut Options)) -> Host {
    Host::new(model, |options| {
        small(options);
        change(options);
    })
}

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
        let stats = host.stats();
        let counters = stand_in.counters();
        assert_eq!(counters.vram_used_bytes, stats.vram_bytes, "the engine's count is the driver's");
        assert!(!was_settled || counters.vram_peak_bytes <= stats.vram_budget_bytes, "{counters:?} {stats:?}");
        if unfinished == 0 {
            return host.run_all(&[]);
        }
    }
}
