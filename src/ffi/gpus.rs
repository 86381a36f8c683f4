//! The machine's GPUs.

use std::ffi::c_char;

use super::barrier::guard;
use super::library::EngineStatus;
use super::options::device_value;
use super::output::{Loan, required};
use crate::{GpuKind, ListedGpu};

/// It has memory of its own, which the VRAM budget covers.
pub const ENGINE_GPU_KIND_DISCRETE: u32 = 0;
/// Its memory is RAM, which the RAM budget covers.
pub const ENGINE_GPU_KIND_INTEGRATED: u32 = 1;
/// A program on the CPU that acts as a GPU. It is used only if it is asked for.
pub const ENGINE_GPU_KIND_SOFTWARE: u32 = 2;

/// A GPU as one driver offers it. An NVIDIA card is offered by CUDA and by Vulkan. Each text is a C string.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct EngineGpu {
    pub size: u64,
    pub name: *const c_char,
    /// ENGINE_DEVICE_CUDA or ENGINE_DEVICE_VULKAN. To choose this GPU, give it as the option `device`.
    pub device: u32,
    /// An ENGINE_GPU_KIND_ value.
    pub kind: u32,
    /// To choose this GPU, give it as the option `device_index`.
    pub index: u64,
    /// All of its memory, used or not.
    pub memory_bytes: u64,
    /// Why it cannot be used, or an empty text. One that seems usable can still fail its self-test.
    pub unusable_reason: *const c_char,
}

/// Describes one of the machine's GPUs, counted from 0, or gives NULL if there are no more. Free the result with
/// engine_free. It loads the drivers, which can take some tenths of a second, and a missing one is no error.
#[unsafe(no_mangle)]
pub extern "C" fn engine_gpu(
    position: u64,
    gpu: Option<&mut *const EngineGpu>,
    error: Option<&mut *const c_char>,
) -> EngineStatus {
    guard(error, || {
        let output = required("gpu", gpu)?;
        let found = usize::try_from(position).ok().and_then(|position| crate::gpus().nth(position));
        *output = found.map_or(std::ptr::null(), lend);
        Ok(())
    })
}

fn lend(ListedGpu { device, index, info }: ListedGpu) -> *const EngineGpu {
    let mut loan = Loan::default();
    let gpu = EngineGpu {
        size: size_of::<EngineGpu>() as u64,
        name: loan.keep_text(info.name),
        device: device_value(device),
        kind: match info.kind {
            GpuKind::Discrete => ENGINE_GPU_KIND_DISCRETE,
            GpuKind::Integrated => ENGINE_GPU_KIND_INTEGRATED,
            GpuKind::Software => ENGINE_GPU_KIND_SOFTWARE,
        },
        index: index as u64,
        memory_bytes: info.memory_bytes as u64,
        unusable_reason: loan.keep_text(info.unusable_reason.unwrap_or_default()),
    };
    loan.lend(gpu)
}
