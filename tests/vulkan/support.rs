//! Engines on lavapipe, and their twins on the CPU, whose bits they must give.

use engine::{Completion, Device, Hooks, Options};
use testkit::gpu_engines::small_on;
use testkit::host::Host;
use testkit::lavapipe::Lavapipe;

/// The self-test has tests of its own.
pub fn untested() -> Hooks {
    Hooks { skips_self_test: true, ..Hooks::default() }
}

pub fn try_on(device: Device, model: &str, hooks: Hooks, change: impl FnOnce(&mut Options)) -> engine::Result<Host> {
    let change = |options: &mut Options| {
        small_on(device, options);
        change(options);
    };
    Host::with_hooks(model, change, hooks)
}

pub fn on_vulkan(model: &str, change: impl FnOnce(&mut Options)) -> Host {
    try_on(Device::Vulkan, model, untested(), change).unwrap()
}

pub fn on_cpu(model: &str, change: impl FnOnce(&mut Options)) -> Host {
    try_on(Device::Cpu, model, untested(), change).unwrap()
}

/// Steps to the end. Once memory has settled, the driver's own count must keep to the budget at every moment.
pub fn finish_within_budget(host: &Host, lavapipe: &Lavapipe) -> Vec<Completion> {
    loop {
        let was_settled = host.stats().memory_pending == 0;
        lavapipe.reset_peak();
        let unfinished = host.step(host.budget).unwrap();
        let stats = host.stats();
        let counters = lavapipe.counters();
        assert_eq!(counters.vram_bytes - Lavapipe::OWN_BYTES, stats.vram_bytes, "the engine's count is the driver's");
        assert!(!was_settled || counters.vram_peak_bytes - Lavapipe::OWN_BYTES <= stats.vram_budget_bytes, "{stats:?}");
        if unfinished == 0 {
            return host.run_all(&[]);
        }
    }
}
