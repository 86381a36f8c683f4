//! The functions that the library gets in place of the loader's.
//!
//! Each has the safety conditions of its namesake in Vulkan, and passes on arguments that it does not change.
#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::ops::Range;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use ash::{khr, vk};
use engine::backend::vulkan::LAVAPIPE_PADDING_BYTES;
use libloading::Library;

use super::order::{Barrier, Command, Order};
use super::{Compiled, Counters, Omission, Settings, planted, statistics};

#[derive(Default)]
struct Recording {
    commands: Vec<Command>,
    /// What the last update wrote, and where the next dispatch's arguments are in it.
    arguments: Vec<u64>,
    offset: usize,
    pipeline: vk::Pipeline,
}

#[derive(Default)]
pub struct State {
    pub settings: Settings,
    pub counters: Counters,
    pub findings: Vec<String>,
    pub compiled: Option<Compiled>,
    pub is_lost: bool,
    messengers: HashMap<vk::Instance, vk::DebugUtilsMessengerEXT>,
    /// Zero for RAM.
    vram_bytes: HashMap<vk::DeviceMemory, u64>,
    addresses: HashMap<vk::Buffer, u64>,
    recordings: HashMap<vk::CommandBuffer, Recording>,
    last_module_has_matrices: bool,
    has_matrices: HashMap<vk::Pipeline, bool>,
    order: Order,
}

/// SPIR-V's `OpCapability CooperativeMatrixKHR`.
const MATRIX_CAPABILITY: [u32; 2] = [2 << 16 | 17, 6022];

pub fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn settings() -> Settings {
    state().settings.clone()
}

static LOADER: LazyLock<Library> = LazyLock::new(|| {
    let path = std::env::var_os("LIBENGINE_VULKAN_LOADER")
        .expect("the Vulkan tests need scripts/test, which installs a driver");
    // The validation layers need this C++ library. The stand-in for CUDA would load the system's older one in its place.
    let cpp_library = std::path::Path::new(&path).with_file_name("libstdc++.so.6");
    // SAFETY: loading it runs only its own initializers.
    std::mem::forget(unsafe { Library::new(cpp_library) }.unwrap());
    // SAFETY: loading the loader runs only its own initializers.
    unsafe { Library::new(path) }.unwrap()
});

/// The loader's own function.
macro_rules! real {
    ($name:ident: $type:ty) => {{
        static FOUND: LazyLock<$type> =
            // SAFETY: the type is the function's, and the loader stays loaded.
            LazyLock::new(|| *unsafe { LOADER.get::<$type>(stringify!($name).as_bytes()) }.unwrap());
        *FOUND
    }};
}

pub fn install() {
    LazyLock::force(&LOADER);
    engine::backend::vulkan::replace_loader(vkGetInstanceProcAddr);
}

/// Counts a call, and returns the status with which it must fail.
fn enter(function: &'static str) -> Option<vk::Result> {
    let state = &mut *state();
    if !std::thread::current().name().is_some_and(|name| name.starts_with(engine::system::THREAD_PREFIX)) {
        state.counters.called_by_the_host.insert(function);
    }
    let count = state.counters.calls.entry(function).or_default();
    *count += 1;
    if let Some(fault) = state.settings.fault.filter(|fault| fault.function == function && fault.nth == *count) {
        state.is_lost = fault.status == vk::Result::ERROR_DEVICE_LOST;
        return Some(fault.status);
    }
    (state.is_lost && ["vkQueueSubmit2", "vkWaitSemaphores"].contains(&function))
        .then_some(vk::Result::ERROR_DEVICE_LOST)
}

