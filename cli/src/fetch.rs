//! `fetch`: downloads a model. The Python and Node packages run it with `--json` when they are given a hub name.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::hub::{self, Report};

#[derive(clap::Args)]
pub struct Fetch {
    /// A hub name: owner/repo, owner/repo:Q4_K_M or owner/repo/file.gguf, with any @revision after the repo
    model: PathBuf,
    /// Prints notes, progress, and then the path or the error as JSON lines, for another program to read
    #[arg(long)]
    json: bool,
}

impl Fetch {
    pub fn execute(self) -> Result<()> {
        if !self.json {
            let path = hub::resolve(&self.model, Report::Text)?;
            ensure!(path.exists(), "{} is neither a path here nor a hub name such as owner/repo", path.display());
            return Ok(writeln!(io::stdout(), "{}", path.display())?);
        }
        // What is no hub name comes back as it is, so that the library says what is wrong with it.
        match hub::resolve(&self.model, Report::JsonLines) {
            Ok(path) => Ok(writeln!(io::stdout(), "{}", json!({"path": path.to_string_lossy()}))?),
            Err(error) => {
                writeln!(io::stdout(), "{}", json!({"error": format!("{error:#}")}))?;
                std::process::exit(1)
            }
        }
    }
}
