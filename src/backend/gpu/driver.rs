//! What a GPU's driver must do for [`super::Gpu`]: memory, two ordered lanes of work, events and graphs.
//!
//! Work on a lane takes effect in order, each item after the whole of the one before. A driver releases all that it
//! has created when it is dropped.

use super::kernels::{Kernel, Launch};
use crate::Result;
use crate::backend::Likeness;

/// Facts about a card.
#[derive(Clone)]
pub struct Properties {
    pub name: String,
    /// See [`crate::backend::DeviceInfo::arithmetic`].
    pub arithmetic: String,
    pub likeness: Likeness,
    /// How many blocks of threads it takes to occupy the card.
    pub multiprocessors: usize,
    /// False for an integrated GPU, whose memory is RAM.
    pub has_own_memory: bool,
    /// What an allocation of so many bytes takes.
    pub allocated_size: fn(usize) -> usize,
    /// Work that should take longer than this is submitted in parts.
    pub longest_submission_seconds: f32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Kernels, and every copy that takes its turn among them.
    Compute,
    /// Layers on their way into the ring.
    Copy,
}

/// A driver numbers its events from zero, in the order of their creation.
#[derive(Clone, Copy, Default)]
pub struct Event(pub usize);

/// A driver's own number for a recorded group of kernels.
#[derive(Clone, Copy)]
pub struct GraphId(pub usize);

/// The ends of a copy. Pointers are into memory from [`Driver::allocate_host`].
#[derive(Clone, Copy)]
pub enum Transfer {
    Upload { from: *const u8, to: u64 },
    Download { from: u64, to: *mut u8 },
    Within { from: u64, to: u64 },
}

/// Undoes what [`Driver::make_current`] did to this thread, when it is dropped.
#[derive(Default)]
pub struct Current {
    pub restore: Option<fn(Option<u32>)>,
    /// For `restore`.
    pub earlier_state: Option<u32>,
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(restore) = self.restore {
            restore(self.earlier_state);
        }
    }
}

pub trait Driver: std::any::Any + Send {
    /// Readies this thread for the other calls.
    fn make_current(&self) -> Result<Current> {
        Ok(Current::default())
    }

    /// Builds any of these kernels that a launch would otherwise have to wait for.
    fn prepare(&mut self, _kernels: &[Kernel]) -> Result<()> {
        Ok(())
    }

    #[cfg(feature = "internals")]
    fn name_of(&self, kernel: Kernel) -> String;

    fn free_bytes(&self) -> Result<usize>;

    /// Returns the address by which kernels and copies reach the memory.
    fn allocate(&mut self, bytes: usize) -> Result<u64>;

    /// Nothing may be running.
    fn free(&mut self, address: u64) -> Result<()>;

    /// RAM that copies can reach, aligned to at least 64 bytes.
    fn allocate_host(&mut self, bytes: usize) -> Result<*mut u8>;

    /// # Safety
    /// No copy may be using the memory, and nothing may refer to it.
    unsafe fn free_host(&mut self, start: *mut u8);

    /// # Safety
    /// Until the copy has ended, the RAM that it names must stay allocated, and the host must not write it, nor read
    /// what the copy writes.
    unsafe fn copy(&mut self, lane: Lane, transfer: Transfer, bytes: usize) -> Result<()>;

    /// Enqueues a kernel on the compute lane.
    fn launch(&mut self, launch: &Launch) -> Result<()>;

    /// Starts the lane's work so far. Without this, a driver may hold it back until something waits for it.
    fn submit(&mut self, _lane: Lane) -> Result<()> {
        Ok(())
    }

    /// Only an event that `is_awaited` may be given to [`Driver::wait_until`].
    fn create_event(&mut self, is_awaited: bool) -> Result<Event>;

    fn record(&mut self, event: Event, lane: Lane) -> Result<()>;

    /// Holds a lane's later work back until the event's latest record is reached. The host does not wait.
    fn hold_until(&mut self, lane: Lane, event: Event) -> Result<()>;

    /// Asks up to `polls` times whether the event has been reached, and then sleeps until it has.
    fn wait_until(&mut self, event: Event, polls: usize) -> Result<()>;

    /// After a failure: returns once none of the lane's work can touch memory any more.
    fn drain(&mut self, lane: Lane);

    /// Both must have been reached.
    fn seconds_between(&self, events: [Event; 2]) -> Result<f32>;

    /// `None` if these kernels must be launched one by one.
    fn build_graph(&mut self, launches: &[Launch]) -> Result<Option<GraphId>>;

    /// Changes a graph's grids and arguments from the `old` to the `new`, and enqueues it. Returns false if it cannot,
    /// after which the graph may only be released.
    fn replay(&mut self, graph: GraphId, old: &[Launch], new: &[Launch]) -> Result<bool>;

    /// A replay that is under way finishes first.
    fn release_graph(&mut self, graph: GraphId);
}
