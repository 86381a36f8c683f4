//! LoRA adapters against PEFT, and beside everything else that the engine does.

use engine::ErrorKind::{self, BadFile, InvalidArgument, NotFound, OutOfMemory, Unsupported};
use engine::weights::WeightType;
use engine::{AdapterId, Request, Result, Source};
use serde_json::{Value, json};
use testkit::host::{Host, assert_same, ram, request, tokens};
use testkit::tiny_adapter::{ADAPTERS, TinyAdapter, load, with};
use testkit::tiny_gguf::Gguf;

/// The f16 cache moves these models' results by about 0.002; an adapter moves them by about 1.
#[track_caller]
pub fn assert_close(got: &[f32], expected: &[f32]) {
    assert_eq!(got.len(), expected.len());
    assert!(got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 0.01), "{got:?} is not {expected:?}");
}

fn scores(host: &Host, adapter: &TinyAdapter, id: AdapterId, scale: f32) -> Vec<f32> {
    host.run(&with(id, scale, Request { prompt_logprobs: true, ..request(adapter.tokens(), 0) })).prompt_logprobs
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert!(error.kind == kind && error.message.contains(cause), "{error:?} is not {kind:?} for {cause:?}");
}

#[test]
fn adapters_match_peft() {
    for adapter in ADAPTERS.values() {
        let host = Host::new(&adapter.model, |_| {});
        assert_close(&scores(&host, adapter, load(&host, adapter).unwrap(), 1.0), &adapter.logprobs);
    }
}

#[test]
fn either_container_of_adapter_fits_either_container_of_model() {
    let adapter = &ADAPTERS["plain"];
    let model = Source::memory(Gguf::new(&adapter.model, WeightType::F16).to_bytes());
    for host in [Host::new(&adapter.model, |_| {}), Host::new(&adapter.model, |options| options.model = model)] {
        for id in [load(&host, adapter), host.load_adapter(Source::memory(adapter.to_gguf().to_bytes()))] {
            assert_close(&scores(&host, adapter, id.unwrap(), 1.0), &adapter.logprobs);
        }
    }
}

#[test]
fn a_scale_multiplies_alpha_and_zero_turns_the_adapter_off() {
    let mut adapter = ADAPTERS["plain"].clone();
    adapter.config["lora_alpha"] = json!(-16);
    let host = Host::new(&adapter.model, |_| {});
    let id = load(&host, &adapter).unwrap();
    assert_close(&scores(&host, &adapter, id, -0.25), &adapter.logprobs);
    assert_close(&scores(&host, &adapter, id, 0.0), &testkit::tiny::get(&adapter.model).logprobs[..47]);
    assert_refused(host.submit(with(id, f32::NAN, request(vec![5], 1))), InvalidArgument, "scale is NaN");
}

#[test]
fn adapters_mix_in_a_batch_and_stay_apart_in_the_cache() {
    let mut other = ADAPTERS["plain"].clone();
    other.tensors.retain(|tensor| !tensor.name.contains("k_proj"));
    let host = Host::new(&other.model, |options| options.chunk_tokens = Some(50));
    let first = load(&host, &ADAPTERS["plain"]).unwrap();
    let second = load(&host, &other).unwrap();
    let plain = request(tokens(100, 1), 6);
    let requests =
        [(first, 1.0), (second, 1.0), (first, 0.5), (first, 0.0)].map(|(id, scale)| with(id, scale, plain.clone()));
    let expected = host.run_alone(&requests);
    assert!(expected[1..].iter().all(|other| other.logprobs != expected[0].logprobs));

    host.clear_cache().unwrap();
    for cached_tokens in [0, 99] {
        let together = host.run_all(&requests);
        assert_same(&together, &expected);
        assert!(together.iter().all(|completion| completion.cached_tokens == cached_tokens));
    }
    assert_eq!(host.cached_tokens(plain.clone()).unwrap().0, 99);
    assert_eq!(host.cached_tokens(with(second, 2.0, plain)).unwrap().0, 0);
}

#[test]
fn a_saved_session_keeps_its_adapters_kv_for_that_adapter_alone() {
    let adapter = &ADAPTERS["plain"];
    let turn = |session, seed| Request { session: Some(session), ..request(tokens(70, seed), 4) };
    let host = Host::new(&adapter.model, |_| {});
    let id = load(&host, adapter).unwrap();
    let session = host.create_session();
    host.run(&with(id, 1.0, turn(session, 1)));
    let saved = [false, true].map(|with_kv| host.save_session(session, with_kv).unwrap());

    for (scale, reuses) in [(1.0, true), (0.0, false)] {
        let [recomputed, restored] = saved.each_ref().map(|saved| {
            let host = Host::new(&adapter.model, |_| {});
            let session = host.restore_session(saved).unwrap();
            host.run(&with(load(&host, adapter).unwrap(), scale, turn(session, 2)))
        });
        assert_eq!(restored.cached_tokens > 0, reuses);
        assert_same(&[restored], &[recomputed]);
    }
}

