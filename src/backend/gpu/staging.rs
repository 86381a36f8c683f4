//! A few pinned buffers, so that copies to and from the device need not be waited for.
//!
//! An upload's buffer is filled again only once its last copy has ended. Buffers grow, and never shrink.

use super::device::{Device, HostAddress, HostId};
use super::driver::{Event, Lane};
use crate::Result;

/// One is filled while another is copied, and a third absorbs a late copy.
const OUTBOXES: usize = 3;
const SMALLEST_BYTES: usize = 64 << 10;
const LARGEST_READ_BYTES: usize = 4 << 20;

#[derive(Default)]
struct PinnedBuffer {
    /// `None` until it is first used.
    memory: Option<HostId>,
    capacity: usize,
}

impl PinnedBuffer {
    fn holds(&self, bytes: usize) -> bool {
        self.memory.is_some() && bytes <= self.capacity
    }

    fn reserve(&mut self, device: &mut Device, bytes: usize) -> Result<HostAddress> {
        if let Some(memory) = self.memory.filter(|_| self.holds(bytes)) {
            return Ok(memory.at(0));
        }
        if let Some(too_small) = self.memory.take() {
            device.free_host(too_small)?;
        }
        self.capacity = bytes.max(SMALLEST_BYTES).next_power_of_two();
        let memory = device.allocate_host(self.capacity)?;
        self.memory = Some(memory);
        Ok(memory.at(0))
    }
}

struct Outbox {
    memory: PinnedBuffer,
    sent: Event,
}

pub struct Staging {
    /// The most recently used is last.
    outboxes: Vec<Outbox>,
    inbox: PinnedBuffer,
    /// Apart from the inbox, which a paused pass still needs.
    reading: PinnedBuffer,
    /// Uploads that found a buffer, and those that had to allocate one.
    pub reuses: u64,
    pub allocations: u64,
}

impl Staging {
    pub fn new(device: &mut Device) -> Result<Self> {
        let outbox = |_| Ok(Outbox { memory: PinnedBuffer::default(), sent: device.create_awaited_event()? });
        let outboxes = (0..OUTBOXES).map(outbox).collect::<Result<_>>()?;
        Ok(Self {
            outboxes,
            inbox: PinnedBuffer::default(),
            reading: PinnedBuffer::default(),
            reuses: 0,
            allocations: 0,
        })
    }

    /// Enqueues a copy of what `fill` writes. It waits only if every buffer is still being copied.
    pub fn send(&mut self, device: &mut Device, to: u64, bytes: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let index = self.outboxes.iter().rposition(|outbox| device.was_reached(outbox.sent)).unwrap_or(0);
        self.outboxes[index..].rotate_left(1);
        let outbox = &mut self.outboxes[OUTBOXES - 1];
        device.wait_until(outbox.sent, 0)?;
        if outbox.memory.holds(bytes) {
            self.reuses += 1;
        } else {
            self.allocations += 1;
        }
        let from = outbox.memory.reserve(device, bytes)?;
        fill(device.host_bytes_mut(from, bytes)?);
        device.upload(Lane::Compute, from, to, bytes)?;
        device.record(outbox.sent, Lane::Compute)
    }

    /// Enqueues a copy to the place that it returns, which the next one overwrites.
    pub fn receive(&mut self, device: &mut Device, from: u64, bytes: usize) -> Result<HostAddress> {
        let to = self.inbox.reserve(device, bytes)?;
        device.download(from, to, bytes).map(|()| to)
    }

    /// Copies and waits.
    pub fn read(&mut self, device: &mut Device, from: u64, out: &mut [u8]) -> Result<()> {
        for (from, piece) in (from..).step_by(LARGEST_READ_BYTES).zip(out.chunks_mut(LARGEST_READ_BYTES)) {
            let to = self.reading.reserve(device, piece.len())?;
            let copied = device.download(from, to, piece.len());
            copied.and(device.wait_for_writes(to.memory))?;
            piece.copy_from_slice(device.host_bytes(to, piece.len())?);
        }
        Ok(())
    }
}
