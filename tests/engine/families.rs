//! The families whose layers keep more than keys and values, or read only some of their weights.

use std::time::Duration;

use engine::{
    Budget, Completion, Device, Engine, ErrorKind, Finish, ModelKind, Options, Pooling, Request, SessionId, Source,
    WeightType,
};
use serde_json::json;
use testkit::host::{Host, assert_same, embed, ram, request, tokens};
use testkit::tiny_gguf::Gguf;
use testkit::{tiny, tiny_encoder};

const MODELS: [&str; 7] = ["gemma4", "qwen3.5", "qwen3-moe", "qwen3.5-moe", "gemma4-moe", "gpt-oss", "lfm2-moe"];

fn after(prefix: &[u32], seed: u64, added: usize) -> Request {
    request([prefix, &tokens(added, seed)].concat(), 12)
}

fn turn(host: &Host, session: SessionId, seed: u64) -> Completion {
    host.run(&Request { session: Some(session), ..request(tokens(75, seed), 9) })
}

#[test]
fn chunks_pauses_hits_and_preemption_change_no_reply() {
    let prefix = tokens(70, 0);
    let requests: Vec<Request> = (1..9).map(|seed| after(&prefix[..seed * 8], seed as u64, 11 * seed)).collect();
    for model in MODELS {
        let expected = Host::new(model, |_| ()).run_alone(&requests);
        let mut host = Host::new(model, |options| (options.threads, options.chunk_tokens) = (Some(2), Some(37)));
        assert_same(&host.run_all(&requests), &expected);
        let again = host.run_all(&requests);
        assert_same(&again, &expected);
        assert!(again[7].cached_tokens >= 128, "{model}");

        host.clear_cache().unwrap();
        host.submit_all(&requests);
        host.steps(8);
        host.budget = Some(Duration::ZERO);
        // A pass that is under way is abandoned.
        host.steps(20);
        host.set_budget(ram(host.stats().minimum_budget_bytes)).unwrap();
        assert_same(&host.run_all(&[]), &expected);
        assert!(host.stats().preemptions > 0, "{model}");
    }
}

#[test]
fn a_recurrent_state_serves_the_ends_of_prompts_and_replies_and_forks() {
    ["qwen3.5", "lfm2"].into_iter().for_each(check_kept_states);
}

fn check_kept_states(model: &str) {
    let (host, prompt) = (Host::new(model, |_| ()), tokens(150, 1));
    let reply = host.run(&request(prompt.clone(), 20)).tokens;
    let requests = [
        after(&[&prompt[..], &reply].concat(), 2, 5),
        after(&prompt, 3, 5),
        request(prompt.clone(), 3),
        after(&prompt[..146], 4, 5),
        after(&prompt[..77], 5, 5),
        after(&prompt[..77], 6, 5),
    ];
    let got: Vec<Completion> = requests.iter().map(|request| host.run(request)).collect();
    assert_eq!(got.iter().map(|completion| completion.cached_tokens).collect::<Vec<_>>(), [169, 150, 128, 128, 0, 77]);
    assert_same(&got, &host.run_alone(&requests));
}

#[test]
fn a_saved_session_continues_exactly_from_its_pages() {
    for model in MODELS {
        let host = Host::new(model, |_| ());
        let session = host.create_session();
        (0..2).for_each(|seed| _ = turn(&host, session, seed));
        host.clear_cache().unwrap();
        let saved = host.save_session(session, true).unwrap();
        let other = Host::new(model, |options| options.chunk_tokens = Some(17));
        let got = turn(&other, other.restore_session(&saved).unwrap(), 2);
        assert!(got.cached_tokens >= 128, "{model}: {}", got.cached_tokens);
        assert_same(&[got], &[turn(&host, session, 2)]);
    }
}

#[test]
fn a_session_saved_under_other_rope_factors_is_recomputed() {
    let [short, long] =
        [512, 513].map(|context| Host::new("phi3-short", |options| options.context_tokens = Some(context)));
    let session = short.create_session();
    turn(&short, session, 0);
    let saved = short.save_session(session, true).unwrap();
    let [under_short, under_long] = [&short, &long].map(|host| turn(host, host.restore_session(&saved).unwrap(), 1));
    assert!(under_short.cached_tokens > 0 && under_long.cached_tokens == 0);
    assert_ne!(under_short.logprobs, under_long.logprobs);
}

