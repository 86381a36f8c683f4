//! Workloads on random weights of real shapes, their kernels, and the choice of tiles.

use std::any::Any;
use std::ops::Range;
use std::time::Instant;

use engine::ErrorKind;
use engine::backend::cuda::{Cuda, Tile};
use engine::model::{CacheKind, CacheLayout, Heads, KvType, PAGE_TOKENS};
use engine::weights::{Tensor, WeightType};
use testkit::checks::Outcome;
use testkit::random::{RandomModel, Shape};
use testkit::{Feed, Rig};

use crate::card::Limits;
use crate::{Report, streaming, torch};

/// In tokens, apart from the first.
pub struct Sizes {
    crowd: usize,
    pub chunk: usize,
    pub deep: usize,
    shared: usize,
    pub reply: usize,
    /// The passes that are timed with each tile.
    sweep: &'static [usize],
}

const REAL: Sizes = Sizes {
    crowd: 32,
    chunk: 512,
    deep: 4096,
    shared: 1536,
    reply: 32,
    sweep: &[2, 8, 16, 32, 48, 64, 128, 512, 2048],
};
const TOY: Sizes = Sizes { crowd: 9, chunk: 16, deep: 32, shared: 32, reply: 2, sweep: &[2, 9] };
pub const TILES: [Tile; 3] = [Tile::Narrow, Tile::Medium, Tile::Wide];

struct Subject {
    name: &'static str,
    shape: Shape,
    /// The share of the card's bandwidth that decoding should reach.
    decode_goal: u32,
}

fn subjects(toy: bool) -> Vec<Subject> {
    let llama = |name, decode_goal, layers, (width, hidden, vocabulary), (query, kv, size)| {
        let (heads, layers) = (Heads { query, kv, size }, vec![Some(CacheKind::Full); layers]);
        Subject {
            name,
            shape: Shape { width, hidden, vocabulary, heads, layers, kinds: Vec::new(), extras: false },
            decode_goal,
        }
    };
    if toy {
        return vec![llama("a toy", 60, 2, (256, 256, 301), (8, 2, 32))];
    }
    vec![
        llama("Llama 3.2 1B", 60, 16, (2048, 8192, 128_256), (32, 8, 64)),
        llama("Llama 2 7B", 85, 32, (4096, 11_008, 32_000), (32, 32, 128)),
    ]
}

/// The type of each matrix: the embeddings, seven a layer, and the head.
fn mixes(layers: usize) -> [(&'static str, Vec<WeightType>); 2] {
    use WeightType::{Q4_0, Q4K, Q6K};
    // In Q4_K_M, the head and every other layer's value and down matrices are Q6_K.
    let two_layers = [[Q4K; 7], [Q4K, Q4K, Q6K, Q4K, Q4K, Q4K, Q6K]].concat();
    let mixed = [Q4K].into_iter().chain(two_layers.into_iter().cycle().take(7 * layers)).chain([Q6K]);
    [("Q4_0", vec![Q4_0]), ("Q4_K_M", mixed.collect())]
}

pub fn measure(cuda: &mut Cuda, report: &mut Report, toy: bool) -> Outcome {
    let (sizes, limits) = (if toy { &TOY } else { &REAL }, Limits::measure(cuda, toy)?);
    report.line(format_args!("\n{limits}"))?;
    for subject in subjects(toy) {
        for (mix, kinds) in mixes(subject.shape.layers.len()) {
            report.line(format_args!("\nRandom {mix} weights in the shape of {}", subject.name))?;
            let model = RandomModel::new(&Shape { kinds, ..subject.shape.clone() }, 1);
            let measured = workloads(cuda, report, (&model, subject.decode_goal), sizes, &limits)
                .and_then(|()| streaming::measure(cuda, report, &model, sizes, &limits));
            cuda.force_tile(None);
            let Err(error) = measured else { continue };
            if error.downcast_ref::<engine::Error>().is_some_and(|error| error.kind == ErrorKind::OutOfMemory) {
                report.line(format_args!("  SKIPPED the rest: {error}"))?;
            } else {
                report.failure(subject.name, &*error)?;
            }
        }
        report.line(format_args!("\nPyTorch with CUDA graphs, on F16 weights in the shape of {}", subject.name))?;
        report.line(torch::measure(&subject.shape, sizes))?;
    }
    Ok(())
}

pub fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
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
    Ok(median(seconds))
}

/// The median seconds to begin the last pass again, all of which come before its first kernel.
fn time_encoding(rig: &mut Rig) -> engine::Result<f64> {
    let time = |_| {
        let began = Instant::now();
        rig.run_batch(Some(0))?;
        let seconds = began.elapsed().as_secs_f64();
        rig.run_batch(None).map(|()| seconds)
    };
    Ok(median((0..5).map(time).collect::<engine::Result<_>>()?))
}

fn cuda_of<'a>(rig: &'a mut Rig) -> &'a mut Cuda {
    (&mut *rig.backend as &mut dyn Any).downcast_mut().expect("the rig was given the CUDA back end")
}

