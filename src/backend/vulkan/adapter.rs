//! What a physical device can do, and whether that is enough for the shaders.

use std::ffi::CStr;

use ash::{ext, khr, vk};

use super::loader::{Instance, failed};
use super::selection;
use crate::Result;
use crate::backend::{GpuInfo, GpuKind};
use crate::error::{ensure, error};

/// Of the largest block.
const THREADS: u32 = 256;
const SHARED_BYTES: u32 = 32 << 10;

/// Lists the features that the shaders and the driver layer use, by the version that brought them.
macro_rules! features {
    ($($version:ident: $type:ty { $($feature:ident),* })*) => {
        #[derive(Default)]
        pub struct Features {
            $(pub $version: $type,)*
        }

        impl Features {
            pub fn needed() -> Self {
                Self { $($version: <$type>::default()$(.$feature(true))*,)* }
            }

            fn first_missing(&self) -> Option<&'static str> {
                [$($((stringify!($feature), self.$version.$feature),)*)*]
                    .into_iter()
                    .find_map(|(name, is_there)| (is_there == vk::FALSE).then_some(name))
            }
        }
    };
}

features! {
    v1_0: vk::PhysicalDeviceFeatures { shader_int16, shader_int64 }
    v1_1: vk::PhysicalDeviceVulkan11Features<'static> { storage_buffer16_bit_access }
    v1_2: vk::PhysicalDeviceVulkan12Features<'static> {
        buffer_device_address, scalar_block_layout, shader_int8, shader_subgroup_extended_types,
        storage_buffer8_bit_access, timeline_semaphore, vulkan_memory_model, vulkan_memory_model_device_scope
    }
    v1_3: vk::PhysicalDeviceVulkan13Features<'static> {
        compute_full_subgroups, maintenance4, shader_integer_dot_product, subgroup_size_control, synchronization2
    }
}

/// A size of cooperative matrices that multiplies signed bytes into 32-bit sums.
#[derive(Clone, Copy)]
pub struct MatrixShape {
    pub tokens: u32,
    pub rows: u32,
    pub columns: u32,
}

#[derive(Clone, Copy, Default)]
pub struct QueueFamily {
    pub index: u32,
    pub queues: u32,
    pub timestamp_bits: u32,
}

/// What it says of floats, subgroups and allocations.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub keeps_subnormals: bool,
    pub can_round_to_even: bool,
    pub subgroup_size: u32,
    pub can_require_subgroup_size: bool,
    pub has_one_subgroup_size: bool,
    pub largest_allocation_bytes: u64,
    pub is_lavapipe: bool,
}

pub struct Adapter {
    pub handle: vk::PhysicalDevice,
    pub info: GpuInfo,
    pub driver_version: u32,
    pub limits: vk::PhysicalDeviceLimits,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    /// These are known only of a device that can be used.
    pub abilities: Abilities,
    pub family: QueueFamily,
    pub matrices: Option<MatrixShape>,
    pub has_memory_budget: bool,
    /// The extension by which a queue can have a low priority among all programs.
    pub priority_extension: Option<&'static CStr>,
}

impl Adapter {
    /// There is at least one.
    pub fn all(instance: &Instance) -> Result<Vec<Self>> {
        // SAFETY: the instance is alive.
        let handles = match unsafe { instance.api.enumerate_physical_devices() } {
            // A loader says this when none of its drivers has a device.
            Err(vk::Result::ERROR_INITIALIZATION_FAILED) => Vec::new(),
            handles => handles.map_err(failed("vkEnumeratePhysicalDevices"))?,
        };
        ensure!(!handles.is_empty(), Device, "Vulkan's drivers find no GPU; use the CPU");
        Ok(handles.into_iter().map(|handle| Self::read(instance, handle)).collect())
    }

