//! Runs a pass's commands in slices. Each slice is enqueued and then waited for, so nothing runs between two calls.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::Gpu;
use super::args::{Form, PARTS, TILE};
use super::commands::{Action, Command, CpuProducts};
use super::device::{Device, HostAddress};
use super::driver::Lane;
use super::slices::Timeline;
use super::tables::expert_addresses;
use crate::Result;
use crate::backend::{Allowance, Limit, Pass, Progress};
use crate::error::error;
use crate::pool::is_past;
use crate::weights::BLOCK;

/// Larger passes are seldom alike, and their kernels are long enough to hide their launches.
const MOST_GRAPH_ROWS: usize = 128;

/// How far a pass has come.
#[derive(Default)]
pub struct Cursor {
    /// The next command.
    next: usize,
    uses_cpu: bool,
    /// Whether the CPU has started on the next command.
    is_multiplying: bool,
    last_download: Option<Download>,
}

#[derive(Clone, Copy)]
struct Download {
    to: HostAddress,
    bytes: usize,
}

impl Cursor {
    pub fn new(uses_cpu: bool) -> Self {
        Self { uses_cpu, ..Self::default() }
    }

    /// The device must have finished the download.
    pub fn received<'a>(&self, device: &'a Device) -> Result<&'a [u8]> {
        let Download { to, bytes } =
            self.last_download.ok_or_else(|| error!(Internal, "the pass has downloaded nothing"))?;
        device.host_bytes(to, bytes)
    }
}

impl Gpu {
    pub(super) fn run(&mut self, cursor: &mut Cursor, pass: Pass, limit: Limit) -> Result<Progress> {
        let allowance = Allowance::new(limit, self.device.usage());
        let ready = self.commands.partition_point(|command| command.op < pass.ready_ops);
        let mut has_worked = false;
        while cursor.next < ready {
            let mut timeline = self.timeline(pass, allowance.left(self.device.usage()));
            if has_worked && !timeline.has_time_for(&self.commands[cursor.next..=cursor.next]) {
                return Ok(Progress::Paused);
            }
            self.device.begin_slice();
            let enqueued = self.enqueue_slice(cursor, pass, ready, &mut timeline);
            enqueued.and(self.device.finish_slice(timeline.forecast()))?;
            has_worked = true;
        }
        self.device.wait(Lane::Compute)?;
        Ok(if cursor.next == self.commands.len() { Progress::Finished } else { Progress::Waiting })
    }

    /// For the next slice, which may use all that is `left` of the call's limit.
    fn timeline(&self, pass: Pass, left: Limit) -> Timeline {
        let time = if is_past(left.deadline) { Some(Duration::ZERO) } else { left.device_time };
        Timeline::new(self.device.meter(), pass.batch.inputs.len(), time, left.deadline)
    }

    /// Enqueues the commands before `ready` and the copies that should end in time, and at least one of either. If the
    /// CPU's products come first and reach the deadline, it enqueues nothing.
    fn enqueue_slice(&mut self, cursor: &mut Cursor, pass: Pass, ready: usize, timeline: &mut Timeline) -> Result<()> {
        let end_op = if cursor.uses_cpu { 0 } else { self.commands[ready - 1].op + 1 };
        let streams = &pass.streams[..pass.streams.partition_point(|stream| stream.ops.start < end_op)];
        let first = cursor.next;
        self.ring.begin_slice();
        while cursor.next < ready {
            let Command { op, ref action, .. } = self.commands[cursor.next];
            self.ring.fill(&mut self.device, &self.buffers, streams, op, timeline)?;
            if !self.ring.enter(&mut self.device, streams, op, timeline)? {
                break;
            }
            // The CPU's input is there only once the slice that downloads it has ended.
            if matches!(action, Action::Multiply(_)) && cursor.next != first {
                break;
            }
            // A download is too short to be worth a slice of its own.
            let is_due = cursor.next == first || matches!(action, Action::Download { .. });
            let group = timeline.next_group(&self.commands[..ready], cursor.next, streams);
            let indices = cursor.next..cursor.next + group.count.max(usize::from(is_due));
            let is_enqueued = if group.recurs {
                self.enqueue_kernels(indices.clone(), pass, timeline)?;
                true
            } else {
                !indices.is_empty() && self.enqueue_command(cursor, pass, timeline)?
            };
            if !is_enqueued {
                break;
            }
            cursor.next = indices.end;
            timeline.add(&self.commands[indices]);
        }
        Ok(())
    }

