//! The CUDA back end: the kernels of `kernels/`, run through the display driver alone. See `docs/cuda.md`.

mod buffers;
mod commands;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod driver;
mod kernels;
mod measure;
mod ops;
mod ring;
mod route;
mod run;
mod scratch;
mod staging;
mod tables;
mod trial;
mod variants;

use std::sync::Arc;

use self::buffers::{Buffer, Buffers, Location};
use self::commands::Command;
use self::device::{Device, Event, Lane};
pub use self::kernels::Tile;
use self::kernels::{Kernels, NO_TOKEN, Picked, Route, Top};
pub use self::measure::KernelTime;
use self::ops::Encoder;
use self::ring::Ring;
pub use self::route::HostLayers;
use self::route::Router;
use self::run::Cursor;
use self::scratch::{Area, Extent, Needs, Scratch, padded};
use self::staging::Staging;
use self::tables::Tables;
use self::variants::Choices;
pub use self::variants::{Loads, Variants};
use super::cpu::{InstructionSet, Multiplier};
use super::gpu::pacing;
use super::{
    Address, Backend, BufferId, DeviceInfo, Limit, Pass, PassShape, Pick, Progress, Transfers, Tuning, Usage, Variant,
};
use crate::Result;
use crate::clock::{SharedClock, SystemClock};
use crate::error::{ensure, error};
use crate::model::{CacheLayout, Op, Program};
use crate::pool::SharedPool;

/// Raise it when a change to the kernels changes any result's bits.
const ARITHMETIC_VERSION: u32 = 2;
const BEST_PASS_ROWS: usize = 512;

pub struct Settings {
    /// A `CUcontext` that the host keeps alive for as long as the back end, or 0 for the first GPU's primary context.
    pub context: usize,
    pub host_layers: HostLayers,
    /// For products on the CPU.
    pub instruction_set: InstructionSet,
    pub pool: SharedPool,
    pub clock: SharedClock,
}

impl Settings {
    pub fn with_threads(threads: usize) -> Result<Self> {
        let (instruction_set, pool) = (InstructionSet::available()[0], SharedPool::new(threads)?);
        Ok(Self { context: 0, host_layers: HostLayers::Measured, instruction_set, pool, clock: Arc::new(SystemClock) })
    }
}

pub struct Cuda {
    info: DeviceInfo,
    device: Device,
    kernels: Kernels,
    buffers: Buffers,
    scratch: Scratch,
    staging: Staging,
    tables: Tables,
    commands: Vec<Command>,
    /// `None` between passes.
    cursor: Option<Cursor>,
    ring: Ring,
    router: Router,
    multiplier: Multiplier,
    cpu_products: u64,
    picks: Vec<Pick>,
    /// The rows and the stride of the logits that can be read.
    logits: (usize, usize),
    /// The same for the pools' sums.
    pools: (usize, usize),
    choices: Choices,
    measuring_events: Vec<Event>,
}

impl Cuda {
    /// Opens the first GPU that the driver lists. The error says why CUDA cannot be used.
    pub fn new() -> Result<Self> {
        Self::with(Settings::with_threads(1)?)
    }

