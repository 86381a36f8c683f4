//! Buffers on the device and in RAM, each with an allocation of its own, so that freeing one gives its memory back.

use std::collections::BTreeMap;
use std::sync::Arc;

use ash::vk::{self, BufferUsageFlags as Usage};

use super::loader::failed;
use super::logical::Logical;
use super::selection;
use crate::backend::GpuKind;
use crate::error::{ensure, error};
use crate::system::available_ram_bytes;
use crate::{ErrorKind, Result};

/// Lavapipe runs a loop's body once more after its last thread has left, and still makes the loads whose address all
/// threads share. So its memory goes on past the end of each buffer, in pages that are never written.
pub const LAVAPIPE_PADDING_BYTES: u64 = 64 << 10;

/// Drivers map memory in pages of 4 KiB, and large buffers in pages of 64 KiB.
pub fn allocated_size(bytes: usize) -> usize {
    bytes.next_multiple_of(if bytes > 1 << 20 { 64 << 10 } else { 4 << 10 })
}

/// Nothing on the device may be using it when it is dropped.
struct Allocation {
    logical: Arc<Logical>,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    bytes: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: each handle is null, or was created here and is not in use.
        unsafe {
            self.logical.api.destroy_buffer(self.buffer, None);
            self.logical.api.free_memory(self.memory, None);
        }
    }
}

/// Bytes of a buffer, as a copy names them.
#[derive(Clone, Copy)]
pub struct Place {
    pub buffer: vk::Buffer,
    pub offset: u64,
}

/// Allocations by the address at which they start.
#[derive(Default)]
struct Allocations(BTreeMap<u64, Allocation>);

impl Allocations {
    fn find(&self, address: u64, bytes: usize) -> Result<Place> {
        let before = self.0.range(..=address).next_back();
        let holder = before.filter(|(start, allocation)| (address - *start) as usize + bytes <= allocation.bytes);
        let (start, allocation) =
            holder.ok_or_else(|| error!(Internal, "no buffer holds {bytes} bytes at {address:#x}"))?;
        Ok(Place { buffer: allocation.buffer, offset: address - start })
    }
}

pub struct Memory {
    logical: Arc<Logical>,
    on_device: Allocations,
    in_ram: Allocations,
    /// Indices of memory types, in order of preference.
    device_types: Vec<u32>,
    ram_types: Vec<u32>,
}

impl Memory {
    pub fn new(logical: Arc<Logical>) -> Self {
        let device_types = selection::device_types(&logical.adapter.memory, logical.adapter.info.kind);
        let ram_types = selection::ram_types(&logical.adapter.memory);
        Self { logical, on_device: Allocations::default(), in_ram: Allocations::default(), device_types, ram_types }
    }

    /// What the driver would let this process add now, the rest of the program's use counted.
    pub fn free_bytes(&self) -> usize {
        let adapter = &self.logical.adapter;
        let free = match self.budget_left() {
            Some(left) => adapter.device_heaps().into_iter().map(|heap| left[heap] as usize).sum(),
            None => {
                let used_bytes = self.on_device.0.values().map(|allocation| allocation.bytes).sum();
                adapter.info.memory_bytes.saturating_sub(used_bytes)
            }
        };
        if adapter.info.kind == GpuKind::Discrete { free } else { free.min(available_ram_bytes()) }
    }

