//! Files that change under the engine give the right reply or an error that says so, and never a signal.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use engine::weights::{FileBytes, WeightType};
use engine::{Completion, Device, Engine, ErrorKind, Finish, Options, Request, Result, Speculation};
use tempfile::TempDir;
use testkit::host::{Host, assert_same, folder, ram, request, tokens};
use testkit::tiny_gguf::Gguf;
use testkit::{tiny, tiny_adapter};

#[derive(Clone, Copy, Debug)]
enum Change {
    Overwrite,
    Truncate,
    /// As `cp -p` does with a file of the same size and date.
    OverwriteKeepingTime,
    RenameOver,
    Delete,
    MakeReadOnly,
    Link,
}

const HARMFUL: [Change; 3] = [Change::Overwrite, Change::Truncate, Change::OverwriteKeepingTime];
const HARMLESS: [Change; 4] = [Change::RenameOver, Change::Delete, Change::MakeReadOnly, Change::Link];

impl Change {
    fn apply(self, path: &Path) {
        let other: Vec<u8> = fs::read(path).unwrap().iter().map(|byte| byte ^ 1).collect();
        let beside = path.with_extension("new");
        match self {
            Self::Overwrite => fs::write(path, other).unwrap(),
            Self::Truncate => fs::write(path, "").unwrap(),
            Self::OverwriteKeepingTime => write_keeping_time(path, &other),
            Self::RenameOver => fs::write(&beside, other).and_then(|()| fs::rename(&beside, path)).unwrap(),
            Self::Delete => fs::remove_file(path).unwrap(),
            Self::MakeReadOnly => {
                let mut permissions = path.metadata().unwrap().permissions();
                permissions.set_readonly(true);
                fs::set_permissions(path, permissions).unwrap();
            }
            Self::Link => fs::hard_link(path, beside).unwrap(),
        }
    }
}

fn set_time(path: &Path, time: SystemTime) {
    File::options().write(true).open(path).unwrap().set_modified(time).unwrap();
}

fn write_keeping_time(path: &Path, bytes: &[u8]) {
    let time = path.metadata().unwrap().modified().unwrap();
    fs::write(path, bytes).unwrap();
    set_time(path, time);
}

fn tensors_file(folder: &Path) -> PathBuf {
    folder.join("model.safetensors")
}

fn set_ram(engine: &Engine, bytes: u64) -> Result<()> {
    engine.set_budget(ram(bytes))
}

fn question(seed: u64) -> Request {
    request(tokens(20, seed), 4)
}

/// The reply, or the first error on the way to it.
fn ask(engine: &Engine, request: &Request) -> Result<Completion> {
    engine.clear_cache()?;
    engine.submit(request.clone())?;
    while engine.step(None).expect("a changed file does not stop the engine") > 0 {}
    let completion = engine.poll_completed().expect("a request that has ended is reported");
    if let Finish::Failed(error) = completion.finish { Err(error) } else { Ok(completion) }
}

/// At the smallest budget, every pass reads layers and experts from the file again.
fn ask_at_smallest_budget(engine: &Engine, request: &Request) -> Result<Completion> {
    set_ram(engine, engine.stats().minimum_budget_bytes)?;
    ask(engine, request)
}

#[track_caller]
fn assert_changed<T>(outcome: Result<T>, path: &Path, case: impl std::fmt::Debug) {
    let Err(error) = outcome else { panic!("{case:?}: the change was not noticed") };
    let says_so = error.message.contains(&format!("{} has changed", path.display()));
    assert!(error.kind == ErrorKind::BadFile && says_so, "{case:?}: {error:?}");
}

#[test]
fn layers_and_experts_are_read_again_only_from_the_file_that_was_loaded() {
    for model in ["gemma3", "qwen3-moe", "gpt-oss", "gpt-oss-mxfp4"] {
        for change in HARMFUL {
            let host = Host::new(model, |_| ());
            let path = tensors_file(folder(&host.options));
            change.apply(&path);
            assert_changed(ask_at_smallest_budget(&host, &question(1)), &path, (model, change));
        }
        for change in HARMLESS {
            let host = Host::new(model, |_| ());
            let expected = host.run(&question(1));
            change.apply(&tensors_file(folder(&host.options)));
            assert_same(&[ask_at_smallest_budget(&host, &question(1)).unwrap()], &[expected]);
            assert!(host.stats().layers_in_file > 0);
        }
    }
}

