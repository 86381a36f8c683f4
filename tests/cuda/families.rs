//! Every family of models, adapters and embeddings, through an engine on the stand-in driver.

use engine::backend::gpu::HostLayers;
use engine::tier::Home;
use engine::weights::WeightType;
use engine::{Budget, Device, Pooling, Request, SessionId, Source};
use testkit::gpu_engines::{FAMILIES, LEAST_LAYERS, score};
use testkit::host::{Host, assert_same, embed, request, tokens};
use testkit::stand_in::StandIn;
use testkit::tiny::{self, Tiny};
use testkit::tiny_adapter::{ADAPTERS, load, with};
use testkit::tiny_gguf::{self, Gguf};

use crate::support::{STEP_BUDGETS, deepened, finish_within_budget, on_cuda, trio, vram};

/// Queries, keys, values and softmax weights are rounded to f16. A fault in any one part moves results by more.
const TOLERANCE: f32 = 0.015;

#[track_caller]
fn assert_close(name: &str, got: &[f32], expected: &[f32]) {
    assert_eq!(got.len(), expected.len(), "{name}");
    let error = got.iter().zip(expected).map(|(got, wanted)| (got - wanted).abs()).max_by(f32::total_cmp).unwrap();
    assert!(error < TOLERANCE, "{name} is off by {error}");
}

fn unquantized(name: &str, model: Option<Source>) -> Host {
    Host::new(name, |options| {
        options.device = Device::Cuda;
        options.slots = 4;
        // The context chooses among LongRoPE's factors, as the length of the text does in transformers.
        options.context_tokens = Some(330);
        if let Some(model) = model {
            options.model = model;
        }
    })
}

/// 330 tokens, so past every window, ten pages and a segment.
#[test]
fn every_family_matches_transformers() {
    let _stand_in = StandIn::take();
    for name in tiny::NAMES {
        let expected = tiny::get(name);
        let folder = tempfile::tempdir().unwrap();
        Tiny { dtype: "F32".into(), ..expected.clone() }.write(folder.path());
        let host = unquantized(name, Some(folder.path().into()));
        assert_close(name, &host.run(&score(expected.tokens.clone())).prompt_logprobs, &expected.logprobs);
    }
}

#[test]
fn gguf_files_match_transformers() {
    let _stand_in = StandIn::take();
    for name in tiny_gguf::NAMES {
        let host = unquantized(name, Some(Source::memory(Gguf::new(name, WeightType::F32).to_bytes())));
        let Tiny { tokens, logprobs, .. } = tiny::get(name);
        assert_close(name, &host.run(&score(tokens[..49].to_vec())).prompt_logprobs, &logprobs[..48]);
    }
}

#[test]
fn every_family_replies_the_same_from_ram_from_the_file_and_from_its_prefix_cache() {
    let _stand_in = StandIn::take();
    let requests = [request(tokens(4, 2), 4), request(tokens(41, 1), 3)];
    let ways = [(Home::Host, HostLayers::Stream), (Home::Host, HostLayers::Cpu), (Home::File, HostLayers::Stream)];
    for (index, name) in FAMILIES.into_iter().enumerate() {
        let model = deepened(name, LEAST_LAYERS);
        let mut expected = None;
        for (turn, (home, host_layers)) in ways.into_iter().enumerate() {
            let mut host = on_cuda(name, |options| {
                options.model = model.path().into();
                options.host_layers = host_layers;
            });
            let expected = expected.get_or_insert_with(|| host.run_alone(&requests));
            host.evict_layers(0..host.info().layers, home).unwrap();
            host.budget = STEP_BUDGETS[(index + turn) % 3];
            let got = host.run_all(&requests);
            assert_same(&got, expected);
            assert_eq!(got[1].cached_tokens >= 32, turn == 0, "{name}");
            let stats = host.stats();
            assert!(stats.layers_in_vram == 0 && stats.layer_misses > 0, "{name}: {stats:?}");
            let has_experts = name.ends_with("-moe") || name == "gpt-oss";
            assert_eq!(stats.cpu_products > 0, host_layers == HostLayers::Cpu && !has_experts, "{name}");
        }
    }
}

