//! A `VkDevice` of our own, which no other part of the host shares.

use ash::{ext, khr, vk};

use super::adapter::{Adapter, Features};
use super::loader::{Instance, failed};
use crate::Result;

/// Whatever is made on the device keeps this alive.
pub struct Logical {
    pub api: ash::Device,
    pub adapter: Adapter,
    /// By [`crate::backend::gpu::driver::Lane`]. They are the same if the family has only one.
    pub queues: [vk::Queue; 2],
    pub instance: Instance,
}

impl Logical {
    pub fn new(instance: Instance, adapter: Adapter) -> Result<Self> {
        let queue_count = adapter.family.queues.min(2);
        let create = |is_low| create_device(&instance, &adapter, queue_count, is_low);
        let created = match create(adapter.priority_extension.is_some()) {
            // This is how a family without a low priority refuses one.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED | vk::Result::ERROR_NOT_PERMITTED_KHR) => create(false),
            created => created,
        };
        let api = created.map_err(failed("vkCreateDevice")).map_err(|error| error.within(&adapter.info.name))?;
        // SAFETY: the device was created with these queues.
        let queues = [0, queue_count - 1].map(|index| unsafe { api.get_device_queue(adapter.family.index, index) });
        Ok(Self { api, adapter, queues, instance })
    }
}

fn create_device(
    instance: &Instance,
    adapter: &Adapter,
    queue_count: u32,
    has_low_priority: bool,
) -> ash::prelude::VkResult<ash::Device> {
    let mut extensions = Vec::new();
    let mut low =
        vk::DeviceQueueGlobalPriorityCreateInfoKHR::default().global_priority(vk::QueueGlobalPriorityKHR::LOW);
    let mut queues = vk::DeviceQueueCreateInfo::default()
        .queue_family_index(adapter.family.index)
        .queue_priorities(&[0.0; 2][..queue_count as usize]);
    if has_low_priority {
        extensions.extend(adapter.priority_extension.map(|name| name.as_ptr()));
        queues = queues.push_next(&mut low);
    }
    if adapter.has_memory_budget {
        extensions.push(ext::memory_budget::NAME.as_ptr());
    }

    let mut features = Features::needed();
    let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
    let mut description = vk::DeviceCreateInfo::default()
        .queue_create_infos(std::slice::from_ref(&queues))
        .enabled_features(&features.v1_0)
        .push_next(&mut features.v1_1)
        .push_next(&mut features.v1_2)
        .push_next(&mut features.v1_3);
    if adapter.matrices.is_some() {
        extensions.push(khr::cooperative_matrix::NAME.as_ptr());
        description = description.push_next(&mut matrices);
    }
    // SAFETY: the adapter is the instance's and has all that is asked for, and the description refers only to locals.
    unsafe { instance.api.create_device(adapter.handle, &description.enabled_extension_names(&extensions), None) }
}

impl Drop for Logical {
    fn drop(&mut self) {
        // SAFETY: all that was made on the device has been destroyed, as it owned this.
        unsafe { self.api.destroy_device(None) };
    }
}
