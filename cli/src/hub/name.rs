//! A model's name on the hub: `owner/repo`, then any `@revision`, and then `:TYPE`, `/file.gguf` or nothing.

use std::path::Path;

pub struct Name {
    /// With its owner.
    pub repo: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    pub wanted: Wanted,
}

pub enum Wanted {
    Safetensors,
    /// A GGUF file by its type, such as `Q4_K_M`.
    Type(String),
    /// A GGUF file by its path in the repository.
    File(String),
}

/// Whether it is safe as one part of a path and of a URL.
pub fn is_plain(part: &str) -> bool {
    !part.is_empty() && !part.starts_with('.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl Name {
    /// Whatever begins with a local folder is a path, so that a mistyped one is not sent to the hub.
    pub fn parse(model: &Path) -> Option<Self> {
        let (owner, rest) = model.to_str()?.split_once('/')?;
        let (repo, wanted) = match (rest.split_once('/'), rest.split_once(':')) {
            (Some((repo, file)), None) if file.ends_with(".gguf") && file.split('/').all(is_plain) => {
                (repo, Wanted::File(file.to_owned()))
            }
            (None, Some((repo, kind))) if is_plain(kind) => (repo, Wanted::Type(kind.to_owned())),
            (None, None) => (rest, Wanted::Safetensors),
            _ => return None,
        };
        let (repo, revision) = repo.split_once('@').unwrap_or((repo, "main"));
        let is_name = [owner, repo, revision].into_iter().all(is_plain)
            && (matches!(wanted, Wanted::File(_)) || !rest.ends_with(".gguf"))
            && !Path::new(owner).exists();
        is_name.then(|| Self { repo: format!("{owner}/{repo}"), revision: revision.to_owned(), wanted })
    }
}
