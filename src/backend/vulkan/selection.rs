//! Which of a device's heaps, types of memory and families of queues are used.

use std::cmp::Reverse;

use ash::vk::{self, MemoryPropertyFlags as Property};

use crate::backend::GpuKind;

type Layout = vk::PhysicalDeviceMemoryProperties;

/// The heaps that hold weights and KV, in order of preference. A card's is its largest. An integrated GPU's are all RAM,
/// of which the one that it calls its own may be a small part.
pub fn device_heaps(layout: &Layout, kind: GpuKind) -> Vec<usize> {
    let heaps = layout.memory_heaps_as_slice();
    let is_local = |heap: usize| heaps[heap].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
    let mut indices: Vec<usize> = (0..heaps.len()).collect();
    indices.sort_by_key(|&heap| Reverse((is_local(heap), heaps[heap].size)));
    if kind != GpuKind::Integrated {
        indices.truncate(1);
    }
    indices
}

/// The types of memory in those heaps, in order of preference.
pub fn device_types(layout: &Layout, kind: GpuKind) -> Vec<u32> {
    let in_heap = |heap: usize| ordinary_types(layout).filter(move |(_, memory)| memory.heap_index as usize == heap);
    device_heaps(layout, kind).into_iter().flat_map(in_heap).map(|(index, _)| index).collect()
}

/// The types that the host can map, in order of preference. The CPU reads this memory too, so it should be cached.
pub fn ram_types(layout: &Layout) -> Vec<u32> {
    let mappable = Property::HOST_VISIBLE | Property::HOST_COHERENT;
    let mut types: Vec<_> =
        ordinary_types(layout).filter(|(_, memory)| memory.property_flags.contains(mappable)).collect();
    types.sort_by_key(|(_, memory)| {
        let flags = memory.property_flags;
        (!flags.contains(Property::HOST_CACHED), flags.contains(Property::DEVICE_LOCAL))
    });
    types.into_iter().map(|(index, _)| index).collect()
}

/// The other properties are for special uses, or need features.
fn ordinary_types(layout: &Layout) -> impl Iterator<Item = (u32, &vk::MemoryType)> {
    let ordinary = Property::DEVICE_LOCAL | Property::HOST_VISIBLE | Property::HOST_COHERENT | Property::HOST_CACHED;
    (0..).zip(layout.memory_types_as_slice()).filter(move |(_, memory)| ordinary.contains(memory.property_flags))
}

/// A family without graphics runs beside the renderer's queue instead of taking turns with it.
pub fn queue_family(families: &[vk::QueueFamilyProperties]) -> Option<usize> {
    let has = |index: usize, ability| families[index].queue_flags.contains(ability);
    (0..families.len())
        .filter(|&index| has(index, vk::QueueFlags::COMPUTE) && families[index].timestamp_valid_bits > 0)
        .min_by_key(|&index| has(index, vk::QueueFlags::GRAPHICS))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCAL: u32 = 1;
    const MAPPABLE: u32 = 2 | 4;
    const CACHED: u32 = 8;
    const AMD_UNCACHED: u32 = 0xc0;

    /// Heaps are their MiB and whether they are local, and types are their heap and their properties.
    fn layout(heaps: &[(u64, bool)], types: &[(u32, u32)]) -> Layout {
        let heap = |&(size, is_local): &(u64, bool)| vk::MemoryHeap {
            size: size << 20,
            flags: vk::MemoryHeapFlags::from_raw(is_local.into()),
        };
        let memory =
            |&(heap_index, flags): &_| vk::MemoryType { heap_index, property_flags: Property::from_raw(flags) };
        Layout::default()
            .memory_heaps(&heaps.iter().map(heap).collect::<Vec<_>>())
            .memory_types(&types.iter().map(memory).collect::<Vec<_>>())
    }

    #[test]
    fn a_card_uses_its_large_heap_and_not_the_window_that_the_host_can_map() {
        let heaps = [(256, true), (16_000, false), (8_000, true)];
        let types = [
            (1, 0),
            (2, LOCAL | AMD_UNCACHED),
            (2, LOCAL),
            (0, LOCAL | MAPPABLE),
            (1, MAPPABLE),
            (1, MAPPABLE | CACHED),
        ];
        let card = layout(&heaps, &types);
        assert_eq!(device_heaps(&card, GpuKind::Discrete), [2]);
        assert_eq!(device_types(&card, GpuKind::Discrete), [2]);
        assert_eq!(ram_types(&card), [5, 4, 3]);
    }

    #[test]
    fn an_integrated_gpu_goes_on_from_its_own_small_heap_to_the_rest_of_ram() {
        let types = [(1, LOCAL), (0, MAPPABLE), (1, LOCAL | MAPPABLE), (0, MAPPABLE | CACHED)];
        let integrated = layout(&[(8_000, false), (512, true)], &types);
        assert_eq!(device_types(&integrated, GpuKind::Integrated), [0, 2, 1, 3]);
        assert_eq!(ram_types(&integrated)[0], 3);
    }

    #[test]
    fn a_family_that_only_computes_is_taken_if_it_can_time_its_work() {
        let family = |queue_flags, timestamp_valid_bits| vk::QueueFamilyProperties {
            queue_flags,
            timestamp_valid_bits,
            ..Default::default()
        };
        let general = family(vk::QueueFlags::GRAPHICS | vk::QueueFlags::COMPUTE, 64);
        let copies = family(vk::QueueFlags::TRANSFER, 64);
        assert_eq!(queue_family(&[general, copies, family(vk::QueueFlags::COMPUTE, 36)]), Some(2));
        assert_eq!(queue_family(&[family(vk::QueueFlags::COMPUTE, 0), general]), Some(1));
        assert_eq!(queue_family(&[copies]), None);
    }
}
