//! Chooses, for each pass, between streaming the layers that are in RAM and multiplying by them there.
//!
//! A pass's time is that of the calls that worked on it, by the clock. This counts what no model of the link would: the
//! round trips to the CPU, and the host's own use of both processors.

use std::time::Duration;

use super::ops::dense_matrices;
use super::pacing::{SIZE_CLASSES, size_class};
use crate::backend::{Likeness, Pass};
use crate::model::Op;

/// Beyond this the CPU's arithmetic is slower than any link.
pub const MOST_CPU_ROWS: usize = 16;
/// The slower way is tried again once the faster has run for this many times the difference, and a few passes.
const PATIENCE: f32 = 50.0;
const LEAST_PASSES_BETWEEN_TRIALS: f32 = 8.0;

/// How a GPU uses the quantized matrices of layers that are in RAM. The results are the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostLayers {
    /// Whichever of the other two has been faster.
    #[default]
    Measured,
    /// They are copied to the GPU in every pass.
    Stream,
    /// The CPU multiplies by them, in passes of up to 16 rows.
    Cpu,
}

#[derive(Clone, Copy, Default)]
struct Record {
    /// Of a streamed pass, and of one that uses the CPU; 0 until measured.
    seconds: [f32; 2],
    since_trial: f32,
}

impl Record {
    fn prefers_cpu(&self) -> bool {
        let [stream, cpu] = self.seconds;
        let wait = PATIENCE * (stream - cpu).abs() + LEAST_PASSES_BETWEEN_TRIALS * stream.min(cpu);
        if stream == 0.0 || cpu == 0.0 {
            // Streaming is measured first, and then the CPU.
            return stream > 0.0;
        }
        let cpu_is_faster = cpu < stream;
        let is_trial_due = self.since_trial >= wait;
        if is_trial_due { !cpu_is_faster } else { cpu_is_faster }
    }

    fn learn(&mut self, used_cpu: bool, seconds: f32) {
        let own = self.seconds[usize::from(used_cpu)];
        let other = self.seconds[usize::from(!used_cpu)];
        self.since_trial = if own > 0.0 && own <= other { self.since_trial + seconds } else { 0.0 };
        // One slow pass may only mean that the thread was put aside for a while.
        self.seconds[usize::from(used_cpu)] = if own > 0.0 { seconds.min(own * 1.25) } else { seconds };
    }
}

#[derive(Default)]
pub struct HostLayerPolicy {
    setting: HostLayers,
    records: [Record; SIZE_CLASSES],
    /// The bytes in RAM for which the records hold.
    host_bytes: usize,
    timing: Option<TimedPass>,
}

struct TimedPass {
    size_class: usize,
    uses_cpu: bool,
    time: Duration,
}

impl HostLayerPolicy {
    pub fn new(setting: HostLayers, likeness: Likeness) -> Self {
        // A reply would depend on where its layers are, if the CPU's products had other bits than the GPU's.
        let setting = if likeness == Likeness::Close { HostLayers::Stream } else { setting };
        Self { setting, ..Self::default() }
    }

    /// Returns whether the pass uses the CPU.
    pub fn begin(&mut self, pass: Pass) -> bool {
        self.timing = None;
        let in_ram = || pass.streams.iter().filter(|stream| stream.from.is_some());
        let ops = || in_ram().flat_map(|stream| &pass.program.ops[stream.ops.clone()]);
        let host_bytes = in_ram().map(|stream| stream.bytes).sum();
        let rows = pass.batch.inputs.len();
        // Adapters read the input as rounded on the device, and only the device knows which experts it needs.
        let is_possible = rows <= MOST_CPU_ROWS
            && !pass.batch.has_adapters()
            && !ops().any(|op| matches!(op, Op::Experts { .. }))
            && ops().flat_map(dense_matrices).any(|matrix| matrix.kind.is_quantized());
        if !is_possible || self.setting == HostLayers::Stream {
            return false;
        }
        if self.host_bytes != host_bytes {
            self.host_bytes = host_bytes;
            self.records = Default::default();
        }
        let uses_cpu = self.setting == HostLayers::Cpu || self.records[size_class(rows)].prefers_cpu();
        self.timing = Some(TimedPass { size_class: size_class(rows), uses_cpu, time: Duration::ZERO });
        uses_cpu
    }

    pub fn add_time(&mut self, time: Duration) {
        if let Some(pass) = &mut self.timing {
            pass.time += time;
        }
    }

    pub fn finish(&mut self) {
        if let Some(pass) = self.timing.take() {
            self.records[pass.size_class].learn(pass.uses_cpu, pass.time.as_secs_f32());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_faster_way_is_found_and_found_again_when_it_changes() {
        let mut record = Record::default();
        for seconds in [[0.02, 0.005], [0.02, 0.3], [0.02, 0.01], [0.004, 0.01]] {
            let mut pass = |_| {
                let uses_cpu = record.prefers_cpu();
                record.learn(uses_cpu, seconds[usize::from(uses_cpu)]);
                seconds[usize::from(uses_cpu)]
            };
            let mean = (0..2000).map(&mut pass).skip(1000).sum::<f32>() / 1000.0;
            assert!(mean < 1.05 * seconds[0].min(seconds[1]), "{mean} for {seconds:?}");
        }
    }
}
