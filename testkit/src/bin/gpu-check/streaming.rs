//! Passes with some of the layers in RAM, against the same passes with all of them on the card.

use std::time::Instant;

use engine::Result;
use engine::backend::gpu::{Gpu, HostLayers};
use engine::backend::{Address, Backend, Batch, BufferId, Input, Limit, Output, Pass, Stream};
use engine::model::{CacheLayout, KvType, Op, PAGE_TOKENS};
use engine::sample::Choice;
use testkit::checks::Outcome;
use testkit::random::RandomModel;
use testkit::upload;

use crate::card::Limits;
use crate::speed::median;
use crate::subjects::Sizes;

/// Frees its buffers when dropped.
struct Bench<'a> {
    gpu: &'a mut Gpu,
    buffers: Vec<BufferId>,
}

impl Drop for Bench<'_> {
    fn drop(&mut self) {
        for buffer in self.buffers.drain(..) {
            self.gpu.free(buffer);
        }
    }
}

impl Bench<'_> {
    fn own(&mut self, allocate: impl FnOnce(&mut Gpu) -> Result<BufferId>) -> Result<Address> {
        let buffer = allocate(self.gpu)?;
        self.buffers.push(buffer);
        Ok(Address::start_of(buffer))
    }

    /// Copies every second layer to RAM, and points its tensors at the ring. A layer's tensors lie side by side.
    fn move_layers(&mut self, model: &RandomModel, tensors: &mut [Address]) -> Result<Vec<Stream>> {
        let layers = model.program.layer_ops.iter().skip(1).step_by(2).map(|ops| {
            let ids = || model.program.ops[ops.clone()].iter().flat_map(Op::tensors).map(|id| id.0 as usize);
            let ids = ids().min().unwrap_or(0)..ids().max().unwrap_or(0) + 1;
            (ops.clone(), tensors[ids.start], tensors[ids.end].offset - tensors[ids.start].offset, ids)
        });
        let layers: Vec<_> = layers.collect();
        let slot_bytes = layers.iter().map(|&(_, _, bytes, _)| bytes).max().unwrap_or(0);
        let ring = self.own(|gpu| gpu.allocate(2 * slot_bytes))?;
        let mut streams = Vec::new();
        for (ops, start, bytes, ids) in layers {
            let from = self.own(|gpu| gpu.allocate_host(bytes))?;
            let to = ring.plus(streams.len() % 2 * slot_bytes);
            self.gpu.copy(start, from, bytes)?;
            for at in tensors[ids].iter_mut() {
                *at = to.plus(at.offset - start.offset);
            }
            streams.push(Stream { from: Some(from), to, bytes, ops });
        }
        Ok(streams)
    }

    /// The median seconds, and the logits' bits.
    fn time(&mut self, pass: Pass, passes: usize) -> Result<(f64, Vec<u32>)> {
        let run = |_| {
            let began = Instant::now();
            self.gpu.begin(pass)?;
            self.gpu.advance(pass, Limit::NONE).map(|_| began.elapsed().as_secs_f64())
        };
        let seconds = (0..passes).map(run).collect::<Result<_>>()?;
        let mut logits = vec![0.0; pass.program.vocabulary];
        self.gpu.read_logits(0, &mut logits)?;
        Ok((median(seconds), logits.into_iter().map(f32::to_bits).collect()))
    }
}

pub fn measure(gpu: &mut Gpu, model: &RandomModel, sizes: &Sizes, limits: &Limits) -> Outcome {
    let program = &model.program;
    let uploaded = upload(gpu, &model.tensors)?;
    let mut bench = Bench { gpu, buffers: vec![uploaded.buffer] };
    let cache = &CacheLayout::new(program, KvType::F16);
    let mut moved = uploaded.addresses.clone();
    let streams = bench.move_layers(model, &mut moved)?;
    let pages = bench.own(|gpu| gpu.allocate(sizes.chunk.div_ceil(PAGE_TOKENS) * cache.page_bytes))?;
    let copying = streams.iter().map(|stream| stream.bytes).sum::<usize>() as f64 / limits.link;
    println!("Every second layer in RAM; copying them takes {:.2} ms", copying * 1e3);

    let cases =
        [(1, HostLayers::Stream), (1, HostLayers::Cpu), (6, HostLayers::Cpu), (sizes.chunk, HostLayers::Stream)];
    for (rows, host_layers) in cases {
        let mut batch = Batch::default();
        batch.push_span(0, (0..rows).map(|row| Input::Token(row as u32 % 300)));
        batch.push_table(0, (0..rows.div_ceil(PAGE_TOKENS)).map(|page| pages.plus(page * cache.page_bytes)));
        batch.outputs.push(Output::new(rows - 1, Choice::Greedy, false));
        let pass =
            Pass { program, cache, tensors: &uploaded.addresses, batch: &batch, streams: &[], ready_ops: usize::MAX };
        let (resident, expected) = bench.time(pass, sizes.reply.min(7))?;
        bench.gpu.set_host_layers(host_layers);
        let (seconds, logits) = bench.time(Pass { tensors: &moved, streams: &streams, ..pass }, sizes.reply.min(7))?;
        if logits != expected {
            return Err(format!("{rows} rows with {host_layers:?} differ from a resident pass").into());
        }
        let (way, goal) =
            if host_layers == HostLayers::Cpu { ("on the CPU", "") } else { ("streamed", " (goal: 1.1x)") };
        let milliseconds = seconds * 1e3;
        let ratio = seconds / copying.max(resident);
        println!(
            "  {rows:4} rows {way:11}{milliseconds:9.3} ms a pass  {ratio:.2}x the longer of copying and computing{goal}"
        );
    }
    Ok(())
}
