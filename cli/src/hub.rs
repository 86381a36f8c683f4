//! Finds a model by its hub name, in the cache that Hugging Face's own tools use, and downloads it if need be.
//!
//! ```text
//! CACHE/models--OWNER--REPO/refs/main                 the commit; written last
//! CACHE/models--OWNER--REPO/snapshots/COMMIT/FILE
//! CACHE/models--OWNER--REPO/.no_exist/COMMIT/FILE     empty; the hub has no such file
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::{gguf_names, note};

/// Fetched first, so that a folder with all the required files has these too.
const OPTIONAL: [&str; 8] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    MODULES,
    "1_Pooling/config.json",
    "sentence_bert_config.json",
];
const MODULES: &str = "modules.json";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const PATIENCE: Option<Duration> = Some(Duration::from_secs(300));

/// A path as it is; `owner/repo`, `owner/repo:Q4_K_M` or `owner/repo/file.gguf` as the path of its copy.
pub fn resolve(model: &Path) -> Result<PathBuf> {
    let Some(name) = Name::parse(model) else { return Ok(model.into()) };
    name.fetch().with_context(|| format!("{} is not a path here, and cannot be fetched from the hub", model.display()))
}

#[derive(Clone)]
struct Name {
    repo: String,
    gguf: Option<String>,
    /// A type such as `Q4_K_M`, until the file that has it is known.
    kind: Option<String>,
}

