//! A back end for any GPU, over a [`Driver`] and its [`Kernels`]. Nothing here names a driver's types.
//!
//! ```text
//! a pass ─ tables, ops ─► commands ─ run, slices, ring ─► device ─► cuda or vulkan
//! ```
//! See `docs/contributing/gpu.md`.

pub(super) mod args;
mod buffers;
mod commands;
mod device;
#[allow(unsafe_code)]
pub(super) mod driver;
mod host_layers;
pub(super) mod kernels;
#[cfg(feature = "internals")]
mod measure;
mod ops;
mod pacing;
mod race;
mod ring;
mod run;
mod scratch;
mod slices;
mod staging;
mod tables;
mod timing_model;
mod trial;

#[cfg(feature = "internals")]
pub use self::args::Tile;
use self::args::{NO_TOKEN, Picked, Route, Top};
use self::buffers::{Buffer, Buffers, Location};
use self::commands::Command;
use self::device::Device;
use self::driver::{Driver, Event, Lane, Properties};
use self::host_layers::HostLayerPolicy;
pub use self::host_layers::HostLayers;
use self::kernels::{Choices, Kernels, Launch};
#[cfg(feature = "internals")]
pub use self::measure::KernelTime;
use self::ops::CommandEncoder;
pub(super) use self::ops::dense_matrices;
pub use self::race::speed_ratio;
use self::ring::Ring;
use self::run::Cursor;
pub(super) use self::scratch::most_sliced_strips;
use self::scratch::{Area, Extent, Needs, Scratch, padded};
use self::staging::Staging;
use self::tables::Tables;
use super::cpu::{InstructionSet, Multiplier};
use super::{
    Address, Backend, BufferId, DeviceInfo, Likeness, Limit, Pass, PassShape, Pick, Progress, Transfers, Tuning, Usage,
    Variant,
};
use crate::Result;
use crate::clock::SharedClock;
use crate::error::{ensure, error};
use crate::model::{CacheLayout, Op, Program};
use crate::pool::SharedPool;
use crate::sample::log_of_sum;

const BEST_PASS_ROWS: usize = 512;

pub struct Settings {
    /// Which of the driver's GPUs; by default CUDA's first, and the likeliest to be fast of Vulkan's.
    pub index: Option<usize>,
    /// A `CUcontext` that the host keeps alive for as long as the back end, or 0 for the GPU's primary context.
    pub cuda_context: usize,
    pub host_layers: HostLayers,
    /// For products on the CPU.
    pub instruction_set: InstructionSet,
    pub pool: SharedPool,
    pub clock: SharedClock,
}

#[cfg(feature = "internals")]
impl Settings {
    pub fn with_threads(threads: usize) -> Result<Self> {
        Ok(Self {
            index: None,
            cuda_context: 0,
            host_layers: HostLayers::Measured,
            instruction_set: InstructionSet::available()[0],
            pool: SharedPool::new(threads)?,
            clock: std::sync::Arc::new(crate::clock::SystemClock),
        })
    }
}

/// The results that the last finished pass has left in a scratch area.
#[derive(Clone, Copy, Default)]
struct ReadableRows {
    rows: usize,
    /// Floats from one row to the next.
    stride: usize,
}

pub struct Gpu {
    info: DeviceInfo,
    device: Device,
    kernels: Box<dyn Kernels>,
    buffers: Buffers,
    scratch: Scratch,
    staging: Staging,
    tables: Tables,
    commands: Vec<Command>,
    /// The kernels that are being enqueued together.
    group: Vec<Launch>,
    /// `None` between passes.
    cursor: Option<Cursor>,
    ring: Ring,
    host_layer_policy: HostLayerPolicy,
    multiplier: Multiplier,
    cpu_products: u64,
    picks: Vec<Pick>,
    logits: ReadableRows,
    pooled_sums: ReadableRows,
    choices: Choices,
    measuring_events: Vec<Event>,
}

impl Gpu {
    pub(super) fn new(
        driver: Box<dyn Driver>,
        kernels: Box<dyn Kernels>,
        properties: Properties,
        settings: Settings,
    ) -> Result<Self> {
        let Properties { name, arithmetic, .. } = properties.clone();
        let mut device = Device::new(driver, properties, settings.clock)?;
        let (staging, ring) = {
            let _current = device.make_current()?;
            (Staging::new(&mut device)?, Ring::new(&mut device)?)
        };
        let host_layer_policy = HostLayerPolicy::new(settings.host_layers, device.properties.likeness);
        Ok(Self {
            info: DeviceInfo { name, arithmetic, best_pass_rows: BEST_PASS_ROWS },
            device,
            kernels,
            staging,
            ring,
            buffers: Buffers::default(),
            scratch: Scratch::default(),
            tables: Tables::default(),
            commands: Vec::new(),
            group: Vec::new(),
            cursor: None,
            host_layer_policy,
            multiplier: Multiplier::new(settings.instruction_set, settings.pool),
            cpu_products: 0,
            picks: Vec::new(),
            logits: ReadableRows::default(),
            pooled_sums: ReadableRows::default(),
            choices: Choices::default(),
            measuring_events: Vec::new(),
        })
    }

