//! Scratch must hold every kind of pass. An earlier, larger pass hides a shortage, so each check starts without one.

use engine::backend::{Backend, PassShape};
use engine::model::{self, CacheLayout, KvType};
use engine::{Device, Finish, Pooling, Request};

use crate::host::{Host, assert_same, embed, request, tokens};
use crate::{Feed, Rig, tiny};

/// Passes of `rows` rows with the most and the fewest spans, outputs and pools.
fn extreme_passes(rows: usize, width: usize) -> Vec<Vec<Feed>> {
    let feed = |sequence: usize, len: usize| Feed::new(sequence, 0, &tokens(len, sequence as u64));
    let pooled = |sequence, len| Feed { pooled: Some((len, vec![0.0; width])), ..feed(sequence, len).with_outputs(0) };
    vec![
        vec![feed(0, 1)],
        vec![feed(0, rows).with_outputs(0)],
        vec![feed(0, rows)],
        vec![pooled(0, rows)],
        vec![feed(0, 1), pooled(1, rows - 1)],
        (0..rows).map(|sequence| feed(sequence, 1)).collect(),
        (0..rows).map(|sequence| pooled(sequence, 1)).collect(),
    ]
}

/// Each pass fits the scratch that was reserved for its shape, and gives the same results in scratch that it sizes itself.
pub fn extreme_passes_fit(backend: &mut dyn Backend, family: &str, rows: usize) {
    let folder = tempfile::tempdir().unwrap();
    tiny::write(family, folder.path());
    let model = model::load(folder.path(), None).unwrap();
    let cache = CacheLayout::new(&model.program, KvType::F16);
    let mut rig = Rig::new(backend, &model.program, &model.tensors, KvType::F16).unwrap();
    for (index, feeds) in extreme_passes(rows, model.program.width).iter().enumerate() {
        rig.backend.release_scratch();
        let unreserved = (rig.run(feeds).unwrap(), rig.pooled().unwrap());

        let outputs = rig.batch.outputs.len() + rig.batch.pooled_ranges.len();
        let shape = PassShape { rows: rig.batch.inputs.len(), outputs, context_tokens: rows };
        let needed = rig.backend.scratch_needed(&model.program, &cache, shape).unwrap();
        rig.backend.release_scratch();
        rig.backend.reserve_scratch(&model.program, &cache, shape).unwrap();
        let reserved = (rig.run(feeds).unwrap(), rig.pooled().unwrap());
        assert_eq!(rig.backend.scratch_bytes(), needed, "{family}, pass {index}");
        assert!(reserved == unreserved, "{family}, pass {index}");
    }
}

/// Each task is the first that an engine runs, with one slot and 96 tokens in a pass. Its results equal those of an
/// engine with many slots and short passes.
pub fn every_task_runs_on_a_fresh_engine(device: Device, family: &str) {
    let prompt = tokens(96, 1);
    let host = |slots: usize, chunk_tokens: usize| {
        Host::new(family, |options| {
            options.device = device;
            options.slots = slots;
            options.chunk_tokens = Some(chunk_tokens);
            options.context_tokens = Some(256);
        })
    };
    let tasks = [
        embed(prompt.clone(), Pooling::Mean, true),
        embed(prompt.clone(), Pooling::Last, false),
        Request { prompt_logprobs: true, top_logprobs: 5, ..request(prompt.clone(), 2) },
        Request { continuations: vec!["no".into(), "a long, long way off".repeat(3)], ..request(prompt, 0) },
    ];
    let expected = host(64, 32).run_alone(&tasks);
    for (task, expected) in tasks.iter().zip(expected) {
        let got = host(1, 96).run(task);
        assert_eq!(got.finish, Finish::MaxTokens, "{family}");
        assert_eq!((&got.embedding, &got.scores), (&expected.embedding, &expected.scores), "{family}");
        assert_same(&[got], &[expected]);
    }
}
