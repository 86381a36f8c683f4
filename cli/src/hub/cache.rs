//! One repository's folder in the cache that Hugging Face's own tools use.
//!
//! ```text
//! CACHE/models--OWNER--REPO/snapshots/COMMIT/FILE
//! CACHE/models--OWNER--REPO/refs/REVISION              a branch's or tag's commit; written last
//! CACHE/models--OWNER--REPO/.no_exist/COMMIT/FILE      empty; the hub has no such file
//! CACHE/models--OWNER--REPO/.engine-cli/REVISION       a listing for each commit that it has had, oldest first
//! ```
//!
//! The listings are ours. They keep a file of an earlier commit findable, and they let a type name the same file
//! offline as it did on the hub.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::name::is_plain;

/// A commit and its files, as the hub's API gives them.
#[derive(Deserialize, Serialize)]
pub struct Listing {
    pub sha: String,
    siblings: Vec<Sibling>,
    /// Whether it lists only the files that another tool has cached.
    #[serde(default)]
    pub is_partial: bool,
}

#[derive(Deserialize, Serialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.siblings.iter().map(|sibling| sibling.rfilename.as_str())
    }

    pub fn has(&self, file: &str) -> bool {
        self.files().any(|other| other == file)
    }
}

pub struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn of(repo: &str) -> Result<Self> {
        let cache = match setting("HF_HUB_CACHE") {
            Some(cache) => cache.into(),
            None => home()?.join("hub"),
        };
        Ok(Self { root: cache.join(format!("models--{}", repo.replace('/', "--"))) })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The commits that a revision has had here, newest first.
    pub fn listings(&self, revision: &str) -> Vec<Listing> {
        let mut listings = self.recorded(revision);
        listings.extend(self.unrecorded(revision, &listings));
        listings.reverse();
        listings
    }

    /// Notes that a revision is now at this commit.
    pub fn record(&self, revision: &str, listing: &Listing) -> Result<()> {
        let earlier = self.unrecorded(revision, &self.recorded(revision)).filter(|earlier| earlier.sha != listing.sha);
        let mut lines = String::new();
        for listing in earlier.iter().chain([listing]) {
            lines += &(serde_json::to_string(listing)? + "\n");
        }
        fs::create_dir_all(self.root.join(".engine-cli"))?;
        File::options().append(true).create(true).open(self.history(revision))?.write_all(lines.as_bytes())?;
        if revision != listing.sha {
            fs::create_dir_all(self.root.join("refs"))?;
            fs::write(self.reference(revision), &listing.sha)?;
        }
        Ok(())
    }

    /// Whether the hub is known to have no such file at this commit.
    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absences(commit).join(file).exists()
    }

    pub fn record_absence(&self, commit: &str, file: &str) -> Result<()> {
        fs::create_dir_all(self.absences(commit))?;
        Ok(fs::write(self.absences(commit).join(file), "")?)
    }

    fn absences(&self, commit: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit)
    }

    fn recorded(&self, revision: &str) -> Vec<Listing> {
        let history = fs::read_to_string(self.history(revision)).unwrap_or_default();
        history.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// The revision's present commit, if another tool has fetched it. All that is known of it is what the cache holds.
    fn unrecorded(&self, revision: &str, recorded: &[Listing]) -> Option<Listing> {
        let commit = fs::read_to_string(self.reference(revision)).unwrap_or(revision.to_owned());
        let commit = commit.trim();
        if !is_plain(commit) || recorded.iter().any(|listing| listing.sha == commit) {
            return None;
        }
        let files = files_below(&self.snapshot(commit));
        let siblings: Vec<Sibling> = files.into_iter().map(|rfilename| Sibling { rfilename }).collect();
        (!siblings.is_empty()).then(|| Listing { sha: commit.to_owned(), siblings, is_partial: true })
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.root.join("refs").join(revision)
    }

    fn history(&self, revision: &str) -> PathBuf {
        self.root.join(".engine-cli").join(revision)
    }
}

/// Paths from `folder`, as the hub spells them.
fn files_below(folder: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().display().to_string();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            files.extend(files_below(&entry.path()).into_iter().map(|file| format!("{name}/{file}")));
        } else {
            files.push(name);
        }
    }
    files
}

pub fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn home() -> Result<PathBuf> {
    let caches = setting("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = setting("HF_HOME").map(PathBuf::from).or(caches.map(|caches| caches.join("huggingface")));
    home.context("there is no home folder for the cache; set HF_HOME")
}
