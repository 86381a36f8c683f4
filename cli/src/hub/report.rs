//! How a download tells of itself: to a person, or as JSON lines to the program that runs `engine-cli fetch --json`.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

const LINE_INTERVAL: Duration = Duration::from_millis(100);

/// Either way, a terminal on standard error gets a progress bar.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Report {
    Text,
    JsonLines,
}

impl Report {
    pub fn note(self, message: impl Display) {
        match self {
            Self::Text => crate::note(message),
            Self::JsonLines => _ = writeln!(io::stdout(), "{}", json!({"note": message.to_string()})),
        }
    }

    /// Copies the rest of a file, of which `start` bytes are here already.
    pub fn copy(self, name: &str, start: u64, total: u64, from: impl Read, to: &mut impl Write) -> anyhow::Result<()> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = ProgressBar::new(total).with_style(style).with_message(name.to_owned()).with_position(start);
        if bar.is_hidden() {
            self.note(format_args!("downloading {name}"));
        }
        let mut from = bar.wrap_read(from);
        let mut last_line = Instant::now();
        let mut is_whole = false;
        while !is_whole {
            is_whole = io::copy(&mut from.by_ref().take(64 << 10), to)? == 0;
            if self == Self::JsonLines && (is_whole || last_line.elapsed() >= LINE_INTERVAL) {
                last_line = Instant::now();
                // It fails once the program that reads has gone, which ends the download.
                writeln!(io::stdout(), "{}", json!({"file": name, "bytes": bar.position(), "total_bytes": total}))?;
            }
        }
        bar.finish_and_clear();
        Ok(())
    }
}
