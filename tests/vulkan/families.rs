//! Every family and feature through an engine, against transformers and against the CPU's bits.

use engine::backend::cpu::{Cpu, InstructionSet};
use engine::backend::gpu::HostLayers;
use engine::backend::{Backend, vulkan};
use engine::model::{self, CacheLayout, KvType};
use engine::tier::Home;
use engine::{Budget, Device, Engine, Hooks, Options, Pooling, Request, SessionId};
use testkit::gpu_engines::{LEAST_LAYERS, STEP_BUDGETS, deepened, score, trio, vram};
use testkit::host::{Host, assert_same, embed, request, tokens};
use testkit::lavapipe::Lavapipe;
use testkit::same_bits::{RECORDED, write_cases};
use testkit::tiny::{self, Tiny};
use testkit::tiny_adapter::{ADAPTERS, load, with};
use testkit::{Rig, scratch_checks, tiny_encoder};

use crate::support::{finish_within_budget, on_cpu, on_vulkan, try_on, untested};

/// Between them they have every op of a decoder.
const EVERY_OP: [&str; 4] = ["gemma4-moe", "qwen3.5-moe", "gpt-oss", "lfm2"];

fn without_validation() -> Lavapipe {
    let lavapipe = Lavapipe::take();
    lavapipe.change(|settings| settings.skips_validation = true);
    lavapipe
}

/// 330 tokens, so past every window, ten pages and a segment. The tolerance is that of the CPU's test.
#[test]
fn every_family_matches_transformers_with_the_cpus_bits() {
    let _lavapipe = without_validation();
    for name in tiny::NAMES {
        let expected = tiny::get(name);
        let folder = tempfile::tempdir().unwrap();
        Tiny { dtype: "F32".into(), ..expected.clone() }.write(folder.path());
        let unquantized = |options: &mut Options| {
            options.model = folder.path().into();
            options.quantize = None;
            options.chunk_tokens = None;
            // The context chooses among LongRoPE's factors, as the length of the text does in transformers.
            options.context_tokens = Some(330);
        };
        let requests = [score(expected.tokens.clone())];
        let got = on_vulkan(name, unquantized).run_all(&requests);
        let errors = got[0].prompt_logprobs.iter().zip(&expected.logprobs).map(|(got, wanted)| (got - wanted).abs());
        let error = errors.max_by(f32::total_cmp).unwrap();
        assert!(error < 0.01, "{name} is off by {error}");
        assert_same(&got, &on_cpu(name, unquantized).run_all(&requests));
    }
}

#[test]
fn every_weight_type_gives_the_digest_that_every_processor_does() {
    let _lavapipe = without_validation();
    let folder = tempfile::tempdir().unwrap();
    let line = |case: &testkit::same_bits::Case| {
        let options = Options { device: Device::Vulkan, ..case.options(folder.path()) };
        case.line(&Engine::create_with(&options, untested(), &mut |_| true).unwrap())
    };
    assert_eq!(write_cases(folder.path()).iter().map(line).collect::<String>(), RECORDED);
}

#[test]
fn every_op_gives_the_cpus_bits_from_ram_and_from_the_file() {
    let lavapipe = Lavapipe::take();
    let requests = [request(tokens(4, 2), 4), request(tokens(41, 1), 3)];
    let ways = [(Home::Host, HostLayers::Stream), (Home::Host, HostLayers::Cpu), (Home::File, HostLayers::Stream)];
    for (index, name) in EVERY_OP.into_iter().chain(["gemma4"]).enumerate() {
        let model = deepened(name, LEAST_LAYERS);
        let expected = on_cpu(name, |options| options.model = model.path().into()).run_alone(&requests);
        let (home, host_layers) = ways[(index + 1) % 3];
        let mut host = on_vulkan(name, |options| {
            options.model = model.path().into();
            options.host_layers = host_layers;
        });
        let pipelines = lavapipe.counters().calls_of("vkCreateComputePipelines");
        assert_same(&host.run_all(&requests), &expected);
        host.clear_cache().unwrap();
        host.evict_layers(0..host.info().layers, home).unwrap();
        host.budget = STEP_BUDGETS[index % 3];
        assert_same(&host.run_all(&requests), &expected);
        let stats = host.stats();
        assert!(stats.layers_in_vram == 0 && stats.layer_misses > 0, "{name}: {stats:?}");
        assert_eq!(stats.cpu_products > 0, name == "lfm2", "{name}");
        assert_eq!(lavapipe.counters().calls_of("vkCreateComputePipelines"), pipelines, "{name} compiled in a step");
    }
}

#[test]
fn experts_come_from_ram_or_the_file_as_rows_are_routed_to_them() {
    let lavapipe = Lavapipe::take();
    let short = |options: &mut Options| {
        options.quantize = None;
        options.context_tokens = Some(64);
    };
    let expected = on_cpu("qwen3-moe", short).run_all(&trio());
    let mut host = on_vulkan("qwen3-moe", short);
    for (ram_bytes, step_budget) in [None, Some(0)].into_iter().zip(STEP_BUDGETS) {
        host.clear_cache().unwrap();
        host.set_budget(Budget { ram_bytes, ..vram(host.stats().minimum_budget_bytes) }).unwrap();
        host.budget = step_budget;
        let misses = host.stats().layer_misses;
        host.submit_all(&trio());
        assert_same(&finish_within_budget(&host, &lavapipe), &expected);
        assert!(host.stats().layer_misses > misses);
    }
}

