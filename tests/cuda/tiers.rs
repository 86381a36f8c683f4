//! VRAM, RAM and the file, under a budget that changes.

use std::time::Duration;

use engine::backend::gpu::HostLayers;
use engine::tier::Home;
use engine::{Budget, Device, ErrorKind, Finish, Request, Stats};
use testkit::host::{Host, assert_same, request, tokens};
use testkit::stand_in::StandIn;

use crate::support::{STEP_BUDGETS, finish_within_budget, on_cuda, small, trio, vram};

const LAYERS: u64 = 6;

/// Everything but the layers, at the most that [`trio`] takes; and one layer.
fn parts(host: &Host) -> (u64, u64) {
    host.clear_cache().unwrap();
    host.run_all(&trio());
    let stats = host.stats();
    (stats.vram_bytes - stats.layer_bytes_in_vram, stats.layer_bytes_in_vram / LAYERS)
}

#[test]
fn any_share_of_the_layers_in_vram_gives_the_same_replies() {
    let stand_in = StandIn::take();
    let whole = on_cuda("gemma3", |_| ());
    let expected = whole.run_alone(&trio());
    let (others, layer) = parts(&whole);
    drop(whole);
    let mut turn = 0;
    for host_layers in [HostLayers::Stream, HostLayers::Cpu, HostLayers::Measured] {
        // Two layers' worth of each share is the ring.
        for layers in [LAYERS, 5, 4, 2] {
            turn += 1;
            stand_in.change(|settings| settings.hasty_uploads = turn / 2 % 2);
            let mut host = on_cuda("gemma3", |options| {
                options.budget = vram(others + layers * layer);
                options.host_layers = host_layers;
                options.threads = Some(1 + turn as usize % 2);
            });
            host.budget = STEP_BUDGETS[turn as usize % 3];
            host.submit_all(&trio());
            assert_same(&finish_within_budget(&host, &stand_in), &expected);
            let stats = host.stats();
            let overflows = layers < LAYERS;
            assert_eq!((stats.layer_misses > 0, stats.bytes_streamed > 0), (overflows, overflows), "{stats:?}");
            assert_eq!(stats.cpu_products > 0, overflows && host_layers != HostLayers::Stream, "{stats:?}");
            assert_eq!((stats.layers_in_file, stats.preemptions), (0, 0));
        }
    }
}

#[test]
fn a_streamed_pass_copies_each_missing_layer_once_and_waits_once_if_it_has_no_limit() {
    let stand_in = StandIn::take();
    for (index, step_budget) in STEP_BUDGETS.into_iter().enumerate() {
        stand_in.change(|settings| {
            settings.hasty_uploads = index as u64 % 2;
            settings.upload_nanoseconds_a_kilobyte = 5000;
        });
        let host = on_cuda("gemma3", |options| options.host_layers = HostLayers::Stream);
        let expected = host.run(&request(tokens(5, 1), 12));
        host.evict_layers(0..3, Home::Host).unwrap();
        host.evict_layers(5..6, Home::Host).unwrap();
        host.submit(request(tokens(5, 1), 12)).unwrap();
        host.steps(3);
        let before = host.stats();
        let calls_before = stand_in.counters();
        while host.step(step_budget).unwrap() > 0 {}
        let after = host.stats();
        let calls = stand_in.counters();
        assert_same(&host.finish(), &[expected]);

        let passes = after.batches - before.batches;
        let streamed = after.bytes_streamed - before.bytes_streamed;
        // Layers are counted as the driver rounds them.
        assert!((0..4 * 512).contains(&(after.layer_bytes_in_ram - streamed / passes)), "{after:?}");
        let tables = calls.bytes_to_device - calls_before.bytes_to_device - streamed;
        assert!(passes == 9 && tables < passes * 2048, "{tables} other bytes in {passes} passes");
        assert!(calls.waits - calls_before.waits == passes || step_budget.is_some());
        assert_eq!(
            (calls.allocations, after.staging_allocations),
            (calls_before.allocations, before.staging_allocations)
        );
        assert!(after.staging_reuses > before.staging_reuses && after.stream_stalled_us > before.stream_stalled_us);
    }
}

