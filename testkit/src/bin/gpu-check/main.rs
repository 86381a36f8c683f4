//! Checks the CUDA back end against the CPU back end, measures it, and writes one report. It needs no files.

mod card;
mod speed;
mod streaming;
mod tiers;
mod torch;

use std::error::Error;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::process::ExitCode;

use engine::backend::Backend;
use engine::backend::cpu::{Cpu, InstructionSet};
use engine::backend::cuda::{Cuda, Settings};
use engine::system::default_threads;
use testkit::checks::{self, Outcome, Pair};
use testkit::gpu_checks;

const USAGE: &str = "usage: gpu-check [--small] [--no-checks] [REPORT]
  --small      measure a toy model, to test this program; the timings mean nothing
  --no-checks  only measure, as when tuning a kernel
  REPORT       the file to write (default: gpu-check.txt)";

/// Each line is written at once, so that a crash or a hang leaves the lines before it.
pub struct Report {
    file: File,
    failures: usize,
}

impl Report {
    pub fn line(&mut self, text: impl std::fmt::Display) -> Outcome {
        // The file is what counts, should the reader of the output go away.
        let _ = writeln!(std::io::stdout(), "{text}");
        Ok(writeln!(self.file, "{text}")?)
    }

    fn outcome(&mut self, what: &str, outcome: Outcome) -> Outcome {
        match outcome {
            Ok(()) => self.line(format_args!("  passed  {what}")),
            Err(error) => self.failure(what, &*error),
        }
    }

    pub fn failure(&mut self, what: &str, error: &dyn Error) -> Outcome {
        self.failures += 1;
        self.line(format_args!("  FAILED  {what}: {error}"))
    }
}

fn check(cuda: &mut Cuda, report: &mut Report) -> Outcome {
    let mut cpu = Cpu::new(InstructionSet::available()[0], default_threads().min(8))?;
    report.line(format_args!("\nChecks against {}", cpu.info().name))?;
    for (name, check) in checks::ALL.into_iter().chain(testkit::request_checks::ALL).chain(gpu_checks::ALL) {
        report.outcome(name, check(&mut Pair { subject: cuda, trusted: &mut cpu, same_floats: false }))?;
    }
    for tile in speed::TILES {
        cuda.force_tile(Some(tile));
        let outcome = checks::quantized_types(&mut Pair { subject: cuda, trusted: &mut cpu, same_floats: false });
        report.outcome(&format!("every quantized type in the {tile:?} tile"), outcome)?;
    }
    cuda.force_tile(None);
    report.outcome("layers in RAM and in the file", tiers::check())
}

fn run(report: &mut Report, flags: &[OsString]) -> Outcome {
    let has = |name: &str| flags.iter().any(|flag| flag == name);
    let mut cuda = Cuda::with(Settings::with_threads(default_threads())?)?;
    report.line(format_args!("libengine {} on {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS))?;
    let free_mib = cuda.available_bytes()? >> 20;
    report.line(format_args!("{}, {free_mib} MiB free", cuda.info().arithmetic))?;
    if !has("--no-checks") {
        check(&mut cuda, report)?;
    }
    let toy = has("--small") || cuda.info().name.starts_with("Stand-in");
    if toy {
        report.line("\nTHE TIMINGS BELOW ARE MEANINGLESS: they only show that the measuring code runs.")?;
    }
    speed::measure(&mut cuda, report, toy)
}

fn main() -> ExitCode {
    let (flags, paths): (Vec<_>, Vec<_>) =
        std::env::args_os().skip(1).partition(|argument| argument.as_encoded_bytes().starts_with(b"-"));
    if flags.iter().any(|flag| flag != "--small" && flag != "--no-checks") || paths.len() > 1 {
        eprintln!("{USAGE}");
        return ExitCode::from(2);
    }
    let path = std::path::PathBuf::from(paths.into_iter().next().unwrap_or("gpu-check.txt".into()));
    let passed = File::create(&path).map_err(Box::from).and_then(|file| {
        let mut report = Report { file, failures: 0 };
        run(&mut report, &flags).or_else(|error| report.failure("stopped", &*error))?;
        let failures = report.failures;
        report.line(format_args!("\n{failures} failed")).map(|()| failures == 0)
    });
    passed.map(|passed| ExitCode::from(u8::from(!passed))).unwrap_or_else(|error: Box<dyn Error>| {
        eprintln!("cannot write {}: {error}", path.display());
        ExitCode::FAILURE
    })
}