    /// Enqueues a group that recurs: as a graph if it can, or in several submissions if it is too long for one.
    fn enqueue_kernels(&mut self, indices: Range<usize>, pass: Pass, timeline: &mut Timeline) -> Result<()> {
        let Self { device, commands, group, .. } = self;
        let commands = &commands[indices.clone()];
        let is_short = timeline.cautious_seconds(commands) <= device.properties.longest_submission_seconds;
        if is_short && pass.batch.inputs.len() <= MOST_GRAPH_ROWS {
            group.clear();
            group.extend(commands.iter().filter_map(Command::launch));
            submit_if_full(device, timeline, commands)?;
            return device.launch_recurring(indices.start, group);
        }
        for command in commands {
            submit_if_full(device, timeline, std::slice::from_ref(command))?;
            if let Some(launch) = command.launch() {
                device.launch(launch)?;
            }
        }
        Ok(())
    }

    /// Enqueues the command at the cursor. Returns false if it is the CPU's, which has not finished by the deadline.
    fn enqueue_command(&mut self, cursor: &mut Cursor, pass: Pass, timeline: &mut Timeline) -> Result<bool> {
        let Self { device, ring, staging, buffers, commands, .. } = self;
        let command = &commands[cursor.next];
        submit_if_full(device, timeline, std::slice::from_ref(command))?;
        match command.action {
            Action::Launch(ref launch) => device.launch(launch)?,
            Action::Upload { from, to, bytes } => {
                device.upload(Lane::Compute, from, to, bytes)?;
                ring.bytes_streamed += bytes as u64;
            }
            Action::Download { from, bytes } => {
                cursor.last_download = Some(Download { to: staging.receive(device, from, bytes)?, bytes });
            }
            Action::Multiply(products) => return self.multiply_on_cpu(cursor, products, timeline.deadline),
            Action::SendMasks { to } => {
                let masks: &[u8] = bytemuck::cast_slice(&pass.batch.masks);
                staging.send(device, to, masks.len(), |out| out.copy_from_slice(masks))?;
            }
            Action::SendExperts { to } => {
                let addresses = expert_addresses(pass, buffers, command.op);
                staging.send(device, to, addresses.clone().count() * size_of::<u64>(), |out| {
                    for (out, at) in out.as_chunks_mut().0.iter_mut().zip(addresses) {
                        *out = at.to_le_bytes();
                    }
                })?;
            }
        }
        Ok(true)
    }

    /// Returns whether the products are done and on their way to the device.
    fn multiply_on_cpu(&mut self, cursor: &mut Cursor, job: CpuProducts, deadline: Option<Instant>) -> Result<bool> {
        let Self { device, staging, multiplier, .. } = self;
        let mut matrices = [None; PARTS];
        job.matrices.iter().flatten().try_for_each(|matrix| device.wait_for_writes(matrix.start.memory))?;
        for (out, matrix) in matrices.iter_mut().zip(job.matrices.iter().flatten()) {
            *out = Some((matrix.layout, device.host_bytes(matrix.start, matrix.layout.matrix_bytes(matrix.rows))?));
        }
        if !std::mem::replace(&mut cursor.is_multiplying, true) {
            let tile_bytes = Form::F32.tile_bytes(job.columns);
            let record_bytes = Form::F32.tile_bytes(BLOCK);
            let input = cursor.received(device)?;
            multiplier.start(&matrices, job.rows, |row, block| {
                let record = &input[row / TILE * tile_bytes + block * record_bytes..];
                bytemuck::pod_read_unaligned(&record.as_chunks::<{ BLOCK * size_of::<f32>() }>().0[row % TILE])
            })?;
        }
        let Some(totals) = multiplier.advance(&matrices, deadline) else { return Ok(false) };
        self.cpu_products += matrices.iter().flatten().count() as u64;
        staging.send(device, job.totals, totals.len(), |out| out.copy_from_slice(totals))?;
        cursor.is_multiplying = false;
        Ok(true)
    }
}

/// Submits the work so far if the `next` commands would make its submission too long.
fn submit_if_full(device: &mut Device, timeline: &mut Timeline, next: &[Command]) -> Result<()> {
    if timeline.starts_submission(next, device.properties.longest_submission_seconds) {
        device.driver.submit(Lane::Compute)?;
    }
    Ok(())
}
