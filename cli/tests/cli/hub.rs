//! Downloads, from a small hub on the loopback address.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use engine::weights::WeightType;
use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::tiny;
use testkit::tiny_gguf::Gguf;

use crate::{Ended, cli, feed};

const SHARD: &str = "model-00002.safetensors";
/// A file with this in its name is always sent whole.
const IGNORES_RANGES: &str = "no-ranges";
const PADDING_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
struct Download {
    file: String,
    bytes: Range<usize>,
}

struct Hub {
    endpoint: String,
    home: TempDir,
    downloads: Arc<Mutex<Vec<Download>>>,
}

/// A model in two shards, among files that are not needed.
fn write_repository(folder: &Path) {
    let model = tiny::get("llama");
    model.write(folder);
    fs::rename(folder.join("model.safetensors"), folder.join("unneeded.gguf")).unwrap();
    let mut shards = json!({});
    for (tensors, file) in model.tensors.chunks(model.tensors.len().div_ceil(2)).zip(["model-00001.safetensors", SHARD])
    {
        model.write_safetensors(tensors, &folder.join(file));
        tensors.iter().for_each(|tensor| shards[&tensor.name] = file.into());
    }
    tiny::write_json(&folder.join("model.safetensors.index.json"), &json!({"weight_map": shards}));
}

impl Hub {
    /// It serves `maker/tiny` to the token `secret`, and breaks off the first download of [`SHARD`].
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let home = tempfile::tempdir().unwrap();
        let files = home.path().join("served");
        let hub =
            Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), home, downloads: Arc::default() };
        write_repository(&hub.commit("c0ffee"));
        hub.move_branch("main", "c0ffee");
        let downloads = hub.downloads.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                // A client may leave once it has a file's header.
                let _ = stream.write_all(&respond(&head, &files, &mut downloads.lock().unwrap()));
            }
        });
        hub
    }

    /// The folder of the files that it serves at a commit.
    fn commit(&self, commit: &str) -> PathBuf {
        let folder = self.home.path().join("served").join(commit);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    fn move_branch(&self, branch: &str, commit: &str) {
        fs::write(self.home.path().join("served").join(branch), commit).unwrap();
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--maker--tiny/snapshots").join(path)
    }

    fn fetch(&self, name: &str, token: &str) -> PathBuf {
        self.cli(&["fetch", name], token).text().trim_end().into()
    }

    fn cli(&self, arguments: &[&str], token: &str) -> Ended {
        let mut command = cli(arguments);
        command.env_clear().env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path()).env("HF_TOKEN", token);
        feed(&mut command, "{\"prompt\": \"hi\", \"max_tokens\": 1}")
    }
}

/// `served` has a folder for each commit, and a file for each branch that names its commit.
fn respond(head: &[String], served: &Path, downloads: &mut Vec<Download>) -> Vec<u8> {
    let response = |status: &str, len: usize, body: &[u8]| {
        [format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n").as_bytes(), body].concat()
    };
    let header = |name| head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()));
    let path = head[0].split(' ').nth(1).unwrap();
    if header("authorization: bearer ").as_deref() != Some("secret") {
        return response("401 -", 0, b"");
    }
    if let Some(revision) = path.strip_prefix("/api/models/maker/tiny/revision/") {
        let commit = fs::read_to_string(served.join(revision)).unwrap_or(revision.into());
        let Ok(files) = fs::read_dir(served.join(&commit)) else { return response("404 -", 0, b"") };
        let names = files.map(|file| json!({"rfilename": file.unwrap().file_name().to_str()}));
        let listing = json!({"sha": commit, "siblings": Value::from_iter(names)}).to_string();
        return response("200 -", listing.len(), listing.as_bytes());
    }
    let Some(path) = path.strip_prefix("/maker/tiny/resolve/") else { return response("404 -", 0, b"") };
    let bytes = fs::read(served.join(path)).unwrap();
    let file = path.split_once('/').unwrap().1;
    let Some(range) = header("range: bytes=") else {
        downloads.push(Download { file: file.into(), bytes: 0..bytes.len() });
        return response("200 -", bytes.len(), if file == SHARD { &bytes[..1000] } else { &bytes });
    };
    if file.contains(IGNORES_RANGES) {
        return response("200 -", bytes.len(), &bytes);
    }
    let (first, last) = range.split_once('-').unwrap();
    let range = first.parse().unwrap()..last.parse().map_or(bytes.len(), |last: usize| bytes.len().min(last + 1));
    downloads.push(Download { file: file.into(), bytes: range.clone() });
    let status = format!("206 -\r\nContent-Range: bytes {}-{}/{}", range.start, range.end - 1, bytes.len());
    response(&status, range.len(), &bytes[range])
}

