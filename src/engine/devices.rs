//! Lists the machine's GPUs, and chooses where an engine runs.

use super::options::{Device, Options};
use crate::backend::{GpuInfo, GpuKind, cuda, vulkan};
use crate::{Error, ErrorKind, Result};

/// A GPU as one driver offers it. An NVIDIA card is offered by CUDA and by Vulkan.
#[derive(Clone, Debug)]
pub struct ListedGpu {
    /// With `index`, what [`Options`] take to choose it.
    pub device: Device,
    pub index: usize,
    pub info: GpuInfo,
}

/// CUDA's GPUs, and then Vulkan's. A driver that is missing or broken has none.
pub fn gpus() -> impl Iterator<Item = ListedGpu> {
    [Device::Cuda, Device::Vulkan].into_iter().flat_map(|device| {
        let listed = if device == Device::Cuda { cuda::list() } else { vulkan::list() };
        listed.unwrap_or_default().into_iter().enumerate().map(move |(index, info)| ListedGpu { device, index, info })
    })
}

/// Where an engine might run.
#[derive(Clone, Copy)]
pub struct Candidate {
    pub device: Device,
    pub index: Option<usize>,
    /// Whether it is refused unless a trial shows it to be faster than the CPU.
    pub must_beat_cpu: bool,
}

impl Candidate {
    pub fn any(device: Device) -> Self {
        Self { device, index: None, must_beat_cpu: false }
    }
}

pub struct Chosen<T> {
    pub outcome: T,
    pub device: Device,
    pub reason: String,
}

/// Whether another device may do better.
fn is_devices_fault(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Device | ErrorKind::OutOfMemory | ErrorKind::Unsupported | ErrorKind::Internal)
}

/// Tries `attempt` on the device that the options ask for. With `Auto` it tries CUDA, then each of Vulkan's GPUs, and
/// then the CPU.
pub fn choose_device<T>(options: &Options, mut attempt: impl FnMut(Candidate) -> Result<T>) -> Result<Chosen<T>> {
    if options.device != Device::Auto {
        let outcome = attempt(Candidate { index: options.device_index, ..Candidate::any(options.device) })?;
        return Ok(Chosen { outcome, device: options.device, reason: "it was asked for".into() });
    }
    let mut reason = match attempt(Candidate::any(Device::Cuda)) {
        Ok(outcome) => return Ok(Chosen { outcome, device: Device::Cuda, reason: "CUDA works".into() }),
        Err(cause) if is_devices_fault(&cause) => format!("CUDA cannot be used: {cause}"),
        Err(cause) => return Err(cause),
    };
    match vulkan_candidates() {
        Ok(candidates) => {
            for candidate in candidates {
                match attempt(candidate) {
                    Ok(outcome) => {
                        let reason = format!("Vulkan works, and is faster than the CPU with this model. {reason}");
                        return Ok(Chosen { outcome, device: Device::Vulkan, reason });
                    }
                    Err(cause) if is_devices_fault(&cause) => reason += &format!(". Vulkan cannot be used: {cause}"),
                    Err(cause) => return Err(cause),
                }
            }
        }
        Err(cause) => reason += &format!(". Vulkan cannot be used: {cause}"),
    }
    Ok(Chosen { outcome: attempt(Candidate::any(Device::Cpu))?, device: Device::Cpu, reason })
}

/// Vulkan's real GPUs, from the most promising. There is at least one.
fn vulkan_candidates() -> Result<Vec<Candidate>> {
    let listed = vulkan::list()?;
    let real = vulkan::ranked(&listed).into_iter().filter(|&index| listed[index].kind != GpuKind::Software);
    let candidates: Vec<_> =
        real.map(|index| Candidate { device: Device::Vulkan, index: Some(index), must_beat_cpu: true }).collect();
    if candidates.is_empty() {
        let why = |gpu: GpuInfo| gpu.unusable_reason.unwrap_or_else(|| format!("{} is no real GPU", gpu.name));
        return Err(Error::new(ErrorKind::Device, listed.into_iter().map(why).collect::<Vec<_>>().join(", and ")));
    }
    Ok(candidates)
}