#[test]
fn a_budget_that_halves_in_mid_reply_is_met_in_a_step_and_changes_no_reply() {
    let stand_in = StandIn::take();
    let crowd: Vec<Request> = (0..4).map(|seed| request(tokens(100, seed), 16)).collect();
    let mut host = on_cuda("gemma3", |options| {
        options.context_tokens = Some(128);
        options.chunk_tokens = Some(8);
    });
    let expected = host.run_all(&crowd);
    for step_budget in [None, Some(Duration::from_micros(100))] {
        host.clear_cache().unwrap();
        let generated = host.stats().generated_tokens;
        let preemptions = host.stats().preemptions;
        host.budget = step_budget;
        host.submit_all(&crowd);
        while host.stats().generated_tokens < generated + 3 {
            host.steps(1);
        }
        let before = host.stats();
        let smaller = (before.vram_bytes / 2).max(before.minimum_budget_bytes);
        host.set_budget(vram(smaller)).unwrap();
        host.step(None).unwrap();
        let after = host.stats();
        assert!(stand_in.counters().vram_used_bytes <= smaller && after.layers_in_ram > 0, "{after:?}");
        while host.stats().generated_tokens < generated + 20 {
            host.steps(1);
            assert!(stand_in.counters().vram_used_bytes <= smaller);
        }
        host.set_budget(vram(before.vram_budget_bytes)).unwrap();
        assert_same(&finish_within_budget(&host, &stand_in), &expected);
        assert_eq!(host.stats().layers_in_vram, LAYERS, "after {} preemptions", host.stats().preemptions - preemptions);
    }
}

#[test]
fn layers_come_from_the_file_or_from_pageable_memory_when_there_is_no_other() {
    let stand_in = StandIn::take();
    let whole = on_cuda("gemma3", |_| ());
    let expected = whole.run_alone(&trio());
    let (others, layer) = parts(&whole);
    drop(whole);
    let cases = [(0, 1 << 30, HostLayers::Stream), (3, 1 << 30, HostLayers::Stream), (3, 0, HostLayers::Cpu)];
    for ((in_ram, pinned_bytes, host_layers), step_budget) in cases.into_iter().zip(STEP_BUDGETS) {
        stand_in.change(|settings| settings.pinned_bytes = pinned_bytes);
        let budget = Budget { ram_bytes: Some((in_ram * layer) as usize), ..vram(others + 2 * layer) };
        let mut host = on_cuda("gemma3", |options| {
            options.budget = budget;
            options.host_layers = host_layers;
        });
        host.budget = step_budget;
        host.submit_all(&trio());
        while host.stats().generated_tokens < 12 {
            host.steps(1);
        }
        let stats = host.stats();
        assert_same(&finish_within_budget(&host, &stand_in), &expected);
        assert!(stats.layers_in_file > 0 && stats.layers_in_ram == in_ram, "{stats:?}");
        assert!(stats.ram_bytes <= stats.ram_budget_bytes && stand_in.counters().pinned_used_bytes <= pinned_bytes);
    }
}

#[test]
fn idle_kv_and_parked_sessions_go_to_ram_before_any_layer_and_return_without_recomputing() {
    let stand_in = StandIn::take();
    let run = |squeeze: &dyn Fn(&Host)| {
        let host = on_cuda("llama", |_| ());
        let session = Some(host.create_session());
        let turn = |seed| host.run(&Request { session, ..request(tokens(200, seed), 2) });
        let other = request(tokens(400, 9), 2);
        turn(1);
        host.run(&other);
        squeeze(&host);
        ([host.run(&other), turn(2)], host.stats())
    };
    let (expected, _) = run(&|_| ());
    let (got, stats) = run(&|host| {
        let before = host.stats();
        host.set_budget(vram(before.vram_bytes - before.kv_bytes + 1)).unwrap_or_else(|_| {
            host.set_budget(vram(before.vram_bytes - before.kv_bytes / 2)).unwrap();
        });
        host.step(None).unwrap();
        let after = host.stats();
        assert!(after.pages_in_ram > 0 && after.prefix_evictions + after.layer_evictions == 0, "{after:?}");
        assert_eq!(stand_in.counters().vram_used_bytes, after.vram_bytes);
    });
    assert_same(&got, &expected);
    assert_eq!([got[0].cached_tokens, got[1].cached_tokens], [399, 201]);
    assert!(stats.pages_swapped_in >= 7 && stats.prefix_evictions == 0, "{stats:?}");
}

