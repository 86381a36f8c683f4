//! A steady decode pass allocates nothing.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use engine::Request;
use testkit::host::{Host, request, tokens};

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_steady_decode_pass_allocates_nothing() {
    for model in ["llama", "gemma3", "gemma4", "qwen3-moe", "qwen3.5"] {
        let host = Host::new(model, |options| options.slots = 8);
        let streamed =
            |seed| Request { stream: true, stop: vec!["never said".into()], ..request(tokens(20, seed), 150) };
        // The first round grows the lists and slabs that the second reuses; a request that waits keeps them.
        host.submit_all(&(0..8).map(streamed).collect::<Vec<_>>());
        host.steps(149);
        while host.poll_text().is_some() {}
        host.submit_all(&(8..20).map(streamed).collect::<Vec<_>>());
        host.steps(1);
        host.clear_cache().unwrap();
        host.steps(3);
        let (before, generated) = (ALLOCATIONS.get(), host.stats().generated_tokens);
        host.steps(100);
        assert_eq!((ALLOCATIONS.get() - before, host.stats().generated_tokens - generated), (0, 800), "{model}");
    }
}