    fn forget_pass(&mut self) {
        self.cursor = None;
        self.commands.clear();
        self.logits = ReadableRows::default();
        self.pooled_sums = ReadableRows::default();
    }

    fn collect_picks(&mut self, cursor: &Cursor, Pass { program, batch, .. }: Pass) -> Result<()> {
        self.picks.clear();
        if program.ops.last() == Some(&Op::Sample) && !batch.outputs.is_empty() {
            let (picks, tops) = cursor.received(&self.device)?.split_at(batch.outputs.len() * size_of::<Picked>());
            let picks = picks.chunks_exact(size_of::<Picked>()).map(bytemuck::pod_read_unaligned::<Picked>);
            let row_bytes = tops.len() / batch.outputs.len();
            for (index, (picked, output)) in picks.zip(&batch.outputs).enumerate() {
                let token = (picked.token != NO_TOKEN).then_some(picked.token);
                let log_sum = log_of_sum(picked.sum);
                let mut pick = Pick { token, logprob: picked.below_max - log_sum, ..Pick::default() };
                let found =
                    tops[index * row_bytes..].chunks_exact(size_of::<Top>()).map(bytemuck::pod_read_unaligned::<Top>);
                for (top, found) in pick.top[..output.top_tokens].iter_mut().zip(found).filter(|_| token.is_some()) {
                    top.token = found.token;
                    top.logprob = found.below_max - log_sum;
                }
                self.picks.push(pick);
            }
        }
        self.logits = ReadableRows { rows: batch.outputs.len(), stride: padded(program.vocabulary) };
        self.pooled_sums = ReadableRows { rows: batch.pooled_ranges.len(), stride: program.width };
        Ok(())
    }

    /// Reads from the start of a row of an area.
    fn read_row(&mut self, area: Area, readable: ReadableRows, row: usize, out: &mut [f32]) -> Result<()> {
        let ReadableRows { rows, stride } = readable;
        ensure!(
            row * stride + out.len() <= rows * stride,
            Internal,
            "the last pass left no row {row} of {} values",
            out.len()
        );
        let _current = self.device.make_current()?;
        let from = self.scratch.address(area) + (row * stride * size_of::<f32>()) as u64;
        self.staging.read(&mut self.device, from, bytemuck::cast_slice_mut(out))
    }
}

impl Backend for Gpu {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn likeness(&self) -> Likeness {
        self.device.properties.likeness
    }

    fn available_bytes(&mut self) -> Result<usize> {
        let _current = self.device.make_current()?;
        self.device.driver.free_bytes()
    }

    #[cfg(feature = "internals")]
    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    fn scratch_needed(&self, program: &Program, cache: &CacheLayout, shape: PassShape) -> Result<usize> {
        Ok(Needs::new(&*self.kernels, program, Extent::largest(program, cache, shape)).bytes(&self.device))
    }

    fn reserve_scratch(&mut self, program: &Program, cache: &CacheLayout, shape: PassShape) -> Result<()> {
        let _current = self.device.make_current()?;
        self.device.driver.prepare(&self.kernels.needed_by(program, cache.kv_type, self.choices.tuning))?;
        let needs = Needs::new(&*self.kernels, program, Extent::largest(program, cache, shape));
        self.scratch.reserve(&mut self.device, &mut self.staging, &needs)
    }

    fn release_scratch(&mut self) {
        self.forget_pass();
        // A device that has failed says so again at its next use.
        let _ = self.device.make_current().and_then(|_current| {
            self.device.release_graphs();
            self.scratch.release(&mut self.device)
        });
    }

    fn allocated_size(&self, bytes: usize) -> usize {
        (self.device.properties.allocated_size)(bytes)
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn has_host_tier(&self) -> bool {
        self.device.properties.has_own_memory
    }

    fn allocate_host(&mut self, bytes: usize) -> Result<BufferId> {
        let _current = self.device.make_current()?;
        Ok(self.buffers.insert(Buffer::Host { memory: self.device.allocate_host(bytes)?, bytes }))
    }

    fn allocate(&mut self, bytes: usize) -> Result<BufferId> {
        let _current = self.device.make_current()?;
        Ok(self.buffers.insert(Buffer::Device(self.device.allocate(bytes)?)))
    }

    fn free(&mut self, buffer: BufferId) {
        // A device that has failed says so again at its next use.
        let _ = self.device.make_current().and_then(|_current| match self.buffers.remove(buffer) {
            Some(Buffer::Device(region)) => self.device.free(region),
            Some(Buffer::Host { memory, .. }) => self.device.free_host(memory),
            None => Ok(()),
        });
    }

    fn write(&mut self, to: Address, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        let _current = self.device.make_current()?;
        match self.buffers.locate(to, bytes)? {
            _ if bytes == 0 => Ok(()),
            Location::Device(to) => self.staging.send(&mut self.device, to, bytes, fill),
            Location::Host(to) => self.device.host_bytes_mut(to, bytes).map(fill),
        }
    }

    fn read(&mut self, from: Address, out: &mut [u8]) -> Result<()> {
        let _current = self.device.make_current()?;
        match self.buffers.locate(from, out.len())? {
            _ if out.is_empty() => Ok(()),
            Location::Device(from) => self.staging.read(&mut self.device, from, out),
            Location::Host(from) => {
                self.device.wait_for_writes(from.memory)?;
                self.device.host_bytes(from, out.len()).map(|bytes| out.copy_from_slice(bytes))
            }
        }
    }

    fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        let _current = self.device.make_current()?;
        match (self.buffers.locate(from, bytes)?, self.buffers.locate(to, bytes)?) {
            _ if bytes == 0 => Ok(()),
            (Location::Device(from), Location::Device(to)) => self.device.copy_within(from, to, bytes),
            (Location::Device(from), Location::Host(to)) => self.device.download(from, to, bytes),
            (Location::Host(from), Location::Device(to)) => self.device.upload(Lane::Compute, from, to, bytes),
            (Location::Host(from), Location::Host(to)) => self.device.copy_on_host(from, to, bytes),
        }
    }