#[test]
fn a_preempted_request_is_swapped_out_and_computes_nothing_twice() {
    let stand_in = StandIn::take();
    let host = on_cuda("llama", |_| ());
    let requests = [request(tokens(300, 1), 10), Request { priority: -1, ..request(tokens(300, 2), 4) }];
    let expected = host.run_alone(&requests);
    host.clear_cache().unwrap();
    host.set_budget(vram(host.stats().minimum_budget_bytes)).unwrap();
    let before = host.stats();
    host.submit(requests[0].clone()).unwrap();
    host.steps(13);
    host.submit(requests[1].clone()).unwrap();
    assert_same(&finish_within_budget(&host, &stand_in), &expected);
    let after = host.stats();
    assert!(after.preemptions == 1 && after.pages_swapped_in > 0, "{after:?}");
    assert!(after.prefill_tokens - before.prefill_tokens <= 601, "{after:?}");
}

#[test]
fn another_program_taking_the_vram_shrinks_our_use_and_fails_no_request() {
    let stand_in = StandIn::take();
    let whole = on_cuda("gemma3", |_| ());
    let long = [request(tokens(20, 1), 80)];
    let expected = whole.run_alone(&long);
    let empty = on_cuda("gemma3", |_| ()).stats();
    let layer = empty.layer_bytes_in_vram / LAYERS;
    let full = whole.stats().vram_bytes;
    drop(whole);
    let settled = |host: &Host| -> Stats {
        assert_same(&host.finish(), &expected);
        host.stats()
    };

    // Before loading: with the default budget, and with one that promises more than is left.
    for (budget, headroom) in [(Budget::default(), full / 4), (vram(1 << 30), 0)] {
        stand_in.change(|settings| settings.vram_bytes = full - 2 * layer + headroom);
        let host = on_cuda("gemma3", |options| options.budget = budget);
        host.submit_all(&long);
        assert!(settled(&host).layer_misses > 0);
    }

    stand_in.change(|settings| settings.vram_bytes = 1 << 30);
    let host = on_cuda("gemma3", |_| ());
    host.submit_all(&long);
    host.steps(3);
    let held = stand_in.counters().vram_used_bytes;
    stand_in.change(|settings| settings.vram_bytes = held);
    let stats = settled(&host);
    assert!(stats.allocation_failures > 0 && stats.layer_evictions > 0 && stats.vram_bytes <= held, "{stats:?}");
}

#[test]
fn an_integrated_gpus_memory_counts_once_as_ram() {
    let stand_in = StandIn::take();
    stand_in.change(|settings| settings.is_integrated = 1);
    let host = on_cuda("llama", |options| options.budget.ram_bytes = Some(64 << 20));
    host.run_all(&[request(tokens(3, 1), 2)]);
    let stats = host.stats();
    assert!(stats.vram_bytes == 0 && stats.ram_bytes > 0 && stats.ram_budget_bytes == 64 << 20, "{stats:?}");
}

#[test]
fn auto_falls_back_to_the_cpu_and_says_why() {
    let stand_in = StandIn::take();
    let auto = || on_cuda("llama", |options| options.device = Device::Auto).info().clone();
    assert_eq!(auto().device, Device::Cuda);
    stand_in.change(|settings| settings.vram_bytes = 4096);
    let info = auto();
    assert!(info.device == Device::Cpu && info.device_reason.contains("below the minimum"), "{info:?}");
    assert_eq!(Host::try_new("llama", small).err().unwrap().kind, ErrorKind::OutOfMemory);
    stand_in.change(|settings| settings.devices = 0);
    assert!(auto().device_reason.contains("no GPU"));
    assert_eq!(stand_in.counters().live_objects, 0);
}

#[test]
fn a_lost_device_ends_every_request_once() {
    for (calls, step_budget) in [1, 40, 333].into_iter().zip(STEP_BUDGETS) {
        let stand_in = StandIn::take();
        let host = on_cuda("gemma3", |_| ());
        host.evict_layers(1..4, Home::Host).unwrap();
        let ids = host.submit_all(&[trio(), trio()].concat());
        host.steps(2);
        stand_in.lose_device(calls);
        let error = std::iter::repeat_with(|| host.step(step_budget)).take(1000).find_map(Result::err).unwrap();
        assert_eq!(error.kind, ErrorKind::Device);
        let ended: Vec<_> = std::iter::from_fn(|| host.poll_completed()).collect();
        assert_eq!(ended.iter().map(|completion| completion.id).collect::<Vec<_>>(), ids);
        assert!(ended.iter().all(|completion| matches!(completion.finish, Finish::Failed(_))));
        assert!(host.step(None).is_err() && host.submit(trio().remove(0)).is_err() && host.poll_completed().is_none());
        drop(host);
        assert_eq!(stand_in.counters().context_references, 0);
    }
}
