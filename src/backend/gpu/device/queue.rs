//! Counts each lane's work, so that the driver is never asked to wait for what is known to have finished.

use super::Device;
use crate::Result;
use crate::backend::gpu::driver::{Driver, Event, Lane};
use crate::backend::gpu::kernels::Launch;

#[derive(Default)]
pub(super) struct Queue {
    /// What a wait for the whole lane records.
    pub end: Event,
    /// Counts of the lane's items: all, and those known to have finished.
    pub enqueued: u64,
    pub finished: u64,
}

/// The item as which an event was last recorded.
#[derive(Clone, Copy)]
pub(super) struct Mark {
    lane: Lane,
    item: u64,
}

impl Device {
    pub fn launch(&mut self, launch: &Launch) -> Result<()> {
        self.enqueue(Lane::Compute, |driver| driver.launch(launch))
    }

    /// For ordering and timing.
    pub fn create_event(&mut self) -> Result<Event> {
        self.create_event_with(false)
    }

    /// For [`Device::wait_until`].
    pub fn create_awaited_event(&mut self) -> Result<Event> {
        self.create_event_with(true)
    }

    fn create_event_with(&mut self, is_awaited: bool) -> Result<Event> {
        let event = self.driver.create_event(is_awaited)?;
        self.marks.push(Mark { lane: Lane::Compute, item: 0 });
        Ok(event)
    }

    pub fn record(&mut self, event: Event, lane: Lane) -> Result<()> {
        self.enqueue(lane, |driver| driver.record(event, lane))?;
        self.marks[event.0] = Mark { lane, item: self.queues[lane as usize].enqueued };
        Ok(())
    }

    /// Holds a lane's later work back until the event's latest record is reached. The host does not wait.
    pub fn hold_until(&mut self, lane: Lane, event: Event) -> Result<()> {
        self.enqueue(lane, |driver| driver.hold_until(lane, event))
    }

    /// Whether it is known, without asking the driver, that the event has been reached.
    pub fn was_reached(&self, event: Event) -> bool {
        let Mark { lane, item } = self.marks[event.0];
        self.queues[lane as usize].finished >= item
    }

    /// Asks up to `polls` times whether the event has been reached, and then sleeps until it has.
    pub fn wait_until(&mut self, event: Event, polls: usize) -> Result<()> {
        if self.was_reached(event) {
            return Ok(());
        }
        let start = self.now();
        let reached = self.driver.wait_until(event, polls);
        self.timing.waited += self.now() - start;
        let Mark { lane, item } = self.marks[event.0];
        reached.map(|()| self.queues[lane as usize].finished = item)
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
            self.driver.drain(lane);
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

    pub(super) fn enqueue<T>(&mut self, lane: Lane, work: impl FnOnce(&mut dyn Driver) -> Result<T>) -> Result<T> {
        self.start_slice_timer()?;
        self.queues[lane as usize].enqueued += 1;
        work(&mut *self.driver)
    }
}
