//! CUDA for [`Gpu`]: the kernels of `kernels/`, run through the display driver alone. See `docs/contributing/gpu.md`.

#[allow(unsafe_code)]
mod api;
#[allow(unsafe_code)]
mod card;
#[allow(unsafe_code)]
mod context;
#[allow(unsafe_code)]
mod graph;
mod kernels;
mod variants;

use self::api::Api;
use self::card::Card;
use self::context::Context;
use self::kernels::CudaKernels;
#[cfg(feature = "internals")]
pub use self::variants::{Loads, Variants};
use super::gpu::driver::Properties;
use super::gpu::{Gpu, Settings};
use super::{GpuInfo, GpuKind, Likeness};
use crate::Result;
use crate::system::BlockedSignals;

/// Raise it when a change to the kernels changes any result's bits.
const ARITHMETIC_VERSION: u32 = 3;

/// The GPUs in the driver's order. The error says why CUDA cannot be used.
pub fn list() -> Result<Vec<GpuInfo>> {
    // The driver starts threads of its own, which inherit this.
    let _signals = BlockedSignals::on_this_thread();
    let api = Api::start()?;
    (0..Card::count(api)?).map(|index| Card::at(api, index)?.describe(api)).collect()
}

/// The error says why CUDA cannot be used.
pub fn open(settings: Settings) -> Result<Gpu> {
    let _signals = BlockedSignals::on_this_thread();
    let (context, card) = Context::open(settings.index.unwrap_or(0), settings.cuda_context)?;
    let kernels = CudaKernels { multiprocessors: card.multiprocessors, can_start_early: card.can_start_early() };
    let properties = Properties {
        arithmetic: format!("cuda {ARITHMETIC_VERSION} {} {:?}", card.name, card.capability),
        name: card.name,
        likeness: Likeness::Quantized,
        multiprocessors: card.multiprocessors,
        has_own_memory: card.kind == GpuKind::Discrete,
        allocated_size,
        longest_submission_seconds: f32::INFINITY,
    };
    Gpu::new(Box::new(context), Box::new(kernels), properties, settings)
}

/// Opens the first GPU, with one thread for products on the CPU.
#[cfg(feature = "internals")]
pub fn open_first() -> Result<Gpu> {
    open(Settings::with_threads(1)?)
}

/// The driver hands out whole 2 MiB pages, and shares one among small requests.
fn allocated_size(bytes: usize) -> usize {
    bytes.next_multiple_of(if bytes > 1 << 20 { 2 << 20 } else { 512 })
}
