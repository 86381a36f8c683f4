//! Runs each part in a process of its own, and gathers what they print into the report.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::parts::{Part, Verdict};

/// Each line is written at once, so that a run that is cut short leaves the lines before it.
struct Report(File);

impl Report {
    fn line(&mut self, text: impl std::fmt::Display) -> io::Result<()> {
        // The file is what counts, should the reader of the output go away.
        let _ = writeln!(io::stdout(), "{text}");
        writeln!(self.0, "{text}")
    }
}

/// Returns how many parts failed.
pub fn run(parts: &[Part], path: &Path, is_small: bool, timeout: Duration) -> io::Result<usize> {
    let mut report = Report(File::create(path)?);
    report.line(format_args!("libengine {} on {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS))?;
    if is_small {
        report.line("THE TIMINGS BELOW ARE MEANINGLESS: they only show that the measuring code runs.")?;
    }
    let mut verdicts = Vec::new();
    for part in parts {
        report.line(format_args!("\n{}", part.name))?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--here", "--only", &part.name]).args(is_small.then_some("--small"));
        command.args(crate::card::target().flags());
        let began = Instant::now();
        let verdict = supervise(command, began + timeout, &mut report)?;
        report.line(format_args!("{} {} in {:.1} s", word(verdict), part.name, began.elapsed().as_secs_f64()))?;
        verdicts.push(verdict);
    }

    report.line("")?;
    for (part, &verdict) in parts.iter().zip(&verdicts).filter(|(_, verdict)| **verdict != Verdict::Passed) {
        report.line(format_args!("{} {}", word(verdict), part.name))?;
    }
    let [passed, skipped, failed] = [Verdict::Passed, Verdict::Skipped, Verdict::Failed]
        .map(|wanted| verdicts.iter().filter(|&&verdict| verdict == wanted).count());
    report.line(format_args!("{passed} passed, {skipped} skipped, {failed} failed"))?;
    Ok(failed)
}

fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Passed => "passed",
        Verdict::Skipped => "SKIPPED",
        Verdict::Failed => "FAILED",
    }
}

/// Copies the command's output and errors to the report until it ends, or stops it at the deadline.
fn supervise(mut command: Command, deadline: Instant, report: &mut Report) -> io::Result<Verdict> {
    let (reader, writer) = io::pipe()?;
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    let mut child = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
    // The command holds ends of the pipe, which would keep it open.
    drop(command);
    let (sender, lines) = mpsc::channel();
    std::thread::spawn(move || {
        BufReader::new(reader).split(b'\n').map_while(Result::ok).try_for_each(|line| sender.send(line))
    });
    loop {
        match lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(line) => report.line(format_args!("  {}", String::from_utf8_lossy(&line).trim_end()))?,
            Err(RecvTimeoutError::Disconnected) => break,
            Err(RecvTimeoutError::Timeout) => {
                // A sanitizer or PyTorch that the part has started would keep the card busy.
                #[cfg(unix)]
                Command::new("/bin/sh").args(["-c", &format!("kill -KILL -{}", child.id())]).status()?;
                child.kill()?;
                report.line("  It was stopped for taking too long; --timeout allows more.")?;
                break;
            }
        }
    }
    let status = child.wait()?;
    let has_code = |verdict: &Verdict| status.code() == Some(verdict.exit_code().into());
    match [Verdict::Passed, Verdict::Skipped, Verdict::Failed].into_iter().find(has_code) {
        Some(verdict) => Ok(verdict),
        None => report.line(format_args!("  It ended with {status}.")).map(|()| Verdict::Failed),
    }
}
