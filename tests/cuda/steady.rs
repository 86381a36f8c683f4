//! What steady decoding asks of the driver and of the host's allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use testkit::host::{request, tokens};
use testkit::stand_in::StandIn;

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

#[test]
fn steady_decode_replays_one_graph_allocates_nothing_and_waits_at_most_once() {
    const PASSES: u64 = 20;
    let stand_in = StandIn::take();
    let cases = [("llama", 1, None), ("gemma3", 1, STEP_BUDGETS[2]), ("llama", 8, None)];
    for (model, sequences, step_budget) in cases {
        let mut host = on_cuda(model, |options| options.slots = 8);
        host.budget = step_budget;
        let decode = |passes: u64| {
            let end = host.stats().batches + passes;
            while host.stats().batches < end {
                host.steps(1);
            }
        };
        // The passes cross a page and a segment.
        let prompt = |seed| [tokens(240, 1), vec![seed as u32]].concat();
        host.submit_all(&(0..sequences).map(|seed| request(prompt(seed), 40)).collect::<Vec<_>>());
        while host.stats().requests_decoding < sequences {
            host.steps(1);
        }
        decode(3);
        let (before, stats, mut allocating_passes) = (stand_in.counters(), host.stats(), 0);
        for _ in 0..PASSES {
            let allocations = HOST_ALLOCATIONS.get();
            decode(1);
            allocating_passes += u64::from(HOST_ALLOCATIONS.get() > allocations);
        }
        let (after, slabs) = (stand_in.counters(), host.stats().buffers_allocated - stats.buffers_allocated);
        assert!(allocating_passes <= 2, "only a new page or segment may grow a list, not {allocating_passes} passes");
        assert_eq!(after.allocations - before.allocations, slabs);
        assert_eq!((after.graphs_built, after.graph_launches - before.graph_launches), (before.graphs_built, PASSES));
        assert_eq!(after.waits - before.waits, if step_budget.is_some() { 0 } else { PASSES });
        assert_eq!(after.bytes_to_host - before.bytes_to_host, PASSES * sequences * 12);
        assert!(after.launches - before.launches <= PASSES * (11 * host.info().layers as u64 + 4), "{model}");
    }
}