/// A GGUF file with a header of over a megabyte, and far more than that of padding at its end.
fn large_gguf(name: &str) -> Gguf {
    let mut gguf = Gguf::new(name, WeightType::F16);
    gguf.set("general.description", "long ".repeat(300_000));
    gguf.tensors.last_mut().unwrap().bytes.extend(vec![0; PADDING_BYTES]);
    gguf
}

#[test]
fn a_download_resumes_takes_only_what_is_needed_and_then_needs_no_hub() {
    let hub = Hub::start();
    hub.cli(&["fetch", "maker/tiny"], "secret").assert_fails_with(SHARD);
    let folder = hub.cached("c0ffee");
    assert_eq!(hub.fetch("maker/tiny", "secret"), folder);
    assert!(fs::read(folder.join(SHARD)).unwrap() == fs::read(hub.commit("c0ffee").join(SHARD)).unwrap());
    let downloads = hub.downloads.lock().unwrap().clone();
    assert!(downloads.iter().any(|download| download.file == SHARD && download.bytes.start == 999), "{downloads:?}");
    assert!(downloads.iter().all(|download| download.file != "unneeded.gguf"), "{downloads:?}");
    assert_eq!(downloads.iter().filter(|download| download.file == "tokenizer.json").count(), 1);
    // The hub would refuse this token.
    assert!(hub.cli(&["run", "maker/tiny", "--device", "cpu"], "expired").results()[0]["text"].is_string());
}

#[test]
fn an_encoder_that_was_cached_without_its_modules_gets_them_or_is_known_to_have_none() {
    for has_modules in [true, false] {
        let hub = Hub::start();
        let root = hub.home.path().join("hub/models--maker--tiny");
        let served = hub.commit("decade");
        let cached = hub.cached("decade");
        let newer = hub.commit("facade");
        hub.move_branch("main", "facade");
        for folder in [&served, &cached, &newer] {
            testkit::tiny_encoder::get("xlm-roberta").write(folder);
        }
        fs::create_dir(root.join("refs")).unwrap();
        fs::write(root.join("refs/main"), "decade").unwrap();
        if has_modules {
            fs::write(served.join("modules.json"), "[]").unwrap();
        }
        let refused = hub.cli(&["fetch", "maker/tiny"], "expired");
        refused.assert_fails_with("pooling is unknown");
        assert_eq!(hub.fetch("maker/tiny", "secret"), cached);
        assert_eq!(cached.join("modules.json").exists(), has_modules);
        assert_eq!(hub.cli(&["fetch", "maker/tiny"], "expired").stderr, "");
    }
}

#[test]
fn a_model_that_was_cached_without_its_prompts_gets_them_and_meanwhile_needs_no_hub() {
    const PROMPTS: &str = "config_sentence_transformers.json";
    for is_from_another_tool in [false, true] {
        let hub = Hub::start();
        let served = hub.commit("decade");
        let cached = hub.cached("decade");
        hub.move_branch("main", "decade");
        let mut reranker = testkit::tiny_encoder::get("bert-reranker").clone();
        reranker.config["architectures"] = json!(["BertForSequenceClassification"]);
        reranker.write(&served);
        fs::write(served.join("modules.json"), "[]").unwrap();
        fs::write(served.join(PROMPTS), "{}").unwrap();
        assert_eq!(hub.fetch("maker/tiny", "secret"), cached);
        fs::remove_file(cached.join(PROMPTS)).unwrap();
        if is_from_another_tool {
            fs::remove_file(cached.join("modules.json")).unwrap();
            fs::remove_dir_all(hub.cached("../.engine-cli")).unwrap();
        }
        let offline = hub.cli(&["fetch", "maker/tiny"], "expired");
        assert!(offline.stderr.contains("cannot look for a default prompt"), "{}", offline.stderr);
        assert_eq!(Path::new(offline.stdout.trim_end()), cached);
        assert_eq!(hub.fetch("maker/tiny", "secret"), cached);
        assert!(cached.join(PROMPTS).exists() && cached.join("modules.json").exists());
        assert_eq!(hub.cli(&["fetch", "maker/tiny"], "expired").stderr, "");
    }
}

