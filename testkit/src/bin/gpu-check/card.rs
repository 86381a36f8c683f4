//! Opens the card, and measures its own limits, of which every other figure is a share.

use std::sync::OnceLock;
use std::time::Instant;

use engine::backend::cpu::{Cpu, InstructionSet};
use engine::backend::gpu::{Gpu, Settings};
use engine::backend::{Address, Backend, cuda, vulkan};
use engine::system::default_threads;
use engine::{Device, Result};
use testkit::checks::Outcome;

use crate::subjects::Sizes;

/// The card that the command line names.
#[derive(Clone, Copy)]
pub struct Target {
    pub device: Device,
    pub index: Option<usize>,
}

impl Target {
    /// What names it to another run of this program.
    pub fn flags(self) -> Vec<String> {
        let index = self.index.map(|index| format!("--device-index={index}"));
        [format!("--device={:?}", self.device).to_lowercase()].into_iter().chain(index).collect()
    }
}

pub static TARGET: OnceLock<Target> = OnceLock::new();

pub fn target() -> Target {
    *TARGET.get().expect("the command line has been read")
}

/// Each part opens the card for itself.
pub fn open() -> Result<Gpu> {
    let settings = Settings { index: target().index, ..Settings::with_threads(default_threads())? };
    if target().device == Device::Cuda { cuda::open(settings) } else { vulkan::open(settings) }
}

pub fn cpu(threads: usize) -> Result<Cpu> {
    Cpu::new(InstructionSet::available()[0], threads)
}

pub fn describe(sizes: &Sizes) -> Outcome {
    let mut gpu = open()?;
    let free_mib = gpu.available_bytes()? >> 20;
    println!("{}, {free_mib} MiB free; arithmetic: {}", gpu.info().name, gpu.info().arithmetic);
    println!("{}", Limits::measure(&mut gpu, sizes)?);
    Ok(())
}

pub struct Limits {
    /// Bytes a second, read plus written.
    pub memory: f64,
    /// Bytes a second from pinned RAM.
    pub link: f64,
    /// Int8 multiplications a second.
    pub tensor: f64,
    /// What keeps the tensor cores busy for a few milliseconds.
    pub peak_rounds: u32,
}

impl Limits {
    pub fn measure(gpu: &mut Gpu, sizes: &Sizes) -> Result<Self> {
        let (bytes, rounds) = if sizes.is_toy { (1 << 20, 2) } else { (512 << 20, 20_000) };
        let device = gpu.allocate(2 * bytes)?;
        let host = gpu.allocate_host(bytes / 4)?;
        let start = Address::start_of(device);
        let memory = 2.0 * copy_rate(gpu, start.plus(bytes), start, bytes)?;
        let link = copy_rate(gpu, Address::start_of(host), start, bytes / 4)?;
        for buffer in [device, host] {
            gpu.free(buffer);
        }
        Ok(Self { memory, link, tensor: gpu.tensor_multiplies_a_second(rounds)?, peak_rounds: rounds })
    }

    /// Percentages of the memory's and of the tensor cores' limit.
    pub fn shares(&self, bytes: usize, multiplies: usize, seconds: f64) -> (f64, f64) {
        (100.0 * bytes as f64 / seconds / self.memory, 100.0 * multiplies as f64 / seconds / self.tensor)
    }
}

impl std::fmt::Display for Limits {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        writeln!(out, "Copying on the card: {:.0} GB/s, read plus written", self.memory / 1e9)?;
        writeln!(out, "Copying from RAM:    {:.1} GB/s", self.link / 1e9)?;
        write!(out, "Int8 peak:           {:.0} TOPS", 2.0 * self.tensor / 1e12)
    }
}

/// Bytes a second, the best of a few rounds.
fn copy_rate(gpu: &mut Gpu, from: Address, to: Address, bytes: usize) -> Result<f64> {
    const COPIES: usize = 10;
    (0..5).try_fold(0.0, |best: f64, _| {
        let began = Instant::now();
        (0..COPIES).try_for_each(|_| gpu.copy(from, to, bytes))?;
        gpu.read(to, &mut [0])?;
        Ok(best.max((COPIES * bytes) as f64 / began.elapsed().as_secs_f64()))
    })
}
