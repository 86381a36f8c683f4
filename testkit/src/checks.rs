//! One seeded table of checks that holds any back end to a trusted one, and to itself.

mod blocks;

pub use blocks::{attention_options, convolution, delta_net, experts, layer_inputs, mixtures};
use engine::backend::{Backend, Batch};
use engine::model::{CacheKind, Heads, KvType};
use engine::sample::{Adjustment, Choice, MAX_TOP_TOKENS, Sampling, mask_words};
use engine::weights::{BLOCK, Tensor, WeightType};

use crate::random::{RandomModel, Shape};
use crate::{Feed, Rig, Row, reference};

pub type Outcome = Result<(), Box<dyn std::error::Error>>;

pub struct Pair<'a> {
    pub subject: &'a mut dyn Backend,
    pub trusted: &'a mut dyn Backend,
    /// Whether attention, log probabilities and float products must match bit for bit, as between CPUs.
    pub same_floats: bool,
}

pub type Check = fn(&mut Pair) -> Outcome;

pub const ALL: [(&str, Check); 12] = [
    ("products", products),
    ("attention", attention),
    ("invariance", invariance),
    ("shared prefixes", shared_prefixes),
    ("sampling", sampling),
    ("non-finite logits", non_finite_logits),
    ("attention options", attention_options),
    ("layer inputs", layer_inputs),
    ("delta net", delta_net),
    ("experts", experts),
    ("mixtures", mixtures),
    ("convolution", convolution),
];

/// Tensor cores and bf16 inputs round to 8 to 11 bits; a wrong key or weight moves these logits by about 1.
pub(crate) const ROUNDING: f32 = 0.05;

pub fn tokens(count: usize, seed: u64) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(..301)).collect()
}

pub fn rig<'a>(backend: &'a mut dyn Backend, model: &'a RandomModel, kv_type: KvType) -> engine::Result<Rig<'a>> {
    Rig::new(backend, &model.program, &model.tensors, kv_type)
}

/// A tolerance of 0 compares bits.
pub fn compare(what: impl std::fmt::Debug, got: &[Row], expected: &[Row], tolerance: f32) -> Outcome {
    if got.len() != expected.len() || got.is_empty() {
        return Err(format!("{what:?}: {} rows, expected {}", got.len(), expected.len()).into());
    }
    for (row, (got, expected)) in got.iter().zip(expected).enumerate() {
        for (token, (a, b)) in got.logits.iter().zip(&expected.logits).enumerate() {
            let close = if tolerance == 0.0 { a.to_bits() == b.to_bits() } else { (a - b).abs() <= tolerance };
            if !close || !b.is_finite() {
                return Err(format!("{what:?}: row {row}, logit {token} is {a}, expected {b}").into());
            }
        }
    }
    Ok(())
}

/// As [`compare`], for two runs on one back end: picks must be identical too.
pub fn same(what: impl std::fmt::Debug, got: &[Row], expected: &[Row]) -> Outcome {
    compare(&what, got, expected, 0.0)?;
    if got == expected { Ok(()) } else { Err(format!("{what:?}: equal logits gave different picks").into()) }
}

/// The types whose rows may end inside a group. [`quantized_types`] has the others too.
fn short_block_types() -> impl Iterator<Item = WeightType> {
    WeightType::ALL.into_iter().filter(|kind| kind.file_block().0 == BLOCK)
}

/// Programs without attention: embedding, norms, activations and every kind of product, at many row counts.
pub fn products(pair: &mut Pair) -> Outcome {
    use WeightType::{F16, F32, Q4_0, Q8_0};
    let mixes = short_block_types().map(|kind| vec![kind]).chain([vec![Q8_0, Q4_0, Q4_0], vec![F16, Q8_0, F32]]);
    for (seed, kinds) in mixes.enumerate() {
        for extras in [false, true] {
            let quantized = kinds.iter().filter(|kind| kind.is_quantized()).count();
            let (width, hidden) = if extras && quantized == 0 {
                (77, 275)
            } else if extras {
                (96, 544)
            } else {
                (288, 64)
            };
            let shape = Shape { width, hidden, layers: vec![None], kinds: kinds.clone(), extras, ..Shape::small(F32) };
            let model = RandomModel::new(&shape, seed as u64);
            let exact = quantized == kinds.len() || pair.same_floats;
            let tokens = tokens(133, 1);
            let expected = rig(pair.trusted, &model, KvType::F16)?.run_sequence(0, &tokens, 133)?;
            let mut rig = rig(pair.subject, &model, KvType::F16)?;
            for rows in [1, 2, 3, 4, 5, 7, 9, 17, 133] {
                let got = rig.run_sequence(0, &tokens[..rows], rows)?;
                compare((&shape, rows), &got, &expected[..rows], if exact { 0.0 } else { ROUNDING })?;
            }
        }
    }
    Ok(())
}