#[test]
fn another_program_gets_progress_and_the_outcome_as_json_lines() {
    let hub = Hub::start();
    let served = hub.commit("c0ffee").join("a.gguf");
    large_gguf("phi3").write(&served);
    let lines = |name| {
        let ended = hub.cli(&["fetch", "--json", name], "secret");
        assert_eq!(ended.stderr, "");
        ended.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<serde_json::Value>>()
    };
    let bytes = served.metadata().unwrap().len();
    let progress = serde_json::json!({"file": "a.gguf", "bytes": bytes, "total_bytes": bytes});
    let path = serde_json::json!({"path": hub.cached("c0ffee/a.gguf")});
    assert!(lines("maker/tiny/a.gguf").ends_with(&[progress, path.clone()]));
    assert_eq!(lines("maker/tiny/a.gguf"), [path]);
    assert!(lines("maker/tiny/b.gguf")[0]["error"].as_str().unwrap().contains("has no b.gguf"));
    assert_eq!(lines("./no/such.gguf"), [serde_json::json!({"path": "./no/such.gguf"})]);
}

#[test]
fn one_gguf_file_is_fetched_by_name() {
    let hub = Hub::start();
    // Their loaders read small tensors, such as divisors, which the check must do without.
    for (file, name) in [("a.gguf", "llama-biased"), ("b.gguf", "gemma4"), (&format!("{IGNORES_RANGES}.gguf"), "phi3")]
    {
        large_gguf(name).write(&hub.commit("c0ffee").join(file));
        assert_eq!(hub.fetch(&format!("maker/tiny/{file}"), "secret"), hub.cached("c0ffee").join(file));
    }
    assert_eq!(fs::read_dir(hub.cached("c0ffee")).unwrap().count(), 3);
    let mut adapter = Gguf::new("llama", WeightType::F16);
    adapter.set("adapter.type", "lora");
    adapter.write(&hub.commit("c0ffee").join("adapter.gguf"));
    assert!(hub.fetch("maker/tiny/adapter.gguf", "secret").exists());
    hub.cli(&["fetch", "maker/tiny/other.gguf"], "secret").assert_fails_with("try maker/tiny/unneeded.gguf");
}

#[test]
fn a_type_names_its_file_with_all_its_parts_and_then_needs_no_hub() {
    let hub = Hub::start();
    let served = hub.commit("c0ffee");
    for (index, part) in Gguf::new("llama", WeightType::Q4_0).split(2).iter().enumerate() {
        part.write(&served.join(format!("Tiny-Q4_0-0000{}-of-00002.gguf", index + 1)));
    }
    for other in ["Tiny-UD-Q4_0", "mmproj-Tiny-Q4_0", "Tiny-Q4_0_4_8", "Tiny-BF16"] {
        Gguf::new("llama", WeightType::Q4_0).write(&served.join(format!("{other}.gguf")));
    }
    // That this file is in the cache must not make it the choice for the plain type.
    assert!(hub.fetch("maker/tiny:UD-Q4_0", "secret").ends_with("Tiny-UD-Q4_0.gguf"));
    for token in ["secret", "expired"] {
        assert!(hub.fetch("maker/tiny:q4_0", token).ends_with("Tiny-Q4_0-00001-of-00002.gguf"));
    }
    assert!(hub.cli(&["run", "maker/tiny:q4_0", "--device", "cpu"], "expired").results()[0]["text"].is_string());
    assert_eq!(fs::read_dir(hub.cached("c0ffee")).unwrap().count(), 3);
    hub.cli(&["fetch", "maker/tiny:F16"], "secret").assert_fails_with("try maker/tiny/Tiny-BF16.gguf");
}

/// Both commits have both types, and `main` is at the first.
fn hub_with_two_commits() -> Hub {
    let hub = Hub::start();
    for commit in ["c0ffee", "decade"] {
        for kind in [WeightType::Q4_0, WeightType::Q8_0] {
            Gguf::new("llama", kind).write(&hub.commit(commit).join(format!("Tiny-{}.gguf", kind.name())));
        }
    }
    hub
}

#[test]
fn a_type_stays_cached_when_another_is_fetched_from_a_later_commit() {
    for is_from_another_tool in [false, true] {
        let hub = hub_with_two_commits();
        let first = hub.fetch("maker/tiny:Q4_0", "secret");
        if is_from_another_tool {
            fs::remove_dir_all(hub.cached("../.engine-cli")).unwrap();
        }
        hub.move_branch("main", "decade");
        let second = hub.fetch("maker/tiny:Q8_0", "secret");
        assert!(first.starts_with(hub.cached("c0ffee")) && second.starts_with(hub.cached("decade")));
        assert_eq!(hub.fetch("maker/tiny:Q4_0", "expired"), first);
        assert_eq!(hub.fetch("maker/tiny/Tiny-Q4_0.gguf", "expired"), first);
        assert_eq!(hub.fetch("maker/tiny:Q8_0", "expired"), second);
    }
}

