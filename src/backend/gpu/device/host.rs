//! RAM that copies read and write while the host goes on. Its bytes are lent only once those copies have ended.

use super::Device;
use crate::Result;
use crate::backend::gpu::driver::{Lane, Transfer};
use crate::backend::gpu::pacing::LooseCopy;
use crate::error::{ensure, error};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct HostId(usize);

#[derive(Clone, Copy)]
pub struct HostAddress {
    pub memory: HostId,
    pub offset: usize,
}

impl HostId {
    pub fn at(self, offset: usize) -> HostAddress {
        HostAddress { memory: self, offset }
    }
}

impl HostAddress {
    pub fn plus(self, bytes: usize) -> Self {
        self.memory.at(self.offset + bytes)
    }
}

pub(super) struct HostMemory {
    start: *mut u8,
    bytes: usize,
    /// The last item that reads or writes it, by [`Lane`], and the last that writes it.
    last_use: [u64; 2],
    last_write: u64,
}

// SAFETY: the memory belongs to no thread, and is reached only through the device that owns it.
unsafe impl Send for HostMemory {}

impl Device {
    pub fn allocate_host(&mut self, bytes: usize) -> Result<HostId> {
        let start = self.driver.allocate_host(bytes.max(1))?;
        let index = self.hosts.iter().position(Option::is_none).unwrap_or(self.hosts.len());
        self.hosts.resize_with(self.hosts.len().max(index + 1), || None);
        self.hosts[index] = Some(HostMemory { start, bytes, last_use: [0; 2], last_write: 0 });
        Ok(HostId(index))
    }

    /// Waits first for the copies that use it.
    pub fn free_host(&mut self, id: HostId) -> Result<()> {
        let waited = self.wait_for_uses(id);
        if let Some(memory) = self.hosts[id.0].take() {
            // SAFETY: its copies have ended, and its bytes are lent only while `self` is borrowed.
            unsafe { self.driver.free_host(memory.start) };
        }
        waited
    }

    pub fn upload(&mut self, lane: Lane, from: HostAddress, to: u64, bytes: usize) -> Result<()> {
        let start = self.host_pointer(from, bytes)?;
        // SAFETY: the range is allocated, and is neither written nor freed until this use has ended.
        let enqueued = self.enqueue_copy(lane, LooseCopy { bytes, crosses_link: true }, |driver| unsafe {
            driver.copy(lane, Transfer::Upload { from: start, to }, bytes)
        });
        self.note_use(from.memory, lane);
        enqueued
    }

    pub fn download(&mut self, from: u64, to: HostAddress, bytes: usize) -> Result<()> {
        let start = self.host_pointer(to, bytes)?;
        let copy = LooseCopy { bytes, crosses_link: true };
        // SAFETY: the range is allocated, and is neither lent nor freed until this use has ended.
        let enqueued = self.enqueue_copy(Lane::Compute, copy, |driver| unsafe {
            driver.copy(Lane::Compute, Transfer::Download { from, to: start }, bytes)
        });
        let memory = self.note_use(to.memory, Lane::Compute);
        memory.last_write = memory.last_use[Lane::Compute as usize];
        enqueued
    }

    pub fn copy_within(&mut self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: only device memory is involved.
        self.enqueue_copy(Lane::Compute, LooseCopy { bytes, crosses_link: false }, |driver| unsafe {
            driver.copy(Lane::Compute, Transfer::Within { from, to }, bytes)
        })
    }

    /// Waits for the copies that write it, after which [`Device::host_bytes`] works.
    pub fn wait_for_writes(&mut self, id: HostId) -> Result<()> {
        self.wait_for(Lane::Compute, self.host(id)?.last_write)
    }

    pub fn host_bytes(&self, at: HostAddress, bytes: usize) -> Result<&[u8]> {
        let written = self.host(at.memory)?.last_write <= self.queues[Lane::Compute as usize].finished;
        ensure!(written, Internal, "host memory is read while a copy writes it");
        // SAFETY: the range is allocated, no copy is writing it, and none can start while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts(self.host_pointer(at, bytes)?, bytes) })
    }

    /// Waits first for the copies that use it.
    pub fn host_bytes_mut(&mut self, at: HostAddress, bytes: usize) -> Result<&mut [u8]> {
        self.wait_for_uses(at.memory)?;
        // SAFETY: the range is allocated, no copy is using it, and none can start while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.host_pointer(at, bytes)?, bytes) })
    }

    /// Waits first for the copies that it would disturb.
    pub fn copy_on_host(&mut self, from: HostAddress, to: HostAddress, bytes: usize) -> Result<()> {
        self.wait_for_writes(from.memory)?;
        self.wait_for_uses(to.memory)?;
        // SAFETY: both ranges are allocated, and no other copy writes the one or uses the other.
        unsafe { self.host_pointer(to, bytes)?.copy_from(self.host_pointer(from, bytes)?, bytes) };
        Ok(())
    }

    fn wait_for_uses(&mut self, id: HostId) -> Result<()> {
        let [compute, copy] = self.host(id)?.last_use;
        self.wait_for(Lane::Compute, compute).and(self.wait_for(Lane::Copy, copy))
    }

    /// Makes the lane's last item the memory's last use.
    fn note_use(&mut self, id: HostId, lane: Lane) -> &mut HostMemory {
        let memory = self.hosts[id.0].as_mut().expect("its address has been checked");
        memory.last_use[lane as usize] = self.queues[lane as usize].enqueued;
        memory
    }

    fn host(&self, id: HostId) -> Result<&HostMemory> {
        self.hosts[id.0].as_ref().ok_or_else(|| error!(Internal, "host memory is used after it was freed"))
    }

    fn host_pointer(&self, HostAddress { memory, offset }: HostAddress, bytes: usize) -> Result<*mut u8> {
        let memory = self.host(memory)?;
        let inside = offset.checked_add(bytes).is_some_and(|end| end <= memory.bytes);
        ensure!(inside, Internal, "{bytes} bytes at {offset} do not fit {} bytes of host memory", memory.bytes);
        Ok(memory.start.wrapping_add(offset))
    }
}
