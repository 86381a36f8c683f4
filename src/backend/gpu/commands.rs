//! A pass as a list of commands, which can be enqueued in slices or compared with an earlier pass's.

use super::args::PARTS;
use super::device::HostAddress;
use super::kernels::Launch;
use super::pacing::{Work, nominal_copy_seconds};
use super::slices::Sliceable;
use crate::weights::packed::Layout;

/// Quantized matrices in RAM, to be multiplied there by the input that has just been downloaded.
#[derive(Clone, Copy)]
pub struct CpuProducts {
    pub matrices: [Option<HostMatrix>; PARTS],
    pub rows: usize,
    pub columns: usize,
    /// Where the device wants the results, as `[strip][row][32]`.
    pub totals: u64,
}

#[derive(Clone, Copy)]
pub struct HostMatrix {
    pub start: HostAddress,
    pub layout: Layout,
    pub rows: usize,
}

// Nearly all are launches, and boxing them would allocate in every pass.
#[allow(clippy::large_enum_variant)]
pub enum Action {
    Launch(Launch),
    Upload {
        from: HostAddress,
        to: u64,
        bytes: usize,
    },
    Download {
        from: u64,
        bytes: usize,
    },
    Multiply(CpuProducts),
    /// The addresses of an op's experts, which were not settled when the pass began.
    SendExperts {
        to: u64,
    },
    /// The batch's masks, which are made while the pass runs.
    SendMasks {
        to: u64,
    },
}

pub struct Command {
    /// The op that it is part of.
    pub op: usize,
    pub work: Work,
    pub action: Action,
}

impl Sliceable for Command {
    fn op(&self) -> usize {
        self.op
    }

    fn is_kernel(&self) -> bool {
        self.launch().is_some()
    }

    fn nominal_seconds(&self) -> f32 {
        let copying = if let Action::Upload { bytes, .. } = self.action { nominal_copy_seconds(bytes) } else { 0.0 };
        self.work.nominal_seconds() + copying
    }
}

impl Command {
    pub fn launch(&self) -> Option<&Launch> {
        match &self.action {
            Action::Launch(launch) => Some(launch),
            _ => None,
        }
    }
}
