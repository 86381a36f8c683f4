//! SmolLM2 and Granite 4.0 from the hub, against transformers in f32. `LIBENGINE_SKIP_REAL_MODELS=1` skips these tests.

use std::io::{BufRead, BufReader, Write};
use std::process::Command;

use serde_json::{Value, json};

use crate::{cli, feed, lines, mean_error, numbers, with};

const SKIP: &str = "LIBENGINE_SKIP_REAL_MODELS";
const SMALL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const GRANITE: &str = "ibm-granite/granite-4.0-350m";
/// Where the reference's two best tokens are closer than this, rounding may rightly pick either.
const CLOSE_CALL: f64 = 0.05;

/// Brings the model into the cache, unless it is to be skipped.
pub fn is_fetched(model: &str) -> bool {
    if std::env::var_os(SKIP).is_some() {
        // Past the test harness's capture, so that it is seen.
        std::io::stderr().write_all(format!("SKIPPED: {model} is not checked, as {SKIP} is set\n").as_bytes()).unwrap();
        return false;
    }
    let fetched = feed(&mut cli(&["fetch", model]), "");
    assert_eq!(fetched.code, Some(0), "{}Set {SKIP}=1 to test without it.", fetched.stderr);
    true
}

/// The model's cases, once it is in the cache; `None` if it is to be skipped.
fn cases(model: &str) -> Option<Vec<Value>> {
    if !is_fetched(model) {
        return None;
    }
    let fixture = match model {
        GRANITE => include_str!("../../../tests/fixtures/granite.json"),
        _ => include_str!("../../../tests/fixtures/smollm2.json"),
    };
    let fixture: Value = serde_json::from_str(fixture).unwrap();
    Some(fixture[model]["cases"].as_array().unwrap().clone())
}

fn check(command: &mut Command, cases: &[Value], most_error: f64) {
    let request = |(id, case): (usize, &Value)| {
        let settings = json!({"temperature": 0, "logprobs": true, "prompt_logprobs": true, "tools": case["tools"]});
        let max_tokens = numbers(&case["tokens"]).len();
        with(
            settings,
            json!({"id": id, "prompt": case["prompt"], "messages": case["messages"], "max_tokens": max_tokens}),
        )
    };
    let results = feed(command, lines(cases.iter().enumerate().map(request))).results();
    assert_eq!(results.len(), cases.len());
    let mut got = Vec::new();
    let mut expected = Vec::new();
    for (result, case) in results.iter().zip(cases) {
        assert_eq!(result["prompt_tokens"], case["prompt_tokens"], "{result}");
        let (tokens, reference) = (numbers(&result["tokens"]), numbers(&case["tokens"]));
        let same = tokens.iter().zip(&reference).take_while(|(ours, theirs)| ours == theirs).count();
        if same == reference.len() {
            assert_eq!(result["text"], case["text"]);
        } else {
            assert!(numbers(&case["margins"])[same] < CLOSE_CALL, "{} is not {}", result["text"], case["text"]);
        }
        for (all, source) in [(&mut got, result), (&mut expected, case)] {
            all.extend(numbers(&source["prompt_logprobs"]).iter().chain(&numbers(&source["logprobs"])[..same]));
        }
    }
    let error = mean_error(&got, &expected);
    println!("mean logprob error {error:.4} over {} tokens", got.len());
    assert!(error < most_error);
}

#[test]
fn smollm2_matches_transformers_on_the_cpu() {
    for model in [SMALL, "HuggingFaceTB/SmolLM2-360M-Instruct"] {
        let Some(cases) = cases(model) else { continue };
        check(&mut cli(&["run", model, "--device", "cpu"]), &cases, 0.02);
    }
}

#[test]
fn granite_matches_transformers_on_the_cpu() {
    let Some(cases) = cases(GRANITE) else { return };
    let command = || cli(&["run", GRANITE, "--device", "cpu"]);
    check(&mut command(), &cases[1..], 0.01);
    // The text that offers tools is sensitive to rounding: its error is 0.05 if the products' inputs are in bf16.
    check(&mut command(), &cases[..1], 0.015);
}

#[test]
fn granite_calls_a_tool_when_it_needs_one_and_answers_from_the_result() {
    let Some(cases) = cases(GRANITE) else { return };
    let mut child = cli(&["run", GRANITE, "--device", "cpu"]).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
    let mut say = |message: Value| -> Value {
        let settings = json!({"session": "talk", "tool_choice": "auto", "temperature": 0, "max_tokens": 48});
        writeln!(input, "{}", with(settings, json!({"messages": [message], "tools": cases[0]["tools"]}))).unwrap();
        serde_json::from_str(&output.next().unwrap().unwrap()).unwrap()
    };
    let asked = say(cases[0]["messages"][0].clone());
    let [call] = &asked["tool_calls"].as_array().unwrap_or_else(|| panic!("{asked}"))[..] else { panic!("{asked}") };
    assert_eq!(call["function"], json!({"name": "get_weather", "arguments": r#"{"city": "Oslo"}"#}));

    let answered = say(with(cases[0]["messages"][2].clone(), json!({"tool_call_id": call["id"]})));
    assert_eq!(answered["prompt_tokens"], cases[0]["prompt_tokens"]);
    assert!(answered["tool_calls"].is_null() && answered["text"].as_str().unwrap().contains("-7"), "{answered}");
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn smollm2_gives_the_reference_reply_on_cuda_through_the_stand_in() {
    let Some(cases) = cases(SMALL) else { return };
    let mut command = cli(&["run", SMALL, "--device", "cuda", "--slots", "1", "--chunk-tokens", "64"]);
    check(command.env("LD_LIBRARY_PATH", testkit::stand_in::folder()), &cases[..1], 0.02);
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn smollm2_gives_the_cpus_bits_on_vulkan_alone_and_in_a_crowd() {
    if !is_fetched(SMALL) {
        return;
    }
    let loader = std::path::PathBuf::from(std::env::var_os("LIBENGINE_VULKAN_LOADER").expect("run scripts/test"));
    let on_lavapipe = |arguments: &[&str], input: String| {
        feed(cli(arguments).env("LD_LIBRARY_PATH", loader.parent().unwrap()), input)
    };
    let listed = on_lavapipe(&["gpus"], String::new()).text();
    assert!(
        listed.contains("--device vulkan --device-index 0  llvmpipe") && listed.contains("(software, "),
        "{listed}"
    );

    let request = |(id, prompt)| json!({"id": id, "prompt": prompt, "max_tokens": 4, "seed": 5, "logprobs": true});
    let requests = lines(["The capital of France is", "One, two,", "Rain"].into_iter().enumerate().map(request));
    let answers = |flags: &[&str]| -> Vec<_> {
        let results = on_lavapipe(&[&["run", SMALL, "--quant", "q4_0"], flags].concat(), requests.clone()).results();
        results.iter().map(|result| (result["tokens"].clone(), numbers(&result["logprobs"]))).collect()
    };
    let expected = answers(&["--device", "cpu", "--slots", "1"]);
    assert_eq!(
        answers(&["--device", "vulkan", "--device-index", "0", "--slots", "2", "--chunk-tokens", "16"]),
        expected
    );
}
