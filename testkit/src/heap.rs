//! Counts what goes through Rust's allocator, in a test binary that makes [`Counting`] its `#[global_allocator]`.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// A thread's totals since it began. Growing a block counts as a new block and a free.
#[derive(Clone, Copy, Debug)]
pub struct Totals {
    pub allocations: u64,
    pub allocated_bytes: u64,
    pub frees: u64,
}

thread_local! {
    static TOTALS: Cell<Totals> = const { Cell::new(Totals { allocations: 0, allocated_bytes: 0, frees: 0 }) };
}
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static ALLOCATED_BYTES: AtomicUsize = AtomicUsize::new(0);

pub fn of_this_thread() -> Totals {
    TOTALS.get()
}

/// What all of the process's threads have allocated and not freed.
pub fn live_bytes() -> usize {
    LIVE_BYTES.load(Relaxed)
}

/// What they have allocated, freed or not.
pub fn allocated_bytes() -> usize {
    ALLOCATED_BYTES.load(Relaxed)
}

pub struct Counting;

// SAFETY: it only counts, and passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut totals = TOTALS.get();
        totals.allocations += 1;
        totals.allocated_bytes += layout.size() as u64;
        TOTALS.set(totals);
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if !block.is_null() {
            LIVE_BYTES.fetch_add(layout.size(), Relaxed);
            ALLOCATED_BYTES.fetch_add(layout.size(), Relaxed);
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let totals = TOTALS.get();
        TOTALS.set(Totals { frees: totals.frees + 1, ..totals });
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}
