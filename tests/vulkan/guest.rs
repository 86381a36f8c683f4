//! What the engine asks of a device that it shares with a renderer.

use std::time::Duration;

use ash::{ext, khr, vk};
use engine::backend::gpu::HostLayers;
use engine::backend::{Backend, vulkan};
use engine::model::KvType;
use engine::tier::Home;
use engine::weights::WeightType;
use engine::{Budget, Request};
use testkit::Rig;
use testkit::gpu_engines::{trio, vram};
use testkit::host::{assert_same, ram, request, tokens};
use testkit::lavapipe::Lavapipe;
use testkit::random::{RandomModel, Shape};

use crate::support::{finish_within_budget, on_cpu, on_vulkan};

#[test]
fn steady_decoding_submits_a_recorded_buffer_once_a_pass_and_allocates_nothing() {
    const PASSES: u64 = 10;
    let lavapipe = Lavapipe::take();
    let host = on_vulkan("llama", |_| ());
    host.submit_all(&[request(tokens(3, 1), 20), request(tokens(4, 2), 20)]);
    // These passes also show the device's pace, without which a pass might be cut into submissions.
    host.steps(6);
    let before = lavapipe.counters();
    let batches = host.stats().batches;
    host.steps(PASSES as usize);
    let after = lavapipe.counters();
    let calls = |function| after.calls_of(function) - before.calls_of(function);
    assert_eq!(host.stats().batches - batches, PASSES);
    assert_eq!(calls("vkQueueSubmit2"), PASSES);
    for function in ["vkCmdDispatch", "vkAllocateMemory", "vkAllocateCommandBuffers", "vkCreateQueryPool"] {
        assert_eq!(calls(function), 0, "{function}");
    }
}

#[test]
fn a_dense_layer_takes_ten_dispatches() {
    let lavapipe = Lavapipe::take();
    let model = RandomModel::new(&Shape::small(WeightType::Q8_0), 1);
    let gpu = &mut vulkan::open_first().unwrap();
    let mut rig = Rig::new(gpu, &model.program, &model.tensors, KvType::F16).unwrap();
    let before = lavapipe.counters().calls_of("vkCmdDispatch");
    rig.run_sequence(0, &[1], 1).unwrap();
    // Beside the two layers: the embedding, the last norm, the logits and the pick.
    assert_eq!(lavapipe.counters().calls_of("vkCmdDispatch") - before, 2 * 10 + 4);
}

#[test]
fn the_smallest_step_budget_submits_one_dispatch_at_a_time_and_changes_no_bit() {
    let lavapipe = Lavapipe::take();
    let mut host = on_vulkan("gemma3", |_| ());
    host.budget = Some(Duration::ZERO);
    assert_same(&host.run_all(&trio()[..1]), &on_cpu("gemma3", |_| ()).run_all(&trio()[..1]));
    assert_eq!(lavapipe.counters().most_dispatches_in_a_submission, 1);
    assert!(host.device_busy().unwrap() > Duration::ZERO);
}

#[test]
fn a_long_pass_without_a_budget_is_cut_into_submissions() {
    let lavapipe = Lavapipe::take();
    // By the device's clock, everything now takes 100,000 times as long.
    lavapipe.change(|settings| settings.timestamp_period = Some(1e5));
    let host = on_vulkan("llama", |_| ());
    let reply = [request(tokens(1, 1), 3)];
    let expected = host.run_all(&reply);
    let before = lavapipe.counters().calls_of("vkQueueSubmit2");
    assert_same(&host.run_all(&reply), &expected);
    assert!(lavapipe.counters().calls_of("vkQueueSubmit2") - before > 3 * 10);
}

#[test]
fn the_queue_has_a_low_priority_where_the_driver_grants_one() {
    let lavapipe = Lavapipe::take();
    let is_low = || {
        let before = lavapipe.counters().low_priority_devices;
        vulkan::open_first().unwrap();
        lavapipe.counters().low_priority_devices > before
    };
    assert!(is_low());
    lavapipe.change(|settings| settings.refuses_low_priority = true);
    assert!(!is_low());
    lavapipe.change(|settings| {
        settings.refuses_low_priority = false;
        settings.hidden_extensions = vec![khr::global_priority::NAME, ext::global_priority::NAME];
    });
    assert!(!is_low());
}

