//! Brings layers from RAM into the ring, on the copy lane, while the layers before them run.
//!
//! ```text
//! compute   | layer 0 | layer 1 | layer 2 | layer 3 |      a layer waits for `arrived`
//! copy      | 1 -> A | 3 -> B |  | 5 -> A |                a copy waits for `vacated`
//! ```

use std::time::Instant;

use super::buffers::Buffers;
use super::device::{Device, Event, Lane};
use super::pacing::{Pacer, Timed};
use crate::Result;
use crate::backend::Stream;
use crate::pool::is_past;

/// The host's own transfers can go between two pieces.
const LARGEST_PIECE: usize = 4 << 20;
const SMALLEST_PIECE: usize = 256 << 10;

/// When the work that one step has enqueued should end, in seconds from its start.
pub struct Timeline {
    pub deadline: Option<Instant>,
    budget: f32,
    pub commands: f32,
    copies: f32,
    arrivals: [f32; 2],
}

impl Timeline {
    pub fn until(deadline: Option<Instant>) -> Self {
        let left = |deadline: Instant| deadline.saturating_duration_since(Instant::now()).as_secs_f32();
        Self { deadline, budget: deadline.map_or(f32::INFINITY, left), commands: 0.0, copies: 0.0, arrivals: [0.0; 2] }
    }

    pub fn has_room_for(&self, seconds: f32) -> bool {
        self.commands + seconds <= self.budget && !is_past(self.deadline)
    }
}

pub struct Ring {
    vacated: Event,
    /// By the parity of the stream's index: no more than two are ever on their way.
    arrived: [Event; 2],
    /// The stream whose copy is being enqueued, and the bytes of it that are.
    copying: usize,
    copied: usize,
    /// Streams that the compute lane has waited for.
    entered: usize,
    /// Whether the copy lane may hold work that the compute lane has not waited for.
    is_ahead: bool,
    pub bytes_streamed: u64,
}

impl Ring {
    pub fn new(device: &mut Device) -> Result<Self> {
        let (vacated, arrived) = (device.create_event()?, [device.create_event()?, device.create_event()?]);
        Ok(Self { vacated, arrived, copying: 0, copied: 0, entered: 0, is_ahead: false, bytes_streamed: 0 })
    }

    /// Forgets the pass. Later work goes behind any copies that it leaves.
    pub fn reset(&mut self, device: &mut Device) -> Result<()> {
        (self.copying, self.copied, self.entered) = (0, 0, 0);
        self.join(device)
    }

    /// Puts the compute lane behind every copy so far.
    pub fn join(&mut self, device: &mut Device) -> Result<()> {
        if self.is_ahead {
            device.record(self.vacated, Lane::Copy)?;
            device.hold_until(Lane::Compute, self.vacated)?;
            self.is_ahead = false;
        }
        Ok(())
    }

    /// Enqueues the copies that have time, and whose slots are free once the ops before `op` have run.
    pub fn fill(
        &mut self,
        (device, pacer, buffers): (&mut Device, &mut Pacer, &Buffers),
        streams: &[Stream],
        op: usize,
        timeline: &mut Timeline,
    ) -> Result<()> {
        while let Some(stream) = streams.get(self.copying) {
            let Some(from) = stream.from else {
                self.copying += 1;
                continue;
            };
            let mut earlier = streams[..self.copying].iter().rev().enumerate().take(2);
            if earlier.any(|(between, other)| other.ops.end > op && (between == 1 || other.to == stream.to)) {
                break;
            }
            let start = timeline.copies.max(timeline.commands);
            let fitting = ((timeline.budget - start) / pacer.copy_seconds(1)) as usize;
            let least = if start == 0.0 { SMALLEST_PIECE } else { 0 };
            let end = stream.bytes.min(self.copied.saturating_add(fitting.max(least)));
            if end < stream.bytes.min(self.copied + SMALLEST_PIECE) {
                break;
            }

            let (from, to) = (buffers.on_host(from, stream.bytes)?, buffers.on_device(stream.to, stream.bytes)?);
            self.is_ahead = true;
            if self.copied == 0 {
                device.record(self.vacated, Lane::Compute)?;
                device.hold_until(Lane::Copy, self.vacated)?;
            }
            let (timer, first) = (pacer.start(device, Lane::Copy)?, self.copied);
            // A copy of pageable memory takes the caller's time.
            while self.copied < end && (self.copied == first || !is_past(timeline.deadline)) {
                let bytes = LARGEST_PIECE.min(end - self.copied);
                device.upload(Lane::Copy, from.plus(self.copied), to + self.copied as u64, bytes)?;
                self.copied += bytes;
            }
            let bytes = self.copied - first;
            self.bytes_streamed += bytes as u64;
            timeline.copies = start + pacer.copy_seconds(bytes);
            pacer.stop(device, timer, Timed::Copy { bytes })?;
            if self.copied < stream.bytes {
                break;
            }
            device.record(self.arrived[self.copying % 2], Lane::Copy)?;
            timeline.arrivals[self.copying % 2] = timeline.copies;
            (self.copying, self.copied) = (self.copying + 1, 0);
        }
        Ok(())
    }

    /// Holds `op` back until its layer has arrived. Returns false if its copy is not all enqueued yet.
    pub fn enter(
        &mut self,
        (device, pacer): (&mut Device, &mut Pacer),
        streams: &[Stream],
        op: usize,
        timeline: &mut Timeline,
    ) -> Result<bool> {
        while let Some(stream) = streams.get(self.entered).filter(|stream| stream.ops.start <= op) {
            if self.entered == self.copying {
                return Ok(false);
            }
            if stream.from.is_some() {
                let timer = pacer.start(device, Lane::Compute)?;
                device.hold_until(Lane::Compute, self.arrived[self.entered % 2])?;
                pacer.stop(device, timer, Timed::Stall)?;
                timeline.commands = timeline.commands.max(timeline.arrivals[self.entered % 2]);
            }
            self.entered += 1;
            self.is_ahead = self.entered < self.copying || self.copied > 0;
        }
        Ok(true)
    }
}
