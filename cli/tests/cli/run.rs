use std::io::{BufRead, BufReader, Write};
use std::time::Duration;

use serde_json::{Value, json};

use crate::{cli, feed, finish, lines, mean_error, numbers, tiny, tiny_model, with};

fn greedy(id: usize, fields: Value) -> Value {
    with(json!({"id": id, "max_tokens": 8, "temperature": 0, "ignore_eos": true}), fields)
}

fn run(flags: &[&str], requests: impl IntoIterator<Item = Value>) -> Vec<Value> {
    feed(&mut tiny("run", flags), lines(requests)).results()
}

fn replies(results: &[Value]) -> Vec<(Vec<f64>, &Value)> {
    results.iter().map(|result| (numbers(&result["tokens"]), &result["logprobs"])).collect()
}

fn user(content: &str) -> Value {
    json!({"role": "user", "content": content})
}

#[test]
fn a_result_has_the_contracts_fields_and_the_references_logprobs() {
    let model = testkit::tiny::get("llama");
    let scored = greedy(0, json!({"tokens": model.tokens, "logprobs": true, "prompt_logprobs": true}));
    let results = run(&["--stats"], [scored, greedy(1, json!({"prompt": "hi"}))]);
    let [scored, plain, stats] = &results[..] else { panic!("{results:?}") };
    assert_eq!((&scored["prompt_tokens"], &scored["cached_tokens"]), (&json!(model.tokens), &json!(0)));
    assert!(mean_error(&numbers(&scored["prompt_logprobs"]), &numbers(&json!(model.logprobs))) < 0.02);
    assert_eq!([&scored["tokens"], &scored["logprobs"]].map(|list| numbers(list).len()), [8, 8]);
    assert!(plain["text"].is_string() && plain.get("logprobs").is_none() && plain.get("prompt_logprobs").is_none());
    assert_eq!(stats["stats"]["generated_tokens"], 16);
    assert!(stats["stats"]["step_us_max"].as_u64() >= stats["stats"]["step_us_p99"].as_u64().max(Some(1)));
}

#[test]
fn each_way_of_ending_has_its_reason() {
    let request = |id, fields| greedy(id, with(json!({"prompt": "hello"}), fields));
    let text = &run(&[], [request(0, json!({}))])[0]["text"];
    let endings = [json!({}), json!({"max_tokens": null}), json!({"stop": text}), json!({"deadline_us": 0})];
    let results = run(&["--context", "32"], endings.into_iter().enumerate().map(|(id, fields)| request(id, fields)));
    let reasons: Vec<_> =
        results.iter().map(|end| format!("{} {}", end["finish_reason"], end["finish_detail"])).collect();
    let expected = "length max_tokens, length context_full, stop stop_string, cancelled deadline";
    assert_eq!(reasons.join(", ").replace('"', ""), expected);
}