/// Defines the spy's functions, and `find`. Each gets the loader's function under the name in its bars. Those that
/// return a status can be made to fail, and those without a body only forward.
macro_rules! spied {
    (
        forwarded { $($plain:ident($($plain_argument:ident: $plain_type:ty),*);)* }
        fallible { $($fallible:ident($($argument:ident: $type:ty),*) |$call:ident| $body:block)* }
        other { $($other:ident($($other_argument:ident: $other_type:ty),*) $(-> $result:ty,)? |$other_call:ident| $other_body:block)* }
    ) => {
        $(unsafe extern "system" fn $plain($($plain_argument: $plain_type),*) -> vk::Result {
            let call = real!($plain: unsafe extern "system" fn($($plain_type),*) -> vk::Result);
            enter(stringify!($plain)).unwrap_or_else(|| call($($plain_argument),*))
        })*
        $(unsafe extern "system" fn $fallible($($argument: $type),*) -> vk::Result {
            let $call = real!($fallible: unsafe extern "system" fn($($type),*) -> vk::Result);
            if let Some(status) = enter(stringify!($fallible)) {
                return status;
            }
            $body
        })*
        $(unsafe extern "system" fn $other($($other_argument: $other_type),*) $(-> $result)? {
            let $other_call = real!($other: unsafe extern "system" fn($($other_type),*) $(-> $result)?);
            enter(stringify!($other));
            $other_body
        })*

        /// The names of the functions that [`super::Lavapipe::fail_call`] can make fail.
        pub const FALLIBLE: &[&str] = &[$(stringify!($plain),)* $(stringify!($fallible),)*];

        unsafe fn find(name: *const c_char) -> vk::PFN_vkVoidFunction {
            let function = match CStr::from_ptr(name).to_str().ok()? {
                $(stringify!($plain) => $plain as *const (),)*
                $(stringify!($fallible) => $fallible as *const (),)*
                $(stringify!($other) => $other as *const (),)*
                _ => return None,
            };
            Some(std::mem::transmute::<*const (), unsafe extern "system" fn()>(function))
        }
    };
}

type Pointer = *const c_void;

