//! The two streams, and the events that order and time their work.
//!
//! Waits are for events that put the thread to sleep. A wait for a stream would spin, unless the context's owner has
//! chosen otherwise.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;

use bytemuck::Pod;
use cudarc::driver::sys::{CUevent, CUevent_flags, CUfunction, CUstream, CUstream_flags};

use super::{Device, created};
use crate::Result;
use crate::backend::cuda::driver::{Driver, NOT_READY, call};
use crate::backend::gpu::pacing::LooseCopy;

const ARGUMENT_WORDS: usize = 45;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// Kernels, and every copy that takes its turn among them.
    Compute,
    /// Layers on their way into the ring.
    Copy,
}

pub(super) struct Queue {
    stream: CUstream,
    /// What a wait for the whole stream records.
    end: Event,
    /// Counts of the stream's items: all, and those known to have finished.
    pub enqueued: u64,
    pub finished: u64,
}

impl Queue {
    pub const NONE: Self = Self { stream: null_mut(), end: Event(0), enqueued: 0, finished: 0 };
}

#[derive(Clone, Copy, Default)]
pub struct Event(usize);

/// An event, and the item as which it was last recorded.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    handle: CUevent,
    lane: Lane,
    item: u64,
}

/// A kernel whose one parameter has the layout of `Args`.
pub struct Kernel<Args> {
    pub(super) function: CUfunction,
    pub(super) threads: u32,
    pub(super) args: PhantomData<Args>,
}

// SAFETY: a function handle is valid on any thread.
unsafe impl<Args> Send for Kernel<Args> {}

/// A kernel with its grid and arguments.
#[derive(Clone, Copy, PartialEq)]
pub struct Launch {
    pub(super) function: CUfunction,
    pub(super) threads: u32,
    pub(super) grid: [u32; 3],
    /// See [`Launch::starting_early`].
    pub(super) starts_early: bool,
    argument_bytes: usize,
    arguments: [u64; ARGUMENT_WORDS],
}

// SAFETY: as for `Kernel`.
unsafe impl Send for Launch {}

impl<Args: Pod> Kernel<Args> {
    /// `None` for an empty grid, which the driver refuses.
    pub fn with(&self, grid: [usize; 3], args: Args) -> Option<Launch> {
        const { assert!(size_of::<Args>() <= ARGUMENT_WORDS * size_of::<u64>()) };
        let (argument_bytes, mut arguments) = (size_of::<Args>(), [0; ARGUMENT_WORDS]);
        bytemuck::cast_slice_mut(&mut arguments)[..argument_bytes].copy_from_slice(bytemuck::bytes_of(&args));
        let grid = grid.map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX));
        let Self { function, threads, .. } = *self;
        (!grid.contains(&0)).then_some(Launch {
            function,
            threads,
            grid,
            starts_early: false,
            argument_bytes,
            arguments,
        })
    }
}

impl Launch {
    /// Lets a graph start it while the kernel before it still runs. The device must be one that
    /// [`super::Properties::can_start_early`], and the kernel must begin with `wait_for_earlier_kernel`.
    pub fn starting_early(self, starts_early: bool) -> Self {
        Self { starts_early, ..self }
    }

    /// What a graph's node cannot change.
    pub(super) fn node_kind(&self) -> (CUfunction, bool) {
        (self.function, self.starts_early)
    }

    /// Lends `call` the arguments in the driver's `extra` form, which unlike a list of pointers states their size.
    pub(super) fn with_extra<T>(&self, call: impl FnOnce(*mut *mut c_void) -> T) -> T {
        // CU_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END.
        let [pointer_key, size_key, end_key] = [1, 2, 0].map(std::ptr::without_provenance_mut::<c_void>);
        let (mut arguments, mut size) = (self.arguments, self.argument_bytes);
        call([pointer_key, arguments.as_mut_ptr().cast(), size_key, (&raw mut size).cast(), end_key].as_mut_ptr())
    }
}

impl Device {
    /// The least priority is also CUDA's default. It yields only to streams of this context that ask for more, and no
    /// priority ranks our work against a renderer's.
    pub(super) fn create_queues(&mut self) -> Result<()> {
        let (driver, mut least, mut greatest) = (self.driver, 0, 0);
        let non_blocking = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(driver.cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            for queue in &mut self.queues {
                queue.stream = created(|stream| call!(driver.cuStreamCreateWithPriority(stream, non_blocking, least)))?;
            }
        }
        for lane in [Lane::Compute, Lane::Copy] {
            self.queues[lane as usize].end = self.create_awaited_event()?;
        }
        self.timing.slice_start = self.create_event()?;
        Ok(())
    }

    /// Nothing may be running.
    pub(super) fn release_queues(&mut self) {
        // SAFETY: each handle that is not null was created here, and is forgotten.
        unsafe {
            for mark in self.events.drain(..) {
                (self.driver.cuEventDestroy_v2)(mark.handle);
            }
            for queue in std::mem::replace(&mut self.queues, [Queue::NONE; 2]) {
                if !queue.stream.is_null() {
                    (self.driver.cuStreamDestroy_v2)(queue.stream);
                }
            }
        }
    }

    pub fn launch(&mut self, launch: &Launch) -> Result<()> {
        let Launch { function, threads, grid: [x, y, z], .. } = *launch;
        self.enqueue(Lane::Compute, |driver, stream| {
            // SAFETY: the driver copies the arguments before it returns, and kernels touch only device memory.
            launch.with_extra(|extra| unsafe {
                call!(driver.cuLaunchKernel(function, x, y, z, threads, 1, 1, 0, stream, null_mut(), extra))
            })
        })
    }

