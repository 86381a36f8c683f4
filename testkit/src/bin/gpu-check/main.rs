//! Checks a GPU back end against the CPU back end, measures it, and writes one report. It needs no files.
//!
//! The work is a list of named [`parts`]. The [`runner`] starts this program again for each, so that a part has a
//! context of its own and its crash or hang spoils no other. A part only prints, and returns how it ended.

mod card;
mod cores;
mod frames;
mod parts;
mod races;
mod runner;
mod sanitizer;
mod shapes;
mod speed;
mod streaming;
mod subjects;
mod tiers;
mod torch;
mod ways;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};
use engine::Device;

use crate::card::Target;
use crate::parts::{Part, Verdict};

/// Checks and measures libengine on a GPU. The exit status is 1 if a part failed.
#[derive(Parser)]
#[command(name = "gpu-check")]
struct Arguments {
    /// The file to write
    #[arg(default_value = "gpu-check.txt")]
    report: PathBuf,
    /// The back end to check
    #[arg(long, default_value = "cuda", value_parser = ["cuda", "vulkan"])]
    device: String,
    /// Which of its GPUs, as `engine-cli gpus` lists them [default: CUDA's first, or Vulkan's best]
    #[arg(long, value_name = "N")]
    device_index: Option<usize>,
    /// Print the names of the parts, and run none
    #[arg(long)]
    list: bool,
    /// Run only these parts or groups, such as check, speed or check/ops/attention
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<String>,
    /// Run the parts in this process and write no file, as a profiler or debugger needs
    #[arg(long, conflicts_with = "report")]
    here: bool,
    /// Use toy models, whose timings mean nothing
    #[arg(long)]
    small: bool,
    /// Stop a part after this long, and count it as failed
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
}

fn select(arguments: &Arguments) -> Vec<Part> {
    let mut parts = parts::all(if arguments.small { &subjects::TOY } else { &subjects::REAL });
    if let Some(unknown) = arguments.only.iter().find(|group| !parts.iter().any(|part| part.is_in(group))) {
        let message = format!("no part is named {unknown}; --list gives the names");
        Arguments::command().error(ErrorKind::InvalidValue, message).exit();
    }
    parts.retain(|part| arguments.only.is_empty() || arguments.only.iter().any(|group| part.is_in(group)));
    parts
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let device = if arguments.device == "cuda" { Device::Cuda } else { Device::Vulkan };
    card::TARGET.get_or_init(|| Target { device, index: arguments.device_index });
    let parts = select(&arguments);
    if arguments.list {
        for part in parts.iter() {
            println!("{}", part.name);
        }
        return ExitCode::SUCCESS;
    }
    if arguments.here {
        return ExitCode::from(parts.iter().map(Part::run).max().unwrap_or(Verdict::Passed).exit_code());
    }
    let timeout = Duration::from_secs(arguments.timeout.into());
    match runner::run(&parts, &arguments.report, arguments.small, timeout) {
        Ok(0) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("gpu-check: {}: {error}", arguments.report.display());
            ExitCode::FAILURE
        }
    }
}