/// Every quantized type, bit for bit, at row counts on both sides of each change of kernel.
pub fn quantized_types(pair: &mut Pair) -> Outcome {
    for kind in WeightType::ALL.into_iter().filter(|kind| kind.is_quantized()) {
        let hidden = if kind.file_block().0 == 256 { 512 } else { 352 };
        let model = RandomModel::new(&Shape { width: 256, hidden, layers: vec![None], ..Shape::small(kind) }, 2);
        let tokens = tokens(19, 3);
        let expected = rig(pair.trusted, &model, KvType::F16)?.run_sequence(0, &tokens, 19)?;
        let mut rig = rig(pair.subject, &model, KvType::F16)?;
        for rows in [1, 2, 3, 5, 19] {
            compare((kind, rows), &rig.run_sequence(0, &tokens[..rows], rows)?, &expected[..rows], 0.0)?;
        }
    }
    Ok(())
}

/// Head sizes and groupings, windows and both KV types, in prefill and decode, across pages and segments.
pub fn attention(pair: &mut Pair) -> Outcome {
    let window = |tokens| Some(CacheKind::Window { tokens });
    let full = Some(CacheKind::Full);
    let cases = [
        ((3, 1, 64), vec![full], KvType::F16, 300),
        ((2, 2, 32), vec![window(40), full, window(40)], KvType::Q8, 290),
        ((4, 2, 20), vec![window(7), window(270)], KvType::F16, 300),
        ((8, 1, 80), vec![full], KvType::Q8, 45),
        ((18, 1, 16), vec![full], KvType::F16, 45),
        ((2, 1, 128), vec![full], KvType::F16, 70),
        ((2, 1, 256), vec![window(33)], KvType::F16, 70),
        ((1, 1, 512), vec![full], KvType::F16, 45),
    ];
    for (seed, ((query, kv, size), layers, kv_type, length)) in cases.into_iter().enumerate() {
        let heads = Heads { query, kv, size };
        let shape =
            Shape { width: 64, hidden: 32, heads, layers, extras: seed % 2 == 1, ..Shape::small(WeightType::F32) };
        let model = RandomModel::new(&shape, seed as u64);
        let tokens = tokens(length, 2);
        let expected = rig(pair.trusted, &model, kv_type)?.run_sequence(0, &tokens, length)?;
        let mut rig = rig(pair.subject, &model, kv_type)?;
        let mut got = rig.run_sequence(0, &tokens[..length - 3], 170)?;
        for position in length - 3..length {
            got.extend(rig.run(&[Feed::new(0, position, &tokens[position..=position])])?);
        }
        // A value that rounds the other way moves an 8-bit cache further than an f16 one.
        let rounding = if kv_type == KvType::Q8 { 3.0 * ROUNDING } else { ROUNDING };
        compare((&shape, kv_type), &got, &expected, if pair.same_floats { 0.0 } else { rounding })?;
    }
    Ok(())
}

fn mixed_model(kinds: Vec<WeightType>) -> RandomModel {
    let layers = vec![Some(CacheKind::Window { tokens: 50 }), Some(CacheKind::Full)];
    let heads = Heads { query: 2, kv: 1, size: 32 };
    RandomModel::new(&Shape { width: 64, hidden: 64, heads, layers, kinds, ..Shape::small(WeightType::F32) }, 3)
}

/// A row's bits do not depend on chunk size, batch mates, pauses or an abandoned pass.
pub fn invariance(pair: &mut Pair) -> Outcome {
    for (kinds, kv_type) in [(vec![WeightType::Q8_0], KvType::F16), (short_block_types().collect(), KvType::Q8)] {
        let model = mixed_model(kinds);
        let mut rig = rig(pair.subject, &model, kv_type)?;
        let (tokens, others) = (tokens(280, 4), tokens(280, 5));
        let expected = rig.run_sequence(0, &tokens, 280)?;
        for chunk in [33, 255, 257] {
            same(("chunk", chunk), &rig.run_sequence(chunk, &tokens, chunk)?, &expected)?;
        }
        let mut position = 0;
        let mut other_position = 0;
        for (turn, rows) in [1, 1, 2, 9, 237, 1, 4, 1, 1, 3, 20].into_iter().enumerate() {
            let other = Feed::new(2, other_position, &others[other_position..][..turn * 3 + 1]).with_outputs(turn % 2);
            other_position += other.inputs.len();
            let feeds = [other, Feed::new(1, position, &tokens[position..][..rows])];
            rig.pausing = turn % 3 == 0;
            rig.plan(&feeds[1..])?;
            rig.run_batch(Some(turn))?;
            same(("mixed", turn), &rig.run(&feeds)?[turn % 2..], &expected[position..][..rows])?;
            position += rows;
        }
    }
    Ok(())
}