#[test]
fn only_the_experts_that_a_pass_is_routed_to_are_fetched() {
    let (host, one_token) = (Host::new("qwen3-moe", |_| ()), [request(vec![17], 1)]);
    let expected = host.run_alone(&one_token);
    let whole = host.stats();
    // Two of 20 experts in each of two layers, each three f32 matrices of 32 by 64.
    let routed = 4;
    let expert_bytes = 3 * 32 * 64 * 4;
    // Giving up any expert costs room for all of one layer's, and for one layer without them. That leaves one bank.
    host.set_budget(ram(whole.ram_bytes - 4 * expert_bytes)).unwrap();
    host.run(&request(tokens(3, 1), 30));
    host.run(&request(tokens(3, 3), 30));
    let mut fetched = Vec::new();
    for _ in 0..2 {
        let before = host.stats();
        assert_same(&host.run_alone(&one_token), &expected);
        fetched.push(host.stats().layer_misses - before.layer_misses);
    }
    assert!(host.stats().layers_in_file == 0 && host.stats().layer_bytes_in_file > 0, "{:?}", host.stats());
    assert!((3..=routed).contains(&fetched[0]), "{fetched:?}");
    assert_eq!(fetched[1], routed / 2, "the layer with the bank keeps its recently used experts");
}

#[test]
fn a_mixture_of_experts_replies_the_same_under_a_budget_far_below_its_size() {
    let requests = [request(tokens(20, 1), 3), request(tokens(5, 2), 3)];
    for name in ["qwen3.5-moe", "gemma4-moe", "gpt-oss", "gpt-oss-mxfp4", "lfm2-moe"] {
        let folder = tempfile::tempdir().unwrap();
        tiny::get(name).deepened(120).write(folder.path());
        let create = |budget| {
            Host::new(name, |options| {
                options.model = folder.path().into();
                options.budget = budget;
                options.context_tokens = Some(32);
                options.chunk_tokens = Some(16);
                options.slots = 2;
            })
        };
        let whole = create(Budget::default());
        let expected = whole.run_all(&requests);
        let file_bytes = std::fs::metadata(folder.path().join("model.safetensors")).unwrap().len();
        let budget = whole.stats().minimum_budget_bytes;
        // Most of this is keys and values, which are far larger beside a tiny model's weights than beside a real one's.
        assert!(budget < file_bytes * 11 / 20, "{name} needs {budget} bytes for a file of {file_bytes}");

        let host = create(ram(budget));
        assert_same(&host.run_all(&requests), &expected);
        let stats = host.stats();
        assert!(stats.ram_bytes <= budget && stats.layer_bytes_in_file > file_bytes * 3 / 4, "{name}: {stats:?}");
    }
}

#[test]
fn any_value_of_a_familys_gguf_keys_is_refused_or_runs() {
    let decoders = ["ministral3", "smollm3", "granite4-moe", "qwen3.5-moe", "gemma4-moe", "gpt-oss", "lfm2-moe"];
    let mut files = decoders.map(|name| Gguf::new(name, WeightType::F16)).to_vec();
    files.push(tiny_encoder::get("bert").to_gguf());
    let mut refused = 0;
    let mut ran = 0;
    for gguf in files {
        let architecture = gguf.keys["general.architecture"].as_str().unwrap();
        for key in gguf.keys.keys().filter(|key| key.starts_with(architecture)) {
            for value in [json!(0), json!(1), json!(3), json!(u32::MAX), json!(1e-30), json!([0]), json!(true)] {
                let mut changed = gguf.clone();
                changed.set(key, value.clone());
                let options = Options {
                    device: Device::Cpu,
                    threads: Some(1),
                    ..Options::new(Source::memory(changed.to_bytes()))
                };
                match Engine::create(&options, &mut |_| true).and_then(|engine| run_briefly(&engine)) {
                    Ok(()) => ran += 1,
                    Err(error) => {
                        assert_ne!(error.kind, ErrorKind::Internal, "{key} is {value}: {error}");
                        refused += 1;
                    }
                }
            }
        }
    }
    assert!(refused > 100 && ran > 100, "{refused} were refused, and {ran} ran");
}

fn run_briefly(engine: &Engine) -> engine::Result<()> {
    let is_decoder = engine.info().model.kind == ModelKind::Decoder;
    engine.submit(if is_decoder { request(tokens(3, 1), 2) } else { embed(tokens(3, 1), Pooling::Mean, true) })?;
    while engine.step(None)? > 0 {}
    match engine.poll_completed().unwrap().finish {
        Finish::Failed(error) => Err(error),
        _ => Ok(()),
    }
}
