//! Predicts how long work takes on the device, so that a step enqueues no more than its budget.
//!
//! A command's *nominal* time is what a modest card would need. Timing each slice of commands gives the ratio of real to
//! nominal time, kept apart by size of pass, as small passes are bound by memory and large ones by arithmetic.

use std::time::Duration;

use super::device::{Device, Event, Lane};
use crate::Result;

const COMMAND_SECONDS: f32 = 5e-6;
const BYTES_A_SECOND: f32 = 200e9;
const MULTIPLIES_A_SECOND: f32 = 10e12;
/// PCIe 3 with 8 lanes.
const LINK_BYTES_A_SECOND: f32 = 6e9;
pub const SIZE_CLASSES: usize = 12;

pub fn size_class(rows: usize) -> usize {
    (rows.max(1).ilog2() as usize).min(SIZE_CLASSES - 1)
}

#[derive(Clone, Copy, Default)]
pub struct Work {
    pub bytes: usize,
    pub multiplies: usize,
}

impl Work {
    pub fn nominal_seconds(self) -> f32 {
        COMMAND_SECONDS + (self.bytes as f32 / BYTES_A_SECOND).max(self.multiplies as f32 / MULTIPLIES_A_SECOND)
    }
}

pub fn nominal_copy_seconds(bytes: usize) -> f32 {
    bytes as f32 / LINK_BYTES_A_SECOND
}

/// Recent real and nominal seconds. Older ones count for less and less.
#[derive(Clone, Copy, Default)]
struct Pace {
    real: f32,
    nominal: f32,
}

impl Pace {
    fn ratio(self) -> f32 {
        if self.real > 0.0 { self.real / self.nominal } else { 1.0 }
    }

    fn learn(&mut self, real: f32, nominal: f32) {
        const MEMORY: f32 = 0.75;
        if nominal > 0.0 && real > 0.0 {
            *self = Self { real: self.real * MEMORY + real, nominal: self.nominal * MEMORY + nominal };
        }
    }
}

#[derive(Clone, Copy)]
pub enum Timed {
    Commands {
        size_class: usize,
        nominal_seconds: f32,
    },
    Copy {
        bytes: usize,
    },
    /// Commands waiting for a copy.
    Stall,
}

#[derive(Clone, Copy)]
pub struct Timer(usize, Lane);

#[derive(Default)]
pub struct Pacer {
    commands: [Pace; SIZE_CLASSES],
    link: Pace,
    /// A start and a stop for each timer, of which the first `started` are in use.
    events: Vec<[Event; 2]>,
    started: usize,
    /// In the order in which they stopped.
    stopped: Vec<(Timer, Timed)>,
    pub stalled: Duration,
}

impl Pacer {
    pub fn command_seconds(&self, size_class: usize, nominal_seconds: f32) -> f32 {
        nominal_seconds * self.commands[size_class].ratio()
    }

    pub fn copy_seconds(&self, bytes: usize) -> f32 {
        nominal_copy_seconds(bytes) * self.link.ratio()
    }

    pub fn start(&mut self, device: &mut Device, lane: Lane) -> Result<Timer> {
        if self.started == self.events.len() {
            self.events.push([device.create_event()?, device.create_event()?]);
        }
        device.record(self.events[self.started][0], lane)?;
        self.started += 1;
        Ok(Timer(self.started - 1, lane))
    }

    pub fn stop(&mut self, device: &mut Device, timer @ Timer(index, lane): Timer, timed: Timed) -> Result<()> {
        device.record(self.events[index][1], lane)?;
        self.stopped.push((timer, timed));
        Ok(())
    }

    /// Whether all timed work has ended; if so, learns from it.
    pub fn collect(&mut self, device: &mut Device) -> Result<bool> {
        // Both lanes are asked, as Windows holds work back in a batch until something asks about it.
        let mut ended = true;
        for lane in [Lane::Copy, Lane::Compute] {
            if let Some(&(Timer(index, _), _)) = self.stopped.iter().rfind(|(timer, _)| timer.1 == lane) {
                ended &= device.is_reached(self.events[index][1])?;
            }
        }
        if !ended {
            return Ok(false);
        }
        self.started = 0;
        let mut stall_seconds = 0.0;
        for (Timer(index, _), timed) in self.stopped.drain(..) {
            let seconds = device.seconds_between(self.events[index])?;
            match timed {
                Timed::Commands { size_class, nominal_seconds } => {
                    self.commands[size_class].learn(seconds - std::mem::take(&mut stall_seconds), nominal_seconds);
                }
                Timed::Copy { bytes } => self.link.learn(seconds, nominal_copy_seconds(bytes)),
                Timed::Stall => {
                    stall_seconds += seconds;
                    self.stalled += Duration::try_from_secs_f32(seconds).unwrap_or_default();
                }
            }
        }
        Ok(true)
    }
}
