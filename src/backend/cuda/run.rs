//! Enqueues a pass's commands: all at once, or in slices that keep to a deadline.

use std::time::{Duration, Instant};

use super::Cuda;
use super::commands::{Action, Command, CpuProducts};
use super::device::{Device, HostAddress, Lane};
use super::kernels::{Form, PARTS, TILE};
use super::pacing::{Timed, size_class};
use super::ring::Timeline;
use super::tables::expert_addresses;
use crate::Result;
use crate::backend::{Pass, Progress};
use crate::error::error;
use crate::pool::is_past;
use crate::weights::BLOCK;

/// Larger passes are seldom alike, and their kernels are long enough to hide their launches.
const MOST_GRAPH_ROWS: usize = 128;
/// A step with less time than this builds no graph.
const GRAPH_BUILD_SECONDS: f32 = 2e-3;
/// How long a step looks out for the input of the CPU's products, which follows a few short kernels.
const INPUT_POLL: Duration = Duration::from_micros(200);

/// How far a pass has come.
#[derive(Default)]
pub struct Cursor {
    /// The next command.
    next: usize,
    uses_cpu: bool,
    /// Whether the CPU has started on the next command.
    is_multiplying: bool,
    /// Where the last download goes, and its bytes.
    received: Option<(HostAddress, usize)>,
}

impl Cursor {
    pub fn new(uses_cpu: bool) -> Self {
        Self { uses_cpu, ..Self::default() }
    }

    /// The device must have finished the download.
    pub fn received<'a>(&self, device: &'a Device) -> Result<&'a [u8]> {
        let (at, bytes) = self.received.ok_or_else(|| error!(Internal, "the pass has downloaded nothing"))?;
        device.host_bytes(at, bytes)
    }
}

impl Cuda {
    pub(super) fn run(&mut self, cursor: &mut Cursor, pass: Pass, deadline: Option<Instant>) -> Result<Progress> {
        let mut has_worked = false;
        loop {
            let next = self.commands.get(cursor.next);
            let is_ready = next.is_some_and(|command| command.op < pass.ready_ops);
            let (is_end, products) = match next.map(|command| &command.action) {
                Some(Action::Multiply(products)) => (false, Some(*products)),
                action => (action.is_none(), None),
            };
            if let Some(deadline) = deadline {
                let patience = if has_worked && products.is_some() { INPUT_POLL } else { Duration::ZERO };
                let has_ended = self.poll(deadline.min(Instant::now() + patience))?;
                if !has_ended || (has_worked && (products.is_none() || is_past(Some(deadline)))) {
                    return Ok(Progress::Paused);
                }
            } else if !is_ready || products.is_some() {
                self.device.wait(Lane::Compute)?;
                self.pacer.collect(&mut self.device)?;
            }
            if !is_ready {
                return Ok(if is_end { Progress::Finished } else { Progress::Waiting });
            }
            if let Some(products) = products
                && !self.multiply_on_cpu(cursor, products, deadline)?
            {
                return Ok(Progress::Paused);
            }
            self.enqueue_slice(cursor, pass, &mut Timeline::until(deadline))?;
            has_worked = true;
        }
    }

    /// Whether the last slice has ended by then. Only one runs at a time, which keeps the queue short.
    fn poll(&mut self, until: Instant) -> Result<bool> {
        while !self.pacer.collect(&mut self.device)? {
            if is_past(Some(until)) {
                return Ok(false);
            }
            std::hint::spin_loop();
        }
        Ok(true)
    }