fn is_plain(part: &str) -> bool {
    !part.is_empty() && !part.starts_with('.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl Name {
    /// Whatever begins with a local folder is a path, so that a mistyped one is not sent to the hub.
    fn parse(model: &Path) -> Option<Self> {
        let text = model.to_str()?;
        let (path, kind) = text.split_once(':').map_or((text, None), |(path, kind)| (path, Some(kind.to_owned())));
        let parts: Vec<&str> = path.split('/').collect();
        let [owner, repo, file @ ..] = &parts[..] else { return None };
        let gguf = (!file.is_empty()).then(|| file.join("/"));
        let is_name = parts.iter().all(|part| is_plain(part))
            && model.extension().is_some_and(|extension| extension == "gguf") == gguf.is_some()
            && kind.as_ref().is_none_or(|kind| is_plain(kind) && gguf.is_none())
            && !Path::new(owner).exists();
        is_name.then(|| Self { repo: format!("{owner}/{repo}"), gguf, kind })
    }

    /// The same model, named by one of `files` in place of its type.
    fn among(&self, files: &[&str]) -> Option<Self> {
        let Some(kind) = &self.kind else { return Some(self.clone()) };
        let file = gguf_names::choose(files, kind).filter(|file| file.split('/').all(is_plain))?;
        Some(Self { repo: self.repo.clone(), gguf: Some(file.into()), kind: None })
    }

    /// This model, if all of it is in a snapshot.
    fn within(&self, folder: &Path) -> Option<Self> {
        let files = files_below(folder);
        self.among(&files.iter().map(String::as_str).collect::<Vec<_>>()).filter(|name| name.is_complete(folder))
    }

    fn fetch(&self) -> Result<PathBuf> {
        let root = cache()?.join(format!("models--{}", self.repo.replace('/', "--")));
        let (main, snapshots) = (root.join("refs/main"), root.join("snapshots"));
        let cached = fs::read_to_string(&main).ok().map(|commit| snapshots.join(commit.trim()));
        let download = || -> Result<(Self, PathBuf)> {
            let (name, commit) = self.download(&Client::new()?, &snapshots)?;
            fs::create_dir_all(root.join("refs"))?;
            fs::write(&main, &commit)?;
            let folder = snapshots.join(commit);
            if name.gguf.is_none() && may_lack_modules(&folder) {
                fs::create_dir_all(absent_files(&folder))?;
                fs::write(absent_files(&folder).join(MODULES), "")?;
            }
            Ok((name, folder))
        };
        let (name, folder) = match cached.and_then(|folder| Some((self.within(&folder)?, folder))) {
            Some((name, folder)) if name.gguf.is_none() && may_lack_modules(&folder) => {
                download().unwrap_or_else(|cause| {
                    note(format_args!(
                        "{MODULES} could not be fetched, so the model's own pooling is unknown: {cause:#}"
                    ));
                    (name, folder)
                })
            }
            Some(found) => found,
            None => download()?,
        };
        Ok(name.gguf.iter().fold(folder, |folder, file| folder.join(file)))
    }

    /// What the model cannot load without. Its shards are known once `folder` has their index.
    fn required(&self, folder: &Path) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        if let Some(file) = &self.gguf {
            return Ok(gguf_names::parts(file));
        }
        let weights = match fs::read(folder.join(INDEX)) {
            Ok(index) if !folder.join(WEIGHTS).exists() => {
                serde_json::from_slice::<Index>(&index).context(INDEX)?.weight_map.into_values().collect()
            }
            _ => vec![WEIGHTS.to_owned()],
        };
        ensure!(weights.iter().all(|shard| is_plain(shard)), "{INDEX} names a file outside the model's folder");
        Ok(weights.into_iter().chain(["config.json", "tokenizer.json"].map(str::to_owned)).collect())
    }

    fn is_complete(&self, folder: &Path) -> bool {
        self.required(folder).is_ok_and(|files| files.iter().all(|file| folder.join(file).exists()))
    }

    /// Returns the model as [`Name::among`] names it, and the commit.
    fn download(&self, client: &Client, snapshots: &Path) -> Result<(Self, String)> {
        #[derive(Deserialize)]
        struct Listing {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        let listing = client.get(&format!("api/models/{}/revision/main", self.repo), 0)?.into_body().read_to_vec()?;
        let Listing { sha, siblings } = serde_json::from_slice(&listing).context("the hub's list of files")?;
        ensure!(is_plain(&sha), "the hub's commit {sha:?} is not a hash");
        let files: Vec<&str> = siblings.iter().map(|sibling| sibling.rfilename.as_str()).collect();
        let folder = snapshots.join(&sha);
        let get = |file: &str| {
            let path = folder.join(file);
            let saved = client.save(&format!("{}/resolve/{sha}/{file}", self.repo), &path);
            saved.with_context(|| format!("downloading {}", path.display()))
        };
        let lacks = |what: &str| {
            let ggufs = files.iter().filter(|file| file.ends_with(".gguf"));
            let choices: String = ggufs.map(|file| format!("\n  try {}/{file}", self.repo)).collect();
            anyhow!("the repository has no {what}{choices}")
        };
        let name = self.among(&files);
        let name =
            name.ok_or_else(|| lacks(&format!("single model of type {}", self.kind.as_deref().unwrap_or_default())))?;
        if name.gguf.is_none() {
            let index = (!files.contains(&WEIGHTS)).then_some(INDEX);
            OPTIONAL.into_iter().chain(index).filter(|file| files.contains(file)).try_for_each(get)?;
        }
        let required = name.required(&folder)?;
        if let Some(missing) = required.iter().find(|file| !files.contains(&file.as_str())) {
            return Err(lacks(missing));
        }
        required.iter().try_for_each(|file| get(file))?;
        Ok((name, sha))
    }
}

/// Whether a snapshot is an encoder's, and nothing tells whether it has the files that name its pooling. transformers
/// caches a model without them.
fn may_lack_modules(snapshot: &Path) -> bool {
    let config = fs::read(snapshot.join("config.json")).unwrap_or_default();
    let config: serde_json::Value = serde_json::from_slice(&config).unwrap_or_default();
    let is_encoder = config["model_type"].as_str().is_some_and(|name| name.contains("bert"));
    is_encoder && !snapshot.join(MODULES).exists() && !absent_files(snapshot).join(MODULES).exists()
}

fn absent_files(snapshot: &Path) -> PathBuf {
    let root = snapshot.ancestors().nth(2).expect("a snapshot is in a model's folder");
    root.join(".no_exist").join(snapshot.file_name().unwrap_or_default())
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

fn setting(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Result<PathBuf> {
    let caches = setting("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = setting("HF_HOME").map(PathBuf::from).or(caches.map(|caches| caches.join("huggingface")));
    home.context("there is no home folder for the cache; set HF_HOME")
}

fn cache() -> Result<PathBuf> {
    setting("HF_HUB_CACHE").map_or_else(|| Ok(home()?.join("hub")), |cache| Ok(cache.into()))
}

struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    fn new() -> Result<Self> {
        let offline = setting("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        ensure!(!["1", "on", "yes", "true"].contains(&&*offline), "it is not in the cache, and HF_HUB_OFFLINE is set");
        #[allow(deprecated, reason = "it lacks only post-quantum key exchange")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .user_agent(concat!("engine-cli/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_per_read(PATIENCE);
        Ok(Self {
            agent: config.build().into(),
            endpoint: setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            token: setting("HF_TOKEN").or_else(|| fs::read_to_string(home().ok()?.join("token")).ok()),
        })
    }

    fn get(&self, path: &str, first_byte: u64) -> Result<Response<Body>> {
        let url = format!("{}/{path}", self.endpoint.trim_end_matches('/'));
        let mut request = self.agent.get(&url);
        if let Some(token) = &self.token {
            request = request.header("Authorization", format!("Bearer {}", token.trim()));
        }
        if first_byte > 0 {
            request = request.header("Range", format!("bytes={first_byte}-"));
        }
        request.call().map_err(|cause| match cause {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
                anyhow!("{url} answers {status}; check the name, and set HF_TOKEN if the model is gated or private")
            }
            cause => anyhow!("{url}: {cause}"),
        })
    }

    /// The file appears whole or not at all, and a download that was cut off goes on where it stopped.
    fn save(&self, source: &str, path: &Path) -> Result<()> {
        if path.exists() {
            return Ok(());
        }
        fs::create_dir_all(path.parent().expect("it is in a snapshot"))?;
        let part_path = path.with_added_extension("part");
        let mut part = File::options().write(true).create(true).truncate(false).open(&part_path)?;
        part.lock()?;
        if path.exists() {
            return Ok(());
        }
        // One byte is fetched again, because a range that starts at the end is refused.
        let resume_at = part.metadata()?.len().saturating_sub(1);
        let response = self.get(source, resume_at)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { resume_at } else { 0 };
        part.set_len(start)?;
        io::Seek::seek(&mut part, io::SeekFrom::Start(start))?;

        let name = path.file_name().unwrap_or_default().display().to_string();
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = ProgressBar::new(start + response.body().content_length().unwrap_or(0)).with_style(style);
        if bar.is_hidden() {
            note(format_args!("downloading {name}"));
        }
        let bar = bar.with_message(name).with_position(start);
        io::copy(&mut bar.wrap_read(response.into_body().into_reader()), &mut part)?;
        bar.finish_and_clear();
        part.sync_all()?;
        Ok(fs::rename(part_path, path)?)
    }
}