/// Sequences that read the same pages in one batch get what each would get alone.
pub fn shared_prefixes(pair: &mut Pair) -> Outcome {
    let model = mixed_model(vec![WeightType::Q4_0]);
    let mut rig = rig(pair.subject, &model, KvType::F16)?;
    let tokens = tokens(300, 6);
    let expected = rig.run_sequence(0, &tokens, 300)?;
    let positions: Vec<usize> = (0..40).map(|index| 250 + index).collect();
    let mut feeds = Vec::new();
    for &position in &positions {
        rig.share(0, position, position)?;
        feeds.push(Feed::new(position, position, &tokens[position..][..1 + position % 3]).with_outputs(1));
    }
    let expected: Vec<Row> = positions.iter().map(|position| expected[position + position % 3].clone()).collect();
    same("shared", &rig.run(&feeds)?, &expected)
}

/// Picks equal those of a sort over the back end's own logits, ties included.
pub fn sampling(pair: &mut Pair) -> Outcome {
    // The largest head repeats its rows, which makes ties.
    for vocabulary in [301, 12_001] {
        let shape = Shape { width: 32, hidden: 32, vocabulary, layers: vec![None], ..Shape::small(WeightType::Q8_0) };
        let model = RandomModel::new(&shape, 7);
        let mut rng = fastrand::Rng::with_seed(8);
        let feed = |index: usize| {
            let settings = Sampling::new(
                [0.0, 1e-3, 0.2, 0.7, 1.0, 5.0, 1e30][rng.usize(..7)],
                [0, 0, 2, 40, 1000, 50_000][rng.usize(..6)],
                [1.0, 1.0, 0.0, 0.5, 0.95][rng.usize(..5)],
                [0.0, 0.0, 0.05, 1.0][rng.usize(..4)],
            );
            let choice =
                if index.is_multiple_of(20) { Choice::Given(rng.u32(..301)) } else { settings.choice(9, index) };
            Feed { choice, ..Feed::new(index, 0, &[rng.u32(..301)]) }
        };
        let feeds: Vec<Feed> = (0..if vocabulary == 301 { 200 } else { 60 }).map(feed).collect();
        let mut rig = rig(pair.subject, &model, KvType::F16)?;
        rig.plan(&feeds)?;
        change_some_logits(&mut rig.batch, vocabulary, &mut rng);
        for (row, output) in rig.run_planned()?.iter().zip(&rig.batch.outputs) {
            let expected = reference::pick(&row.logits, output, &rig.batch);
            let is_close = |got: f32, expected: f32| (got - expected).abs() <= 1e-5;
            let mut tops = row.pick.top.iter().zip(expected.top);
            let has_same_top = tops.all(|(got, top)| got.token == top.token && is_close(got.logprob, top.logprob));
            if row.pick.token != expected.token || !is_close(row.pick.logprob, expected.logprob) || !has_same_top {
                return Err(format!("{output:?} picked {:?}, expected {expected:?}", row.pick).into());
            }
        }
    }
    Ok(())
}

/// Gives a third of the outputs adjustments, a third a mask, and a third their likeliest tokens.
fn change_some_logits(batch: &mut Batch, vocabulary: usize, rng: &mut fastrand::Rng) {
    for output in &mut batch.outputs {
        let adjustments = batch.adjustments.len();
        let masks = batch.masks.len();
        if rng.u8(..3) == 0 {
            batch.adjustments.extend((0..vocabulary as u32).step_by(rng.usize(3..40)).map(|token| Adjustment {
                token,
                positive_factor: 0.5 + rng.f32(),
                negative_factor: 0.5 + rng.f32(),
                bias: [0.0, -1e30, 3.0, -0.7][rng.usize(..4)],
            }));
        }
        if rng.u8(..3) == 0 {
            let density = [0, 0x0100_0000, u32::MAX][rng.usize(..3)];
            let token = rng.usize(..vocabulary);
            batch.masks.extend((0..mask_words(vocabulary)).map(|_| rng.u32(..) & density));
            batch.masks[masks + token / 32] |= 1 << (token % 32);
        }
        output.adjustments = adjustments..batch.adjustments.len();
        output.mask = masks..batch.masks.len();
        output.top_tokens = [0, 0, 0, 0, 1, MAX_TOP_TOKENS][rng.usize(..6)];
    }
}

/// A row that goes NaN picks nothing, and its batch mates are untouched.
pub fn non_finite_logits(pair: &mut Pair) -> Outcome {
    let mut model = mixed_model(vec![WeightType::F32, WeightType::Q8_0, WeightType::Q8_0, WeightType::Bf16]);
    let Tensor::Matrix { data, .. } = &mut model.tensors[0] else { return Err("the table comes first".into()) };
    let mut bytes = data.bytes.read_all()?;
    bytes[..4].copy_from_slice(&f32::NAN.to_le_bytes());
    data.bytes = bytes.into();
    let mut rig = rig(pair.subject, &model, KvType::F16)?;
    let rows = rig.run(&[Feed::new(0, 0, &[1, 0]).with_outputs(1), Feed::new(1, 0, &[1, 2])])?;
    if rows[0].pick.token.is_some() {
        return Err("NaN logits gave a token".into());
    }
    same("beside NaN", &rows[1..], &rig.run_sequence(2, &[1, 2], 2)?)
}
