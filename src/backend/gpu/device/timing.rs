//! Times the card's work with events, and reports it to the [`Meter`].
//!
//! A slice is timed from its first work to its last on either lane, so what overlaps is counted once. Copies outside
//! slices are charged by prediction, and a few are timed to keep the predictions true.

use std::time::Duration;

use super::Device;
use crate::Result;
use crate::backend::Usage;
use crate::backend::gpu::driver::{Driver, Event, Lane};
use crate::backend::gpu::pacing::{Forecast, LooseCopy, Meter};

/// Timers are read when a slice ends, so a long row of copies must not take one each.
const MOST_COPY_TIMERS: usize = 8;
/// Waking a thread takes about as long as a slice this short, so it is polled for, a bounded number of times.
const SHORT_SLICE_SECONDS: f32 = 100e-6;
const MOST_POLLS: usize = 100;
/// Copies outside slices are started once they come to this, so that they never pile up into a burst.
const MOST_UNSUBMITTED_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Timed {
    /// A piece of a layer on its way into the ring.
    Stream {
        bytes: usize,
    },
    /// The compute lane waiting for such pieces.
    Stall,
    Copy(LooseCopy),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Slice {
    #[default]
    None,
    /// Its time starts only with its first work, so that the host's preparations are not charged to the card.
    Empty,
    Started,
}

#[derive(Default)]
pub(super) struct Timing {
    meter: Meter,
    pub waited: Duration,
    slice: Slice,
    unsubmitted_bytes: usize,
    pub slice_start: Event,
    /// Pairs of a start and a stop.
    spare_timers: Vec<[Event; 2]>,
    unread_timers: Vec<([Event; 2], Timed)>,
}

impl Device {
    pub fn meter(&self) -> &Meter {
        &self.timing.meter
    }

    pub fn usage(&self) -> Usage {
        Usage { device_busy: self.timing.meter.busy, waited: self.timing.waited }
    }

    /// [`Device::finish_slice`] must follow.
    pub fn begin_slice(&mut self) {
        self.timing.slice = Slice::Empty;
    }

    /// Waits for all work on both lanes, and charges the slice.
    pub fn finish_slice(&mut self, forecast: Forecast) -> Result<()> {
        if std::mem::take(&mut self.timing.slice) != Slice::Started {
            return Ok(());
        }
        if !self.is_idle(Lane::Copy) {
            let copied = self.mark_end(Lane::Copy)?;
            self.time(Lane::Compute, Timed::Stall, |device| device.hold_until(Lane::Compute, copied))?;
        }
        let end = self.mark_end(Lane::Compute)?;
        self.wait_until(end, if forecast.seconds < SHORT_SLICE_SECONDS { MOST_POLLS } else { 0 })?;
        self.note_idle(Lane::Copy);
        self.timing.unsubmitted_bytes = 0;

        let mut stall_seconds = 0.0;
        while let Some((timer, timed)) = self.timing.unread_timers.pop() {
            self.timing.spare_timers.push(timer);
            let seconds = self.driver.seconds_between(timer)?;
            match timed {
                Timed::Stream { bytes } => self.timing.meter.learn_stream(bytes, seconds),
                Timed::Stall => stall_seconds += seconds,
                Timed::Copy(copy) => self.timing.meter.learn_copy(copy, seconds),
            }
        }
        let seconds = self.driver.seconds_between([self.timing.slice_start, end])?;
        self.timing.meter.charge_slice(forecast, seconds, stall_seconds);
        Ok(())
    }

    /// Times what `work` enqueues on the lane.
    pub fn time(&mut self, lane: Lane, timed: Timed, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let timer @ [start, stop] = match self.timing.spare_timers.pop() {
            Some(timer) => timer,
            None => [self.create_event()?, self.create_event()?],
        };
        self.record(start, lane)?;
        work(self)?;
        self.record(stop, lane)?;
        self.timing.unread_timers.push((timer, timed));
        Ok(())
    }

    /// Comes before any work is enqueued.
    pub(super) fn start_slice_timer(&mut self) -> Result<()> {
        if self.timing.slice == Slice::Empty {
            self.timing.slice = Slice::Started;
            self.record(self.timing.slice_start, Lane::Compute).inspect_err(|_| self.timing.slice = Slice::Empty)?;
        }
        Ok(())
    }

    pub(super) fn enqueue_copy(
        &mut self,
        lane: Lane,
        copy: LooseCopy,
        work: impl FnOnce(&mut dyn Driver) -> Result<()>,
    ) -> Result<()> {
        let timing = &mut self.timing;
        let is_sampled = timing.slice == Slice::None && timing.meter.charge_copy(copy);
        if is_sampled && timing.unread_timers.len() < MOST_COPY_TIMERS {
            self.time(lane, Timed::Copy(copy), |device| device.enqueue(lane, work))?;
        } else {
            self.enqueue(lane, work)?;
        }
        if self.timing.slice == Slice::None {
            self.timing.unsubmitted_bytes += copy.bytes;
            if self.timing.unsubmitted_bytes >= MOST_UNSUBMITTED_BYTES {
                self.timing.unsubmitted_bytes = 0;
                self.driver.submit(lane)?;
            }
        }
        Ok(())
    }
}
