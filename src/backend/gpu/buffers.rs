//! The buffers that the engine has allocated. Every address is checked here, as a fault on the device would spoil the
//! context for the whole process.

use super::device::{HostAddress, HostId, Region};
use crate::Result;
use crate::backend::{Address, BufferId};
use crate::error::{ensure, error};

#[derive(Clone, Copy)]
pub enum Buffer {
    Device(Region),
    Host { memory: HostId, bytes: usize },
}

#[derive(Clone, Copy)]
pub enum Location {
    Device(u64),
    Host(HostAddress),
}

#[derive(Default)]
pub struct Buffers(Vec<Option<Buffer>>);

impl Buffers {
    pub fn insert(&mut self, buffer: Buffer) -> BufferId {
        let index = self.0.iter().position(Option::is_none).unwrap_or_else(|| {
            self.0.push(None);
            self.0.len() - 1
        });
        self.0[index] = Some(buffer);
        BufferId(index as u32)
    }

    pub fn remove(&mut self, buffer: BufferId) -> Option<Buffer> {
        self.0.get_mut(buffer.0 as usize)?.take()
    }

    pub fn locate(&self, Address { buffer: BufferId(id), offset }: Address, bytes: usize) -> Result<Location> {
        let buffer = self.0.get(id as usize).copied().flatten();
        let (location, size) = match buffer.ok_or_else(|| error!(Internal, "buffer {id} is not allocated"))? {
            Buffer::Device(region) => (Location::Device(region.address.wrapping_add(offset as u64)), region.bytes),
            Buffer::Host { memory, bytes } => (Location::Host(memory.at(offset)), bytes),
        };
        let inside = offset.checked_add(bytes).is_some_and(|end| end <= size);
        ensure!(inside, Internal, "{bytes} bytes at {offset} do not fit buffer {id}, of {size} bytes");
        Ok(location)
    }

    pub fn on_device(&self, address: Address, bytes: usize) -> Result<u64> {
        match self.locate(address, bytes)? {
            Location::Device(address) => Ok(address),
            Location::Host(_) => Err(error!(Internal, "buffer {} is not on the device", address.buffer.0)),
        }
    }

    /// As [`Buffers::on_device`], where failing is no fault and must cost nothing.
    pub fn find_on_device(&self, Address { buffer, offset }: Address, bytes: usize) -> Option<u64> {
        let Buffer::Device(region) = (*self.0.get(buffer.0 as usize)?)? else { return None };
        (offset.checked_add(bytes)? <= region.bytes).then(|| region.address + offset as u64)
    }

    pub fn on_host(&self, address: Address, bytes: usize) -> Result<HostAddress> {
        match self.locate(address, bytes)? {
            Location::Host(address) => Ok(address),
            Location::Device(_) => Err(error!(Internal, "buffer {} is not on the host", address.buffer.0)),
        }
    }
}