    /// By heap, if the driver tells.
    fn budget_left(&self) -> Option<[u64; vk::MAX_MEMORY_HEAPS]> {
        let Logical { adapter, instance, .. } = &*self.logical;
        adapter.has_memory_budget.then(|| {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the device has the extension, and the chain is of locals.
            unsafe { instance.api.get_physical_device_memory_properties2(adapter.handle, &mut properties) };
            std::array::from_fn(|heap| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]))
        })
    }

    /// Returns its address on the device.
    pub fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let usage = Usage::SHADER_DEVICE_ADDRESS | Usage::STORAGE_BUFFER | Usage::UNIFORM_BUFFER;
        let allocation = self.allocate_in(&self.device_types, usage, bytes)?;
        let description = vk::BufferDeviceAddressInfo::default().buffer(allocation.buffer);
        // SAFETY: the buffer is bound, and was made to have an address.
        let address = unsafe { self.logical.api.get_buffer_device_address(&description) };
        self.on_device.0.insert(address, allocation);
        Ok(address)
    }

    pub fn allocate_in_ram(&mut self, bytes: usize) -> Result<*mut u8> {
        let allocation = self.allocate_in(&self.ram_types, Usage::empty(), bytes)?;
        // SAFETY: the memory's type is visible to the host, and it is not yet mapped.
        let mapped =
            unsafe { self.logical.api.map_memory(allocation.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()) };
        let start = mapped.map_err(|status| error!(OutOfMemory, "{}", failed("vkMapMemory")(status)))?;
        self.in_ram.0.insert(start.addr() as u64, allocation);
        Ok(start.cast())
    }

    /// Nothing on the device may be using it.
    pub fn free(&mut self, address: u64) {
        self.on_device.0.remove(&address);
    }

    pub fn free_in_ram(&mut self, start: *mut u8) {
        self.in_ram.0.remove(&(start.addr() as u64));
    }

    pub fn on_device(&self, address: u64, bytes: usize) -> Result<Place> {
        self.on_device.find(address, bytes)
    }

    pub fn in_ram(&self, start: *const u8, bytes: usize) -> Result<Place> {
        self.in_ram.find(start.addr() as u64, bytes)
    }

    fn allocate_in(&self, types: &[u32], usage: Usage, bytes: usize) -> Result<Allocation> {
        let Logical { api, adapter, .. } = &*self.logical;
        let size = allocated_size(bytes) as u64;
        let largest = adapter.abilities.largest_allocation_bytes;
        ensure!(size <= largest, OutOfMemory, "the driver's largest buffer has {largest} bytes");
        let most = adapter.limits.max_memory_allocation_count as usize;
        ensure!(self.on_device.0.len() + self.in_ram.0.len() < most, OutOfMemory, "the driver allows {most} buffers");

        let description =
            vk::BufferCreateInfo::default().size(size).usage(usage | Usage::TRANSFER_SRC | Usage::TRANSFER_DST);
        // SAFETY: the description refers to nothing.
        let buffer = unsafe { api.create_buffer(&description, None) }.map_err(failed("vkCreateBuffer"))?;
        let mut allocation =
            Allocation { logical: self.logical.clone(), buffer, memory: vk::DeviceMemory::null(), bytes };
        // SAFETY: the buffer is alive.
        let needs = unsafe { api.get_buffer_memory_requirements(buffer) };
        allocation.memory = self.allocate_memory(types, needs, usage.contains(Usage::SHADER_DEVICE_ADDRESS))?;
        // SAFETY: the memory meets the buffer's needs, and neither is bound yet.
        unsafe { api.bind_buffer_memory(buffer, allocation.memory, 0) }.map_err(failed("vkBindBufferMemory"))?;
        Ok(allocation)
    }

    /// Tries the first of the types that suits, and for an integrated GPU's own memory the others too.
    fn allocate_memory(
        &self,
        types: &[u32],
        needs: vk::MemoryRequirements,
        has_address: bool,
    ) -> Result<vk::DeviceMemory> {
        let Logical { api, adapter, .. } = &*self.logical;
        let tries = if has_address && adapter.info.kind == GpuKind::Integrated { types.len() } else { 1 };
        // Beyond its budget a driver seldom refuses. It moves memory to RAM instead, and that may be the renderer's.
        let budget_left = if has_address { self.budget_left() } else { None };
        let padding = if has_address && adapter.abilities.is_lavapipe { LAVAPIPE_PADDING_BYTES } else { 0 };
        let mut outcome = Err(error!(Device, "the driver has no type of memory for a buffer"));
        for &index in types.iter().filter(|&&index| needs.memory_type_bits >> index & 1 == 1).take(tries) {
            let flags =
                if has_address { vk::MemoryAllocateFlags::DEVICE_ADDRESS } else { vk::MemoryAllocateFlags::empty() };
            let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(flags);
            let description = vk::MemoryAllocateInfo::default()
                .allocation_size(needs.size + padding)
                .memory_type_index(index)
                .push_next(&mut flags);
            let heap = adapter.memory.memory_types[index as usize].heap_index as usize;
            let room = budget_left.map_or(adapter.memory.memory_heaps[heap].size, |left| left[heap]);
            outcome = if needs.size > room {
                Err(error!(OutOfMemory, "the driver has room for {room} bytes, and {} are needed", needs.size))
            } else {
                // SAFETY: the size fits the heap, and the chain is of locals.
                unsafe { api.allocate_memory(&description, None) }.map_err(failed("vkAllocateMemory"))
            };
            if !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::OutOfMemory) {
                break;
            }
        }
        outcome
    }
}