    fn begin(&mut self, pass: Pass) -> Result<()> {
        let _current = self.device.make_current()?;
        self.forget_pass();
        let Self { device, kernels, buffers, scratch, staging, tables, commands, .. } = self;
        self.ring.begin_pass();
        tables.build(pass, buffers, device.properties.multiprocessors)?;
        scratch.reserve(device, staging, &Needs::new(&**kernels, pass.program, Extent::of(pass, tables)))?;
        let uses_cpu = self.host_layer_policy.begin(pass);
        let multiprocessors = device.properties.multiprocessors;
        CommandEncoder {
            kernels: &**kernels,
            buffers,
            scratch,
            tables,
            pass,
            multiprocessors,
            choices: self.choices,
            uses_cpu,
            commands,
            state: Default::default(),
        }
        .encode()?;
        staging.send(device, scratch.address(Area::Tables), tables.bytes.len(), |out| {
            out.copy_from_slice(&tables.bytes)
        })?;
        self.cursor = Some(Cursor::new(uses_cpu));
        Ok(())
    }

    fn advance(&mut self, pass: Pass, limit: Limit) -> Result<Progress> {
        let _current = self.device.make_current()?;
        // An error ends the pass.
        let mut cursor = self.cursor.take().ok_or_else(|| error!(Internal, "no pass has begun"))?;
        let start = self.device.now();
        let progress = self.run(&mut cursor, pass, limit)?;
        self.host_layer_policy.add_time(self.device.now() - start);
        if progress == Progress::Finished {
            self.host_layer_policy.finish();
            self.collect_picks(&cursor, pass)?;
        } else {
            self.cursor = Some(cursor);
        }
        Ok(progress)
    }

    fn tune(&mut self, program: &Program, pool: &SharedPool, spare_bytes: usize) -> Result<()> {
        self.run_trial(program, pool, spare_bytes)
    }

    fn tuning(&self) -> Tuning {
        self.choices.tuning
    }

    fn set_tuning(&mut self, tuning: Tuning) {
        self.choices.tuning = tuning;
    }

    fn variants(&self) -> Vec<Variant> {
        Choices::forced(&*self.kernels)
            .into_iter()
            .map(|(name, choices)| Variant { name, is_optional: choices.forced_tuning.is_some() })
            .collect()
    }

    fn force_variant(&mut self, variant: Option<usize>) {
        let (_name, forced) =
            variant.and_then(|index| Choices::forced(&*self.kernels).into_iter().nth(index)).unwrap_or_default();
        self.choices = Choices { tuning: self.choices.tuning, ..forced };
    }

    fn picks(&self) -> &[Pick] {
        &self.picks
    }

    fn read_logits(&mut self, output: usize, out: &mut [f32]) -> Result<()> {
        self.read_row(Area::Logits, self.logits, output, out)
    }

    fn read_pooled_sum(&mut self, range: usize, out: &mut [f32]) -> Result<()> {
        self.read_row(Area::PooledSums, self.pooled_sums, range, out)
    }

    fn read_routes(&mut self, is_routed: &mut [bool]) -> Result<()> {
        let cursor = self.cursor.as_ref().ok_or_else(|| error!(Internal, "no pass waits for experts"))?;
        is_routed.fill(false);
        for route in cursor.received(&self.device)?.chunks_exact(size_of::<Route>()) {
            let Route { expert, .. } = bytemuck::pod_read_unaligned(route);
            let flag =
                is_routed.get_mut(expert as usize).ok_or_else(|| error!(Internal, "a row went to expert {expert}"))?;
            *flag = true;
        }
        Ok(())
    }

    fn usage(&self) -> Usage {
        self.device.usage()
    }

    fn transfers(&self) -> Transfers {
        Transfers {
            bytes_streamed: self.ring.bytes_streamed,
            stalled: self.device.meter().stalled,
            staging_reuses: self.staging.reuses,
            staging_allocations: self.staging.allocations,
            cpu_products: self.cpu_products,
        }
    }
}
