//! The buffers that the engine has allocated. Every address is checked here, as a fault on the device would spoil the
//! context for the whole process.

use super::device::Region;
use crate::Result;
use crate::backend::{Address, BufferId};
use crate::error::{ensure, error};

#[derive(Default)]
pub struct Buffers(Vec<Option<Region>>);

impl Buffers {
    pub fn insert(&mut self, region: Region) -> BufferId {
        let index = self.0.iter().position(Option::is_none).unwrap_or_else(|| {
            self.0.push(None);
            self.0.len() - 1
        });
        self.0[index] = Some(region);
        BufferId(index as u32)
    }

    pub fn remove(&mut self, buffer: BufferId) -> Option<Region> {
        self.0.get_mut(buffer.0 as usize)?.take()
    }

    /// The device address of `bytes` bytes.
    pub fn resolve(&self, Address { buffer: BufferId(id), offset }: Address, bytes: usize) -> Result<u64> {
        let region = self.0.get(id as usize).copied().flatten();
        let region = region.ok_or_else(|| error!(Internal, "buffer {id} is not allocated"))?;
        let inside = offset.checked_add(bytes).is_some_and(|end| end <= region.bytes);
        ensure!(inside, Internal, "{bytes} bytes at {offset} do not fit buffer {id}, of {} bytes", region.bytes);
        Ok(region.address + offset as u64)
    }
}
