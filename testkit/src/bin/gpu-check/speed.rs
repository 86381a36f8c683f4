//! The card's copy bandwidth, and workloads on random weights of real shapes.

use std::ops::Range;
use std::time::Instant;

use engine::backend::{Address, Backend};
use engine::model::{CacheKind, CacheLayout, Heads, KvType, PAGE_TOKENS};
use engine::weights::{Tensor, WeightType};
use engine::{ErrorKind, Result};
use testkit::checks::Outcome;
use testkit::random::{RandomModel, Shape};
use testkit::{Feed, Rig};

use crate::Report;

/// In tokens, apart from the first two.
struct Sizes {
    copy_bytes: usize,
    crowd: usize,
    chunk: usize,
    deep: usize,
    shared: usize,
    reply: usize,
}

const REAL: Sizes = Sizes { copy_bytes: 512 << 20, crowd: 32, chunk: 512, deep: 4096, shared: 1536, reply: 32 };
const TOY: Sizes = Sizes { copy_bytes: 1 << 20, crowd: 9, chunk: 32, deep: 64, shared: 32, reply: 2 };

fn models(toy: bool) -> Vec<(&'static str, Shape)> {
    let llama = |kind, layers, (width, hidden, vocabulary), (query, kv, size)| {
        let (heads, layers) = (Heads { query, kv, size }, vec![Some(CacheKind::Full); layers]);
        Shape { width, hidden, vocabulary, heads, layers, kinds: vec![kind], extras: false }
    };
    let small = |kind| ("Llama 3.2 1B", llama(kind, 16, (2048, 8192, 128_256), (32, 8, 64)));
    let large = ("Llama 2 7B", llama(WeightType::Q4_0, 32, (4096, 11_008, 32_000), (32, 32, 128)));
    if toy {
        return vec![("a toy", Shape::small(WeightType::Q4_0))];
    }
    vec![small(WeightType::Q4_0), small(WeightType::Q8_0), small(WeightType::Bf16), large]
}

pub fn measure(backend: &mut dyn Backend, report: &mut Report, toy: bool) -> Outcome {
    let sizes = if toy { &TOY } else { &REAL };
    let bandwidth = copy_bandwidth(backend, sizes.copy_bytes)?;
    report.line(format_args!("\nCopying on the device: {:.0} GB/s, read plus written", bandwidth / 1e9))?;
    for (name, shape) in models(toy) {
        report.line(format_args!("\nRandom {} weights in the shape of {name}", shape.kinds[0].name()))?;
        let Err(error) = workloads(backend, report, &RandomModel::new(&shape, 1), sizes, bandwidth) else { continue };
        if error.downcast_ref::<engine::Error>().is_some_and(|error| error.kind == ErrorKind::OutOfMemory) {
            report.line(format_args!("  SKIPPED the rest: {error}"))?;
        } else {
            report.failure(name, &*error)?;
        }
    }
    Ok(())
}

/// Bytes a second, the best of a few rounds.
fn copy_bandwidth(backend: &mut dyn Backend, bytes: usize) -> Result<f64> {
    const COPIES: usize = 10;
    let start = Address::start_of(backend.allocate(2 * bytes)?);
    let mut round = |best: f64, _| {
        let began = Instant::now();
        (0..COPIES).try_for_each(|_| backend.copy(start, start.plus(bytes), bytes))?;
        backend.read(start, &mut [0])?;
        Ok(best.max((2 * COPIES * bytes) as f64 / began.elapsed().as_secs_f64()))
    };
    let best = (0..5).try_fold(0.0, &mut round);
    backend.free(start.buffer);
    best
}

/// The median seconds of a pass, with one pass for each position. Each feeds `tokens` tokens to every sequence.
fn time_passes(
    rig: &mut Rig,
    sequences: Range<usize>,
    positions: impl Iterator<Item = usize>,
    tokens: usize,
) -> Result<f64, Box<dyn std::error::Error>> {
    let mut seconds = Vec::new();
    for position in positions {
        let feed = |sequence: usize| {
            let tokens: Vec<u32> = (0..tokens).map(|index| ((sequence * 31 + position + index) % 300) as u32).collect();
            Feed::new(sequence, position, &tokens).with_outputs(1)
        };
        rig.plan(&sequences.clone().map(feed).collect::<Vec<_>>())?;
        let began = Instant::now();
        rig.run_batch(None)?;
        seconds.push(began.elapsed().as_secs_f64());
        if rig.backend.picks().iter().any(|pick| pick.token.is_none()) {
            return Err(format!("the logits at position {position} are not finite").into());
        }
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[seconds.len() / 2])
}

fn workloads(
    backend: &mut dyn Backend,
    report: &mut Report,
    model: &RandomModel,
    sizes: &Sizes,
    bandwidth: f64,
) -> Outcome {
    let &Sizes { crowd, chunk, deep, shared, reply, .. } = sizes;
    // The first tensor is the embedding table, of which a pass reads one row.
    let weight_bytes: usize = model.tensors[1..].iter().map(Tensor::device_bytes).sum();
    let token_bytes = CacheLayout::new(&model.program, KvType::F16).page_bytes / PAGE_TOKENS;
    let share = |keys: usize, seconds: f64| {
        format!(
            "{:.0}% of the copy bandwidth",
            100.0 * (weight_bytes + keys * token_bytes) as f64 / seconds / bandwidth
        )
    };
    let mut row = |name: &str, tokens: usize, seconds: f64, note: String| {
        let (rate, milliseconds) = (tokens as f64 / seconds, seconds * 1e3);
        report.line(format_args!("  {name:8}{rate:9.0} tokens/s{milliseconds:9.3} ms a pass  {note}"))
    };
    let rig = &mut Rig::new(backend, &model.program, &model.tensors, KvType::F16)?;

    let prefill = time_passes(rig, 0..1, [0; 5].into_iter(), chunk)?;
    row("prefill", chunk, prefill, format!("{chunk} tokens"))?;
    let decode = time_passes(rig, 1..2, 0..reply, 1)?;
    row("decode", 1, decode, share(reply / 2, decode))?;
    let squad = time_passes(rig, 1..7, 0..reply, 1)?;
    row("squad", 6, squad, format!("6 sequences, {:.2}x a pass of one", squad / decode))?;
    let batch = time_passes(rig, 1..crowd + 1, 0..reply, 1)?;
    row("crowd", crowd, batch, format!("{crowd} sequences, {:.2}x a pass of one", batch / decode))?;

    time_passes(rig, 0..1, (chunk..deep).step_by(chunk), chunk)?;
    let long = time_passes(rig, 0..1, deep..deep + reply, 1)?;
    row("deep", 1, long, format!("after {deep} tokens, {}", share(deep, long)))?;
    (1..=crowd).try_for_each(|sequence| rig.share(0, sequence, shared))?;
    let town = time_passes(rig, 1..crowd + 1, shared..shared + reply, 1)?;
    row("town", crowd, town, format!("{shared} shared tokens, {:.2}x a pass of the crowd", town / batch))
}
