use std::fs;
use std::process::Command;

use engine::weights::WeightType;
use tempfile::TempDir;
use testkit::tiny;
use testkit::tiny_adapter::ADAPTERS;
use testkit::tiny_encoder;
use testkit::tiny_gguf::Gguf;

use crate::{STRICT, in_project, library_folder, output_of};

pub const SHARED: &[&str] = &["-lengine"];
const STATIC: &[&str] = &["-l:libengine.a", "-ldl"];

/// A folder with the models and the reference that the programs expect.
fn workplace() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let (path, llama) = (|name: &str| folder.path().join(name), tiny::get("llama"));
    for name in ["llama", "llama-biased", "mistral"] {
        tiny::write(name, &path(name));
    }
    for name in ["bert-odd", "bert-reranker"] {
        tiny_encoder::get(name).write(&path(name));
    }
    let relevance = &tiny_encoder::get("bert-reranker").relevance;
    fs::write(path("relevance.txt"), format!("{} {}", relevance[0], relevance[1])).unwrap();
    llama.write(&path("thinker"));
    tiny::add_markers(&path("thinker"), ["<think>", "</think>"], false);
    ADAPTERS["plain"].write(&path("adapter"));
    ADAPTERS["plain"].to_gguf().write(&path("adapter.gguf"));
    fs::write(path("archive"), [&b"PAK"[..], &Gguf::new("llama", WeightType::Q8_0).to_bytes(), b"!"].concat()).unwrap();
    llama.write(&path("truncated"));
    fs::File::options().write(true).open(path("truncated/model.safetensors")).unwrap().set_len(20_000).unwrap();
    let mut unsupported = llama.clone();
    unsupported.config["model_type"] = "made-up".into();
    unsupported.write(&path("unsupported"));
    let mut gguf = Gguf::new("llama", WeightType::Q8_0);
    gguf.tensors[0].kind = 999;
    gguf.write(&path("unknown-type.gguf"));
    gguf.set("general.architecture", "made-up");
    gguf.write(&path("made-up.gguf"));
    let numbers = llama.tokens.iter().map(u32::to_string).chain(llama.logprobs.iter().map(f32::to_string));
    fs::write(path("reference.txt"), numbers.collect::<Vec<_>>().join("\n")).unwrap();
    folder
}

/// A new workplace, with `source` built in it as `program`.
pub fn build(source: &str, flags: &[&str]) -> TempDir {
    let folder = workplace();
    let mut compile = Command::new("cc");
    compile.args(STRICT).args(["-std=c11", "-g", "-I"]).arg(in_project("include")).arg("-L").arg(library_folder());
    output_of(
        compile.arg(in_project(source)).args(flags).args(["-pthread", "-lm", "-o", "program"]).current_dir(&folder),
    );
    folder
}

/// What the program prints. `runner` is a command to start it through, if any.
pub fn start(folder: &TempDir, runner: &[&str]) -> String {
    let mut program = Command::new("timeout");
    program.arg("600").args(runner).args(["./program", "llama"]);
    output_of(program.env("LD_LIBRARY_PATH", library_folder()).current_dir(folder))
}

/// Builds a program under the address and undefined-behaviour sanitizers, and gives what it prints.
fn run(source: &str, libraries: &[&str]) -> String {
    start(&build(source, &[&["-fsanitize=address,undefined", "-fno-sanitize-recover=all"], libraries].concat()), &[])
}

#[test]
fn requests_run_from_c() {
    assert_eq!(run("tests/c/requests.c", SHARED), "");
}

#[test]
fn the_static_library_does_the_same() {
    assert_eq!(run("tests/c/requests.c", STATIC), "");
}

#[test]
fn sessions_cache_and_budgets_work_from_c() {
    assert_eq!(run("tests/c/state.c", SHARED), "");
}

#[test]
fn sources_reasoning_adapters_and_embeddings_work_from_c() {
    assert_eq!(run("tests/c/features.c", SHARED), "");
}

#[test]
fn constraints_tools_scores_samplers_and_speculation_work_from_c() {
    assert_eq!(run("tests/c/replies.c", SHARED), "");
}

#[test]
fn encoders_and_rerankers_work_from_c() {
    assert_eq!(run("tests/c/encoders.c", SHARED), "");
}

#[test]
fn the_recall_example_answers_each_question_from_a_fact() {
    let folder = build("examples-c/recall.c", &["-fsanitize=address,undefined", "-lengine"]);
    let printed = start(&folder, &["sh", "-c", r#""$0" "$1" bert-odd bert-reranker"#]);
    assert_eq!(printed.matches("(recalled in ").count(), 3, "{printed}");
}

#[test]
fn a_model_loads_through_a_read_callback_or_from_a_buffer_that_is_then_freed() {
    assert_eq!(run("tests/c/reader.c", SHARED), "");
}

#[test]
fn bad_input_gets_an_error_that_names_it() {
    assert_eq!(run("tests/c/bad_input.c", SHARED), "");
}

#[test]
fn threads_and_callbacks_of_the_host_are_safe() {
    assert_eq!(run("tests/c/host.c", SHARED), "");
}

#[test]
fn a_full_disk_fails_the_save_and_keeps_the_last_one() {
    assert_eq!(run("tests/c/full_disk.c", SHARED), "");
}

#[test]
fn the_library_really_unloads_two_hundred_times() {
    assert_eq!(run("tests/c/reload.c", &["-ldl"]), "");
}

#[test]
fn the_minimal_example_answers_three_chats_in_under_fifty_lines() {
    let source = "examples-c/minimal.c";
    assert_eq!(run(source, SHARED).matches("\n\nQ: ").count(), 3);
    assert!(fs::read_to_string(in_project(source)).unwrap().lines().count() < 50);
}

#[test]
fn the_actions_example_gives_every_character_a_typed_action_each_turn() {
    let printed = run("examples-c/actions.c", SHARED);
    assert!(
        printed.lines().filter(|line| line.starts_with("frame")).count() == 12 && printed.contains("; 0 failed"),
        "{printed}"
    );
}

#[test]
fn the_village_example_hears_everyone() {
    let printed = run("examples-c/village.c", SHARED);
    assert!(printed.contains("(to the player)") && printed.contains("; 17 replies;"), "{printed}");
}
