//! The [`Driver`] for a Vulkan device.
//!
//! A kernel's arguments are too large for push constants. So each run of dispatches begins by writing all of theirs
//! into a buffer, and a command buffer that has been recorded can be submitted again as it is.

use std::collections::HashMap;
use std::sync::Arc;

use ash::vk;

use super::lanes::{Lanes, Point, barrier};
use super::loader::failed;
use super::logical::Logical;
use super::memory::Memory;
use super::pipelines::{Bindings, Pipelines};
use super::shaders::Shader;
use super::tables;
use crate::Result;
use crate::backend::gpu::driver::{Driver, Event, GraphId, Lane, Transfer};
use crate::backend::gpu::kernels::{Kernel, Launch, MOST_ARGUMENT_BYTES};
use crate::error::ensure;

/// The most that one `vkCmdUpdateBuffer` takes.
const UPDATE_BYTES: usize = 64 << 10;
/// No device asks more of a uniform buffer's offset.
const ARGUMENT_ALIGNMENT: usize = 256;

struct Dispatch {
    pipeline: vk::Pipeline,
    grid: [u32; 3],
    /// Of its arguments in [`Run::arguments`].
    offset: usize,
}

/// Dispatches that have yet to be recorded.
#[derive(Default)]
struct Run {
    dispatches: Vec<Dispatch>,
    arguments: Vec<u8>,
}

impl Run {
    fn is_full(&self) -> bool {
        self.arguments.len() + MOST_ARGUMENT_BYTES.next_multiple_of(ARGUMENT_ALIGNMENT) > UPDATE_BYTES
    }

    fn push(&mut self, pipeline: vk::Pipeline, grid: [u32; 3], arguments: &[u8]) {
        self.dispatches.push(Dispatch { pipeline, grid, offset: self.arguments.len() });
        self.arguments.extend_from_slice(arguments);
        self.arguments.resize(self.arguments.len().next_multiple_of(ARGUMENT_ALIGNMENT), 0);
    }
}

/// A timestamp, and the point by which it has been written.
struct Stamp {
    pool: vk::QueryPool,
    point: Point,
}

struct Graph {
    commands: vk::CommandBuffer,
    /// A buffer cannot be submitted again before this.
    last_use: Point,
}

pub struct Context {
    lanes: Lanes,
    logical: Arc<Logical>,
    memory: Memory,
    pipelines: Pipelines,
    bindings: Bindings,
    run: Run,
    /// By [`Event`].
    stamps: Vec<Stamp>,
    /// By [`GraphId`].
    graphs: HashMap<usize, Graph>,
    graphs_built: usize,
}

impl Context {
    pub fn new(logical: Arc<Logical>) -> Result<Self> {
        let entries = tables::all_entries();
        let table_bytes: &[u8] = bytemuck::cast_slice(&entries);
        let mut memory = Memory::new(logical.clone());
        let mut buffer =
            |bytes| memory.allocate(bytes).and_then(|address| Ok(memory.on_device(address, bytes)?.buffer));
        let arguments = buffer(UPDATE_BYTES)?;
        let tables = buffer(table_bytes.len())?;
        let pipelines = Pipelines::new(logical.clone())?;
        let bindings = pipelines.bind(arguments, tables)?;
        let mut lanes = Lanes::new(logical.clone())?;
        let commands = lanes.open(Lane::Compute)?;
        for (offset, piece) in (0..).step_by(UPDATE_BYTES).zip(table_bytes.chunks(UPDATE_BYTES)) {
            // SAFETY: the command buffer is recording, and the piece lies within the tables' buffer.
            unsafe {
                logical.api.cmd_update_buffer(commands, tables, offset, piece);
                barrier(&logical.api, commands, false);
            }
        }
        Ok(Self {
            lanes,
            logical,
            memory,
            pipelines,
            bindings,
            run: Run::default(),
            stamps: Vec::new(),
            graphs: HashMap::new(),
            graphs_built: 0,
        })
    }

    /// Runs a shader once over `data`, which it changes in place, and waits. Its arguments are the data's address and
    /// `count`.
    pub fn run_over(&mut self, shader: &Shader, blocks: usize, data: &mut [u8], count: usize) -> Result<()> {
        let pipeline = self.pipelines.build(shader)?;
        let address = self.memory.allocate(data.len())?;
        let start = self.memory.allocate_in_ram(data.len())?;
        // SAFETY: both buffers have the data's length. The host touches its own only before the copies and after the
        // wait, and if that is not reached they stay allocated until the lanes have been drained.
        unsafe {
            start.copy_from(data.as_ptr(), data.len());
            self.copy(Lane::Compute, Transfer::Upload { from: start, to: address }, data.len())?;
            self.run.push(pipeline, [blocks as u32, 1, 1], bytemuck::cast_slice(&[address, count as u64]));
            self.copy(Lane::Compute, Transfer::Download { from: address, to: start }, data.len())?;
            self.lanes.wait(self.lanes.next_point(Lane::Compute), 0)?;
            start.copy_to(data.as_mut_ptr(), data.len());
        }
        self.memory.free(address);
        self.memory.free_in_ram(start);
        Ok(())
    }