    pub fn copy_within(&mut self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: only device memory is involved.
        self.enqueue_copy(Lane::Compute, LooseCopy { bytes, crosses_link: false }, |driver, stream| unsafe {
            call!(driver.cuMemcpyDtoDAsync_v2(to, from, bytes, stream))
        })
    }

    /// Copies and waits.
    pub fn read(&mut self, from: u64, out: &mut [u8]) -> Result<()> {
        let copy = LooseCopy { bytes: out.len(), crosses_link: true };
        // SAFETY: the wait ends the copy while `out` is still borrowed.
        let copied = self.enqueue_copy(Lane::Compute, copy, |driver, stream| unsafe {
            call!(driver.cuMemcpyDtoHAsync_v2(out.as_mut_ptr().cast(), from, out.len(), stream))
        });
        copied.and(self.wait(Lane::Compute))
    }

    /// For ordering and timing.
    pub fn create_event(&mut self) -> Result<Event> {
        self.create_event_with(CUevent_flags::CU_EVENT_DEFAULT)
    }

    /// For [`Device::wait_until`].
    pub fn create_awaited_event(&mut self) -> Result<Event> {
        self.create_event_with(CUevent_flags::CU_EVENT_BLOCKING_SYNC)
    }

    fn create_event_with(&mut self, flags: CUevent_flags) -> Result<Event> {
        let driver = self.driver;
        // SAFETY: the pointer is to a local.
        let handle = created(|event| unsafe { call!(driver.cuEventCreate(event, flags as u32)) })?;
        self.events.push(Mark { handle, lane: Lane::Compute, item: 0 });
        Ok(Event(self.events.len() - 1))
    }

    pub fn record(&mut self, event: Event, lane: Lane) -> Result<()> {
        let handle = self.events[event.0].handle;
        // SAFETY: the event and the stream live until drop.
        self.enqueue(lane, |driver, stream| unsafe { call!(driver.cuEventRecord(handle, stream)) })?;
        self.events[event.0] = Mark { handle, lane, item: self.queues[lane as usize].enqueued };
        Ok(())
    }

    /// Holds a lane's later work back until the event's latest record is reached. The host does not wait.
    pub fn hold_until(&mut self, lane: Lane, event: Event) -> Result<()> {
        let handle = self.events[event.0].handle;
        // SAFETY: the event and the stream live until drop.
        self.enqueue(lane, |driver, stream| unsafe { call!(driver.cuStreamWaitEvent(stream, handle, 0)) })
    }

    /// Whether it is known, without asking the driver, that the event has been reached.
    pub fn was_reached(&self, event: Event) -> bool {
        let Mark { lane, item, .. } = self.events[event.0];
        self.queues[lane as usize].finished >= item
    }

    /// Asks up to `polls` times whether the event has been reached, and then sleeps until it has.
    pub fn wait_until(&mut self, event: Event, polls: usize) -> Result<()> {
        if self.was_reached(event) {
            return Ok(());
        }
        let Mark { handle, lane, item } = self.events[event.0];
        let driver = self.driver;
        let start = self.now();
        // SAFETY: the event lives until drop.
        let reached = unsafe {
            match (0..polls).map(|_| (driver.cuEventQuery)(handle)).find(|&status| status != NOT_READY) {
                Some(status) => driver.check("cuEventQuery", status),
                None => call!(driver.cuEventSynchronize(handle)),
            }
        };
        self.timing.waited += self.now() - start;
        reached.map(|()| self.queues[lane as usize].finished = item)
    }

    /// Both must have been reached.
    pub fn seconds_between(&self, events: [Event; 2]) -> Result<f32> {
        let (driver, mut milliseconds) = (self.driver, 0.0);
        let [start, stop] = events.map(|event| self.events[event.0].handle);
        // SAFETY: the events live until drop, and the pointer is to a local.
        unsafe { call!(driver.cuEventElapsedTime(&mut milliseconds, start, stop))? };
        Ok(milliseconds / 1000.0)
    }

    pub fn wait(&mut self, lane: Lane) -> Result<()> {
        self.wait_for(lane, self.queues[lane as usize].enqueued)
    }

    pub(super) fn wait_for_all(&mut self) -> Result<()> {
        self.wait(Lane::Compute).and(self.wait(Lane::Copy))
    }

    pub(super) fn wait_for(&mut self, lane: Lane, item: u64) -> Result<()> {
        if self.queues[lane as usize].finished >= item {
            return Ok(());
        }
        let waited = self.mark_end(lane).and_then(|end| self.wait_until(end, 0));
        if waited.is_err() {
            // The caller may go on to free what the work uses, so it has to end all the same.
            // SAFETY: the stream lives until drop.
            unsafe { (self.driver.cuStreamSynchronize)(self.queues[lane as usize].stream) };
        }
        waited
    }

    /// An event that follows all of the lane's work so far, until the next call.
    pub(super) fn mark_end(&mut self, lane: Lane) -> Result<Event> {
        let end = self.queues[lane as usize].end;
        self.record(end, lane).map(|()| end)
    }

    pub(super) fn is_idle(&self, lane: Lane) -> bool {
        let queue = &self.queues[lane as usize];
        queue.finished == queue.enqueued
    }

    /// For a lane whose end the other lane has waited for.
    pub(super) fn note_idle(&mut self, lane: Lane) {
        let queue = &mut self.queues[lane as usize];
        queue.finished = queue.enqueued;
    }

    pub(super) fn enqueue(&mut self, lane: Lane, work: impl FnOnce(&Driver, CUstream) -> Result<()>) -> Result<()> {
        self.start_slice_timer()?;
        let queue = &mut self.queues[lane as usize];
        queue.enqueued += 1;
        work(self.driver, queue.stream)
    }
}