#[test]
fn one_changed_bit_in_a_matrix_is_noticed_and_a_new_date_alone_is_not_an_error() {
    let host = Host::new("gemma3", |_| ());
    let path = tensors_file(folder(&host.options));
    let expected = host.run(&question(1));
    let mut bytes = fs::read(&path).unwrap();
    let loaded_time = path.metadata().unwrap().modified().unwrap();
    set_time(&path, loaded_time + Duration::from_secs(60));
    assert_same(&[ask_at_smallest_budget(&host, &question(1)).unwrap()], &[expected]);

    let data_start = 8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize;
    let header: serde_json::Value = serde_json::from_slice(&bytes[8..data_start]).unwrap();
    let offsets = header["model.layers.3.mlp.down_proj.weight"]["data_offsets"].as_array().unwrap();
    let middle = offsets.iter().map(|offset| offset.as_u64().unwrap() as usize).sum::<usize>() / 2;
    bytes[data_start + middle] ^= 1;
    fs::write(&path, bytes).unwrap();
    set_time(&path, loaded_time);
    assert_changed(ask(&host, &question(1)), &path, "one bit");
}

#[test]
fn a_table_that_stays_in_the_file_is_checked_at_every_budget() {
    for asked_before in [question(1), question(2)] {
        for change in HARMFUL {
            let host = Host::new("gemma4", |_| ());
            host.run(&asked_before);
            let path = tensors_file(folder(&host.options));
            change.apply(&path);
            assert_changed(ask(&host, &question(1)), &path, change);
        }
    }
    let expected = [Host::new("gemma4", |_| ()).run(&question(1))];
    for change in HARMLESS {
        let host = Host::new("gemma4", |_| ());
        change.apply(&tensors_file(folder(&host.options)));
        assert_same(&[ask(&host, &question(1)).unwrap()], &expected);
    }
}

/// Loads a GGUF file, and makes the change when the first weights have been read.
fn load_during(change: Option<Change>, path: &Path) -> Result<Engine> {
    Gguf::new("llama", WeightType::Q8_0).write(path);
    let mut change = change;
    Engine::create(&Options { device: Device::Cpu, threads: Some(2), ..Options::new(path) }, &mut |progress| {
        if let Some(change) = change.take_if(|_| progress > 0.0) {
            change.apply(path);
        }
        true
    })
}

#[test]
fn a_change_during_the_load_fails_it_unless_the_old_bytes_remain() {
    let folder = TempDir::new().unwrap();
    let path = |change: Option<Change>| folder.path().join(format!("{change:?}.gguf"));
    for change in HARMFUL.map(Some) {
        assert_changed(load_during(change, &path(change)), &path(change), change);
    }
    let reply = |change| [ask(&load_during(change, &path(change)).unwrap(), &question(1)).unwrap()];
    let expected = reply(None);
    for change in HARMLESS {
        assert_same(&reply(Some(change)), &expected);
    }
}

#[test]
fn a_changed_draft_model_or_adapter_never_changes_a_reply() {
    let adapter = tiny_adapter::ADAPTERS.values().next().unwrap();
    for change in HARMFUL {
        let draft = TempDir::new().unwrap();
        let adapter_folder = TempDir::new().unwrap();
        tiny::write(&adapter.model, draft.path());
        adapter.write(adapter_folder.path());
        let host = Host::new(&adapter.model, |options| {
            options.speculation = Speculation::Draft;
            options.draft_model = Some(draft.path().into());
        });
        let adapted = tiny_adapter::with(host.load_adapter(adapter_folder.path()).unwrap(), 1.0, question(1));
        let expected = [host.run(&adapted)];
        change.apply(&tensors_file(draft.path()));
        change.apply(&adapter_folder.path().join("adapter_model.safetensors"));

        // A draft model that gives its memory back must be read again.
        let budget = host.stats().ram_budget_bytes;
        let outcome = ask_at_smallest_budget(&host, &adapted).and_then(|reply| {
            assert_same(&[reply], &expected);
            set_ram(&host, budget)?;
            ask(&host, &adapted)
        });
        match outcome {
            Ok(reply) => assert_same(&[reply], &expected),
            failed => assert_changed(failed, &tensors_file(draft.path()), change),
        }
    }
}

/// Headers, tokenizers, adapters and saved sessions are each read once in this way, and used from the copy.
#[test]
fn a_file_that_changes_between_opening_and_reading_is_refused() {
    let bytes: Vec<u8> = (0..10_000).map(|index| (index % 251) as u8).collect();
    let read_after = |change: Change, path: &Path| {
        fs::write(path, &bytes).unwrap();
        let file = FileBytes::open(path).unwrap();
        change.apply(path);
        file.read_all()
    };
    let folder = TempDir::new().unwrap();
    let path = |change: Change| folder.path().join(format!("{change:?}"));
    for change in HARMFUL {
        assert_changed(read_after(change, &path(change)), &path(change), change);
    }
    for change in HARMLESS {
        assert!(read_after(change, &path(change)).unwrap() == bytes, "{change:?}");
    }

    fs::write(path(Change::Overwrite), &bytes).unwrap();
    set_time(&path(Change::Overwrite), SystemTime::UNIX_EPOCH);
    let file = FileBytes::open(&path(Change::Overwrite)).unwrap();
    fs::write(path(Change::Overwrite), [&bytes[..5000], &[0; 8], &bytes[5008..]].concat()).unwrap();
    assert_changed(file.read_all(), &path(Change::Overwrite), "an edit in the middle");
}
