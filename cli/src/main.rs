//! The command line. Downloads and the terminal live here, so that they stay out of the library.

mod actions;
mod bench;
mod chat;
mod fetch;
mod flags;
mod gguf_names;
mod gpus;
mod hub;
mod inspect;
mod lines;
mod run;
mod serve;
mod wire;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "engine-cli", version, about)]
enum Command {
    /// Reads one JSON request a line, runs them concurrently, and prints one JSON result a line as each ends
    Run(run::Run),
    /// Serves OpenAI's HTTP API
    Serve(serve::Serve),
    /// Talks with a model in the terminal
    Chat(chat::Chat),
    /// Measures speed on fixed workloads
    Bench(bench::Bench),
    /// Shows what a model is, and how much memory it needs with these flags
    Inspect(inspect::Inspect),
    /// Lists the machine's GPUs, with the flags that choose each
    Gpus,
    /// Downloads a model unless it is cached, and prints its path
    Fetch(fetch::Fetch),
}

/// Writes to standard error, which may be closed without harm.
fn note(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "engine-cli: {message}");
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(command) => command.execute(),
        Command::Serve(command) => command.execute(),
        Command::Chat(command) => command.execute(),
        Command::Bench(command) => command.execute(),
        Command::Inspect(command) => command.execute(),
        Command::Gpus => gpus::list(),
        Command::Fetch(command) => command.execute(),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as with `| head`.
        Err(error) if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            note(format_args!("{error:#}"));
            ExitCode::FAILURE
        }
    }
}