    pub fn with(settings: Settings) -> Result<Self> {
        // The driver starts threads of its own, which inherit this.
        let _signals = crate::system::BlockedSignals::on_this_thread();
        let mut device = Device::open(settings.context, settings.clock)?;
        let (kernels, staging, ring) = device.make_current().and_then(|_current| {
            Ok((Kernels::load(&mut device)?, Staging::new(&mut device)?, Ring::new(&mut device)?))
        })?;
        let name = device.properties.name.clone();
        let arithmetic = format!("cuda {ARITHMETIC_VERSION} {name} {:?}", device.properties.capability);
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
            cursor: None,
            router: Router::new(settings.host_layers),
            multiplier: Multiplier::new(settings.instruction_set, settings.pool),
            cpu_products: 0,
            picks: Vec::new(),
            logits: (0, 0),
            pools: (0, 0),
            choices: Choices::default(),
            measuring_events: Vec::new(),
        })
    }

    fn forget_pass(&mut self) {
        self.cursor = None;
        self.commands.clear();
        self.logits = (0, 0);
        self.pools = (0, 0);
    }

    fn collect_picks(&mut self, cursor: &Cursor, Pass { program, batch, .. }: Pass) -> Result<()> {
        self.picks.clear();
        if program.ops.last() == Some(&Op::Sample) && !batch.outputs.is_empty() {
            let (picks, tops) = cursor.received(&self.device)?.split_at(batch.outputs.len() * size_of::<Picked>());
            let picks = picks.chunks_exact(size_of::<Picked>()).map(bytemuck::pod_read_unaligned::<Picked>);
            let row_bytes = tops.len() / batch.outputs.len();
            for (index, (picked, output)) in picks.zip(&batch.outputs).enumerate() {
                let (token, log_sum) = ((picked.token != NO_TOKEN).then_some(picked.token), libm::logf(picked.sum));
                let mut pick = Pick { token, logprob: picked.below_max - log_sum, ..Pick::default() };
                let found =
                    tops[index * row_bytes..].chunks_exact(size_of::<Top>()).map(bytemuck::pod_read_unaligned::<Top>);
                for (top, found) in pick.top[..output.top_tokens].iter_mut().zip(found).filter(|_| token.is_some()) {
                    (top.token, top.logprob) = (found.token, found.below_max - log_sum);
                }
                self.picks.push(pick);
            }
        }
        self.logits = (batch.outputs.len(), padded(program.vocabulary));
        self.pools = (batch.pools.len(), program.width);
        Ok(())
    }

    /// Reads from the start of a row of an area that has `rows` rows of `stride` floats.
    fn read_row(&mut self, area: Area, (rows, stride): (usize, usize), row: usize, out: &mut [f32]) -> Result<()> {
        ensure!(
            row * stride + out.len() <= rows * stride,
            Internal,
            "the last pass left no row {row} of {} values",
            out.len()
        );
        let _current = self.device.make_current()?;
        let from = self.scratch.address(area) + (row * stride * size_of::<f32>()) as u64;
        self.device.read(from, bytemuck::cast_slice_mut(out))
    }
}

impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn available_bytes(&mut self) -> Result<usize> {
        let _current = self.device.make_current()?;
        self.device.free_bytes()
    }

    fn scratch_bytes(&self) -> usize {
        self.scratch.bytes()
    }

    fn scratch_needed(&self, program: &Program, cache: &CacheLayout, shape: PassShape) -> Result<usize> {
        Ok(Needs::new(program, Extent::largest(program, cache, shape)).bytes())
    }

    fn reserve_scratch(&mut self, program: &Program, cache: &CacheLayout, shape: PassShape) -> Result<()> {
        let _current = self.device.make_current()?;
        self.scratch.reserve(
            &mut self.device,
            &mut self.staging,
            &Needs::new(program, Extent::largest(program, cache, shape)),
        )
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
        device::allocated_size(bytes)
    }

    fn has_host_tier(&self) -> bool {
        true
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
            Location::Device(from) => self.device.read(from, out),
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
        scratch.reserve(device, staging, &Needs::new(pass.program, Extent::of(pass, tables)))?;
        let uses_cpu = self.router.begin(pass);
        let multiprocessors = device.properties.multiprocessors;
        Encoder {
            kernels,
            buffers,
            scratch,
            tables,
            pass,
            multiprocessors,
            choices: self.choices,
            can_start_early: device.properties.can_start_early(),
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
        self.router.add_time(self.device.now() - start);
        if progress == Progress::Finished {
            self.router.finish();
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
        Tuning(Variants::all().position(|variants| variants == self.choices.variants).unwrap_or(0))
    }

    fn set_tuning(&mut self, tuning: Tuning) {
        self.choices.variants = Variants::all().nth(tuning.0).unwrap_or_default();
    }

    fn variants(&self) -> Vec<Variant> {
        Choices::forced()
            .map(|(name, choices)| Variant { name, is_optional: choices.forced_variants.is_some() })
            .collect()
    }

    fn force_variant(&mut self, variant: Option<usize>) {
        let forced = variant.and_then(|index| Choices::forced().nth(index)).unwrap_or_default().1;
        self.choices = Choices { variants: self.choices.variants, ..forced };
    }

    fn picks(&self) -> &[Pick] {
        &self.picks
    }

    fn read_logits(&mut self, output: usize, out: &mut [f32]) -> Result<()> {
        self.read_row(Area::Logits, self.logits, output, out)
    }

    fn read_pool(&mut self, pool: usize, out: &mut [f32]) -> Result<()> {
        self.read_row(Area::Pools, self.pools, pool, out)
    }

    fn read_routes(&mut self, is_routed: &mut [bool]) -> Result<()> {
        let cursor = self.cursor.as_ref().ok_or_else(|| error!(Internal, "no pass waits for experts"))?;
        is_routed.fill(false);
        for route in cursor.received(&self.device)?.chunks_exact(size_of::<Route>()) {
            let Route { expert, .. } = bytemuck::pod_read_unaligned(route);
            *is_routed.get_mut(expert as usize).ok_or_else(|| error!(Internal, "a row went to expert {expert}"))? =
                true;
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
