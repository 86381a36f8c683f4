//! Finds missing barriers and waits. The validation layers cannot, as they see no access through a device address.
//!
//! A shader's declared access is the widest: it may read and write all device memory. So within a lane, a barrier must
//! lie between every two commands, and cover both. A download also needs one for the host. Between lanes, a copy must be
//! ordered with each command that names an address within it, by a semaphore or by a wait of the host's.

use std::collections::HashMap;
use std::ops::Range;

use ash::vk::{self, AccessFlags2 as Access, PipelineStageFlags2 as Stage};

/// As it was recorded.
#[derive(Clone)]
pub enum Command {
    /// With each word of its arguments, as any may be an address.
    Dispatch(Vec<u64>),
    /// Addresses on the device, which are empty for an end in RAM.
    Copy {
        from: Range<u64>,
        to: Range<u64>,
    },
    Barrier(Barrier),
}

#[derive(Clone, Copy)]
pub struct Barrier {
    pub before: (Stage, Access),
    pub after: (Stage, Access),
}

const HOST_READS: (Stage, Access) = (Stage::HOST, Access::HOST_READ);

fn covers(scope: (Stage, Access), needed: (Stage, Access)) -> bool {
    scope.0.contains(needed.0) && scope.1.contains(needed.1)
}

impl Command {
    fn name(&self) -> &'static str {
        if matches!(self, Self::Dispatch(_)) { "a dispatch" } else { "a copy" }
    }

    fn writes(&self) -> (Stage, Access) {
        match self {
            Self::Dispatch(_) => (Stage::COMPUTE_SHADER, Access::SHADER_STORAGE_WRITE),
            _ => (Stage::ALL_TRANSFER, Access::TRANSFER_WRITE),
        }
    }

    fn accesses(&self) -> (Stage, Access) {
        let reads = match self {
            Self::Dispatch(_) => Access::SHADER_STORAGE_READ | Access::UNIFORM_READ,
            _ => Access::TRANSFER_READ,
        };
        (self.writes().0, self.writes().1 | reads)
    }

    fn names(&self, bytes: &Range<u64>) -> bool {
        let overlaps = |other: &Range<u64>| other.start.max(bytes.start) < other.end.min(bytes.end);
        match self {
            Self::Dispatch(words) => words.iter().any(|word| bytes.contains(word)),
            Self::Copy { from, to } => overlaps(from) || overlaps(to),
            Self::Barrier(_) => false,
        }
    }

    fn conflicts_with(&self, other: &Self) -> bool {
        let writes_into = |a: &Self, b: &Self| matches!(a, Self::Copy { to, .. } if b.names(to));
        writes_into(self, other) || writes_into(other, self)
    }
}

/// The work that raises one timeline semaphore.
#[derive(Default)]
struct Lane {
    /// The last dispatch and the last copy, each with the stages and accesses that barriers have ordered after it.
    last: HashMap<&'static str, (Command, (Stage, Access))>,
    /// Commands that the host has not seen end, each with its submission's value.
    running: Vec<(u64, Command)>,
    /// The values of other lanes that this one has waited for.
    awaited: HashMap<vk::Semaphore, u64>,
}

#[derive(Default)]
pub struct Order {
    lanes: HashMap<vk::Semaphore, Lane>,
}

impl Order {
    /// Returns what is wrong with a submission.
    pub fn submit<'a>(
        &mut self,
        waits: &[(vk::Semaphore, u64)],
        commands: impl Iterator<Item = &'a Command>,
        (semaphore, value): (vk::Semaphore, u64),
    ) -> Vec<String> {
        let mut lane = self.lanes.remove(&semaphore).unwrap_or_default();
        lane.awaited.extend(waits.iter().copied());
        let mut findings = Vec::new();
        let mut has_unseen_download = false;
        for command in commands {
            if let Command::Barrier(barrier) = command {
                for (earlier, ordered) in
                    lane.last.values_mut().filter(|(earlier, _)| covers(barrier.before, earlier.writes()))
                {
                    *ordered = (ordered.0 | barrier.after.0, ordered.1 | barrier.after.1);
                    has_unseen_download &=
                        !(matches!(earlier, Command::Copy { .. }) && covers(barrier.after, HOST_READS));
                }
                continue;
            }
            for (earlier, _) in lane.last.values().filter(|(_, ordered)| !covers(*ordered, command.accesses())) {
                findings.push(format!("no barrier orders {} after {}", command.name(), earlier.name()));
            }
            for (other_semaphore, other) in &self.lanes {
                let awaited = lane.awaited.get(other_semaphore).copied().unwrap_or(0);
                if other.running.iter().any(|(value, other)| *value > awaited && other.conflicts_with(command)) {
                    findings.push(format!("{} races with the other lane", command.name()));
                }
            }
            has_unseen_download |= matches!(command, Command::Copy { to, .. } if to.is_empty());
            lane.last.insert(command.name(), (command.clone(), Default::default()));
            lane.running.push((value, command.clone()));
        }
        if has_unseen_download {
            findings.push("no barrier orders the host's reads after a download".into());
        }
        self.lanes.insert(semaphore, lane);
        findings
    }

    /// The host has seen a semaphore reach this value.
    pub fn reached(&mut self, semaphore: vk::Semaphore, value: u64) {
        let Some(lane) = self.lanes.get_mut(&semaphore) else { return };
        lane.running.retain(|(own, _)| *own > value);
        // What it has waited for has then ended too, if it has no later submission that the wait may belong to.
        if lane.running.is_empty() {
            for (other, value) in lane.awaited.clone() {
                self.lanes.entry(other).or_default().running.retain(|(own, _)| *own > value);
            }
        }
    }

    pub fn forget(&mut self, semaphore: vk::Semaphore) {
        self.lanes.remove(&semaphore);
    }
}
