//! Holds a device to the CPU before a model runs on it, so that a faulty driver or card is refused and not believed.
//!
//! ```text
//! the model's program ─ miniature ─► probes ─ bench ─► logits on the device and on the CPU ─► compared here
//! ```
//! A *probe* is a small program with random weights: one distinct block of the model, or products of one weight type.
//! The model's own weights play no part, so a damaged model is never blamed on the device.

mod bench;
mod miniature;
mod picks;
mod random;
mod texts;

use std::ops::Range;

use self::bench::{Bench, Feed, Row, Sequence};
use self::miniature::Probe;
pub use self::random::{random_matrix, random_values};
use super::{Backend, Likeness};
use crate::Result;
use crate::error::{ensure, error};
use crate::model::{KvType, Op, Program};
use crate::pool::SharedPool;

/// The rows of the largest pass: enough for every small pass below, and no more than fill the widest tile.
const FEWEST_ROWS: usize = 16;
const MOST_ROWS: usize = 64;
/// Those of them that belong to [`Sequence::Adapted`].
const ADAPTED_ROWS: usize = 3;
const SMALL_BATCH_ROWS: usize = 5;

/// Allowed errors, as shares of a row's root mean square. Inputs rounded to 16 bits add up to 0.2% in each product.
const FLOAT_TOLERANCE: f32 = 0.02;
/// Where inexact values are then rounded to 8 bits, some round the other way, which adds up to 1% each time.
/// A wrong key, weight or scale moves a row by tens of percent.
const INT8_TOLERANCE: f32 = 0.06;

/// What an engine is going to ask of the device.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub program: &'a Program,
    pub kv_type: KvType,
    /// The most rows in a pass.
    pub rows: usize,
}

/// Fails with [`crate::ErrorKind::Device`], and says what differed, unless `device` computes what `cpu` does.
///
/// `device` is opened for the test alone and is dropped with it, so that no memory, graph, count or timing of the test
/// stays with the engine. It takes less memory than the model's smallest budget.
pub fn check(mut device: Box<dyn Backend>, cpu: &mut dyn Backend, pool: &SharedPool, workload: Workload) -> Result<()> {
    let subject = format!("the self-test of {}", device.info().name);
    let mut pair = Pair { device: &mut *device, cpu, pool };
    pair.check_all(workload).map_err(|error| error.within(subject))
}

struct Pair<'a> {
    device: &'a mut dyn Backend,
    cpu: &'a mut dyn Backend,
    pool: &'a SharedPool,
}