    fn read(instance: &Instance, handle: vk::PhysicalDevice) -> Self {
        // SAFETY: the handle is one of the instance's.
        let (properties, memory) = unsafe {
            (
                instance.api.get_physical_device_properties(handle),
                instance.api.get_physical_device_memory_properties(handle),
            )
        };
        let kind = match properties.device_type {
            vk::PhysicalDeviceType::INTEGRATED_GPU => GpuKind::Integrated,
            vk::PhysicalDeviceType::CPU => GpuKind::Software,
            _ => GpuKind::Discrete,
        };
        let name = properties.device_name_as_c_str().unwrap_or_default().to_string_lossy().into_owned();
        let mut adapter = Self {
            handle,
            info: GpuInfo { name, kind, memory_bytes: 0, unusable_reason: None },
            driver_version: properties.driver_version,
            limits: properties.limits,
            memory,
            abilities: Abilities::default(),
            family: QueueFamily::default(),
            matrices: None,
            has_memory_budget: false,
            priority_extension: None,
        };
        let heap_bytes = |heap: usize| memory.memory_heaps[heap].size as usize;
        adapter.info.memory_bytes = adapter.device_heaps().into_iter().map(heap_bytes).sum();
        if let Err(error) = adapter.examine(instance, properties.api_version) {
            adapter.info.unusable_reason = Some(format!("{} {}", adapter.info.name, error.message));
        }
        adapter
    }

    pub fn device_heaps(&self) -> Vec<usize> {
        selection::device_heaps(&self.memory, self.info.kind)
    }

