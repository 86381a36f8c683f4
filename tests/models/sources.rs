//! One GGUF model from a buffer, from inside an archive, and in parts.

use std::fs;
use std::path::PathBuf;

use engine::ErrorKind::{BadFile, InvalidArgument, Io, Unsupported};
use engine::weights::WeightType;
use engine::{Source, model};
use testkit::host::{Host, assert_same, request, tokens};
use testkit::tiny_gguf::Gguf;

use crate::support::{Folder, assert_refused};

fn whole() -> Gguf {
    Gguf::new("gemma3", WeightType::Q4_0)
}

/// With its layers evicted, an engine reads the source again in every pass.
fn assert_runs_as_the_whole_file(source: Source) {
    let folder = Folder::new("llama").put("whole.gguf", whole().to_bytes());
    let [expected, got] = [folder.path("whole.gguf").into(), source].map(|source| {
        let host = Host::new("llama", |options| options.model = source);
        host.evict_layers(0..6, engine::tier::Home::File).unwrap();
        (host.run(&request(tokens(20, 1), 5)), host.info().model.fingerprint)
    });
    assert_same(&[got.0], &[expected.0]);
    assert_eq!(got.1, expected.1);
}

fn write_parts(folder: &Folder) -> [PathBuf; 3] {
    let parts = whole().split(3);
    [0, 1, 2].map(|index| {
        let path = folder.path(&format!("模型-0000{}-of-00003.gguf", index + 1));
        parts[index].write(&path);
        path
    })
}

#[test]
fn a_buffer_loads_at_any_alignment() {
    struct Odd(Vec<u8>);
    impl AsRef<[u8]> for Odd {
        fn as_ref(&self) -> &[u8] {
            &self.0[1..]
        }
    }
    assert_runs_as_the_whole_file(Source::memory(Odd([vec![0], whole().to_bytes()].concat())));
    assert_refused(model::load(Source::memory("<html>"), None), BadFile, "the buffer of 6 bytes is an HTML page");
}

#[test]
fn a_range_of_an_archive_loads_and_nothing_past_it_is_read() {
    let file = whole().to_bytes();
    let folder = Folder::new("llama").put("game.pak", [&b"<html>!"[..], &file, &[9; 99]].concat());
    let range = |offset, bytes| Source::Range { path: folder.path("game.pak"), offset, bytes };
    assert_runs_as_the_whole_file(range(7, Some(file.len() as u64)));
    assert_runs_as_the_whole_file(range(7, None));
    assert_refused(model::load(range(7, Some(file.len() as u64 - 1)), None), BadFile, "truncated");
    assert_refused(model::load(range(8, None), None), BadFile, "from byte 8: not a GGUF file");
    for outside in [range(7, Some(u64::MAX)), range(u64::MAX, None)] {
        assert_refused(model::load(outside, None), InvalidArgument, "lie outside");
    }
}

#[test]
fn a_split_file_loads_from_any_of_its_parts() {
    let folder = Folder::new("llama");
    write_parts(&folder).iter().for_each(|part| assert_runs_as_the_whole_file(part.into()));
}

#[test]
fn a_missing_misplaced_or_renamed_part_is_named() {
    let folder = Folder::new("llama");
    let [first, second, third] = write_parts(&folder);
    assert_refused(model::load(Source::memory(fs::read(&first).unwrap()), None), Unsupported, "one of 3 parts");
    fs::rename(&third, folder.path("renamed.gguf")).unwrap();
    assert_refused(model::load(&first, None), Io, "00003-of-00003.gguf");
    assert_refused(model::load(folder.path("renamed.gguf"), None), BadFile, "must end in -00003-of-00003.gguf");
    fs::copy(&second, &first).unwrap();
    assert_refused(model::load(&second, None), BadFile, "says part 1 of 3, but it is part 2");
}
