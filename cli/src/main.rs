//! The command line. Downloads and the terminal live here, so that they stay out of the library.

mod flags;
mod lines;
mod run;
mod wire;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
#[command(name = "engine-cli", version, about)]
enum Command {
    /// Reads one JSON request a line, runs them concurrently, and prints one JSON result a line as each ends
    Run(run::Run),
}

/// Writes to standard error, which may be closed without harm.
fn note(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "engine-cli: {message}");
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(command) => command.execute(),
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
