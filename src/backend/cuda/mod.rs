//! The CUDA back end: the kernels of `kernels/`, run through the display driver alone. See `docs/cuda.md`.

mod buffers;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod driver;
mod kernels;
mod ops;
mod pacing;
mod scratch;
mod tables;

use std::time::Instant;

use self::buffers::Buffers;
use self::device::Device;
use self::kernels::{FATBIN, Kernels, NO_TOKEN, Picked};
use self::ops::{Cursor, Encoder};
use self::pacing::{Pacer, Slice};
use self::scratch::{Area, Scratch, padded};
use self::tables::Tables;
use super::{Address, Backend, BufferId, DeviceInfo, Pass, Pick, Progress};
use crate::Result;
use crate::error::{ensure, error};
use crate::model::Op;

/// Raise it when a change to the kernels changes any result's bits.
const ARITHMETIC_VERSION: u32 = 1;
const BEST_PASS_ROWS: usize = 512;

pub struct Cuda {
    info: DeviceInfo,
    device: Device,
    kernels: Kernels,
    buffers: Buffers,
    scratch: Scratch,
    tables: Tables,
    /// `None` between passes.
    cursor: Option<Cursor>,
    /// The slice that may still be running. There is never more than one, which keeps the queue short.
    running: Option<Slice>,
    pacer: Pacer,
    picks: Vec<Pick>,
    /// The rows and the vocabulary of the logits that can be read.
    logits: (usize, usize),
}

impl Cuda {
    /// Opens the first GPU that the driver lists. The error says why CUDA cannot be used.
    pub fn new() -> Result<Self> {
        let device = Device::open(FATBIN)?;
        let kernels = device.make_current().and_then(|_current| Kernels::find(&device))?;
        let name = device.properties.name.clone();
        let arithmetic = format!("cuda {ARITHMETIC_VERSION} {name} {:?}", device.properties.capability);
        Ok(Self {
            info: DeviceInfo { name, arithmetic, best_pass_rows: BEST_PASS_ROWS },
            device,
            kernels,
            buffers: Buffers::default(),
            scratch: Scratch::default(),
            tables: Tables::default(),
            cursor: None,
            running: None,
            pacer: Pacer::default(),
            picks: Vec::new(),
            logits: (0, 0),
        })
    }

    fn enqueue(&mut self, op: &Op, cursor: &mut Cursor, pass: Pass) -> Result<()> {
        let Self { device, kernels, buffers, scratch, tables, .. } = self;
        Encoder { device, kernels, buffers, scratch, tables, cursor, pass }.enqueue(op)
    }

    fn run_to_end(&mut self, cursor: &mut Cursor, pass: Pass) -> Result<Progress> {
        while let Some(op) = cursor.peek(pass) {
            self.enqueue(op, cursor, pass)?;
        }
        self.device.wait()?;
        self.running = None;
        Ok(Progress::Finished)
    }

    /// Once the last slice has ended, enqueues the ops that should end by the deadline, and at least one.
    fn run_slice(&mut self, cursor: &mut Cursor, pass: Pass, deadline: Instant) -> Result<Progress> {
        if let Some(slice) = self.running {
            if !self.device.timed_work_has_ended()? {
                return Ok(Progress::Paused);
            }
            self.pacer.learn(slice, self.device.timed_seconds()?);
            self.running = None;
        }
        if cursor.peek(pass).is_none() {
            return Ok(Progress::Finished);
        }
        let budget_seconds = deadline.saturating_duration_since(Instant::now()).as_secs_f32();
        let (mut slice, first_op) = (Slice::empty(pass), cursor.op);
        self.device.start_timing()?;
        while let Some(op) = cursor.peek(pass) {
            let longer = slice.with(op, cursor.rows, pass, &self.tables);
            let fits = self.pacer.predict_seconds(longer) <= budget_seconds && Instant::now() < deadline;
            if !fits && cursor.op > first_op {
                break;
            }
            self.enqueue(op, cursor, pass)?;
            slice = longer;
        }
        self.device.stop_timing()?;
        self.running = Some(slice);
        // Windows holds launches back in a batch until something asks about them.
        self.device.timed_work_has_ended()?;
        Ok(Progress::Paused)
    }