    /// Enqueues the commands and copies that should end in time, and at least one of either.
    fn enqueue_slice(&mut self, cursor: &mut Cursor, pass: Pass, timeline: &mut Timeline) -> Result<()> {
        let Self { device, pacer, ring, staging, buffers, commands, .. } = self;
        let ready = &commands[..commands.partition_point(|command| command.op < pass.ready_ops)];
        let end_op = ready.last().filter(|_| !cursor.uses_cpu).map_or(0, |command| command.op + 1);
        let streams = &pass.streams[..pass.streams.partition_point(|stream| stream.ops.start < end_op)];
        let (size_class, first) = (size_class(pass.batch.inputs.len()), cursor.next);
        let nominal = |commands: &[Command]| commands.iter().map(Command::nominal_seconds).sum();
        let timer = timeline.deadline.map(|_| pacer.start(device, Lane::Compute)).transpose()?;

        // After the graph come the download of the picks and, before that, any masks and the kernel that needs them.
        let after_graph = if pass.batch.masks.is_empty() { 1 } else { 3 };
        let is_whole = first == 0 && pass.ready_ops >= pass.program.ops.len() - 1 && pass.streams.is_empty();
        if is_whole && pass.batch.inputs.len() <= MOST_GRAPH_ROWS {
            let launches = ready.iter().map_while(Command::launch);
            let seconds = pacer.command_seconds(size_class, nominal(ready));
            let may_build = timeline.has_room_for(GRAPH_BUILD_SECONDS);
            let is_all = launches.clone().count() + after_graph >= commands.len();
            if is_all && timeline.has_room_for(seconds) && device.replay(launches.clone(), may_build)? {
                cursor.next = launches.count();
            }
        }
        while let Some(command) = ready.get(cursor.next) {
            ring.fill((device, pacer, buffers), streams, command.op, timeline)?;
            if !ring.enter((device, pacer), streams, command.op, timeline)? {
                break;
            }
            let seconds = pacer.command_seconds(size_class, command.nominal_seconds());
            let is_due = cursor.next == first || matches!(command.action, Action::Download { .. });
            if !is_due && !timeline.has_room_for(seconds) {
                break;
            }
            match command.action {
                Action::Launch(ref launch) => device.launch(launch)?,
                Action::Upload { from, to, bytes } => {
                    device.upload(Lane::Compute, from, to, bytes)?;
                    ring.bytes_streamed += bytes as u64;
                }
                Action::Download { from, bytes } => {
                    cursor.received = Some((staging.receive(device, from, bytes)?, bytes))
                }
                Action::Multiply(_) => break,
                Action::SendMasks { to } => {
                    let masks: &[u8] = bytemuck::cast_slice(&pass.batch.masks);
                    staging.send(device, to, masks.len(), |out| out.copy_from_slice(masks))?;
                }
                Action::SendExperts { to } => {
                    let addresses = expert_addresses(pass, buffers, command.op);
                    staging.send(device, to, addresses.clone().count() * size_of::<u64>(), |out| {
                        out.as_chunks_mut().0.iter_mut().zip(addresses).for_each(|(out, at)| *out = at.to_le_bytes());
                    })?;
                }
            }
            timeline.commands += seconds;
            cursor.next += 1;
        }
        let timed = Timed::Commands { size_class, nominal_seconds: nominal(&ready[first..cursor.next]) };
        timer.map_or(Ok(()), |timer| pacer.stop(device, timer, timed))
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
            let (tile_bytes, record_bytes) = (Form::F32.tile_bytes(job.columns), Form::F32.tile_bytes(BLOCK));
            let input = cursor.received(device)?;
            multiplier.start(&matrices, job.rows, |row, block| {
                let record = &input[row / TILE * tile_bytes + block * record_bytes..];
                bytemuck::pod_read_unaligned(&record.as_chunks::<{ BLOCK * size_of::<f32>() }>().0[row % TILE])
            })?;
        }
        let Some(totals) = multiplier.advance(&matrices, deadline) else { return Ok(false) };
        self.cpu_products += matrices.iter().flatten().count() as u64;
        staging.send(device, job.totals, totals.len(), |out| out.copy_from_slice(totals))?;
        (cursor.next, cursor.is_multiplying) = (cursor.next + 1, false);
        Ok(true)
    }
}