impl Pair<'_> {
    fn check_all(&mut self, workload: Workload) -> Result<()> {
        if workload.program.is_encoder() {
            return texts::check(self, workload);
        }
        for probe in miniature::probes(workload.program) {
            self.check_probe(&probe, workload).map_err(|error| error.within(&probe.name))?;
        }
        picks::check(self, workload.program.vocabulary).map_err(|error| error.within("picking tokens"))
    }

    /// Compares one large pass with the CPU. Every other way to compute its rows must then give the very same bits.
    fn check_probe(&mut self, probe: &Probe, workload: Workload) -> Result<()> {
        let rows = workload.rows.clamp(FEWEST_ROWS, MOST_ROWS);
        let plain = |rows: Range<usize>| Feed::new(Sequence::Plain, rows);
        let adapted = |rows: Range<usize>| Feed::new(Sequence::Adapted, rows);
        let both = |rows: usize| [plain(0..rows - ADAPTED_ROWS), adapted(0..ADAPTED_ROWS)];
        let large = both(rows);

        let weights = probe.random_weights();
        let expected = Bench::new(self.cpu, self.pool, probe, &weights, workload.kv_type, rows)?.run(&large)?;
        let mut bench = Bench::new(self.device, self.pool, probe, &weights, workload.kv_type, rows)?;
        let own = bench.run(&large)?;
        match tolerance(bench.backend.likeness(), &probe.program, workload.kv_type) {
            None => require_same_bits(&own, &expected, "the CPU")?,
            Some(tolerance) => require_close(&own, &expected, tolerance)?,
        }

        let require_own_bits = |rows: Result<Vec<Row>>, how: &str| {
            rows.and_then(|rows| require_same_bits(&rows, &own, "a larger pass")).map_err(|error| error.within(how))
        };
        // The second of these builds a graph, and the third changes it.
        for row in 0..3 {
            require_own_bits(bench.run(&[plain(row..row + 1)]), "decoding")?;
        }
        require_own_bits(bench.run(&[adapted(0..2), plain(3..4)]), "in a small batch")?;
        require_own_bits(bench.run(&[Feed { outputs: 1, ..plain(4..FEWEST_ROWS - ADAPTED_ROWS) }]), "in a short turn")?;

        // Every row of a tile is tried once for each weight type. Some variants apply only to a few rows in a graph.
        let (mut feeds, passes) = if probe.is_of_one_type { (large, 1) } else { (both(SMALL_BATCH_ROWS), 2) };
        // An optional variant is tested as part of the device's tuning, if it has been chosen.
        for (index, variant) in bench.backend.variants().iter().enumerate().filter(|(_, variant)| !variant.is_optional)
        {
            bench.backend.force_variant(Some(index));
            for _ in 0..passes {
                // Moving the rows keeps a kernel that writes nothing from passing with the last pass's results.
                feeds.reverse();
                require_own_bits(bench.run(&feeds), &variant.name)?;
            }
        }
        bench.backend.force_variant(None);

        if probe.is_of_one_type && bench.backend.has_host_tier() {
            bench.move_block_to_ram()?;
            // A back end that has two ways to use such a layer tries each once before it chooses.
            for row in 0..2 {
                require_own_bits(bench.run(&[plain(row..row + 1)]), "with the layer in RAM")?;
            }
        }
        Ok(())
    }
}

/// `None` where `docs/contributing/arithmetic.md` promises the CPU's bits.
fn tolerance(likeness: Likeness, program: &Program, kv_type: KvType) -> Option<f32> {
    let attends = program.ops.iter().any(|op| matches!(op, Op::Attend { .. }));
    let kinds = || program.ops.iter().flat_map(miniature::multiplied).map(|matrix| matrix.kind);
    let is_exact = match likeness {
        Likeness::Whole => true,
        Likeness::Quantized => !attends && kinds().all(|kind| kind.is_quantized()),
        Likeness::Close => false,
    };
    if is_exact {
        return None;
    }
    let rounds_to_int8 = kinds().any(|kind| kind.is_quantized()) || (attends && kv_type == KvType::Q8);
    Some(if rounds_to_int8 { INT8_TOLERANCE } else { FLOAT_TOLERANCE })
}

fn counterpart<'a>(row: &Row, expected: &'a [Row]) -> Result<&'a Row> {
    let found = expected.iter().find(|other| other.sequence == row.sequence && other.index == row.index);
    found.ok_or_else(|| error!(Internal, "{row} was not in the first pass"))
}

fn require_same_bits(rows: &[Row], expected: &[Row], source: &str) -> Result<()> {
    for row in rows {
        for (got, expected) in row.logits.iter().zip(&counterpart(row, expected)?.logits) {
            ensure!(got.to_bits() == expected.to_bits(), Device, "{row} has {got} where {source} gives {expected}");
        }
    }
    Ok(())
}

fn require_close(rows: &[Row], expected: &[Row], tolerance: f32) -> Result<()> {
    for row in rows {
        let expected = &counterpart(row, expected)?.logits;
        let squared_error: f32 = row.logits.iter().zip(expected).map(|(got, expected)| (got - expected).powi(2)).sum();
        let error = (squared_error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
        ensure!(
            error <= tolerance,
            Device,
            "{row} differs from the CPU's by {:.1}%, and rounding explains {:.0}%",
            100.0 * error,
            100.0 * tolerance
        );
    }
    Ok(())
}