    fn add_to_run(&mut self, launch: &Launch) -> Result<()> {
        let limits = self.logical.adapter.limits.max_compute_work_group_count;
        let fits = launch.grid.iter().zip(limits).all(|(&blocks, most)| blocks <= most);
        ensure!(
            fits,
            Device,
            "a pass needs {:?} blocks and the device takes {limits:?}; lower chunk_tokens",
            launch.grid
        );
        self.run.push(self.pipelines.of_kernel(launch.kernel)?, launch.grid, launch.arguments());
        Ok(())
    }

    /// Moves the run's dispatches, of which there are some, into a buffer that is recording.
    fn record_run(&mut self, commands: vk::CommandBuffer) {
        let api = &self.logical.api;
        let Bindings { layout, set, arguments } = self.bindings;
        let compute = vk::PipelineBindPoint::COMPUTE;
        // SAFETY: the command buffer is recording, every offset leaves the descriptor's range within the arguments'
        // buffer, and the shaders touch only memory that their arguments name.
        unsafe {
            api.cmd_update_buffer(commands, arguments, 0, &self.run.arguments);
            barrier(api, commands, false);
            for Dispatch { pipeline, grid: [x, y, z], offset } in self.run.dispatches.drain(..) {
                api.cmd_bind_pipeline(commands, compute, pipeline);
                api.cmd_bind_descriptor_sets(commands, compute, layout, 0, &[set], &[offset as u32]);
                api.cmd_dispatch(commands, x, y, z);
                barrier(api, commands, false);
            }
        }
        self.run.arguments.clear();
    }

    /// Records the dispatches that have been launched, before anything else is done on their lane.
    fn end_run(&mut self) -> Result<()> {
        if !self.run.dispatches.is_empty() {
            let commands = self.lanes.open(Lane::Compute)?;
            self.record_run(commands);
        }
        Ok(())
    }

    fn open(&mut self, lane: Lane) -> Result<vk::CommandBuffer> {
        self.end_run()?;
        self.lanes.open(lane)
    }

    fn record_graph(&mut self, launches: &[Launch]) -> Result<Graph> {
        self.end_run()?;
        let commands = self.lanes.begin(Lane::Compute, vk::CommandBufferUsageFlags::empty())?;
        let recorded = launches.iter().enumerate().try_for_each(|(index, launch)| {
            self.add_to_run(launch)?;
            if self.run.is_full() || index + 1 == launches.len() {
                self.record_run(commands);
            }
            Ok(())
        });
        self.lanes.guard(|lanes| recorded.and_then(|()| lanes.end(commands)))?;
        Ok(Graph { commands, last_use: Point { lane: Lane::Compute, value: 0 } })
    }

    fn read_stamp(&self, event: Event) -> Result<u64> {
        let mut ticks = [0u64];
        // SAFETY: the pool has this one query.
        let read = unsafe {
            self.logical.api.get_query_pool_results(
                self.stamps[event.0].pool,
                0,
                &mut ticks,
                vk::QueryResultFlags::TYPE_64,
            )
        };
        read.map(|()| ticks[0]).map_err(failed("vkGetQueryPoolResults"))
    }
}

impl Driver for Context {
    fn prepare(&mut self, kernels: &[Kernel]) -> Result<()> {
        kernels.iter().try_for_each(|&kernel| self.pipelines.of_kernel(kernel).map(drop))
    }

