//! The input is a byte that picks a tiny model, a byte that picks one of its folder's files, and that file.
#![no_main]

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use engine_fuzz::{load_and_run, write_seed};
use serde_json::Value;
use testkit::tiny;

const FILES: [&str; 4] = ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"];

static ROOT: LazyLock<PathBuf> = LazyLock::new(|| std::env::temp_dir().join("libengine-fuzz-config"));

libfuzzer_sys::fuzz_target!(
    init: for (model, name) in tiny::NAMES.into_iter().enumerate() {
        tiny::write(name, &ROOT.join(name));
        fs::write(ROOT.join(name).join(FILES[1]), r#"{"eos_token_id":[2,0],"temperature":0.5,"top_k":9}"#).unwrap();
        for (file, file_name) in FILES.into_iter().enumerate().take(if model == 0 { FILES.len() } else { 1 }) {
            let json: Value = serde_json::from_slice(&fs::read(ROOT.join(name).join(file_name)).unwrap()).unwrap();
            let seed = [&[model as u8, file as u8], json.to_string().as_bytes()].concat();
            write_seed(&format!("{name}-{file_name}"), seed);
        }
    },
    |input: &[u8]| {
        let [model, file, contents @ ..] = input else { return };
        let folder = ROOT.join(tiny::NAMES[usize::from(*model) % tiny::NAMES.len()]);
        let path = folder.join(FILES[usize::from(*file) % FILES.len()]);
        let original = fs::read(&path).unwrap();
        fs::write(&path, contents).unwrap();
        load_and_run(folder);
        fs::write(path, original).unwrap();
    }
);