spied! {
    forwarded {
        vkEnumeratePhysicalDevices(instance: vk::Instance, count: Pointer, devices: Pointer);
        vkCreateBuffer(device: vk::Device, description: Pointer, allocator: Pointer, buffer: Pointer);
        vkBindBufferMemory(device: vk::Device, buffer: vk::Buffer, memory: vk::DeviceMemory, offset: u64);
        vkMapMemory(device: vk::Device, memory: vk::DeviceMemory, offset: u64, size: u64, flags: u32, data: Pointer);
        vkCreateDescriptorSetLayout(device: vk::Device, description: Pointer, allocator: Pointer, made: Pointer);
        vkCreatePipelineLayout(device: vk::Device, description: Pointer, allocator: Pointer, made: Pointer);
        vkCreateDescriptorPool(device: vk::Device, description: Pointer, allocator: Pointer, made: Pointer);
        vkAllocateDescriptorSets(device: vk::Device, description: Pointer, made: Pointer);
        vkCreateCommandPool(device: vk::Device, description: Pointer, allocator: Pointer, made: Pointer);
        vkAllocateCommandBuffers(device: vk::Device, description: Pointer, made: Pointer);
        vkEndCommandBuffer(commands: vk::CommandBuffer);
        vkCreateSemaphore(device: vk::Device, description: Pointer, allocator: Pointer, made: Pointer);
        vkCreateQueryPool(device: vk::Device, description: Pointer, allocator: Pointer, made: Pointer);
        vkGetQueryPoolResults(
            device: vk::Device, pool: vk::QueryPool, first: u32, count: u32, size: usize, data: Pointer, stride: u64, flags: u32
        );
    }
    fallible {
        vkCreateInstance(description: &vk::InstanceCreateInfo, allocator: Pointer, made: *mut vk::Instance) |call| {
            let layers = [c"VK_LAYER_KHRONOS_validation".as_ptr()];
            let extensions = [ash::ext::debug_utils::NAME.as_ptr()];
            let layers = if settings().skips_validation { &[][..] } else { &layers };
            let status = call(&description.enabled_layer_names(layers).enabled_extension_names(&extensions), allocator, made);
            if status == vk::Result::SUCCESS {
                let messenger = listen_to(*made);
                state().messengers.insert(*made, messenger);
                state().counters.live_objects += 1;
            }
            status
        }
        vkEnumerateDeviceExtensionProperties(
            device: vk::PhysicalDevice, layer: Pointer, count: *mut u32, extensions: *mut vk::ExtensionProperties
        ) |call| {
            let status = call(device, layer, count, extensions);
            if !extensions.is_null() {
                let hidden = settings().hidden_extensions;
                for extension in std::slice::from_raw_parts_mut(extensions, *count as usize) {
                    if hidden.contains(&extension.extension_name_as_c_str().unwrap()) {
                        extension.extension_name[0] = 0;
                    }
                }
            }
            status
        }
        vkCreateDevice(adapter: vk::PhysicalDevice, description: &vk::DeviceCreateInfo, allocator: Pointer, made: Pointer) |call| {
            let priority = (*description.p_queue_create_infos).p_next.cast::<vk::DeviceQueueGlobalPriorityCreateInfoKHR>().as_ref();
            let is_low = priority.is_some_and(|priority| priority.global_priority == vk::QueueGlobalPriorityKHR::LOW);
            if is_low && settings().refuses_low_priority {
                return vk::Result::ERROR_INITIALIZATION_FAILED;
            }
            let mut extensions = items(description.pp_enabled_extension_names, description.enabled_extension_count).to_vec();
            let mut inspection = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);
            let mut description = *description;
            if settings().inspects_pipelines {
                extensions.push(khr::pipeline_executable_properties::NAME.as_ptr());
                description = description.enabled_extension_names(&extensions).push_next(&mut inspection);
            }
            let status = call(adapter, &description, allocator, made);
            let counters = &mut state().counters;
            counters.live_objects += u64::from(status == vk::Result::SUCCESS);
            counters.low_priority_devices += u64::from(is_low);
            status
        }
        vkAllocateMemory(device: vk::Device, description: &vk::MemoryAllocateInfo, allocator: Pointer, made: *mut vk::DeviceMemory) |call| {
            let flags = description.p_next.cast::<vk::MemoryAllocateFlagsInfo>().as_ref();
            let has_address = flags.is_some_and(|flags| flags.flags.contains(vk::MemoryAllocateFlags::DEVICE_ADDRESS));
            let bytes = if has_address { description.allocation_size - LAVAPIPE_PADDING_BYTES } else { 0 };
            let status = call(device, description, allocator, made);
            if status == vk::Result::SUCCESS {
                let State { vram_bytes, counters, .. } = &mut *state();
                vram_bytes.insert(*made, bytes);
                counters.live_objects += 1;
                counters.vram_bytes += bytes;
                counters.vram_peak_bytes = counters.vram_peak_bytes.max(counters.vram_bytes);
            }
            status
        }
        vkCreateShaderModule(device: vk::Device, description: &vk::ShaderModuleCreateInfo, allocator: Pointer, made: Pointer) |call| {
            let instructions = items(description.p_code, description.code_size as u32 / 4);
            state().last_module_has_matrices = instructions.windows(2).any(|words| words == MATRIX_CAPABILITY);
            match planted::replacement(std::slice::from_raw_parts(description.p_code.cast(), description.code_size)) {
                Some(words) => call(device, &description.code(&words), allocator, made),
                None => call(device, description, allocator, made),
            }
        }
        vkCreateComputePipelines(
            device: vk::Device, cache: vk::PipelineCache, count: u32, description: &vk::ComputePipelineCreateInfo,
            allocator: Pointer, made: *mut vk::Pipeline
        ) |call| {
            if !settings().inspects_pipelines {
                let status = call(device, cache, count, description, allocator, made);
                let state = &mut *state();
                state.has_matrices.insert(*made, state.last_module_has_matrices);
                return status;
            }
            let kept = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR | vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
            let status = call(device, cache, 1, &description.flags(kept), allocator, made);
            if status == vk::Result::SUCCESS {
                let find = |name: &CStr| vkGetDeviceProcAddr(device, name.as_ptr()).map_or(std::ptr::null(), |found| found as Pointer);
                let compiled = statistics::inspect(&khr::pipeline_executable_properties::DeviceFn::load(find), device, *made);
                state().compiled = Some(compiled);
            }
            status
        }
        vkGetSemaphoreCounterValue(device: vk::Device, semaphore: vk::Semaphore, value: *mut u64) |call| {
            let status = call(device, semaphore, value);
            if settings().is_silently_lost {
                *value = u64::MAX;
            }
            status
        }
        vkBeginCommandBuffer(commands: vk::CommandBuffer, description: Pointer) |call| {
            state().recordings.insert(commands, Recording::default());
            call(commands, description)
        }
        vkQueueSubmit2(queue: vk::Queue, count: u32, submission: &vk::SubmitInfo2, fence: vk::Fence) |call| {
            let mut submission = *submission;
            if settings().omission == Some(Omission::WaitsForTheOtherLane) {
                submission.wait_semaphore_info_count = 0;
            }
            check_submission(&submission);
            call(queue, count, &submission, fence)
        }
        vkWaitSemaphores(device: vk::Device, description: &vk::SemaphoreWaitInfo, timeout: u64) |call| {
            let status = call(device, description, timeout);
            if status == vk::Result::SUCCESS {
                state().order.reached(*description.p_semaphores, *description.p_values);
            }
            status
        }
    }
    other {
        vkGetInstanceProcAddr(instance: vk::Instance, name: *const c_char) -> vk::PFN_vkVoidFunction, |call| {
            find(name).or_else(|| call(instance, name))
        }
        vkGetDeviceProcAddr(device: vk::Device, name: *const c_char) -> vk::PFN_vkVoidFunction, |call| {
            find(name).or_else(|| call(device, name))
        }
        vkDestroyInstance(instance: vk::Instance, allocator: Pointer) |call| {
            let messenger = state().messengers.remove(&instance).unwrap();
            (debug_functions(instance).destroy_debug_utils_messenger_ext)(instance, messenger, std::ptr::null());
            state().counters.live_objects -= 1;
            call(instance, allocator);
        }
        vkDestroyDevice(device: vk::Device, allocator: Pointer) |call| {
            state().counters.live_objects -= 1;
            call(device, allocator);
        }
        vkGetPhysicalDeviceProperties(adapter: vk::PhysicalDevice, properties: *mut vk::PhysicalDeviceProperties) |call| {
            call(adapter, properties);
            let properties = &mut *properties;
            let settings = settings();
            properties.device_type = settings.device_type.unwrap_or(properties.device_type);
            properties.api_version = settings.api_version.unwrap_or(properties.api_version);
            properties.limits.timestamp_period = settings.timestamp_period.unwrap_or(properties.limits.timestamp_period);
        }
        vkGetPhysicalDeviceMemoryProperties2(adapter: vk::PhysicalDevice, properties: *mut vk::PhysicalDeviceMemoryProperties2) |call| {
            call(adapter, properties);
            let budget = (*properties).p_next.cast::<vk::PhysicalDeviceMemoryBudgetPropertiesEXT>().as_mut();
            if let Some((budget, bytes)) = budget.zip(settings().vram_bytes) {
                budget.heap_budget[0] = bytes;
                budget.heap_usage[0] = state().counters.vram_bytes;
            }
        }
        vkFreeMemory(device: vk::Device, memory: vk::DeviceMemory, allocator: Pointer) |call| {
            note_freed(memory);
            call(device, memory, allocator);
        }
        vkGetBufferDeviceAddress(device: vk::Device, description: &vk::BufferDeviceAddressInfo) -> u64, |call| {
            let address = call(device, description);
            state().addresses.insert(description.buffer, address);
            address
        }
        vkDestroyBuffer(device: vk::Device, buffer: vk::Buffer, allocator: Pointer) |call| {
            state().addresses.remove(&buffer);
            call(device, buffer, allocator);
        }
        vkDestroySemaphore(device: vk::Device, semaphore: vk::Semaphore, allocator: Pointer) |call| {
            state().order.forget(semaphore);
            call(device, semaphore, allocator);
        }
        vkCmdUpdateBuffer(commands: vk::CommandBuffer, buffer: vk::Buffer, offset: u64, size: u64, data: *const u8) |call| {
            let to = range_in(buffer, offset, size);
            record(commands, |recording| {
                recording.arguments = bytemuck::pod_collect_to_vec(std::slice::from_raw_parts(data, size as usize));
                recording.commands.push(Command::Copy { from: 0..0, to });
            });
            call(commands, buffer, offset, size, data);
        }
        vkCmdCopyBuffer(commands: vk::CommandBuffer, from: vk::Buffer, to: vk::Buffer, count: u32, region: &vk::BufferCopy) |call| {
            let copy = Command::Copy { from: range_in(from, region.src_offset, region.size), to: range_in(to, region.dst_offset, region.size) };
            record(commands, |recording| recording.commands.push(copy));
            call(commands, from, to, count, region);
        }
        vkCmdBindPipeline(commands: vk::CommandBuffer, point: u32, pipeline: vk::Pipeline) |call| {
            record(commands, |recording| recording.pipeline = pipeline);
            call(commands, point, pipeline);
        }
        vkCmdBindDescriptorSets(
            commands: vk::CommandBuffer, point: u32, layout: vk::PipelineLayout, first: u32, count: u32, sets: Pointer,
            offset_count: u32, offset: &u32
        ) |call| {
            record(commands, |recording| recording.offset = *offset as usize);
            call(commands, point, layout, first, count, sets, offset_count, offset);
        }
        vkCmdDispatch(commands: vk::CommandBuffer, x: u32, y: u32, z: u32) |call| {
            // The addresses of weights lie within the first 256 bytes of a shader's arguments.
            let pipeline = record(commands, |recording| {
                let words = recording.arguments[recording.offset / 8..].iter().take(32).copied().collect();
                recording.commands.push(Command::Dispatch(words));
                recording.pipeline
            });
            if settings().skips_matrices && state().has_matrices[&pipeline] {
                return;
            }
            call(commands, x, y - u32::from(y > 1 && settings().drops_last_blocks), z);
        }
        vkCmdPipelineBarrier2(commands: vk::CommandBuffer, description: &vk::DependencyInfo) |call| {
            if let Some(barrier) = note_barrier(commands, *description.p_memory_barriers) {
                call(commands, &description.memory_barriers(&[barrier]));
            }
        }
    }
}