#[test]
fn the_default_budget_leaves_a_fifth_of_what_the_driver_has_free() {
    let lavapipe = Lavapipe::take();
    lavapipe.change(|settings| settings.vram_bytes = Some(Lavapipe::OWN_BYTES + (50 << 20)));
    assert_eq!(on_vulkan("llama", |_| ()).stats().vram_budget_bytes, 40 << 20);
    lavapipe
        .change(|settings| settings.hidden_extensions = vec![ext::memory_budget::NAME, khr::cooperative_matrix::NAME]);
    let mut gpu = vulkan::open_first().unwrap();
    assert!(gpu.available_bytes().unwrap() > 50 << 20 && gpu.variants().iter().all(|variant| !variant.is_optional));
}

#[test]
fn a_budget_that_shrinks_in_mid_reply_is_kept_and_changes_no_bit() {
    let lavapipe = Lavapipe::take();
    let crowd: Vec<Request> = (0..4).map(|seed| request(tokens(60, seed), 8)).collect();
    let short = |options: &mut engine::Options| {
        options.context_tokens = Some(128);
        options.chunk_tokens = Some(16);
    };
    let expected = on_cpu("gemma3", short).run_all(&crowd);
    let mut host = on_vulkan("gemma3", short);
    for step_budget in [None, Some(Duration::from_millis(2))] {
        host.clear_cache().unwrap();
        host.set_budget(vram(1 << 30)).unwrap();
        host.budget = step_budget;
        let before = host.stats();
        host.submit_all(&crowd);
        while host.stats().generated_tokens < before.generated_tokens + 3 {
            host.steps(1);
        }
        let least = host.stats().minimum_budget_bytes;
        host.set_budget(vram(least)).unwrap();
        assert_same(&finish_within_budget(&host, &lavapipe), &expected);
        let after = host.stats();
        assert!(after.vram_bytes <= least && after.layer_misses > before.layer_misses, "{after:?}");
    }
}

#[test]
fn another_program_taking_the_vram_shrinks_our_use_and_fails_no_request() {
    let lavapipe = Lavapipe::take();
    let long = [request(tokens(20, 1), 80)];
    let host = on_vulkan("gemma3", |options| options.host_layers = HostLayers::Stream);
    host.submit_all(&long);
    host.steps(3);
    let held = lavapipe.counters().vram_bytes;
    lavapipe.change(|settings| settings.vram_bytes = Some(held));
    lavapipe.reset_peak();
    assert_same(&host.finish(), &on_cpu("gemma3", |_| ()).run_all(&long));
    assert!(host.stats().allocation_failures > 0, "{:?}", host.stats());
    assert!(lavapipe.counters().vram_peak_bytes <= held);
}

#[test]
fn an_integrated_gpus_memory_counts_once_as_ram_and_has_no_tier_below_it() {
    let lavapipe = Lavapipe::take();
    lavapipe.change(|settings| settings.device_type = Some(vk::PhysicalDeviceType::INTEGRATED_GPU));
    let expected = on_cpu("gemma3", |_| ()).run_all(&trio());
    let host =
        on_vulkan("gemma3", |options| options.budget = Budget { ram_bytes: Some(64 << 20), vram_bytes: Some(1) });
    assert_same(&host.run_all(&trio()), &expected);
    let stats = host.stats();
    assert_eq!((stats.vram_bytes, stats.ram_budget_bytes), (0, 64 << 20));
    assert_eq!(stats.ram_bytes, lavapipe.counters().vram_bytes - Lavapipe::OWN_BYTES);

    host.clear_cache().unwrap();
    host.evict_layers(0..2, Home::Host).unwrap();
    host.set_budget(ram(stats.minimum_budget_bytes)).unwrap();
    assert_same(&host.run_all(&trio()), &expected);
    let stats = host.stats();
    assert!(stats.layers_in_file >= 2 && stats.ram_bytes <= stats.ram_budget_bytes, "{stats:?}");
    assert_eq!((stats.bytes_streamed, stats.pages_swapped_in, stats.cpu_products), (0, 0, 0));
    assert_eq!(stats.ram_bytes, lavapipe.counters().vram_bytes - Lavapipe::OWN_BYTES);
}
