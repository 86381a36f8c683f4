//! The end of a pass, over the model's whole vocabulary: each way to pick a token, and an embedding's sum.

use fastrand::Rng;

use super::Pair;
use super::bench::Bench;
use super::miniature::head_alone;
use crate::Result;
use crate::backend::{Backend, Batch, Input, Likeness, Output, Pick};
use crate::error::ensure;
use crate::model::KvType;
use crate::sample::{Adjustment, Choice, Sampling, mask_words};

/// A device may sum a row's exponentials in an order of its own. An f32 sum of a million terms is good to about this.
const LOGPROB_TOLERANCE: f32 = 2e-3;
/// For a device that rounds otherwise. The sums are of a few normalized values.
const POOLING_TOLERANCE: f32 = 1e-4;
const POOLED_ROWS: usize = 2;

struct Results {
    picks: Vec<Pick>,
    pooled: Vec<f32>,
}

pub fn check(pair: &mut Pair, vocabulary: usize) -> Result<()> {
    let probe = head_alone(vocabulary);
    let weights = probe.random_weights();
    let (batch, ways) = every_way_to_pick(vocabulary, probe.program.width);
    let run = |backend: &mut dyn Backend| -> Result<Results> {
        let mut bench = Bench::new(backend, pair.pool, &probe, &weights, KvType::F16, batch.inputs.len())?;
        bench.run_batch(&batch)?;
        let mut pooled = vec![0.0; probe.program.width];
        bench.backend.read_pooled_sum(0, &mut pooled)?;
        Ok(Results { picks: bench.backend.picks().to_vec(), pooled })
    };
    let expected = run(pair.cpu)?;
    let got = run(pair.device)?;
    let likeness = pair.device.likeness();
    let logprob_tolerance = if likeness == Likeness::Whole { 0.0 } else { LOGPROB_TOLERANCE };

    ensure!(got.picks.len() == ways.len(), Device, "{} outputs gave {} picks", ways.len(), got.picks.len());
    for ((got, expected), way) in got.picks.iter().zip(&expected.picks).zip(ways) {
        let tokens = |pick: &Pick| (pick.token, pick.top.map(|top| top.token));
        let name = |pick: &Pick| pick.token.map_or("no token".into(), |token| format!("token {token}"));
        ensure!(
            got.token == expected.token,
            Device,
            "{way} gives {} where the CPU gives {}",
            name(got),
            name(expected)
        );
        ensure!(tokens(got) == tokens(expected), Device, "{way} lists other likely tokens than the CPU");
        let tops = got.top.iter().zip(&expected.top).map(|(got, expected)| (got.logprob, expected.logprob));
        for (got, expected) in tops.chain([(got.logprob, expected.logprob)]) {
            let is_close = (got - expected).abs() <= logprob_tolerance;
            ensure!(is_close, Device, "{way} has a log probability of {got} where the CPU gives {expected}");
        }
    }
    let pooling_tolerance = if likeness == Likeness::Close { POOLING_TOLERANCE } else { 0.0 };
    let is_close =
        got.pooled.iter().zip(&expected.pooled).all(|(got, expected)| (got - expected).abs() <= pooling_tolerance);
    ensure!(is_close, Device, "the sum of an embedding's rows differs from the CPU's");
    Ok(())
}

/// A batch, and a name for each of its outputs.
fn every_way_to_pick(vocabulary: usize, width: usize) -> (Batch, [&'static str; 4]) {
    let mut rng = Rng::with_seed(3);
    let mut batch = Batch::default();
    // It allows about one token in eight, and always the first.
    batch.masks.extend((0..mask_words(vocabulary)).map(|_| rng.u32(..) & rng.u32(..) & rng.u32(..)));
    batch.masks[0] |= 1;
    let penalty = |token| Adjustment { token, positive_factor: 0.7, negative_factor: 1.3, bias: 2.0 };
    batch.adjustments.extend((0..vocabulary as u32).step_by(vocabulary.div_ceil(100)).map(penalty));

    let mask = 0..batch.masks.len();
    let adjustments = 0..batch.adjustments.len();
    let filtered = Sampling::new(0.8, 40, 0.9, 0.02).choice(1, 0);
    let unfiltered = Sampling::new(1.0, 0, 1.0, 0.0).choice(2, 0);
    batch.outputs = vec![
        Output::new(0, Choice::Greedy, false),
        Output { mask: mask.clone(), top_tokens: vocabulary.min(2), ..Output::new(1, Choice::Greedy, true) },
        Output { mask, adjustments, ..Output::new(2, filtered, true) },
        Output::new(3, unfiltered, false),
    ];
    let ways = ["a greedy pick", "a greedy pick with a mask", "a draw with a mask, penalties and filters", "a draw"];

    let rows = batch.push_span(0, (0..ways.len() + POOLED_ROWS).map(|_| Input::Token(rng.u32(..vocabulary as u32))));
    batch.pooled_ranges.push(ways.len()..rows.end);
    batch.pooled_before = vec![1.0; width];
    (batch, ways)
}