#[test]
fn adapters_embeddings_constraints_and_drafts_give_the_cpus_bits() {
    let _lavapipe = Lavapipe::take();
    let adapter = &ADAPTERS["plain"];
    let run = |host: Host| {
        let adapted = |request| with(load(&host, adapter).unwrap(), 0.7, request);
        let mean = embed(adapter.tokens(), Pooling::Mean, false);
        let mut requests = vec![adapted(request(adapter.tokens(), 4)), adapted(mean.clone()), mean];
        requests.extend(testkit::reply_checks::mixed_requests(6));
        host.run_all(&requests)
    };
    let (got, expected) = (run(on_vulkan(&adapter.model, |_| ())), run(on_cpu(&adapter.model, |_| ())));
    assert_same(&got, &expected);
    assert!(got.iter().map(|got| &got.embedding).eq(expected.iter().map(|expected| &expected.embedding)));
    assert!(!got[1].embedding.is_empty() && got[1].embedding != got[2].embedding);
    testkit::reply_checks::speculation_changes_no_reply(10, None, |change| on_vulkan("llama", change));
}

#[test]
fn encoders_pass_the_self_test_and_match_transformers_with_the_cpus_bits() {
    let lavapipe = Lavapipe::take();
    for model in tiny_encoder::NAMES.map(tiny_encoder::get) {
        let host = model.host(|options| options.device = Device::Vulkan);
        let pipelines = lavapipe.counters().calls_of("vkCreateComputePipelines");
        model.assert_matches_transformers(&host, 2e-3);
        let results = |host: &Host| tiny_encoder::results(&host.run_all(&model.requests()));
        assert_eq!(results(&host), results(&model.host(|_| ())));
        assert_eq!(lavapipe.counters().calls_of("vkCreateComputePipelines"), pipelines);
        lavapipe.change(|settings| settings.skips_validation = true);
    }
}

#[test]
fn every_op_passes_the_self_test() {
    let _lavapipe = without_validation();
    for name in EVERY_OP {
        try_on(Device::Vulkan, name, Hooks::default(), |_| ()).unwrap();
    }
}

/// A device that conforms wholly uses the KV in a CPU's saves, and the CPU uses its.
#[test]
fn pages_and_states_hold_the_same_bytes_as_on_the_cpu() {
    let _lavapipe = Lavapipe::take();
    let gpu = &mut vulkan::open_first().unwrap();
    let cpu = &mut Cpu::new(InstructionSet::available()[0], 1).unwrap();
    for (name, kv_type) in [("llama-odd", KvType::F16), ("qwen3.5", KvType::Q8), ("lfm2", KvType::F16)] {
        let folder = tempfile::tempdir().unwrap();
        tiny::write(name, folder.path());
        let model = model::load(folder.path(), None).unwrap();
        let page_bytes = CacheLayout::new(&model.program, kv_type).page_bytes;
        let pages = |backend: &mut dyn Backend| {
            let mut rig = Rig::new(backend, &model.program, &model.tensors, kv_type).unwrap();
            rig.run_sequence(0, &tokens(37, 1), 37).unwrap();
            let addresses = rig.batch.pages.iter().copied().chain(rig.batch.states.iter().map(|state| state.after));
            let mut pages: Vec<_> = addresses.map(|address| (address, vec![0; page_bytes])).collect();
            for (address, bytes) in pages.iter_mut() {
                rig.backend.read(*address, bytes).unwrap();
            }
            pages.into_iter().map(|(_, bytes)| bytes).collect::<Vec<_>>()
        };
        assert!(pages(gpu) == pages(cpu), "{name}");
    }
}

#[test]
fn a_saved_session_keeps_its_kv_and_goes_on_as_on_the_cpu() {
    let _lavapipe = Lavapipe::take();
    let turn = |host: &Host, session: SessionId, seed| {
        host.run(&Request { session: Some(session), ..request(tokens(75, seed), 4) })
    };
    let (gpu, cpu) = (on_vulkan("qwen3.5", |_| ()), on_cpu("qwen3.5", |_| ()));
    let session = gpu.create_session();
    turn(&gpu, session, 1);
    let saved = gpu.save_session(session, true).unwrap();
    let other = on_vulkan("qwen3.5", |_| ());
    let [got, expected] = [&other, &cpu].map(|host| turn(host, host.restore_session(&saved).unwrap(), 2));
    // Lavapipe flushes subnormals, so it must not claim to be the CPU.
    assert_ne!(gpu.info().arithmetic_id, cpu.info().arithmetic_id);
    assert_eq!([got.cached_tokens, expected.cached_tokens], [64, 0]);
    assert_same(&[got], &[expected]);
}

#[test]
fn extreme_passes_fit_their_scratch() {
    let _lavapipe = without_validation();
    let mut gpu = vulkan::open_first().unwrap();
    for family in EVERY_OP {
        scratch_checks::extreme_passes_fit(&mut gpu, family, 17);
    }
}
