//! Finds a model by its hub name, in the cache that Hugging Face's own tools use, and downloads it if need be.
//!
//! A download takes the small files first. The loader then checks them with the headers of the large ones, so that a
//! model that would not load is refused before its weights are fetched.

mod cache;
mod client;
mod name;
mod report;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use engine::{ErrorKind, Source};
use serde::Deserialize;

use crate::gguf_names;
use cache::{Cache, Listing};
use client::Client;
use name::{Name, Wanted, is_plain};
pub use report::Report;

/// Fetched first, so that a folder with all the required files has these too.
const OPTIONAL: [&str; 9] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "1_Pooling/config.json",
    "sentence_bert_config.json",
    PROMPTS,
    // Last, so that a folder that has it has the three above as well.
    MODULES,
];
const TIME_TO_CONNECT: Duration = Duration::from_secs(30);
/// For files that a cached model can load without.
const BRIEF_TIME_TO_CONNECT: Duration = Duration::from_secs(2);
const MODULES: &str = "modules.json";
const PROMPTS: &str = "config_sentence_transformers.json";
const SETTINGS: [&str; 2] = ["config.json", "tokenizer.json"];
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A path as it is, and a hub name as the path of its copy.
pub fn resolve(model: &Path, report: Report) -> Result<PathBuf> {
    let Some(name) = Name::parse(model) else { return Ok(model.into()) };
    fetch(&name, report)
        .with_context(|| format!("{} is not a path here, and cannot be fetched from the hub", model.display()))
}

fn fetch(name: &Name, report: Report) -> Result<PathBuf> {
    let cache = Cache::of(&name.repo)?;
    let listings = cache.listings(&name.revision);
    let mut cached = listings.iter().filter_map(|listing| Model::find(name, listing, &cache).ok());
    let Some(model) = cached.find(Model::is_complete) else {
        return download(name, &name.revision, &cache, &Client::new(report, TIME_TO_CONNECT)?);
    };
    // From the cached commit, since a newer one may have other weights.
    let download_the_rest = |time| download(name, &model.listing.sha, &cache, &Client::new(report, time)?);
    if model.may_lack_modules(&cache) {
        return download_the_rest(TIME_TO_CONNECT).with_context(|| {
            let folder = model.path();
            format!("its pooling is unknown without {MODULES}; to take the mean, give its folder {}", folder.display())
        });
    }
    // Few models have a default prompt, so the others must not need the hub for it.
    if model.may_lack_prompts(&cache)
        && let Err(cause) = download_the_rest(BRIEF_TIME_TO_CONNECT)
    {
        report.note(format_args!("cannot look for a default prompt in {PROMPTS}, so none is used: {cause:#}"));
    }
    Ok(model.path())
}

fn download(name: &Name, revision: &str, cache: &Cache, client: &Client) -> Result<PathBuf> {
    let listing = client.read(&format!("api/models/{}/revision/{revision}", name.repo))?;
    let listing: Listing = serde_json::from_slice(&listing).context("the hub's list of files")?;
    ensure!(is_plain(&listing.sha), "the hub's commit {:?} is not a hash", listing.sha);
    let model = Model::find(name, &listing, cache)?;
    model.download(client)?;
    if model.may_lack_modules(cache) {
        cache.record_absence(&listing.sha, MODULES)?;
    }
    cache.record(&name.revision, &listing)?;
    Ok(model.path())
}

fn is_encoder(config: &serde_json::Value) -> bool {
    config["model_type"].as_str().is_some_and(|name| name.contains("bert"))
}

/// A model within one commit of a repository.
struct Model<'a> {
    repo: &'a str,
    listing: &'a Listing,
    /// The commit's folder in the cache.
    folder: PathBuf,
    /// `None` for safetensors.
    gguf: Option<&'a str>,
}

impl<'a> Model<'a> {
    fn find(name: &'a Name, listing: &'a Listing, cache: &Cache) -> Result<Self> {
        let mut model = Self { repo: &name.repo, listing, folder: cache.snapshot(&listing.sha), gguf: None };
        model.gguf = match &name.wanted {
            Wanted::Safetensors => None,
            Wanted::File(file) => Some(file),
            Wanted::Type(kind) => {
                let files = listing.files().filter(|file| file.split('/').all(is_plain));
                Some(gguf_names::choose(files, kind).ok_or_else(|| model.lacks(&format!("model of type {kind}")))?)
            }
        };
        Ok(model)
    }

    fn path(&self) -> PathBuf {
        self.gguf.map_or_else(|| self.folder.clone(), |file| self.folder.join(file))
    }