    #[cfg(feature = "internals")]
    fn name_of(&self, kernel: Kernel) -> String {
        super::shaders::name_of(kernel)
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.memory.free_bytes())
    }

    fn allocate(&mut self, bytes: usize) -> Result<u64> {
        self.memory.allocate(bytes)
    }

    fn free(&mut self, address: u64) -> Result<()> {
        self.memory.free(address);
        Ok(())
    }

    fn allocate_host(&mut self, bytes: usize) -> Result<*mut u8> {
        self.memory.allocate_in_ram(bytes)
    }

    unsafe fn free_host(&mut self, start: *mut u8) {
        self.memory.free_in_ram(start);
    }

    unsafe fn copy(&mut self, lane: Lane, transfer: Transfer, bytes: usize) -> Result<()> {
        let memory = &self.memory;
        let (from, to) = match transfer {
            Transfer::Upload { from, to } => (memory.in_ram(from, bytes)?, memory.on_device(to, bytes)?),
            Transfer::Download { from, to } => (memory.on_device(from, bytes)?, memory.in_ram(to, bytes)?),
            Transfer::Within { from, to } => (memory.on_device(from, bytes)?, memory.on_device(to, bytes)?),
        };
        if bytes == 0 {
            return Ok(());
        }
        let region = vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: bytes as u64 };
        let commands = self.open(lane)?;
        // SAFETY: the command buffer is recording, and both ranges lie within their buffers.
        unsafe {
            self.logical.api.cmd_copy_buffer(commands, from.buffer, to.buffer, &[region]);
            barrier(&self.logical.api, commands, matches!(transfer, Transfer::Download { .. }));
        }
        Ok(())
    }

    fn launch(&mut self, launch: &Launch) -> Result<()> {
        self.add_to_run(launch)?;
        if self.run.is_full() { self.end_run() } else { Ok(()) }
    }

    fn submit(&mut self, lane: Lane) -> Result<()> {
        self.end_run()?;
        self.lanes.flush(lane)
    }

    fn create_event(&mut self, _is_awaited: bool) -> Result<Event> {
        let description = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(1);
        // SAFETY: the description refers to nothing.
        let pool =
            unsafe { self.logical.api.create_query_pool(&description, None) }.map_err(failed("vkCreateQueryPool"))?;
        self.stamps.push(Stamp { pool, point: Point { lane: Lane::Compute, value: 0 } });
        Ok(Event(self.stamps.len() - 1))
    }

    fn record(&mut self, event: Event, lane: Lane) -> Result<()> {
        let commands = self.open(lane)?;
        let stamp = &mut self.stamps[event.0];
        // SAFETY: the command buffer is recording, and the family has timestamps.
        unsafe {
            self.logical.api.cmd_reset_query_pool(commands, stamp.pool, 0, 1);
            self.logical.api.cmd_write_timestamp2(commands, vk::PipelineStageFlags2::ALL_COMMANDS, stamp.pool, 0);
        }
        stamp.point = self.lanes.next_point(lane);
        Ok(())
    }

    fn hold_until(&mut self, lane: Lane, event: Event) -> Result<()> {
        self.end_run()?;
        self.lanes.hold_until(lane, self.stamps[event.0].point)
    }

    fn wait_until(&mut self, event: Event, polls: usize) -> Result<()> {
        self.lanes.wait(self.stamps[event.0].point, polls)
    }

    fn drain(&mut self, _lane: Lane) {
        self.lanes.drain();
    }

    fn seconds_between(&self, [start, stop]: [Event; 2]) -> Result<f32> {
        let adapter = &self.logical.adapter;
        let counted = u64::MAX >> (64 - adapter.family.timestamp_bits.min(64));
        let ticks = self.read_stamp(stop)?.wrapping_sub(self.read_stamp(start)?) & counted;
        // A clock that was reset meanwhile seems to have run nearly all the way round.
        Ok(if ticks > counted / 2 { 0.0 } else { ticks as f32 * adapter.limits.timestamp_period / 1e9 })
    }

    fn build_graph(&mut self, launches: &[Launch]) -> Result<Option<GraphId>> {
        let graph = self.record_graph(launches)?;
        self.graphs_built += 1;
        self.graphs.insert(self.graphs_built, graph);
        Ok(Some(GraphId(self.graphs_built)))
    }

    fn replay(&mut self, id: GraphId, old: &[Launch], new: &[Launch]) -> Result<bool> {
        let Some(mut graph) = self.graphs.remove(&id.0) else { return Ok(false) };
        if old != new || !self.lanes.is_known_reached(graph.last_use) {
            self.lanes.retire(Lane::Compute, graph.commands);
            graph = self.record_graph(new)?;
        }
        self.end_run()?;
        self.lanes.append(Lane::Compute, graph.commands)?;
        graph.last_use = self.lanes.next_point(Lane::Compute);
        self.graphs.insert(id.0, graph);
        Ok(true)
    }

    fn release_graph(&mut self, id: GraphId) {
        if let Some(graph) = self.graphs.remove(&id.0) {
            self.lanes.retire(Lane::Compute, graph.commands);
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.lanes.drain();
        for stamp in &self.stamps {
            // SAFETY: nothing is running, and each pool was created here.
            unsafe { self.logical.api.destroy_query_pool(stamp.pool, None) };
        }
    }
}
