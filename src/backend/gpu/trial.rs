//! Chooses among a back end's [`Options`] at load, by timing them on the card.
//!
//! Each in turn races the best so far over a [`TimingModel`], and takes its place only if it runs, gives the same
//! bits and is clearly faster. The trial leaves nothing on the card.

use super::Gpu;
use super::args::TILE;
use super::device::Device;
use super::driver::Lane;
use super::kernels::{Launch, Options};
use super::scratch::{Area, padded};
use super::timing_model::TimingModel;
use crate::backend::{Backend, Pass, Tuning};
use crate::model::Program;
use crate::pool::SharedPool;
use crate::{ErrorKind, Result};

/// Cards have up to 1 MB of L2 cache for each multiprocessor.
const BYTES_A_MULTIPROCESSOR: usize = 2 << 20;
/// The fastest round counts. A candidate's first has no graph yet, and its second builds one.
const ROUNDS: usize = 5;
/// A smaller gain may be noise.
const LEAST_GAIN: f32 = 1.02;

/// A pass, encoded with one choice of kernels.
struct Candidate {
    tuning: Tuning,
    launches: Vec<Launch>,
}

impl Candidate {
    /// As a graph where it can, since decoding runs as one.
    fn enqueue(&self, device: &mut Device) -> Result<()> {
        // Graphs are told apart by a place in a pass, which here only has to differ between candidates.
        device.launch_recurring(self.tuning.0, &self.launches)
    }
}

impl Gpu {
    /// Keeps the default kernels if the trial has no room in `spare_bytes`.
    pub(super) fn run_trial(&mut self, model: &Program, pool: &SharedPool, spare_bytes: usize) -> Result<()> {
        let Some(options) = self.kernels.options().filter(|options| !options.changes.is_empty()) else { return Ok(()) };
        // Options that are timed on so few rows are for decoding.
        if model.is_encoder() && options.rows < TILE {
            return Ok(());
        }
        let wanted_bytes = self.device.properties.multiprocessors * BYTES_A_MULTIPROCESSOR;
        let Some(timing_model) = TimingModel::largest(self, model, options.rows, wanted_bytes, spare_bytes)? else {
            return Ok(());
        };
        let batch = TimingModel::batch(options.rows);
        let fastest = timing_model.load(self, pool).and_then(|tensors| {
            let fastest = self.find_fastest(options, timing_model.pass(&tensors, &batch));
            TimingModel::unload(self, &tensors);
            fastest
        });
        self.choices.forced_tuning = None;
        match fastest {
            Ok(tuning) => self.choices.tuning = tuning,
            Err(error) if error.kind == ErrorKind::OutOfMemory => {}
            Err(error) => return Err(error.within("timing the kernels")),
        }
        Ok(())
    }

    fn find_fastest(&mut self, options: Options, pass: Pass) -> Result<Tuning> {
        let _current = self.device.make_current()?;
        let mut best = self.encode_with(Tuning::default(), pass)?;
        best.enqueue(&mut self.device)?;
        let expected = self.read_residual(pass)?;
        for change in options.changes {
            let challenger = self.encode_with(change(best.tuning), pass)?;
            // A card that this has ruined says so again at its next use.
            if challenger.launches != best.launches
                && self.is_faster(&challenger, &best).unwrap_or(false)
                && self.read_residual(pass)? == expected
            {
                best = challenger;
            }
        }
        Ok(best.tuning)
    }

    fn encode_with(&mut self, tuning: Tuning, pass: Pass) -> Result<Candidate> {
        self.choices.forced_tuning = Some(tuning);
        self.begin(pass)?;
        let launches = self.commands.iter().filter_map(|command| command.launch().copied()).collect();
        Ok(Candidate { tuning, launches })
    }

    /// They take turns, so that a card whose clock is still rising favours neither. The challenger runs last.
    fn is_faster(&mut self, challenger: &Candidate, best: &Candidate) -> Result<bool> {
        let turns = [best, challenger].repeat(ROUNDS);
        let seconds = self.time_each(&turns, 1, |device, candidate| candidate.enqueue(device))?;
        let fastest = |turn: usize| seconds[turn..].iter().step_by(2).copied().fold(f32::INFINITY, f32::min);
        Ok(fastest(1) * LEAST_GAIN < fastest(0))
    }

    /// The card's seconds for the work that `enqueue` makes of each item.
    pub(super) fn time_each<T>(
        &mut self,
        items: &[T],
        items_a_submission: usize,
        enqueue: impl Fn(&mut Device, &T) -> Result<()>,
    ) -> Result<Vec<f32>> {
        let device = &mut self.device;
        let events = &mut self.measuring_events;
        let _current = device.make_current()?;
        while events.len() <= items.len() {
            events.push(device.create_event()?);
        }
        device.record(events[0], Lane::Compute)?;
        for (count, item) in (1..).zip(items) {
            enqueue(device, item)?;
            device.record(events[count], Lane::Compute)?;
            if count % items_a_submission == 0 {
                device.driver.submit(Lane::Compute)?;
            }
        }
        device.wait(Lane::Compute)?;
        events.windows(2).take(items.len()).map(|pair| device.driver.seconds_between([pair[0], pair[1]])).collect()
    }

    fn read_residual(&mut self, pass: Pass) -> Result<Vec<u8>> {
        let mut bytes = vec![0; pass.batch.inputs.len() * padded(pass.program.width) * size_of::<f32>()];
        self.staging.read(&mut self.device, self.scratch.address(Area::Residual), &mut bytes)?;
        Ok(bytes)
    }
}