#[test]
fn an_unloaded_adapter_serves_its_requests_and_is_then_freed() {
    let host = Host::new("llama-biased", |_| {});
    let id = load(&host, &ADAPTERS["plain"]).unwrap();
    let requests = [with(id, 1.0, request(tokens(40, 1), 9))];
    let expected = host.run_alone(&requests);
    host.submit_all(&requests);
    host.unload_adapter(id).unwrap();
    host.steps(2);
    assert!(host.stats().adapter_bytes > 0);
    assert_refused(host.submit(requests[0].clone()), NotFound, "no adapter");
    assert_refused(host.unload_adapter(id), NotFound, "no adapter");
    assert_same(&host.finish(), &expected);
    host.steps(1);
    assert_eq!((host.stats().adapter_bytes, host.stats().memory_pending), (0, 0));
}

#[test]
fn an_adapter_counts_against_the_budget_and_displaces_layers() {
    let adapter = &ADAPTERS["rslora"];
    let host = Host::new(&adapter.model, |_| {});
    let set_budget = |bytes: u64| host.set_budget(ram(bytes));
    let without = host.stats().minimum_budget_bytes;
    let id = load(&host, adapter).unwrap();
    let short = request(tokens(9, 1), 4);
    let expected = host.run(&with(id, 1.0, short.clone()));
    let bytes = host.stats().adapter_bytes;
    assert_refused(set_budget(without + bytes - 1), OutOfMemory, "below the minimum");

    set_budget(without + 2 * bytes).unwrap();
    let again = load(&host, adapter).unwrap();
    assert_refused(load(&host, adapter), OutOfMemory, "no room for an adapter");
    host.clear_cache().unwrap();
    assert_same(&[host.run(&with(again, 1.0, short))], &[expected]);
    let stats = host.stats();
    assert_eq!((stats.adapter_bytes, stats.ram_bytes, stats.layers_in_ram), (2 * bytes, stats.ram_budget_bytes, 0));
}

#[test]
fn what_is_not_plain_lora_is_refused_by_name() {
    let host = Host::new("llama-biased", |_| {});
    let changed = |change: &dyn Fn(&mut TinyAdapter)| {
        let mut adapter = ADAPTERS["plain"].clone();
        change(&mut adapter);
        load(&host, &adapter)
    };
    let settings = json!({
        "use_dora": true, "peft_type": "LOHA", "bias": "all", "modules_to_save": ["lm_head"], "lora_bias": true,
        "init_lora_weights": "pissa", "alora_invocation_tokens": [5], "something_new": 1, "alpha_pattern": {"(?<=a)": 1}
    });
    for (name, value) in settings.as_object().unwrap() {
        assert_refused(changed(&|adapter| adapter.config[name] = Value::clone(value)), Unsupported, name);
    }
    for (from, to, kind, cause) in [
        ("q_proj.lora_A.weight", "q_proj.lora_magnitude_vector", Unsupported, "lora_magnitude_vector"),
        ("layers.0.mlp.up_proj", "embed_tokens", Unsupported, "adapting embed_tokens"),
        ("layers.1.", "layers.7.", InvalidArgument, "has no such matrix"),
        ("q_proj.lora_A", "qkv_proj.lora_A", BadFile, "lacks its A or its B"),
    ] {
        let rename = |adapter: &mut TinyAdapter| {
            adapter.tensors.iter_mut().for_each(|tensor| tensor.name = tensor.name.replace(from, to))
        };
        assert_refused(changed(&rename), kind, cause);
    }
    assert_refused(changed(&|adapter| adapter.tensors[0].center = f32::NAN), BadFile, "not finite");
    assert_refused(load(&host, &ADAPTERS["patterns"]), InvalidArgument, "for another model");
    let mut gated_query = ADAPTERS["plain"].clone();
    gated_query.tensors.retain(|tensor| tensor.name.contains("layers.1.self_attn.q_proj"));
    assert_refused(load(&Host::new("qwen3.5", |_| {}), &gated_query), Unsupported, "q_proj is not supported");
    let model = Gguf::new("llama", WeightType::F16).to_bytes();
    assert_refused(host.load_adapter(Source::memory(model)), InvalidArgument, "not an adapter");
    let gguf = Source::memory(ADAPTERS["plain"].to_gguf().to_bytes());
    assert_refused(Host::new("gemma3", |_| {}).load_adapter(gguf.clone()), InvalidArgument, "for a llama model");
    assert_refused(engine::model::load(gguf, None).map(drop), InvalidArgument, "this is an adapter");
}