/// The last pass's kernels, summed over the layers; and the pass's multiplications.
fn kernels(rig: &mut Rig, model: &RandomModel, limits: &Limits) -> engine::Result<(String, usize)> {
    let mut totals: Vec<(String, usize, f64, usize, usize)> = Vec::new();
    for time in cuda_of(rig).time_last_pass(limits.peak_rounds)? {
        let name = format!("{:17}{}", model.program.ops[time.op].name(), time.kernel);
        let index = totals.iter().position(|total| total.0 == name).unwrap_or_else(|| {
            totals.push((name, 0, 0.0, 0, 0));
            totals.len() - 1
        });
        let (_, count, seconds, bytes, multiplies) = &mut totals[index];
        (*count, *seconds) = (*count + 1, *seconds + f64::from(time.seconds));
        (*bytes, *multiplies) = (*bytes + time.bytes, *multiplies + time.multiplies);
    }
    let line = |&(ref name, count, seconds, bytes, multiplies): &(String, usize, f64, usize, usize)| {
        let ((memory, tensor), each) = (limits.shares(bytes, multiplies, seconds), 1e6 * seconds / count as f64);
        format!("\n      {name:44}{count:3} x{each:8.1} us{memory:5.0}% of bandwidth{tensor:5.0}% of int8")
    };
    Ok((totals.iter().map(line).collect(), totals.iter().map(|total| total.4).sum()))
}

fn workloads(
    cuda: &mut Cuda,
    report: &mut Report,
    (model, decode_goal): (&RandomModel, u32),
    sizes: &Sizes,
    limits: &Limits,
) -> Outcome {
    let &Sizes { crowd, chunk, deep, shared, reply, sweep } = sizes;
    // The first tensor is the embedding table, of which a pass reads one row.
    let weight_bytes: usize = model.tensors[1..].iter().map(Tensor::device_bytes).sum();
    let token_bytes = CacheLayout::new(&model.program, KvType::F16).page_bytes / PAGE_TOKENS;
    let share = |keys: usize, seconds: f64| limits.shares(weight_bytes + keys * token_bytes, 0, seconds).0;
    let rig = &mut Rig::new(cuda, &model.program, &model.tensors, KvType::F16)?;
    let mut row = |rig: &mut Rig, name: &str, tokens: usize, seconds: f64, note: &dyn Fn(usize) -> String| {
        let ((kernels, multiplies), rate) = (kernels(rig, model, limits)?, tokens as f64 / seconds);
        report.line(format_args!(
            "  {name:8}{rate:9.0} tokens/s{:9.3} ms a pass  {}{kernels}",
            seconds * 1e3,
            note(multiplies)
        ))
    };

    let prefill = time_passes(rig, 0..1, [0; 5].into_iter(), chunk)?;
    let of_peak = |multiplies| limits.shares(0, multiplies, prefill).1;
    row(rig, "prefill", chunk, prefill, &|work| format!("{:.0}% of int8 (goal for 7B: 45%)", of_peak(work)))?;
    let decode = time_passes(rig, 1..2, 0..reply, 1)?;
    let (of_bandwidth, idle) = (share(reply / 2, decode), 1e6 * time_encoding(rig)?);
    row(rig, "decode", 1, decode, &|_| {
        format!("{of_bandwidth:.0}% of bandwidth (goal: {decode_goal}%); the card idles {idle:.0} us for its encoding")
    })?;
    let squad = time_passes(rig, 1..7, 0..reply, 1)?;
    row(rig, "squad", 6, squad, &|_| format!("6 sequences, {:.2}x a pass of one (goal: 1.15x)", squad / decode))?;
    let batch = time_passes(rig, 1..crowd + 1, 0..reply, 1)?;
    row(rig, "crowd", crowd, batch, &|_| format!("{crowd} sequences, {:.2}x a pass of one", batch / decode))?;

    time_passes(rig, 0..1, (chunk..deep).step_by(chunk), chunk)?;
    let long = time_passes(rig, 0..1, deep..deep + reply, 1)?;
    row(rig, "deep", 1, long, &|_| format!("after {deep} tokens, {:.0}% of bandwidth (goal: 80%)", share(deep, long)))?;
    (1..=crowd).try_for_each(|sequence| rig.share(0, sequence, shared))?;
    let town = time_passes(rig, 1..crowd + 1, shared..shared + reply, 1)?;
    row(rig, "town", crowd, town, &|_| {
        format!("{shared} shared tokens, {:.2}x the crowd's pass (goal: 1.25x)", town / batch)
    })?;

    report.line(format_args!("  ms a pass by tile: rows{:>9}{:>9}{:>9}{:>9}", "chosen", "narrow", "medium", "wide"))?;
    for &rows in sweep {
        let mut line = format!("{rows:25}");
        for tile in [None].into_iter().chain(TILES.map(Some)) {
            cuda_of(rig).force_tile(tile);
            line += &format!("{:9.3}", 1e3 * time_passes(rig, 0..1, [0; 5].into_iter().take(reply), rows)?);
        }
        report.line(line)?;
    }
    cuda_of(rig).force_tile(None);
    Ok(())
}