#[test]
fn every_family_continues_exactly_from_a_saved_session() {
    let _stand_in = StandIn::take();
    let turn =
        |host: &Host, session: SessionId, prompt| host.run(&Request { session: Some(session), ..request(prompt, 3) });
    for name in FAMILIES {
        let saver = on_cuda(name, |_| ());
        let loader = on_cuda(name, |options| options.chunk_tokens = Some(17));
        let session = saver.create_session();
        turn(&saver, session, tokens(75, 1));
        let restored = loader.restore_session(&saver.save_session(session, true).unwrap()).unwrap();
        let got = turn(&loader, restored, tokens(9, 2));
        assert_eq!(got.cached_tokens, 64, "{name}");
        let expected = saver.run_alone(&[request(got.prompt_tokens.clone(), 3)]);
        assert_same(&[got], &expected);
    }
}

#[test]
fn a_recurrent_state_survives_preemption() {
    let stand_in = StandIn::take();
    let host = on_cuda("qwen3.5", |options| options.slots = 1);
    let requests = [request(tokens(40, 1), 8), Request { priority: -1, ..request(tokens(40, 2), 3) }];
    let expected = host.run_alone(&requests);
    host.clear_cache().unwrap();
    host.submit(requests[0].clone()).unwrap();
    host.steps(5);
    host.submit(requests[1].clone()).unwrap();
    host.set_budget(vram(host.stats().minimum_budget_bytes)).unwrap();
    host.steps(1);
    assert_same(&finish_within_budget(&host, &stand_in), &expected);
    assert_eq!(host.stats().preemptions, 1);
}

#[test]
fn experts_come_from_ram_or_the_file_as_rows_are_routed_to_them() {
    let stand_in = StandIn::take();
    let create = |budget| {
        on_cuda("qwen3-moe", |options| {
            options.quantize = None;
            options.context_tokens = Some(64);
            options.budget = budget;
        })
    };
    let whole = create(Budget::default());
    let expected = whole.run_all(&trio());
    let full = whole.stats();
    drop(whole);
    let between = (full.vram_bytes + full.minimum_budget_bytes) / 2;
    let cases = [(between, None), (full.minimum_budget_bytes, None), (between, Some(0))];
    for (index, (vram_bytes, ram_bytes)) in cases.into_iter().enumerate() {
        stand_in.change(|settings| settings.hasty_uploads = index as u64 % 2);
        let mut host = create(Budget { ram_bytes, ..vram(vram_bytes) });
        host.budget = STEP_BUDGETS[index];
        host.submit_all(&trio());
        while host.stats().generated_tokens < 12 {
            host.steps(1);
        }
        let stats = host.stats();
        assert_same(&finish_within_budget(&host, &stand_in), &expected);
        let outside = if ram_bytes.is_none() { stats.layer_bytes_in_ram } else { stats.layer_bytes_in_file };
        assert!(outside > 0 && stats.layer_misses > 0, "{stats:?}");
    }
}

#[test]
fn adapters_and_embeddings_match_peft_and_transformers() {
    let _stand_in = StandIn::take();
    for (name, adapter) in ADAPTERS.iter() {
        let host = unquantized(&adapter.model, None);
        let adapted = |request| with(load(&host, adapter).unwrap(), 1.0, request);
        let [mean, last] = [Pooling::Mean, Pooling::Last].map(|pooling| embed(adapter.tokens(), pooling, false));
        let got = host.run_all(&[adapted(score(adapter.tokens())), mean.clone(), adapted(mean), last]);
        assert_close(name, &got[0].prompt_logprobs, &adapter.logprobs);
        assert_close(name, &got[1].embedding, &adapter.plain_mean_state);
        assert_close(name, &got[2].embedding, &adapter.mean_state);
        assert_close(name, &got[3].embedding, &adapter.plain_last_state);
    }
}

#[test]
fn adapters_mix_in_a_batch_of_streamed_layers_and_stay_apart_in_the_cache() {
    let _stand_in = StandIn::take();
    let adapter = &ADAPTERS["plain"];
    let model = deepened(&adapter.model, LEAST_LAYERS);
    let host = on_cuda("llama", |options| {
        options.model = model.path().into();
        options.host_layers = HostLayers::Cpu;
    });
    let id = load(&host, adapter).unwrap();
    let requests = [1.0, 0.0, -0.5].map(|scale| with(id, scale, request(tokens(36, 1), 4)));
    let expected = host.run_alone(&requests);
    assert!(expected[1..].iter().all(|other| other.logprobs != expected[0].logprobs));
    host.clear_cache().unwrap();
    host.evict_layers(0..4, Home::Host).unwrap();
    for cached_tokens in [0, 35] {
        let together = host.run_all(&requests);
        assert_same(&together, &expected);
        assert!(together.iter().all(|completion| completion.cached_tokens == cached_tokens));
    }
    assert!(host.stats().bytes_streamed > 0);
}