#[test]
fn a_pinned_revision_is_fetched_and_cached_apart_from_main() {
    let hub = hub_with_two_commits();
    hub.move_branch("v2.0", "decade");
    for token in ["secret", "expired"] {
        assert_eq!(hub.fetch("maker/tiny@decade:Q4_0", token), hub.cached("decade/Tiny-Q4_0.gguf"));
        assert_eq!(hub.fetch("maker/tiny@v2.0/Tiny-Q8_0.gguf", token), hub.cached("decade/Tiny-Q8_0.gguf"));
    }
    assert_eq!(hub.fetch("maker/tiny:Q4_0", "secret"), hub.cached("c0ffee/Tiny-Q4_0.gguf"));
    // A commit that has been fetched as `main` is found by its hash.
    assert_eq!(hub.fetch("maker/tiny@c0ffee:Q4_0", "expired"), hub.cached("c0ffee/Tiny-Q4_0.gguf"));
    hub.cli(&["fetch", "maker/tiny@v3:Q4_0"], "secret").assert_fails_with("revision/v3 answers 404");
}

#[test]
fn a_gguf_file_that_would_not_load_is_refused_from_its_headers() {
    const TQ1_0: u32 = 34;
    type Fault = fn(&mut Gguf);
    let faults: [(Fault, &str); 5] = [
        (|gguf| gguf.set("general.architecture", "mamba"), "\"mamba\" is not supported"),
        (|gguf| gguf.set("llama.made_up", 1), "llama.made_up is not supported"),
        (|gguf| gguf.set("tokenizer.ggml.pre", "made-up"), "pre-tokenizer \"made-up\""),
        (|gguf| gguf.tensors.last_mut().unwrap().kind = TQ1_0, "has type TQ1_0"),
        (|gguf| gguf.tensors.last_mut().unwrap().name = "other.weight".into(), "is missing"),
    ];
    for (fault, cause) in faults {
        let hub = Hub::start();
        let mut gguf = large_gguf("llama");
        fault(&mut gguf);
        gguf.write(&hub.commit("c0ffee").join("Whole-F16.gguf"));
        for (index, part) in gguf.split(2).iter().enumerate() {
            part.write(&hub.commit("c0ffee").join(format!("Split-0000{}-of-00002.gguf", index + 1)));
        }
        for name in ["maker/tiny:F16", "maker/tiny/Split-00002-of-00002.gguf"] {
            hub.cli(&["fetch", name], "secret").assert_fails_with(cause);
        }
        let downloads = hub.downloads.lock().unwrap();
        assert!(downloads.iter().all(|download| download.bytes.end < PADDING_BYTES), "{downloads:?}");
        assert!(!hub.cached("c0ffee").exists());
    }
}

#[test]
fn a_folder_that_would_not_load_is_refused_from_its_settings_and_headers() {
    for (setting, value, cause) in [
        ("model_type", json!("mamba"), "\"mamba\" is not supported"),
        ("quantization_config", json!({"quant_method": "fp8"}), "quantization_config"),
        ("intermediate_size", json!(32), "but the model's settings need"),
    ] {
        let hub = Hub::start();
        let mut model = tiny::get("llama").clone();
        model.config[setting] = value;
        model.write(&hub.commit("decade"));
        hub.cli(&["fetch", "maker/tiny@decade"], "secret").assert_fails_with(cause);
        let len = fs::read(hub.commit("decade").join("model.safetensors")).unwrap().len();
        let downloads = hub.downloads.lock().unwrap();
        let mut weights = downloads.iter().filter(|download| download.file == "model.safetensors");
        assert!(weights.all(|download| download.bytes.end < len / 2), "{downloads:?}");
    }
}

#[test]
fn a_refusal_says_what_to_do_and_a_mistyped_path_stays_local() {
    let hub = Hub::start();
    hub.cli(&["fetch", "maker/tiny"], "").assert_fails_with("set HF_TOKEN");
    hub.cli(&["fetch", "maker/absent"], "secret").assert_fails_with("404; check the name");
    for path in ["src/absent", "models/absent.gguf", "./maker/tiny"] {
        hub.cli(&["fetch", path], "secret").assert_fails_with("neither a path");
    }
}
