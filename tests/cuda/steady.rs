//! What steady decoding asks of the driver and of the host's allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use engine::backend::cuda;
use engine::model::{Heads, KvType};
use engine::weights::WeightType;
use engine::{Request, Sampling};
use testkit::host::{Host, assert_same, request, tokens};
use testkit::random::{RandomModel, Shape};
use testkit::stand_in::StandIn;
use testkit::{Feed, Rig};

use crate::support::{STEP_BUDGETS, on_cuda};

thread_local! {
    static HOST_ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HOST_ALLOCATIONS.set(HOST_ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Requires steady decoding to take one graph, one wait and no allocation a pass, and to copy back only picks.
/// Returns the kernels in a layer.
fn steady_kernels(stand_in: &StandIn, host: &Host, sequences: u64) -> f64 {
    const PASSES: u64 = 12;
    let decode = |passes: u64| {
        let end = host.stats().batches + passes;
        while host.stats().batches < end {
            host.steps(1);
        }
    };
    // The passes cross a page and a segment. The shared tokens are computed first, so that all replies start together.
    host.run(&request(tokens(246, 1), 1));
    let sampled = |seed| Request {
        sampling: Sampling::new(seed as f32 % 2.0, 40, 0.9, 0.0),
        ..request([tokens(246, 1), vec![seed as u32]].concat(), 40)
    };
    host.submit_all(&(0..sequences).map(sampled).collect::<Vec<_>>());
    while host.stats().requests_decoding < sequences {
        host.steps(1);
    }
    decode(3);
    let before = stand_in.counters();
    let stats = host.stats();
    let mut allocating_passes = 0;
    let mut rewriting_passes = 0;
    for _ in 0..PASSES {
        let allocations = HOST_ALLOCATIONS.get();
        let updates = stand_in.counters().graph_updates;
        decode(1);
        allocating_passes += u64::from(HOST_ALLOCATIONS.get() > allocations);
        rewriting_passes += u64::from(stand_in.counters().graph_updates > updates);
    }
    let after = stand_in.counters();
    let slabs = host.stats().buffers_allocated - stats.buffers_allocated;
    assert!(allocating_passes <= 2, "only a new page or segment may grow a list, not {allocating_passes} passes");
    assert!(rewriting_passes <= 2, "only a new segment may change the graph, not {rewriting_passes} passes");
    assert_eq!(after.allocations - before.allocations, slabs);
    assert_eq!((after.graphs_built, after.graph_launches - before.graph_launches), (before.graphs_built, PASSES));
    assert_eq!(after.waits - before.waits, PASSES);
    assert_eq!(after.bytes_to_host - before.bytes_to_host, PASSES * sequences * 12);
    // Beside the layers: the embedding, its packing, the logits and the pick.
    (after.launches - before.launches - PASSES * 4) as f64 / (PASSES * host.info().layers as u64) as f64
}

#[test]
fn steady_decode_replays_one_graph_of_six_kernels_a_layer_and_allocates_nothing() {
    let stand_in = StandIn::take();
    let cases = [
        ("llama", 1, KvType::F16, 6.0),
        ("llama", 8, KvType::Q8, 6.0),
        ("gemma3", 1, KvType::F16, 6.0),
        // The two norms become kernels of their own.
        ("llama", 9, KvType::F16, 8.0),
    ];
    for (model, sequences, kv_type, kernels) in cases {
        let host = on_cuda(model, |options| {
            options.slots = 9;
            options.kv_type = kv_type;
        });
        assert_eq!(steady_kernels(&stand_in, &host, sequences), kernels, "{sequences} of {model}");
    }
}

#[test]
fn routing_the_delta_rule_and_layer_inputs_stay_on_the_device() {
    let stand_in = StandIn::take();
    for (model, most) in [("qwen3-moe", 12.0), ("qwen3.5", 10.0), ("gemma4", 13.0)] {
        let kernels = steady_kernels(&stand_in, &on_cuda(model, |_| ()), 2);
        assert!(kernels <= most, "{model} takes {kernels} kernels a layer");
    }
}

#[test]
fn a_layer_that_mixes_quantized_types_still_takes_six_kernels() {
    use WeightType::{Q4_0, Q4K, Q5_0, Q5K, Q6K, Q8_0};
    let stand_in = StandIn::take();
    // A Q4_K_M file has the second kind of mix where its rows are no multiple of 256 long.
    for kinds in [vec![Q4K, Q6K, Q5K], vec![Q5_0, Q8_0, Q4_0]] {
        let heads = Heads { query: 4, kv: 1, size: 64 };
        let model = RandomModel::new(&Shape { width: 256, hidden: 256, heads, kinds, ..Shape::small(Q4K) }, 1);
        let cuda = &mut cuda::open_first().unwrap();
        let mut rig = Rig::new(cuda, &model.program, &model.tensors, KvType::F16).unwrap();
        let before = stand_in.counters().launches;
        rig.run(&[Feed::new(0, 0, &[1])]).unwrap();
        assert_eq!(stand_in.counters().launches - before, 6 * 2 + 4);
    }
}

#[test]
fn a_replayed_graph_replies_as_single_launches_do_across_a_segment() {
    let stand_in = StandIn::take();
    let mut host = on_cuda("llama", |_| ());
    let requests = [request(tokens(250, 1), 12), request(tokens(3, 2), 16)];
    host.budget = STEP_BUDGETS[1];
    let graph_launches = stand_in.counters().graph_launches;
    let expected = host.run_all(&requests);
    assert_eq!(stand_in.counters().graph_launches, graph_launches);
    host.budget = None;
    assert_same(&host.run_all(&requests), &expected);
    assert!(stand_in.counters().graph_launches > graph_launches + 10);
}
