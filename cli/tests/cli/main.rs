//! `engine-cli` as its users run it.

mod commands;
mod hub;
mod real_encoders;
mod real_models;
mod replies;
mod run;
mod sources;

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;

use serde_json::Value;

/// A tiny model, in a folder whose name is not ASCII.
fn tiny_model() -> &'static str {
    const FOLDER: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/模型 Данные é");
    static WRITTEN: OnceLock<()> = OnceLock::new();
    WRITTEN.get_or_init(|| testkit::tiny::write("llama", Path::new(FOLDER)));
    FOLDER
}

fn cli(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_engine-cli"));
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A subcommand on the tiny model.
fn tiny(subcommand: &str, flags: &[&str]) -> Command {
    cli(&[&[subcommand, tiny_model(), "--device", "cpu"], flags].concat())
}

#[derive(Debug)]
struct Ended {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

fn finish(child: Child) -> Ended {
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ended { code: output.status.code(), stdout, stderr }
}

fn feed(command: &mut Command, input: impl AsRef<[u8]>) -> Ended {
    let mut child = command.spawn().unwrap();
    let input = input.as_ref();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        finish(child)
    })
}

fn lines(requests: impl IntoIterator<Item = Value>) -> String {
    requests.into_iter().map(|request| format!("{request}\n")).collect()
}

impl Ended {
    fn text(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// In the order of their ids, which are numbers; lines without one come last.
    fn results(self) -> Vec<Value> {
        let mut results: Vec<Value> = self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        results.sort_by_key(|result| result["id"].as_u64().unwrap_or(u64::MAX));
        results
    }

    fn assert_fails_with(self, words: &str) {
        assert!(self.code == Some(1) && self.stdout.is_empty() && self.stderr.contains(words), "{words}: {self:?}");
    }
}

fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().unwrap_or_else(|| panic!("{list} is no list")).iter().map(|item| item.as_f64().unwrap()).collect()
}

fn mean_error(got: &[f64], expected: &[f64]) -> f64 {
    assert_eq!(got.len(), expected.len());
    got.iter().zip(expected).map(|(got, expected)| (got - expected).abs()).sum::<f64>() / got.len() as f64
}

/// `base` with the fields of `more`.
fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}
