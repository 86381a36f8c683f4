//! What `gpu-check` measures from the inside.

use super::Gpu;
use super::args::{PEAK_MULTIPLIES_A_ROUND, PeakArgs, Tile};
use super::device::Device;
use super::host_layers::{HostLayerPolicy, HostLayers};
use super::kernels::{Kernel, Launch};
use crate::Result;
use crate::backend::Tuning;

/// A whole pass in one submission could have the system reset a slow GPU.
const LAUNCHES_A_SUBMISSION: usize = 16;

/// One launch.
pub struct KernelTime {
    pub op: usize,
    pub kernel: String,
    pub seconds: f32,
    /// What it must read and write, and compute.
    pub bytes: usize,
    pub multiplies: usize,
}

impl Gpu {
    /// Makes products use one tile at every size. It changes no result.
    pub fn force_tile(&mut self, tile: Option<Tile>) {
        self.choices.forced_tile = tile;
    }

    /// Makes passes use this choice of kernels in place of the trial's. It changes no result.
    pub fn force_tuning(&mut self, tuning: Option<Tuning>) {
        self.choices.forced_tuning = tuning;
    }

    pub fn set_host_layers(&mut self, host_layers: HostLayers) {
        self.host_layer_policy = HostLayerPolicy::new(host_layers, self.device.properties.likeness);
    }

    /// The rate of int8 multiplications in a kernel that does nothing else.
    pub fn tensor_multiplies_a_second(&mut self, rounds: u32) -> Result<f64> {
        let launch = self.peak(rounds);
        let seconds = self.time_launches(&[launch; 3].into_iter().flatten().collect::<Vec<_>>())?;
        let fastest = seconds.into_iter().fold(f32::INFINITY, f32::min);
        Ok((self.peak_blocks() * PEAK_MULTIPLIES_A_ROUND) as f64 * f64::from(rounds) / f64::from(fastest))
    }

    /// Runs the last pass's kernels again, with an event after each. All that the pass used must still be resident.
    /// The peak's kernel runs first, for `head_start_rounds`, so that short kernels need not wait for the host.
    pub fn time_last_pass(&mut self, head_start_rounds: u32) -> Result<Vec<KernelTime>> {
        let pass = self.commands.iter().filter_map(|command| command.launch().copied());
        let launches: Vec<Launch> = self.peak(head_start_rounds).into_iter().chain(pass).collect();
        let seconds = self.time_launches(&launches)?.into_iter().skip(1);
        let commands = self.commands.iter().filter_map(|command| Some((command, command.launch()?)));
        let times = commands.zip(seconds).map(|((command, launch), seconds)| KernelTime {
            op: command.op,
            kernel: self.device.driver.name_of(launch.kernel),
            seconds,
            bytes: command.work.bytes,
            multiplies: command.work.multiplies,
        });
        Ok(times.collect())
    }

    fn peak_blocks(&self) -> usize {
        4 * self.device.properties.multiprocessors
    }

    fn peak(&self, rounds: u32) -> Option<Launch> {
        Launch::new(Kernel::Peak, [self.peak_blocks(), 1, 1], PeakArgs { out: 0, rounds, seed: u32::MAX })
    }

    fn time_launches(&mut self, launches: &[Launch]) -> Result<Vec<f32>> {
        self.time_each(launches, LAUNCHES_A_SUBMISSION, Device::launch)
    }
}