unsafe fn items<'a, T>(start: *const T, count: u32) -> &'a [T] {
    if count == 0 { &[] } else { std::slice::from_raw_parts(start, count as usize) }
}

fn record<T>(commands: vk::CommandBuffer, change: impl FnOnce(&mut Recording) -> T) -> T {
    change(state().recordings.get_mut(&commands).expect("the buffer has begun"))
}

fn range_in(buffer: vk::Buffer, offset: u64, bytes: u64) -> Range<u64> {
    state().addresses.get(&buffer).map_or(0..0, |start| start + offset..start + offset + bytes)
}

fn note_freed(memory: vk::DeviceMemory) {
    let state = &mut *state();
    if let Some(bytes) = state.vram_bytes.remove(&memory) {
        state.counters.live_objects -= 1;
        state.counters.vram_bytes -= bytes;
    }
}

/// Returns what is left of the barrier after any [`Omission`].
fn note_barrier(commands: vk::CommandBuffer, mut barrier: vk::MemoryBarrier2<'_>) -> Option<vk::MemoryBarrier2<'_>> {
    let omission = settings().omission;
    record(commands, |recording| {
        match (omission, recording.commands.last()) {
            (Some(Omission::BarriersAfterDispatches), Some(Command::Dispatch(_))) => return None,
            (Some(Omission::BarriersAfterCopies), Some(Command::Copy { .. })) => return None,
            (Some(Omission::BarriersForTheHost), _) => barrier.dst_access_mask &= !vk::AccessFlags2::HOST_READ,
            _ => {}
        }
        let before = (barrier.src_stage_mask, barrier.src_access_mask);
        recording
            .commands
            .push(Command::Barrier(Barrier { before, after: (barrier.dst_stage_mask, barrier.dst_access_mask) }));
        Some(barrier)
    })
}

unsafe fn check_submission(submission: &vk::SubmitInfo2) {
    let State { order, recordings, findings, counters, .. } = &mut *state();
    let point = |at: &vk::SemaphoreSubmitInfo| (at.semaphore, at.value);
    let waits: Vec<_> =
        items(submission.p_wait_semaphore_infos, submission.wait_semaphore_info_count).iter().map(point).collect();
    let buffers = items(submission.p_command_buffer_infos, submission.command_buffer_info_count);
    let commands = buffers.iter().flat_map(|buffer| &recordings[&buffer.command_buffer].commands);
    let dispatches = commands.clone().filter(|command| matches!(command, Command::Dispatch(_))).count();
    counters.most_dispatches_in_a_submission = counters.most_dispatches_in_a_submission.max(dispatches);
    findings.extend(order.submit(&waits, commands, point(&*submission.p_signal_semaphore_infos)));
}

unsafe fn debug_functions(instance: vk::Instance) -> ash::ext::debug_utils::InstanceFn {
    let find =
        |name: &CStr| vkGetInstanceProcAddr(instance, name.as_ptr()).map_or(std::ptr::null(), |found| found as Pointer);
    ash::ext::debug_utils::InstanceFn::load(find)
}

/// Has the validation layers' warnings and errors become findings.
unsafe fn listen_to(instance: vk::Instance) -> vk::DebugUtilsMessengerEXT {
    use vk::{DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Kind};
    unsafe extern "system" fn note(
        _: Severity,
        _: Kind,
        data: *const vk::DebugUtilsMessengerCallbackDataEXT,
        _: *mut c_void,
    ) -> vk::Bool32 {
        state().findings.push(CStr::from_ptr((*data).p_message).to_string_lossy().into_owned());
        vk::FALSE
    }
    let description = vk::DebugUtilsMessengerCreateInfoEXT::default()
        .message_severity(Severity::WARNING | Severity::ERROR)
        .message_type(Kind::VALIDATION)
        .pfn_user_callback(Some(note));
    let mut messenger = vk::DebugUtilsMessengerEXT::null();
    (debug_functions(instance).create_debug_utils_messenger_ext)(
        instance,
        &description,
        std::ptr::null(),
        &mut messenger,
    )
    .result()
    .unwrap();
    messenger
}
