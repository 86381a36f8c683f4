//! Checks at the sizes and values where a GPU's kernels change course, which those of [`crate::checks`] do not reach.

use engine::backend::{Batch, Output};
use engine::model::{CacheKind, Heads, KvType, LayerCache, Op};
use engine::sample::Sampling;
use engine::weights::{Tensor, WeightType};

use crate::checks::{Check, Outcome, Pair, ROUNDING, compare, rig, same, tokens};
use crate::random::{RandomModel, Shape};
use crate::{Feed, reference};

pub const ALL: [(&str, Check); 7] = [
    ("product shapes", product_shapes),
    ("mixed types", mixed_types),
    ("many heads", many_heads),
    ("unusual programs", unusual_programs),
    ("large activations", large_activations),
    ("later NaN", later_nan),
    ("large vocabulary", large_vocabulary),
];

/// Runs `check` with each variant of the subject's kernels forced in turn.
pub fn with_each_variant(pair: &mut Pair, check: Check) -> Outcome {
    for (index, engine::backend::Variant { name, .. }) in pair.subject.variants().into_iter().enumerate() {
        pair.subject.force_variant(Some(index));
        check(pair).map_err(|error| format!("{name}: {error}"))?;
    }
    pair.subject.force_variant(None);
    Ok(())
}

/// Rows of more groups than a block has warps, and a head with enough rows to fill any card with the widest kernel.
pub fn product_shapes(pair: &mut Pair) -> Outcome {
    use WeightType::{Bf16, F16, F32, Iq2Xs, Mxfp4, Q4_0, Q4K, Q5_1, Q6K, Q8_0};
    // One type for each decoder.
    for kind in [F32, F16, Bf16, Q8_0, Q4_0, Q4K, Q6K, Q5_1, Mxfp4, Iq2Xs] {
        for (width, hidden, vocabulary) in [(2336, 96, 301), (96, 32, 13_001)] {
            let [width, hidden] = [width, hidden].map(|len: usize| len.next_multiple_of(kind.file_block().0));
            let shape = Shape { width, hidden, vocabulary, layers: vec![None], ..Shape::small(kind) };
            let model = RandomModel::new(&shape, 11);
            let tokens = tokens(67, 12);
            let expected = rig(pair.trusted, &model, KvType::F16)?.run_sequence(0, &tokens, 67)?;
            let mut rig = rig(pair.subject, &model, KvType::F16)?;
            let together = rig.run_sequence(0, &tokens, 67)?;
            compare(&shape, &together, &expected, if kind.is_quantized() { 0.0 } else { ROUNDING })?;
            for rows in [1, 2, 8, 9] {
                same((&shape, rows), &rig.run_sequence(0, &tokens[..rows], rows)?, &together[..rows])?;
            }
        }
    }
    Ok(())
}

/// Quantized types that share a launch in small passes and not in large ones, with a partial last round of groups.
pub fn mixed_types(pair: &mut Pair) -> Outcome {
    let kinds: Vec<WeightType> = WeightType::ALL.into_iter().filter(|kind| kind.is_quantized()).rev().collect();
    let shape =
        Shape { width: 256, hidden: 2304, layers: vec![None; 6], kinds, extras: true, ..Shape::small(WeightType::F32) };
    let model = RandomModel::new(&shape, 22);
    let tokens = tokens(9, 23);
    let expected = rig(pair.trusted, &model, KvType::F16)?.run_sequence(0, &tokens, 9)?;
    let mut rig = rig(pair.subject, &model, KvType::F16)?;
    [7, 9]
        .into_iter()
        .try_for_each(|rows| compare(rows, &rig.run_sequence(0, &tokens[..rows], rows)?, &expected[..rows], 0.0))
}

/// More columns than one block folds, and more query heads on one key head than one block holds.
pub fn many_heads(pair: &mut Pair) -> Outcome {
    for (query, kv, size, kv_type) in [(10, 5, 70, KvType::F16), (35, 1, 18, KvType::F16), (3, 1, 288, KvType::Q8)] {
        let heads = Heads { query, kv, size };
        let layers = vec![Some(CacheKind::Full)];
        let shape = Shape { width: 32, hidden: 32, heads, layers, ..Shape::small(WeightType::F16) };
        let model = RandomModel::new(&shape, 13);
        let tokens = tokens(35, 14);
        let expected = rig(pair.trusted, &model, kv_type)?.run_sequence(0, &tokens, 35)?;
        let mut rig = rig(pair.subject, &model, kv_type)?;
        let got = rig.run_sequence(0, &tokens, 35)?;
        compare(&shape, &got, &expected, ROUNDING)?;
        same(&shape, &rig.run_sequence(1, &tokens, 17)?, &got)?;
    }
    Ok(())
}

