//! Runs this program's short checks under NVIDIA's `compute-sanitizer`, where that is installed.

use std::io::{BufRead, BufReader};
use std::process::Command;

use testkit::checks::Outcome;

use crate::parts::Skipped;
use crate::subjects::Sizes;

/// `initcheck` is left out: a tile reads the unwritten rows past a pass's last, and drops their results.
pub const TOOLS: [&str; 3] = ["memcheck", "racecheck", "synccheck"];
/// The toolkit's folder is often not on the search path.
const PROGRAMS: [&str; 2] = ["compute-sanitizer", "/usr/local/gpu/bin/compute-sanitizer"];

pub fn check(tool: &str, sizes: &Sizes) -> Outcome {
    // The toy models run every op. Only memcheck is quick enough for the sizes at which kernels change course.
    let parts = if tool == "memcheck" && !sizes.is_toy { "check/self-test,check/ops" } else { "check/self-test" };
    let own_path = std::env::current_exe()?;
    let (reader, writer) = std::io::pipe()?;
    let run = |program| {
        let mut command = Command::new(program);
        // The library checks each driver call itself, and expects some to fail.
        command.args(["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "20"]);
        command.arg(&own_path).args(["--here", "--small", "--only", parts]).args(crate::card::target().flags());
        command.stdout(writer.try_clone().ok()?).stderr(writer.try_clone().ok()?).spawn().ok()
    };
    let mut child = PROGRAMS.into_iter().find_map(run).ok_or(Skipped("compute-sanitizer is not installed".into()))?;
    drop(writer);
    // Each line is passed on at once, so that a run that is stopped keeps its findings.
    let mut is_supported = true;
    for line in BufReader::new(reader).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        is_supported &= !line.contains("Device not supported");
        println!("{line}");
    }
    let status = child.wait()?;
    if !is_supported {
        return Err(Skipped("compute-sanitizer does not work on this machine".into()).into());
    }
    if status.success() { Ok(()) } else { Err(format!("compute-sanitizer ended with {status}").into()) }
}