    /// The error's message goes on from the device's name.
    fn examine(&mut self, instance: &Instance, version: u32) -> Result<()> {
        let major = vk::api_version_major(version);
        let minor = vk::api_version_minor(version);
        ensure!(
            version >= vk::API_VERSION_1_3,
            Device,
            "has Vulkan {major}.{minor} and 1.3 is needed; update its driver"
        );
        let limits = &self.limits;
        let threads = limits.max_compute_work_group_invocations.min(limits.max_compute_work_group_size[0]);
        ensure!(
            threads >= THREADS && limits.max_compute_shared_memory_size >= SHARED_BYTES,
            Device,
            "cannot run blocks of {THREADS} threads with {SHARED_BYTES} bytes of shared memory"
        );
        self.check_features(&instance.api)?;
        self.abilities = self.read_abilities(&instance.api)?;
        self.family = self.choose_family(&instance.api)?;

        // SAFETY: the handle is one of the instance's.
        let extensions = unsafe { instance.api.enumerate_device_extension_properties(self.handle) };
        let extensions = extensions.map_err(failed("cannot be used: vkEnumerateDeviceExtensionProperties"))?;
        let has = |name: &CStr| extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name));
        self.has_memory_budget = has(ext::memory_budget::NAME);
        self.priority_extension =
            [khr::global_priority::NAME, ext::global_priority::NAME].into_iter().find(|name| has(name));
        if has(khr::cooperative_matrix::NAME) {
            self.matrices = self.choose_matrices(instance);
        }
        Ok(())
    }

    fn check_features(&self, api: &ash::Instance) -> Result<()> {
        let mut features = Features::default();
        let mut all = vk::PhysicalDeviceFeatures2::default()
            .push_next(&mut features.v1_1)
            .push_next(&mut features.v1_2)
            .push_next(&mut features.v1_3);
        // SAFETY: the device has Vulkan 1.3, and the chain is of locals.
        unsafe { api.get_physical_device_features2(self.handle, &mut all) };
        features.v1_0 = all.features;
        let missing = features.first_missing();
        ensure!(missing.is_none(), Device, "lacks the Vulkan feature {}", missing.unwrap_or_default());
        Ok(())
    }

    fn read_abilities(&self, api: &ash::Instance) -> Result<Abilities> {
        let mut v1_1 = vk::PhysicalDeviceVulkan11Properties::default();
        let mut v1_2 = vk::PhysicalDeviceVulkan12Properties::default();
        let mut v1_3 = vk::PhysicalDeviceVulkan13Properties::default();
        let mut all =
            vk::PhysicalDeviceProperties2::default().push_next(&mut v1_1).push_next(&mut v1_2).push_next(&mut v1_3);
        // SAFETY: the device has Vulkan 1.3, and the chain is of locals.
        unsafe { api.get_physical_device_properties2(self.handle, &mut all) };
        let operations = vk::SubgroupFeatureFlags::ARITHMETIC | vk::SubgroupFeatureFlags::SHUFFLE;
        ensure!(
            v1_1.subgroup_supported_operations.contains(operations) && v1_3.min_subgroup_size >= 4,
            Device,
            "lacks arithmetic or shuffles in subgroups of at least four threads"
        );
        ensure!(
            v1_2.shader_signed_zero_inf_nan_preserve_float32 == vk::TRUE,
            Device,
            "does not keep infinities and NaNs"
        );
        Ok(Abilities {
            keeps_subnormals: v1_2.shader_denorm_preserve_float32 == vk::TRUE,
            can_round_to_even: v1_2.shader_rounding_mode_rte_float32 == vk::TRUE,
            subgroup_size: v1_1.subgroup_size,
            can_require_subgroup_size: v1_3.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE),
            has_one_subgroup_size: v1_3.min_subgroup_size == v1_3.max_subgroup_size,
            largest_allocation_bytes: v1_1.max_memory_allocation_size.min(v1_3.max_buffer_size),
            is_lavapipe: v1_2.driver_id == vk::DriverId::MESA_LLVMPIPE,
        })
    }

    fn choose_family(&self, api: &ash::Instance) -> Result<QueueFamily> {
        // SAFETY: the handle is one of the instance's.
        let families = unsafe { api.get_physical_device_queue_family_properties(self.handle) };
        let index = selection::queue_family(&families)
            .ok_or_else(|| error!(Device, "has no compute queue that can time its work"))?;
        let family = families[index];
        Ok(QueueFamily { index: index as u32, queues: family.queue_count, timestamp_bits: family.timestamp_valid_bits })
    }

    fn choose_matrices(&self, instance: &Instance) -> Option<MatrixShape> {
        let mut feature = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
        let api = khr::cooperative_matrix::Instance::new(&instance.entry, &instance.api);
        // SAFETY: the device has the extension, and the chain is of locals.
        let shapes = unsafe {
            // A layer that is older than the extension may hide it, and then the binding would abort.
            let function = c"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR";
            instance.entry.get_instance_proc_addr(instance.api.handle(), function.as_ptr())?;
            let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut feature);
            instance.api.get_physical_device_features2(self.handle, &mut all);
            api.get_physical_device_cooperative_matrix_properties(self.handle).ok()?
        };
        // A block has exactly four subgroups.
        let Abilities { subgroup_size, can_require_subgroup_size, has_one_subgroup_size, .. } = self.abilities;
        let is_size_certain = can_require_subgroup_size || has_one_subgroup_size;
        if feature.cooperative_matrix == vk::FALSE || !is_size_certain || 4 * subgroup_size > THREADS {
            return None;
        }
        let suits = |shape: &&vk::CooperativeMatrixPropertiesKHR| {
            [shape.a_type, shape.b_type] == [vk::ComponentTypeKHR::SINT8; 2]
                && [shape.c_type, shape.result_type] == [vk::ComponentTypeKHR::SINT32; 2]
                && shape.scope == vk::ScopeKHR::SUBGROUP
                && shape.saturating_accumulation == vk::FALSE
                && [shape.m_size, shape.n_size, shape.k_size].iter().all(|size| [8, 16, 32].contains(size))
        };
        let largest = shapes.iter().filter(suits).max_by_key(|shape| shape.m_size * shape.n_size * shape.k_size)?;
        Some(MatrixShape { tokens: largest.m_size, rows: largest.n_size, columns: largest.k_size })
    }
}
