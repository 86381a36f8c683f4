//! Times a GPU against the CPU, as an integrated or an old one may well be the slower.

use std::time::{Duration, Instant};

use super::timing_model::TimingModel;
use crate::Result;
use crate::backend::{Address, Backend, Limit, Progress};
use crate::model::Program;
use crate::pool::SharedPool;

/// More than the caches of most processors hold.
const WANTED_BYTES: usize = 128 << 20;
/// What is timed stands for a turn of a dialogue: a prompt of this many tokens, and a reply of this many.
const PROMPT_TOKENS: usize = 64;
const REPLY_TOKENS: u32 = 16;
/// The fastest round counts, as the first also compiles, allocates and wakes the device.
const ROUNDS: usize = 3;

/// How many times as fast as `cpu` the `gpu` is on this model's shapes. Each uses up to `spare_bytes` meanwhile.
/// `None` if that is too little, or if the model is too small to be timed.
pub fn speed_ratio(
    gpu: &mut dyn Backend,
    cpu: &mut dyn Backend,
    model: &Program,
    pool: &SharedPool,
    spare_bytes: usize,
) -> Result<Option<f64>> {
    let Some(timing_model) = TimingModel::largest(gpu, model, PROMPT_TOKENS, WANTED_BYTES, spare_bytes)? else {
        return Ok(None);
    };
    let time_turn = |backend: &mut dyn Backend| -> Result<Duration> {
        let tensors = timing_model.load(backend, pool)?;
        let prompt = time_pass(backend, &timing_model, &tensors, PROMPT_TOKENS);
        let token = time_pass(backend, &timing_model, &tensors, 1);
        TimingModel::unload(backend, &tensors);
        Ok(prompt? + token? * REPLY_TOKENS)
    };
    let on_gpu = time_turn(gpu)?;
    Ok(Some(time_turn(cpu)?.div_duration_f64(on_gpu)))
}

fn time_pass(
    backend: &mut dyn Backend,
    timing_model: &TimingModel,
    tensors: &[Address],
    rows: usize,
) -> Result<Duration> {
    let batch = TimingModel::batch(rows);
    let pass = timing_model.pass(tensors, &batch);
    let mut fastest = Duration::MAX;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        backend.begin(pass)?;
        while backend.advance(pass, Limit::NONE)? == Progress::Paused {}
        fastest = fastest.min(start.elapsed());
    }
    Ok(fastest)
}