    /// The files that it needs besides its weights.
    fn settings(&self) -> &'static [&'static str] {
        if self.gguf.is_some() { &[] } else { &SETTINGS }
    }

    /// The files of its weights. Shards are known once the cache has their index.
    fn weights(&self) -> Result<BTreeSet<String>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        if let Some(file) = self.gguf {
            return Ok(gguf_names::parts(file));
        }
        let shards: BTreeSet<String> = match fs::read(self.folder.join(INDEX)) {
            Ok(index) if !self.folder.join(WEIGHTS).exists() => {
                serde_json::from_slice::<Index>(&index).context(INDEX)?.weight_map.into_values().collect()
            }
            _ => [WEIGHTS.to_owned()].into(),
        };
        ensure!(shards.iter().all(|shard| is_plain(shard)), "{INDEX} names a file outside the model's folder");
        Ok(shards)
    }

    fn is_complete(&self) -> bool {
        let is_cached = |file: &str| self.folder.join(file).exists();
        self.settings().iter().all(|file| is_cached(file))
            && self.weights().is_ok_and(|files| files.iter().all(|file| is_cached(file)))
    }

    /// Whether it is an embedding model, and nothing tells whether it has the files that name its pooling. transformers caches
    /// a model without them.
    fn may_lack_modules(&self, cache: &Cache) -> bool {
        if self.gguf.is_some() || self.folder.join(MODULES).exists() || cache.is_absent(&self.listing.sha, MODULES) {
            return false;
        }
        let config = self.config();
        let is_reranker = config["architectures"][0].as_str().is_some_and(|name| name.ends_with("Classification"));
        !is_reranker && is_encoder(&config)
    }

    /// Whether the hub has, or for an encoder may have, a file that a default prompt needs and the cache lacks.
    fn may_lack_prompts(&self, cache: &Cache) -> bool {
        let files = [PROMPTS, MODULES];
        if self.gguf.is_some() || files.iter().any(|file| cache.is_absent(&self.listing.sha, file)) {
            return false;
        }
        let mut missing = files.into_iter().filter(|file| !self.folder.join(file).exists());
        missing.any(|file| self.listing.has(file) || (self.listing.is_partial && is_encoder(&self.config())))
    }

    /// Null if it cannot be read.
    fn config(&self) -> serde_json::Value {
        let config = fs::read(self.folder.join("config.json")).unwrap_or_default();
        serde_json::from_slice(&config).unwrap_or_default()
    }

    fn download(&self, client: &Client) -> Result<()> {
        if self.gguf.is_none() {
            let index = (!self.listing.has(WEIGHTS)).then_some(INDEX);
            for file in OPTIONAL.into_iter().chain(index).filter(|file| self.listing.has(file)) {
                self.save(client, file)?;
            }
        }
        let weights = self.weights()?;
        let mut required = self.settings().iter().copied().chain(weights.iter().map(String::as_str));
        if let Some(missing) = required.find(|file| !self.listing.has(file)) {
            return Err(self.lacks(missing));
        }
        for file in self.settings() {
            self.save(client, file)?;
        }
        self.check_headers(client, &weights)?;
        for file in &weights {
            self.save(client, file)?;
        }
        Ok(())
    }

    fn check_headers(&self, client: &Client, weights: &BTreeSet<String>) -> Result<()> {
        let mut sources = BTreeMap::new();
        for file in weights {
            let path = self.folder.join(file);
            let source = if path.exists() { Some(Source::from(&path)) } else { client.open(self.address(file))? };
            let Some(source) = source else {
                client.report.note(format_args!(
                    "the hub does not tell the length of {file}, so it is checked only once it is here"
                ));
                return Ok(());
            };
            sources.insert(path, source);
        }
        let Err(error) = engine::check_headers(&self.path(), &sources) else { return Ok(()) };
        match error.kind {
            // It is an adapter, which only a model can check.
            ErrorKind::InvalidArgument => Ok(()),
            ErrorKind::Unsupported | ErrorKind::BadFile => {
                Err(anyhow!("it would not load, so its weights are not downloaded: {error}"))
            }
            _ => Err(error.into()),
        }
    }

    fn address(&self, file: &str) -> String {
        format!("{}/resolve/{}/{file}", self.repo, self.listing.sha)
    }

    fn save(&self, client: &Client, file: &str) -> Result<()> {
        let path = self.folder.join(file);
        client.save(&self.address(file), &path).with_context(|| format!("downloading {}", path.display()))
    }

    fn lacks(&self, what: &str) -> anyhow::Error {
        let ggufs = self.listing.files().filter(|file| file.ends_with(".gguf"));
        let choices: String = ggufs.map(|file| format!("\n  try {}/{file}", self.repo)).collect();
        anyhow!("the repository has no {what}{choices}")
    }
}
