//! Brings layers from RAM into the ring, on the copy lane, while the layers before them run.
//!
//! ```text
//! compute   | layer 0 | layer 1 | layer 2 | layer 3 |      a layer waits for `arrived`
//! copy      | 1 -> A | 3 -> B |  | 5 -> A |                a copy waits for `vacated`
//! ```

use super::buffers::Buffers;
use super::device::{Device, Timed};
use super::driver::{Event, Lane};
use super::slices::Timeline;
use crate::Result;
use crate::backend::Stream;
use crate::pool::is_past;

/// The host's own transfers can go between two pieces.
const LARGEST_PIECE: usize = 4 << 20;
const SMALLEST_PIECE: usize = 256 << 10;

pub struct Ring {
    vacated: Event,
    /// By the parity of the stream's index: no more than two are ever on their way.
    arrived: [Event; 2],
    /// When they should arrive, in seconds from the slice's start.
    arrivals: [f32; 2],
    /// The stream whose copy is being enqueued, and the bytes of it that are.
    copying: usize,
    copied: usize,
    /// Streams that the compute lane has waited for.
    entered: usize,
    pub bytes_streamed: u64,
}

impl Ring {
    pub fn new(device: &mut Device) -> Result<Self> {
        let vacated = device.create_event()?;
        let arrived = [device.create_event()?, device.create_event()?];
        Ok(Self { vacated, arrived, arrivals: [0.0; 2], copying: 0, copied: 0, entered: 0, bytes_streamed: 0 })
    }

    pub fn begin_pass(&mut self) {
        self.copying = 0;
        self.copied = 0;
        self.entered = 0;
    }

    /// The last slice's copies have ended.
    pub fn begin_slice(&mut self) {
        self.arrivals = [0.0; 2];
    }

    /// Enqueues the copies that have time, and whose slots are free once the ops before `op` have run.
    pub fn fill(
        &mut self,
        device: &mut Device,
        buffers: &Buffers,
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
            let fitting = ((timeline.budget - start) / device.meter().stream_seconds(1)) as usize;
            let least = if start == 0.0 { SMALLEST_PIECE } else { 0 };
            let end = stream.bytes.min(self.copied.saturating_add(fitting.max(least)));
            if end < stream.bytes.min(self.copied + SMALLEST_PIECE) {
                break;
            }

            let from = buffers.on_host(from, stream.bytes)?;
            let to = buffers.on_device(stream.to, stream.bytes)?;
            if self.copied == 0 {
                device.record(self.vacated, Lane::Compute)?;
                device.hold_until(Lane::Copy, self.vacated)?;
            }
            let first = self.copied;
            // A copy of pageable memory takes the caller's time.
            while self.copied < end && (self.copied == first || !is_past(timeline.deadline)) {
                let offset = self.copied;
                let bytes = LARGEST_PIECE.min(end - self.copied);
                device.time(Lane::Copy, Timed::Stream { bytes }, |device| {
                    device.upload(Lane::Copy, from.plus(offset), to + offset as u64, bytes)
                })?;
                self.copied += bytes;
            }
            let bytes = self.copied - first;
            self.bytes_streamed += bytes as u64;
            timeline.copies = start + device.meter().stream_seconds(bytes);
            if self.copied < stream.bytes {
                break;
            }
            device.record(self.arrived[self.copying % 2], Lane::Copy)?;
            device.driver.submit(Lane::Copy)?;
            self.arrivals[self.copying % 2] = timeline.copies;
            self.copying += 1;
            self.copied = 0;
        }
        Ok(())
    }

    /// Holds `op` back until its layer has arrived. Returns false if its copy is not all enqueued yet.
    pub fn enter(
        &mut self,
        device: &mut Device,
        streams: &[Stream],
        op: usize,
        timeline: &mut Timeline,
    ) -> Result<bool> {
        while let Some(stream) = streams.get(self.entered).filter(|stream| stream.ops.start <= op) {
            if self.entered == self.copying {
                return Ok(false);
            }
            if stream.from.is_some() {
                let arrived = self.arrived[self.entered % 2];
                device.time(Lane::Compute, Timed::Stall, |device| device.hold_until(Lane::Compute, arrived))?;
                timeline.commands = timeline.commands.max(self.arrivals[self.entered % 2]);
            }
            self.entered += 1;
        }
        Ok(true)
    }
}