/// A layer that reads another's cache with earlier queries, and passes with no output.
pub fn unusual_programs(pair: &mut Pair) -> Outcome {
    let shape = Shape::small(WeightType::F16);
    let mut model = RandomModel::new(&shape, 20);
    let program = &mut model.program;
    program.layers.push(LayerCache { kind: CacheKind::SharedWith { layer: 0 }, heads: shape.heads });
    let projection = program.ops[3].clone();
    program.ops.splice(6..6, [Op::Attend { layer: 2, is_gated: false, sinks: None }, projection]);

    let tokens = tokens(40, 21);
    let expected = rig(pair.trusted, &model, KvType::F16)?.run_sequence(0, &tokens, 40)?;
    let mut rig = rig(pair.subject, &model, KvType::F16)?;
    let mut got = rig.run(&[Feed::new(0, 0, &tokens[..20]).with_outputs(0)])?;
    rig.pausing = true;
    got.extend(rig.run(&[Feed::new(0, 20, &tokens[20..39]).with_outputs(0)])?);
    got.extend(rig.run(&[Feed::new(0, 39, &tokens[39..])])?);
    compare("unusual", &got, &expected[39..], ROUNDING)
}

/// F16 weights take inputs far outside f16's range, as Gemma's are.
pub fn large_activations(pair: &mut Pair) -> Outcome {
    let mut model = RandomModel::new(&Shape { layers: vec![None], ..Shape::small(WeightType::F16) }, 15);
    for op in &model.program.ops {
        if let Op::GateUp { norm, .. } = op {
            model.tensors[norm.weight.id.0 as usize] = Tensor::Vector(vec![1e6; norm.weight.len]);
        }
    }
    let tokens = tokens(3, 16);
    let expected = rig(pair.trusted, &model, KvType::F16)?.run_sequence(0, &tokens, 3)?;
    compare("large", &rig(pair.subject, &model, KvType::F16)?.run_sequence(0, &tokens, 3)?, &expected, ROUNDING)
}

/// A token that goes NaN spoils the rows after it, and none of the earlier rows in its chunk.
pub fn later_nan(pair: &mut Pair) -> Outcome {
    let mut model = RandomModel::new(&Shape::small(WeightType::F32), 17);
    let Tensor::Matrix { data, .. } = &mut model.tensors[0] else { return Err("the table comes first".into()) };
    data.bytes = [&f32::NAN.to_le_bytes(), &data.bytes.read_all()?[4..]].concat().into();
    let tokens = [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 10];
    for kv_type in [KvType::F16, KvType::Q8] {
        let mut rig = rig(pair.subject, &model, kv_type)?;
        let rows = rig.run_sequence(0, &tokens, 11)?;
        same(kv_type, &rows[..9], &rig.run_sequence(1, &tokens[..9], 9)?)?;
        if rows[10].pick.token.is_some() {
            return Err(format!("{kv_type:?}: a row that sees NaN gave a token").into());
        }
    }
    Ok(())
}

/// Draws from a vocabulary of today's size, whose length is no multiple of four and whose logits repeat.
pub fn large_vocabulary(pair: &mut Pair) -> Outcome {
    let shape =
        Shape { width: 32, hidden: 32, vocabulary: 131_075, layers: vec![None], ..Shape::small(WeightType::Q4_0) };
    let model = RandomModel::new(&shape, 18);
    let settings = [(0.0, 0, 1.0), (1.0, 0, 1.0), (0.7, 40, 0.9), (1.0, 0, 0.95), (1e30, 70_000, 0.5), (0.1, 20, 1.0)];
    let feed = |(index, (temperature, top_k, top_p))| Feed {
        choice: Sampling::new(temperature, top_k, top_p, 0.0).choice(19, index),
        ..Feed::new(index, 0, &[131_074 - index as u32])
    };
    // A lost candidate shows only if it would have won, and if the others still settle the draw.
    let among_few = [(1.0, 3, 1.0); 8];
    let feeds: Vec<Feed> = settings.into_iter().chain(among_few).enumerate().map(feed).collect();
    for (feed, row) in feeds.iter().zip(rig(pair.subject, &model, KvType::F16)?.run(&feeds)?) {
        let expected = reference::pick(&row.logits, &Output::new(0, feed.choice, true), &Batch::default());
        // The two sum 131,075 terms in different orders.
        if row.pick.token != expected.token || (row.pick.logprob - expected.logprob).abs() > 1e-4 {
            return Err(format!("{:?} picked {:?}, expected {expected:?}", feed.choice, row.pick).into());
        }
    }
    Ok(())
}
