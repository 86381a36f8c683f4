//! Checks of what single requests add to a batch: adapters and pooling.

use engine::backend::{Adapted, Backend, PackedAdapter};
use engine::model::{CacheKind, Factors, Heads, KvType, Op};
use engine::weights::WeightType;

use crate::checks::{Check, Outcome, Pair, ROUNDING, compare, rig, same, tokens};
use crate::random::{RandomModel, Shape};
use crate::{Feed, Rig, Row};

pub const ALL: [(&str, Check); 2] = [("adapters", adapters), ("pooling", pooling)];

/// Each model, and whether every back end must give it the same bits.
fn models() -> [(RandomModel, bool); 4] {
    use WeightType::{Bf16, F16, F32, Q4_0, Q8_0};
    let heads = Heads { query: 3, kv: 1, size: 20 };
    let layers = vec![Some(CacheKind::Full); 2];
    let floats = Shape { width: 77, hidden: 275, heads, layers, extras: true, ..Shape::small(F32) };
    [
        (
            RandomModel::new(&Shape { layers: vec![None; 2], kinds: vec![Q8_0, Q4_0, Q8_0], ..Shape::small(F32) }, 1),
            true,
        ),
        (RandomModel::new(&Shape { kinds: vec![F16, F32], ..floats.clone() }, 2), false),
        (RandomModel::new(&Shape { kinds: vec![Bf16], ..floats }, 3), false),
        (RandomModel::new(&Shape { layers: vec![Some(CacheKind::Full)], ..Shape::small(Q8_0) }, 4), false),
    ]
}

/// Matrices take the ranks in turn; 0 leaves one as it is.
fn random_adapter(model: &RandomModel, ranks: &[usize]) -> PackedAdapter {
    let mut rng = fastrand::Rng::with_seed(ranks[0] as u64);
    let mut values = |rows: usize, columns: usize| -> Vec<f32> {
        (0..rows * columns).map(|_| (2.0 * rng.f32() - 1.0) * (1.5 / columns as f32).sqrt()).collect()
    };
    let matrices = model.program.ops.iter().flat_map(Op::adaptable).zip(ranks.iter().cycle());
    let factors = matrices.filter(|&(_, &rank)| rank > 0).map(|(&matrix, &rank)| Factors {
        matrix,
        down: values(rank, matrix.columns),
        up: values(matrix.rows, rank),
    });
    PackedAdapter::new(factors.collect())
}

/// Four sequences: with one adapter, with none, with another, and with the first at another scale.
fn adapted_feeds(rig: &mut Rig, model: &RandomModel) -> engine::Result<Vec<Feed>> {
    let first = rig.upload_adapter(&random_adapter(model, &[8, 3, 40, 16]))?;
    let second = rig.upload_adapter(&random_adapter(model, &[1, 0, 0, 130]))?;
    let uses = [(Some(first.clone()), 1.0, 37), (None, 1.0, 5), (Some(second), 0.7, 14), (Some(first), -0.5, 1)];
    let feed = |(sequence, (adapter, scale, len)): (usize, (Option<_>, f32, usize))| Feed {
        adapter: adapter.map(|adapter| Adapted { adapter, scale }),
        ..Feed::new(sequence, 0, &tokens(len, 1)).with_outputs(len.min(3))
    };
    Ok(uses.into_iter().enumerate().map(feed).collect())
}

fn tolerance(pair: &Pair, is_exact: bool) -> f32 {
    if is_exact || pair.same_floats { 0.0 } else { 2.0 * ROUNDING }
}

/// Adapters of many ranks mix in one batch, and each row gets what it would get alone, a token at a time.
pub fn adapters(pair: &mut Pair) -> Outcome {
    for (index, (model, is_exact)) in models().iter().enumerate() {
        let tolerance = tolerance(pair, *is_exact);
        let mut trusted = rig(pair.trusted, model, KvType::F16)?;
        let feeds = adapted_feeds(&mut trusted, model)?;
        let expected = trusted.run(&feeds)?;

        let mut rig = rig(pair.subject, model, KvType::F16)?;
        let feeds = adapted_feeds(&mut rig, model)?;
        let together = rig.run(&feeds)?;
        compare(("adapters", index), &together, &expected, tolerance)?;
        let plain = rig.run(&[Feed { adapter: None, ..feeds[0].clone() }])?;
        if compare((), &plain, &together[..3], 4.0 * ROUNDING).is_ok() {
            return Err("the adapter changes too little for a fault to show".into());
        }
        rig.pausing = true;
        let mut alone = Vec::new();
        for feed in &feeds {
            for (position, &input) in feed.inputs.iter().enumerate() {
                let outputs = usize::from(position + feed.outputs >= feed.inputs.len());
                alone.extend(rig.run(&[Feed { position, inputs: vec![input], outputs, ..feed.clone() }])?);
            }
        }
        same(("adapters alone", index), &alone, &together)?;
    }
    Ok(())
}

/// Pools all rows of an adapted sequence and the last of a plain one, in chunks, beside a reply if `with_reply`.
fn pooled_sums(
    backend: &mut dyn Backend,
    model: &RandomModel,
    chunk: usize,
    with_reply: bool,
) -> engine::Result<Vec<Row>> {
    let mut rig = rig(backend, model, KvType::F16)?;
    let adapter = adapted_feeds(&mut rig, model)?.swap_remove(0).adapter;
    let tokens = tokens(40, 2);
    let zeros = vec![0.0; model.program.width];
    let mut sums = vec![zeros.clone(); 2];
    let mut replies = Vec::new();
    rig.pausing = with_reply;
    for (turn, part) in tokens.chunks(chunk).enumerate() {
        let feed = |sequence| Feed::new(sequence, turn * chunk, part).with_outputs(0);
        let feeds = [
            Feed::new(0, turn * 2, &tokens[turn * 2..][..2]).with_outputs(1),
            Feed { adapter: adapter.clone(), pooled: Some((part.len(), sums[0].clone())), ..feed(1) },
            Feed { pooled: Some((1, zeros.clone())), ..feed(2) },
        ];
        replies.extend(rig.run(&feeds[usize::from(!with_reply)..])?);
        sums = rig.pooled()?;
    }
    for sum in sums[0].iter_mut() {
        *sum /= tokens.len() as f32;
    }
    Ok(sums.into_iter().map(|logits| Row { logits, pick: Default::default() }).chain(replies).collect())
}

/// A pooled sum does not depend on chunks or batch mates, and does not disturb a reply beside it.
pub fn pooling(pair: &mut Pair) -> Outcome {
    for (index, (model, is_exact)) in models().iter().enumerate() {
        let whole = pooled_sums(pair.subject, model, 40, false)?;
        let expected = pooled_sums(pair.trusted, model, 40, false)?;
        compare(("pools", index), &whole, &expected, tolerance(pair, *is_exact))?;
        let chunked = pooled_sums(pair.subject, model, 13, true)?;
        same(("chunked pools", index), &chunked[..2], &whole)?;
        let alone = rig(pair.subject, model, KvType::F16)?.run_sequence(0, &tokens(8, 2), 8)?;
        same(("beside pools", index), &chunked[2..], &alone.into_iter().skip(1).step_by(2).collect::<Vec<_>>())?;
    }
    Ok(())
}
