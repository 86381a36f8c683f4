//! Vulkan for [`Gpu`]: the shaders of `shaders/`, on a device of our own. See `docs/contributing/gpu.md`.

#[allow(unsafe_code)]
mod adapter;
#[allow(unsafe_code)]
mod context;
mod kernels;
#[allow(unsafe_code)]
mod lanes;
#[allow(unsafe_code)]
mod loader;
#[allow(unsafe_code)]
mod logical;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod pipelines;
pub mod probe;
mod selection;
mod shaders;
mod tables;

use std::sync::Arc;

use self::adapter::Adapter;
use self::context::Context;
use self::kernels::VulkanKernels;
use self::loader::Instance;
#[cfg(feature = "internals")]
pub use self::loader::replace_loader;
use self::logical::Logical;
#[cfg(feature = "internals")]
pub use self::memory::LAVAPIPE_PADDING_BYTES;
use self::probe::Conformity;
use super::gpu::driver::Properties;
use super::gpu::{Gpu, HostLayers, Settings};
use super::{GpuInfo, GpuKind};
use crate::Result;
use crate::error::{ensure, error};
use crate::system::on_large_stack;

/// Systems reset a GPU whose submission runs for seconds, and some let no other work in meanwhile.
const LONGEST_SUBMISSION_SECONDS: f32 = 0.05;

/// The devices in the loader's order. The error says why Vulkan cannot be used.
pub fn list() -> Result<Vec<GpuInfo>> {
    // Drivers and layers may need more stack than the host's thread has, and the threads that they start take no signals.
    on_large_stack(|| Ok(Adapter::all(&Instance::new()?)?.into_iter().map(|adapter| adapter.info).collect()))
}

/// The indices of the devices that can be used, with those that are likely to be fastest first.
pub fn ranked<'a>(devices: impl IntoIterator<Item = &'a GpuInfo>) -> Vec<usize> {
    let mut usable: Vec<_> = devices.into_iter().enumerate().filter(|(_, gpu)| gpu.unusable_reason.is_none()).collect();
    usable.sort_by_key(|(_, gpu)| (gpu.kind, std::cmp::Reverse(gpu.memory_bytes)));
    usable.into_iter().map(|(index, _)| index).collect()
}

fn connect(index: Option<usize>) -> Result<Arc<Logical>> {
    let instance = Instance::new()?;
    let mut adapters = Adapter::all(&instance)?;
    let count = adapters.len();
    // If none can be used, the first says why.
    let best = || ranked(adapters.iter().map(|adapter| &adapter.info)).first().copied().unwrap_or(0);
    let index = index.unwrap_or_else(best);
    ensure!(index < count, Device, "there is no Vulkan device {index}: the drivers list {count}, from 0");
    let adapter = adapters.swap_remove(index);
    if let Some(reason) = &adapter.info.unusable_reason {
        return Err(error!(Device, "{reason}"));
    }
    Ok(Arc::new(Logical::new(instance, adapter)?))
}

/// The error says why Vulkan cannot be used.
pub fn open(settings: Settings) -> Result<Gpu> {
    on_large_stack(|| open_on_this_thread(settings))
}

fn open_on_this_thread(mut settings: Settings) -> Result<Gpu> {
    let logical = connect(settings.index)?;
    let Adapter { info: GpuInfo { name, kind, .. }, driver_version, matrices, .. } = &logical.adapter;
    let mut context = Context::new(logical.clone())?;
    let conformity = probe::conformity(&mut context).map_err(|error| error.within(name))?;
    let properties = Properties {
        name: name.clone(),
        arithmetic: conformity.arithmetic(name, *driver_version),
        likeness: conformity.likeness(),
        // Vulkan does not say. These are those of a modest card, and of a Steam Deck.
        multiprocessors: if *kind == GpuKind::Discrete { 48 } else { 8 },
        has_own_memory: *kind != GpuKind::Integrated,
        allocated_size: memory::allocated_size,
        longest_submission_seconds: LONGEST_SUBMISSION_SECONDS,
    };
    // The CPU's products could differ in a rare last bit, so timing must not decide whether they are used.
    if conformity == Conformity::FlushesSubnormals && settings.host_layers == HostLayers::Measured {
        settings.host_layers = HostLayers::Stream;
    }
    let kernels = VulkanKernels { has_matrices: matrices.is_some(), is_software: *kind == GpuKind::Software };
    Gpu::new(Box::new(context), Box::new(kernels), properties, settings)
}

/// Opens the best device, with one thread for products on the CPU.
#[cfg(feature = "internals")]
pub fn open_first() -> Result<Gpu> {
    open(Settings::with_threads(1)?)
}

/// Has the driver compile every pipeline that the best device could need, and runs none. `built` gets each one's name.
#[cfg(feature = "internals")]
pub fn compile_everything(built: &mut dyn FnMut(&str)) -> Result<()> {
    let logical = connect(None)?;
    let mut pipelines = pipelines::Pipelines::new(logical.clone())?;
    for kernel in kernels::all_kernels(logical.adapter.matrices.is_some()) {
        pipelines.of_kernel(kernel)?;
        built(&shaders::name_of(kernel));
    }
    Ok(())
}
