//! Downloads, from a small hub on the loopback address.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};

use engine::weights::WeightType;
use serde_json::{Value, json};
use tempfile::TempDir;
use testkit::tiny;
use testkit::tiny_gguf::Gguf;

use crate::{Ended, cli, feed};

const SHARD: &str = "model-00002.safetensors";

struct Hub {
    endpoint: String,
    home: TempDir,
    /// Each request's file, and the byte that it started at.
    downloads: Arc<Mutex<Vec<(String, usize)>>>,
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
        let (listener, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempdir().unwrap());
        let files = home.path().join("served");
        write_repository(&files);
        let hub =
            Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), home, downloads: Arc::default() };
        let downloads = hub.downloads.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                stream.write_all(&respond(&head, &files, &mut downloads.lock().unwrap())).unwrap();
            }
        });
        hub
    }

    fn cli(&self, arguments: &[&str], token: &str) -> Ended {
        let mut command = cli(arguments);
        command.env_clear().env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path()).env("HF_TOKEN", token);
        feed(&mut command, "{\"prompt\": \"hi\", \"max_tokens\": 1}")
    }
}

fn respond(head: &[String], files: &Path, downloads: &mut Vec<(String, usize)>) -> Vec<u8> {
    let response = |status: u32, len: usize, body: &[u8]| {
        [format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n").as_bytes(), body].concat()
    };
    let header = |name| head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()));
    let path = head[0].split(' ').nth(1).unwrap();
    if header("authorization: bearer ").as_deref() != Some("secret") {
        return response(401, 0, b"");
    }
    if path == "/api/models/maker/tiny/revision/main" {
        let names = fs::read_dir(files).unwrap().map(|file| json!({"rfilename": file.unwrap().file_name().to_str()}));
        let listing = json!({"sha": "c0ffee", "siblings": Value::from_iter(names)}).to_string();
        return response(200, listing.len(), listing.as_bytes());
    }
    let Some(file) = path.strip_prefix("/maker/tiny/resolve/c0ffee/") else { return response(404, 0, b"") };
    let start = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    downloads.push((file.into(), start));
    let bytes = &fs::read(files.join(file)).unwrap()[start..];
    let sent = if file == SHARD && start == 0 { &bytes[..1000] } else { bytes };
    response(if start > 0 { 206 } else { 200 }, bytes.len(), sent)
}

#[test]
fn a_download_resumes_takes_only_what_is_needed_and_then_needs_no_hub() {
    let hub = Hub::start();
    hub.cli(&["fetch", "maker/tiny"], "secret").assert_fails_with(SHARD);
    let folder = hub.home.path().join("hub/models--maker--tiny/snapshots/c0ffee");
    assert_eq!(hub.cli(&["fetch", "maker/tiny"], "secret").text().trim_end(), folder.to_str().unwrap());
    assert!(fs::read(folder.join(SHARD)).unwrap() == fs::read(hub.home.path().join("served").join(SHARD)).unwrap());
    let downloads = hub.downloads.lock().unwrap().clone();
    assert!(downloads.contains(&(SHARD.into(), 999)) && !folder.join("unneeded.gguf").exists(), "{downloads:?}");
    assert_eq!(downloads.len(), fs::read_dir(folder).unwrap().count() + 1);
    // The hub would refuse this token.
    assert!(hub.cli(&["run", "maker/tiny", "--device", "cpu"], "expired").results()[0]["text"].is_string());
}

#[test]
fn an_encoder_that_was_cached_without_its_modules_gets_them_or_is_known_to_have_none() {
    for has_modules in [true, false] {
        let hub = Hub::start();
        let root = hub.home.path().join("hub/models--maker--tiny");
        let (served, cached) = (hub.home.path().join("served"), root.join("snapshots/c0ffee"));
        for folder in [&served, &cached] {
            testkit::tiny_encoder::get("xlm-roberta").write(folder);
        }
        fs::create_dir(root.join("refs")).unwrap();
        fs::write(root.join("refs/main"), "c0ffee").unwrap();
        if has_modules {
            fs::write(served.join("modules.json"), "[]").unwrap();
        }
        let refused = hub.cli(&["fetch", "maker/tiny"], "expired");
        assert!(refused.code == Some(0) && refused.stderr.contains("pooling is unknown"), "{refused:?}");
        hub.cli(&["fetch", "maker/tiny"], "secret").text();
        assert_eq!(cached.join("modules.json").exists(), has_modules);
        assert_eq!(hub.cli(&["fetch", "maker/tiny"], "expired").stderr, "");
    }
}

#[test]
fn one_gguf_file_is_fetched_by_name() {
    let hub = Hub::start();
    assert!(hub.cli(&["fetch", "maker/tiny/unneeded.gguf"], "secret").text().ends_with("c0ffee/unneeded.gguf\n"));
    assert_eq!(hub.downloads.lock().unwrap().len(), 1);
    hub.cli(&["fetch", "maker/tiny/other.gguf"], "secret").assert_fails_with("try maker/tiny/unneeded.gguf");
}

#[test]
fn a_type_names_its_file_with_all_its_parts_and_then_needs_no_hub() {
    let hub = Hub::start();
    let served = hub.home.path().join("served");
    for (index, part) in Gguf::new("llama", WeightType::Q4_0).split(2).iter().enumerate() {
        part.write(&served.join(format!("Tiny-Q4_0-0000{}-of-00002.gguf", index + 1)));
    }
    for other in ["Tiny-UD-Q4_0", "mmproj-Tiny-Q4_0", "Tiny-Q4_0_4_8", "Tiny-BF16", "Tiny-Q8_0", "Other.Q8_0"] {
        fs::write(served.join(format!("{other}.gguf")), "").unwrap();
    }
    for token in ["secret", "expired"] {
        assert!(hub.cli(&["run", "maker/tiny:q4_0", "--device", "cpu"], token).results()[0]["text"].is_string());
    }
    assert_eq!(hub.downloads.lock().unwrap().len(), 2);
    for absent_or_ambiguous in ["maker/tiny:F16", "maker/tiny:Q8_0"] {
        hub.cli(&["fetch", absent_or_ambiguous], "secret").assert_fails_with("try maker/tiny/Tiny-BF16.gguf");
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
