use std::fs;
use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::{feed, finish, lines, tiny};

#[test]
fn chat_gives_the_replies_of_one_session() {
    let flags = ["--temperature", "0", "--max-tokens", "10", "--system", "Be brief."];
    let printed = feed(&mut tiny("chat", &flags), "one\r\n\ntwo\n").text();
    let first = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "one"}]);
    let turns = [first, json!([{"role": "user", "content": "two"}])].into_iter().enumerate();
    let requests =
        turns.map(|(id, new)| json!({"id": id, "session": "s", "messages": new, "temperature": 0, "max_tokens": 10}));
    let results = feed(&mut tiny("run", &[]), lines(requests)).results();
    let visible = |text: &str| text.replace(char::is_control, "");
    assert_eq!(
        visible(&printed),
        results.iter().map(|result| visible(result["text"].as_str().unwrap())).collect::<String>()
    );
    assert!(!visible(&printed).is_empty());
}

#[test]
#[cfg(unix)]
fn ctrl_c_stops_a_reply_and_not_the_chat() {
    // Without its end token the model talks until the context is full.
    let folder = tempfile::tempdir().unwrap();
    testkit::tiny::write("llama", folder.path());
    let mut config = testkit::tiny::get("llama").config.clone();
    config["eos_token_id"] = Value::Null;
    testkit::tiny::write_json(&folder.path().join("config.json"), &config);
    let flags =
        ["chat", folder.path().to_str().unwrap(), "--device", "cpu", "--temperature", "0", "--step-budget-us", "1"];
    let mut child = crate::cli(&flags).spawn().unwrap();
    writeln!(child.stdin.as_ref().unwrap(), "hello").unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    assert!(
        std::process::Command::new("sh").arg("-c").arg(format!("kill -INT {}", child.id())).status().unwrap().success()
    );
    child.stdout.take().map(|mut rest| std::thread::spawn(move || std::io::copy(&mut rest, &mut std::io::sink())));
    let ended = finish(child);
    assert!(ended.code == Some(0) && ended.stderr.contains("stopped"), "{ended:?}");
}

#[test]
fn inspect_shows_the_model_and_a_plan_that_follows_the_flags() {
    let inspect = |flags: &[&str]| feed(&mut tiny("inspect", &[&["--json"], flags].concat()), "").results().remove(0);
    let plain = inspect(&[]);
    let small = inspect(&["--quant", "q4_0", "--kv-dtype", "q8"]);
    let tensors = &testkit::tiny::get("llama").tensors;
    assert_eq!(plain["model"]["parameters"], tensors.iter().map(|t| t.shape.iter().product::<usize>()).sum::<usize>());
    assert_eq!(small["model"]["weight_type"], "Q4_0");
    for part in ["layer_bytes", "kv_bytes"] {
        assert!(small["plan"][part].as_u64().unwrap() < plain["plan"][part].as_u64().unwrap(), "{part}");
    }
    assert!(
        feed(&mut tiny("inspect", &["--slots", "3", "--context", "99"]), "").text().contains("3 slots of 99 tokens")
    );
}

#[test]
fn bench_runs_every_workload_and_writes_its_files() {
    let folder = tempfile::tempdir().unwrap();
    let printed = feed(tiny("bench", &["--rounds", "1", "--csv", "steps.csv"]).current_dir(&folder), "").text();
    let names: Vec<_> = printed.lines().filter_map(|line| line.split_whitespace().next()).collect();
    let workloads = "prefill decode deep squad crowd town return frame backlog load edit story json filter";
    let scenes = "queue penalties phrases cancels branches sessions saves regrowth";
    assert_eq!(
        names.join(" "),
        format!("{workloads} urgent prompts, prompts, replies, dialogue stalls {scenes} embed")
    );
    assert!(fs::read_to_string(folder.path().join("steps.csv")).unwrap().starts_with("step,step_us\n0,"));

    let profile =
        feed(tiny("bench", &["decode", "--profile", "--trace", "trace.json"]).current_dir(&folder), "").text();
    let shares =
        profile.lines().filter_map(|line| line.split_once('%')).map(|(share, _)| share.trim().parse::<f64>().unwrap());
    assert!((shares.sum::<f64>() - 100.0).abs() < 1.0 && profile.lines().count() > 4, "{profile}");
    let trace: Value = serde_json::from_slice(&fs::read(folder.path().join("trace.json")).unwrap()).unwrap();
    assert_eq!(trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == "step").count(), 64);
}
