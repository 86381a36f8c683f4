//! Checks of the ops that only some families have.

use engine::model::{CacheKind, DeltaShape, Heads, KvType};
use engine::weights::WeightType::{self, F16, F32, Iq1M, Iq2Xxs, Iq3S, Mxfp4, Q4_0, Q8_0};

use super::{Outcome, Pair, ROUNDING, compare, rig, same, tokens};
use crate::Feed;
use crate::random::{Block, MixtureKind, RandomModel, Shape};

fn shape(kinds: &[WeightType], extras: bool) -> Shape {
    Shape { width: 64, hidden: 96, layers: Vec::new(), kinds: kinds.to_vec(), extras, ..Shape::small(F32) }
}

/// Holds a program to the trusted back end, and then to itself under chunks, batch mates, pauses and abandoned passes.
fn check(pair: &mut Pair, shape: &Shape, blocks: &[Block]) -> Outcome {
    let model = RandomModel::of_blocks(shape, blocks, blocks.len() as u64);
    let attends = blocks.iter().any(|block| matches!(block, Block::Attention { .. } | Block::AttentionWithSinks(_)));
    let is_exact = pair.same_floats || (!attends && shape.kinds.iter().all(|kind| kind.is_quantized()));
    let others = tokens(40, 2);
    let tokens = tokens(110, 1);
    let expected = rig(pair.trusted, &model, KvType::F16)?.run_sequence(0, &tokens, 110)?;
    let mut rig = rig(pair.subject, &model, KvType::F16)?;
    let whole = rig.run_sequence(0, &tokens, 110)?;
    compare((shape, blocks), &whole, &expected, if is_exact { 0.0 } else { ROUNDING })?;

    let mut position = 0;
    let mut other_position = 0;
    for (turn, rows) in [1, 1, 2, 9, 70, 1, 3].into_iter().enumerate() {
        let other = Feed::new(2, other_position, &others[other_position..][..turn + 1]).with_outputs(0);
        let outputs = rows.min(5);
        let feeds = [other, Feed::new(1, position, &tokens[position..][..rows]).with_outputs(outputs)];
        position += rows;
        other_position += turn + 1;
        rig.pausing = turn % 3 == 0;
        rig.fetching_experts = turn % 2 == 0;
        rig.plan(&feeds[1..])?;
        rig.run_batch(Some(3 * turn))?;
        same((blocks, turn), &rig.run(&feeds)?, &whole[position - outputs..position])?;
    }
    // Two sequences go on from one state.
    rig.share(1, 3, position)?;
    let feeds = [1, 3].map(|sequence| Feed::new(sequence, position, &tokens[position..][..sequence]).with_outputs(1));
    same((blocks, "shared"), &rig.run(&feeds)?, &[whole[position].clone(), whole[position + 2].clone()])
}

/// Gates, value norms, one matrix for keys and values, partial rotation, layers that only ask, and sinks.
pub fn attention_options(pair: &mut Pair) -> Outcome {
    let attention = |kind, is_gated| Block::Attention { kind, is_gated };
    let blocks = [
        attention(CacheKind::Window { tokens: 40 }, false),
        attention(CacheKind::Full, true),
        attention(CacheKind::SharedWith { layer: 0 }, true),
        attention(CacheKind::SharedWith { layer: 1 }, false),
        Block::AttentionWithSinks(CacheKind::Window { tokens: 40 }),
        Block::KeepOutputRows,
    ];
    for (size, extras) in [(32, false), (20, true)] {
        check(pair, &Shape { heads: Heads { query: 2, kv: 1, size }, ..shape(&[F32], extras) }, &blocks)?;
    }
    Ok(())
}

/// Inputs for each layer, before and after rows are dropped; the residual's scale; the cap on logits.
pub fn layer_inputs(pair: &mut Pair) -> Outcome {
    let blocks = [Block::LayerInput, Block::KeepOutputRows, Block::LayerInput];
    check(pair, &shape(&[Q8_0, Q4_0], true), &blocks)?;
    check(pair, &Shape { width: 77, ..shape(&[F32, F16], false) }, &blocks)
}

/// Head sizes, both orders of heads, filters longer than a chunk, and states that span several pages.
pub fn delta_net(pair: &mut Pair) -> Outcome {
    let delta = |heads, key_heads, key_size, value_size, taps, is_tiled| {
        Block::DeltaNet(DeltaShape { heads, key_heads, key_size, value_size, taps, is_tiled })
    };
    let small = delta(4, 2, 32, 32, 4, false);
    let keep = Block::KeepOutputRows;
    let attention = Block::Attention { kind: CacheKind::Full, is_gated: true };
    let heads = Heads { query: 2, kv: 2, size: 64 };
    check(pair, &Shape { heads, ..shape(&[F32], false) }, &[small, attention, small, keep])?;
    check(pair, &shape(&[Q8_0, Q4_0], true), &[delta(6, 2, 32, 64, 2, true), keep])?;
    check(pair, &shape(&[Q8_0], false), &[delta(1, 1, 128, 128, 4, false), keep])?;
    check(pair, &shape(&[Q8_0], false), &[delta(1, 1, 256, 32, 1, false), keep])
}

/// Experts with no row, a few and more than a task takes, with and without fetching them on demand.
pub fn experts(pair: &mut Pair) -> Outcome {
    let experts = |count, chosen, renormalizes| Block::Experts { count, chosen, renormalizes };
    check(pair, &shape(&[Q8_0, Q4_0], false), &[experts(40, 3, true), Block::KeepOutputRows, experts(4, 3, false)])?;
    let small_types = Shape { width: 256, hidden: 256, ..shape(&[Mxfp4, Iq2Xxs, Iq3S, Iq1M], false) };
    check(pair, &small_types, &[experts(3, 2, true), Block::KeepOutputRows, experts(3, 2, false)])?;
    // All are chosen, as rounding could change a choice.
    check(
        pair,
        &Shape { width: 150, hidden: 45, ..shape(&[F32, F16], false) },
        &[Block::KeepOutputRows, experts(2, 2, true)],
    )
}

/// Shared experts, biases, scales, the clamped gating and sigmoid weights, before and after rows are dropped.
pub fn mixtures(pair: &mut Pair) -> Outcome {
    use MixtureKind::{Clamped, GatedShared, NormalizedShared, PlainShared, Sigmoid};
    let blocks = |count, chosen| {
        let mixture = |kind| Block::Mixture { count, chosen, kind };
        let [gated, normalized, clamped] = [GatedShared, NormalizedShared, Clamped].map(mixture);
        let [renormalized, plain] = [true, false].map(|renormalizes| mixture(Sigmoid { renormalizes }));
        [clamped, renormalized, gated, Block::KeepOutputRows, normalized, plain, mixture(PlainShared)]
    };
    check(pair, &shape(&[Q8_0, Q4_0], false), &blocks(5, 2))?;
    // All are chosen, as rounding could change a choice.
    check(pair, &Shape { width: 50, hidden: 45, ..shape(&[F32], false) }, &blocks(2, 2))
}

/// Filters shorter and longer than a chunk, and more channels than one block of threads takes.
pub fn convolution(pair: &mut Pair) -> Outcome {
    let blocks = [Block::Convolution { taps: 3 }, Block::Convolution { taps: 8 }, Block::KeepOutputRows];
    check(pair, &Shape { hidden: 544, ..shape(&[Q8_0, Q4_0], true) }, &blocks)?;
    check(
        pair,
        &Shape { width: 77, ..shape(&[F32, F16], false) },
        &[Block::Convolution { taps: 2 }, Block::KeepOutputRows],
    )
}