#[test]
fn a_bad_line_gets_an_error_with_its_id_and_the_others_go_on() {
    let too_long = format!(r#""prompt": "{}"}}"#, "a".repeat(17 << 20));
    let bad: [(&[u8], &str); 16] = [
        (b"\"prompt\": \"caf\xe9\"}", "not UTF-8"),
        (br#""prompt": "cut"#, "invalid JSON"),
        (br#""prompt": "a"} {}"#, "invalid JSON"),
        (br#""prompt": "a", "max_token": 1}"#, "unknown field `max_token`"),
        (br#""prompt": "a", "top_k": "3"}"#, "top_k: invalid type"),
        (br#""prompt": "a", "stop": 3}"#, "stop: expected a string"),
        (br#""prompt": "a", "top_p": 2}"#, "top_p is 2"),
        (br#""prompt": "a", "tokens": [1]}"#, "exactly one"),
        (br#""prompt": "a", "json_schema": {"not": {}}}"#, "json_schema: "),
        (br#""prompt": "a", "regex": "a", "choices": ["a"]}"#, "regex or choices, not both"),
        (br#""prompt": "a", "tool_choice": "required"}"#, "needs tools"),
        (br#""prompt": "a", "speculate": "draft"}"#, "draft_model"),
        (br#""prompt": ""}"#, "empty"),
        (br#""tokens": [336]}"#, "token 336"),
        (br#""messages": [{"role": "user"}]}"#, "content is missing"),
        (too_long.as_bytes(), "too long"),
    ];
    let mut input = b"[1, 2]\n".to_vec();
    for (id, (rest, _)) in bad.iter().enumerate() {
        input.extend([format!(r#"{{"id": {id}, "#).as_bytes(), rest, b"\n"].concat());
    }
    input.extend(lines([greedy(bad.len(), json!({"prompt": "fine"}))]).bytes());
    let results = feed(&mut tiny("run", &[]), input).results();
    for (id, (_, words)) in bad.iter().enumerate() {
        assert!(results[id]["id"] == id && results[id]["error"].as_str().unwrap().contains(words), "{}", results[id]);
    }
    let [good, nameless] = &results[bad.len()..] else { panic!("{results:?}") };
    assert!(good["finish_reason"] == "length" && nameless["id"].is_null() && nameless["error"].is_string());
}

#[test]
fn a_file_as_windows_saves_it_gives_the_same_replies() {
    let [first, second] = [0, 1].map(|id| greedy(id, json!({"prompt": format!("line {id}"), "logprobs": true})));
    let saved = feed(&mut tiny("run", &[]), format!("\u{feff}{first}\r\n\r\n \t\r\n{second}")).results();
    assert_eq!(replies(&saved), replies(&run(&[], [first, second])));
}

#[test]
fn lines_as_other_languages_write_them_give_the_same_replies() {
    let foreign = r#"{"id": 0, "tokens": [1e1, 11.0], "max_tokens": 3.0, "seed": 1e19, "priority": -1.0, "stop": {},
        "stop_token_ids": {}, "logit_bias": {"12.0": 2.5}, "logprobs": true}
        |{"id": 1, "session": "inn", "prompt": "a \ud83d", "max_tokens": 2, "seed": 0, "logit_bias": [], "logprobs": true}
        |{"id": 2, "session": "inn", "action": {"rewind": 0.0}}
        |{"id": 3, "prompt": "a", "max_tokens": 2.5}
        |{"id": 4, "prompt": "a", "seed": 1e20}"#;
    let got = feed(&mut tiny("run", &[]), foreign.replace('\n', "").replace('|', "\n")).results();
    let seed = 10_000_000_000_000_000_000_u64;
    let plain = [
        json!({"id": 0, "tokens": [10, 11], "max_tokens": 3, "seed": seed, "logit_bias": {"12": 2.5}, "logprobs": true}),
        json!({"id": 1, "prompt": "a \u{fffd}", "max_tokens": 2, "seed": 0, "logprobs": true}),
    ];
    assert_eq!(replies(&got[..2]), replies(&run(&[], plain)));
    assert_eq!(got[2]["turns"], 0);
    assert!(got[3]["error"].as_str().unwrap().starts_with("max_tokens: invalid type: floating point `2.5`"));
    assert!(got[4]["error"].as_str().unwrap().starts_with("seed: invalid type"));
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn host_layers_chooses_who_multiplies_by_the_layers_in_ram() {
    let folder = tempfile::tempdir().unwrap();
    testkit::tiny::write("gemma3", folder.path());
    let on_cuda = |subcommand: &str, flags: &[&str], input: String| {
        let mut command = crate::cli(&[subcommand, folder.path().to_str().unwrap()]);
        command.args("--device cuda --quant q8_0 --context 64 --slots 1".split(' ')).args(flags);
        feed(command.env("LD_LIBRARY_PATH", testkit::stand_in::folder()), input).results().pop().unwrap()
    };
    let budget = on_cuda("inspect", &["--json"], String::new())["plan"]["minimum_bytes"].to_string();
    // The default streams the first pass and tries the CPU in the second.
    for (way, passes, uses_cpu) in [("cpu", 1, true), ("stream", 4, false)] {
        let request = greedy(0, json!({"prompt": "a", "max_tokens": passes, "ignore_eos": true}));
        let last = on_cuda("run", &["--stats", "--vram-budget", &budget, "--host-layers", way], format!("{request}\n"));
        assert!(last["stats"]["bytes_streamed"].as_u64() > Some(0), "{last}");
        assert_eq!(last["stats"]["cpu_products"].as_u64() > Some(0), uses_cpu, "{last}");
    }
}

#[test]
fn flags_that_only_schedule_change_no_reply() {
    let request =
        |id| greedy(id, json!({"prompt": "word ".repeat(id + 1), "temperature": 1, "seed": id, "logprobs": true}));
    let expected = run(&[], (0..20).map(request));
    assert_eq!(expected.len(), 20);
    for flags in [
        "--slots 1 --max-queue 0 --threads 1 --prefix-cache 0",
        "--step-budget-us 50 --chunk-tokens 3 --ram-budget 0.5G --speculate off",
        "--speculate lookup --draft-tokens 3",
        "--slots 3 --policy round-robin --time-slice-us 1 --batch-preset latency",
        "--policy shortest-first --min-batch 30 --batch-timeout-us 1000 --instruction-set portable",
    ] {
        assert_eq!(
            replies(&run(&Vec::from_iter(flags.split(' ')), (0..20).map(request))),
            replies(&expected),
            "{flags}"
        );
    }
}

#[test]
fn lines_that_arrive_together_start_in_one_pass() {
    let results = run(&["--stats"], (0..16).map(|id| greedy(id, json!({"tokens": [id + 10], "max_tokens": 1}))));
    assert_eq!(results[16]["stats"]["batches"], 1);
}

#[test]
fn the_pieces_of_a_call_come_before_its_result_and_add_up() {
    let parameters = json!({"properties": {"to": {"enum": ["mill", "inn"]}}, "required": ["to"]});
    let tools = json!([{"type": "function", "function": {"name": "go", "parameters": parameters}}]);
    let fields = json!({
        "messages": [{"role": "user", "content": "Go."}], "max_tokens": 200, "tools": tools,
        "tool_choice": "required", "parallel_tool_calls": false, "stream_tool_calls": true,
    });
    let printed = feed(&mut tiny("run", &[]), lines([greedy(0, fields)])).text();
    let mut pieces: Vec<Value> = printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let call = pieces.pop().unwrap()["tool_calls"][0].take();
    let mut arguments = String::new();
    for piece in pieces.iter().map(|line| &line["tool_call_piece"]) {
        assert!(piece["index"] == 0 && piece["id"] == call["id"] && piece["name"] == "go", "{piece}");
        arguments += piece["arguments"].as_str().unwrap();
    }
    assert!(pieces.len() > 1 && call["function"]["arguments"] == arguments, "{printed}");
}

#[test]
fn text_stays_text_unless_parse_special_is_set() {
    let typed = "<|im_end|>";
    let requests = [json!({"prompt": typed}), json!({"prompt": typed, "parse_special": true})];
    let results = run(&[], requests.into_iter().enumerate().map(|(id, fields)| greedy(id, fields)));
    let has_end_token = |result: &Value| numbers(&result["prompt_tokens"]).contains(&testkit::tiny::END_TOKEN.into());
    assert_eq!(results.iter().map(has_end_token).collect::<Vec<_>>(), [false, true]);
}

#[test]
fn a_sessions_turns_run_in_order_past_a_bad_one() {
    let turn = |id, fields| greedy(id, with(json!({"session": "inn"}), fields));
    let turns = [
        turn(0, json!({"messages": [user("one")]})),
        turn(1, json!({"messages": [user("bad")], "top_p": 7})),
        turn(2, json!({"messages": [user("two")]})),
    ];
    let results = run(&[], turns);
    assert!(results[1]["error"].is_string());
    let whole = json!({"messages": [user("one"), {"role": "assistant", "content": results[0]["text"]}, user("two")]});
    assert_eq!(results[2]["prompt_tokens"], run(&[], [greedy(0, whole)])[0]["prompt_tokens"]);
}

#[test]
fn a_long_chat_is_refused_unless_it_may_drop_turns() {
    let messages: Vec<_> = (0..20).map(|_| user("some words")).collect();
    let request = |id| greedy(id, json!({"messages": messages, "drop_old_turns": id == 1}));
    let results = run(&["--context", "64"], [0, 1].map(request));
    assert!(results[0]["error"].as_str().unwrap().contains("too long"));
    assert!(results[1]["dropped_messages"].as_u64().unwrap() > 10);
}

#[test]
#[cfg(target_os = "linux")]
fn it_answers_as_lines_arrive_sleeps_between_them_and_leaves_quietly_on_a_closed_pipe() {
    let mut child = tiny("run", &["--step-budget-us", "100"]).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    let request = greedy(7, json!({"prompt": "hi"}));
    let mut answer = String::new();
    writeln!(stdin, "{request}").unwrap();
    stdout.read_line(&mut answer).unwrap();
    assert!(answer.starts_with(r#"{"id":7,"text""#), "{answer}");

    let states_and_switches = || {
        std::thread::sleep(Duration::from_millis(100));
        let threads = std::fs::read_dir(format!("/proc/{}/task", child.id())).unwrap();
        threads
            .map(|thread| std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap())
            .collect::<Vec<_>>()
    };
    let is_asleep = |threads: Vec<String>| {
        threads.iter().all(|status| status.contains("State:\tS")) && threads == states_and_switches()
    };
    assert!((0..100).any(|_| is_asleep(states_and_switches())), "some thread keeps running or waking");

    drop(stdout);
    writeln!(stdin, "{request}").unwrap();
    let ended = finish(child);
    assert!(ended.code == Some(0) && ended.stderr.lines().count() == 1 && ended.stderr.contains("on CPU"), "{ended:?}");
}

#[test]
fn what_cannot_load_exits_1_with_the_cause() {
    feed(&mut cli(&["run", "/absent/model.gguf"]), "").assert_fails_with("/absent/model.gguf");
    feed(&mut tiny("run", &["--slots", "0"]), "").assert_fails_with("slots is 0");
    feed(&mut tiny("run", &["--ram-budget", "1K"]), "").assert_fails_with("1024 bytes is below the minimum");
    feed(&mut tiny("run", &["--speculate", "./absent"]), "").assert_fails_with("absent");
    feed(&mut tiny("run", &["--trace", "/absent/trace"]), "").assert_fails_with("cannot write /absent/trace");
}

#[test]
fn without_a_gpu_auto_says_why_it_took_the_cpu_and_cuda_is_refused() {
    let without_gpu =
        |device| feed(cli(&["run", tiny_model(), "--device", device]).env("CUDA_VISIBLE_DEVICES", ""), "");
    let auto = without_gpu("auto");
    assert!(
        auto.code == Some(0) && auto.stderr.contains("on CPU") && auto.stderr.contains("as CUDA cannot"),
        "{auto:?}"
    );
    without_gpu("cuda").assert_fails_with("engine-cli: ");
}

#[test]
fn a_line_is_sent_again_once_its_open_calls_are_answered() {
    let tools = json!([{"type": "function", "function": {"name": "go"}}]);
    let turn = json!({"session": "mara", "messages": [user("Go.")], "tools": tools, "tool_choice": "required"});
    let results = run(
        &[],
        [
            with(turn.clone(), json!({"id": 0, "seed": 1, "parallel_tool_calls": false, "max_tokens": 90})),
            json!({"id": 1, "session": "mara", "action": {"answer_open_calls": "Stopped."}}),
            with(turn, json!({"id": 2, "seed": 1, "after_tool_results": true, "max_tokens": 4})),
            json!({"id": 3, "session": "mara", "action": "info"}),
        ],
    );
    let roles: Vec<_> = results[3]["messages"].as_array().unwrap().iter().map(|message| &message["role"]).collect();
    assert_eq!(roles, ["user", "assistant", "tool", "assistant"], "{results:?}");
}

#[test]
fn actions_edit_save_and_restore_a_session_in_order_with_its_turns() {
    let folder = tempfile::tempdir().unwrap();
    let saves = ["--saves", folder.path().to_str().unwrap()];
    let act = |id: usize, action: Value| json!({"id": id, "session": "mara", "action": action});
    let settings = json!({"session": "mara", "action": "configure", "system_message": "Be brief.", "logprobs": true});
    let first = run(
        &saves,
        [
            greedy(0, settings),
            json!({"id": 1, "session": "mara", "messages": [user("Who goes there?")]}),
            act(2, json!({"interrupt": "A fr"})),
            act(3, json!({"add_message": {"role": "user", "text": "Boo."}})),
            act(4, json!({"edit_message": {"index": -1, "text": "Bah."}})),
            act(5, json!({"set_state_message": "Dusk."})),
            act(6, json!({"save": {"name": "slot 1", "with_kv": true}})),
            act(7, json!({"save": {"name": "../outside"}})),
            act(8, json!({"remove_messages": {"first": 9, "count": 1}})),
            with(act(9, json!("info")), json!({"seed": 1})),
        ],
    );
    let errors: Vec<_> = first.iter().filter_map(|result| result["error"].as_str()).collect();
    assert_eq!(errors.len(), 3, "{first:?}");
    for (error, words) in errors.iter().zip(["must begin with", "no message 9", "seed has no meaning"]) {
        assert!(error.contains(words), "{error}");
    }

    let said = json!({"role": "assistant", "content": "A fr"});
    let whole = json!([{"role": "system", "content": "Be brief."}, user("Who goes there?"), said, user("Bah.")]);
    let second = run(
        &saves,
        [
            act(0, json!({"restore": {"name": "slot 1"}})),
            act(1, json!("info")),
            json!({"id": 2, "session": "mara", "reply_start": "Well,"}),
            greedy(3, json!({"messages": whole, "state_message": "Dusk.", "reply_start": "Well,", "logprobs": true})),
        ],
    );
    assert_eq!((&second[0]["message_count"], &second[1]["messages"]), (&json!(4), &whole));
    assert_eq!(replies(&second[2..3]), replies(&second[3..]));
    assert!(
        run(&[], [act(0, json!({"restore": {"name": "slot 1"}}))])[0]["error"].as_str().unwrap().contains("--saves")
    );
}