    fn collect_picks(&mut self, Pass { program, batch, .. }: Pass) -> Result<()> {
        self.picks.clear();
        if program.ops.last() == Some(&Op::Sample) {
            let received = self.device.received()?.chunks_exact(size_of::<Picked>()).take(batch.outputs.len());
            self.picks.extend(received.map(bytemuck::pod_read_unaligned).map(|picked: Picked| Pick {
                token: (picked.token != NO_TOKEN).then_some(picked.token),
                logprob: picked.below_max - libm::logf(picked.sum),
            }));
        }
        self.logits = (batch.outputs.len(), program.vocabulary);
        Ok(())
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

    fn scratch_needed(
        &self,
        program: &crate::model::Program,
        _: &crate::model::CacheLayout,
        _: super::PassShape,
    ) -> Result<usize> {
        program.ops.iter().try_for_each(ops::check_supported).map(|()| 0)
    }

    fn allocate(&mut self, bytes: usize) -> Result<BufferId> {
        let _current = self.device.make_current()?;
        Ok(self.buffers.insert(self.device.allocate(bytes)?))
    }

    fn free(&mut self, buffer: BufferId) {
        if let Some(region) = self.buffers.remove(buffer) {
            // A device that has failed says so again at its next use.
            let _ = self.device.make_current().and_then(|_current| self.device.free(region));
        }
    }

    fn write(&mut self, to: Address, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        let to = self.buffers.resolve(to, bytes)?;
        // Callers may view the bytes as wider values.
        let staging = bytemuck::try_zeroed_vec::<u128>(bytes.div_ceil(size_of::<u128>()));
        let mut staging =
            staging.map_err(|()| error!(OutOfMemory, "there is no RAM to stage {bytes} bytes for the GPU"))?;
        let staging = &mut bytemuck::cast_slice_mut(&mut staging)[..bytes];
        fill(staging);
        let _current = self.device.make_current()?;
        self.device.write(to, staging)
    }

    fn read(&mut self, from: Address, out: &mut [u8]) -> Result<()> {
        let _current = self.device.make_current()?;
        self.device.read(self.buffers.resolve(from, out.len())?, out)
    }

    fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        let _current = self.device.make_current()?;
        self.device.enqueue_copy(self.buffers.resolve(from, bytes)?, self.buffers.resolve(to, bytes)?, bytes)
    }

    fn begin(&mut self, pass: Pass) -> Result<()> {
        let is_plain = !pass.batch.has_adapters() && pass.batch.pools.is_empty();
        ensure!(is_plain, Unsupported, "adapters and embeddings do not run on CUDA; choose the CPU");
        let _current = self.device.make_current()?;
        (self.cursor, self.logits) = (None, (0, 0));
        pass.program.ops.iter().try_for_each(ops::check_supported)?;
        self.tables.build(pass, &self.buffers, &self.picks)?;
        self.scratch.reserve(&mut self.device, pass, &self.tables)?;
        self.device.send(self.scratch.address(Area::Tables), &self.tables.bytes)?;
        self.cursor = Some(Cursor::start(pass));
        Ok(())
    }

    fn advance(&mut self, pass: Pass, deadline: Option<Instant>) -> Result<Progress> {
        let _current = self.device.make_current()?;
        // An error ends the pass.
        let mut cursor = self.cursor.take().ok_or_else(|| error!(Internal, "no pass has begun"))?;
        let progress = match deadline {
            None => self.run_to_end(&mut cursor, pass)?,
            Some(deadline) => self.run_slice(&mut cursor, pass, deadline)?,
        };
        match progress {
            Progress::Paused | Progress::Waiting => self.cursor = Some(cursor),
            Progress::Finished => self.collect_picks(pass)?,
        }
        Ok(progress)
    }

    fn picks(&self) -> &[Pick] {
        &self.picks
    }

    fn read_logits(&mut self, output: usize, out: &mut [f32]) -> Result<()> {
        let (outputs, vocabulary) = self.logits;
        let exists = output < outputs && out.len() <= vocabulary;
        ensure!(exists, Internal, "the last pass has no output {output} with {} logits", out.len());
        let from = self.scratch.address(Area::Logits) + (output * padded(vocabulary) * size_of::<f32>()) as u64;
        let _current = self.device.make_current()?;
        self.device.read(from, bytemuck::cast_slice_mut(out))
    }
}
