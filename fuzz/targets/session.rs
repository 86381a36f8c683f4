//! The input is a byte that picks a model, and a saved session's header. The pages, their index and a right checksum are added here.
#![no_main]

use std::sync::LazyLock;

use engine::Request;
use engine_fuzz::{accepted, complete, write_seed};
use testkit::host::{Host, chat};

struct Saved {
    host: Host,
    preamble: Vec<u8>,
    pages: Vec<u8>,
}

static SAVES: LazyLock<Vec<Saved>> =
    LazyLock::new(|| ["llama", "gemma3", "qwen3.5"].into_iter().enumerate().map(save).collect());

fn save((index, model): (usize, &str)) -> Saved {
    let host = Host::new(model, |options| options.context_tokens = Some(256));
    let session = host.create_session();
    for text in ["Good morning to you.", "Where is the inn?"] {
        host.run(&Request { session: Some(session), ..chat(&[("user", text)], 4) });
    }
    let bytes = host.save_session(session, true).unwrap();
    let length = u32::from_le_bytes(bytes[12..16].try_into().unwrap());
    let (header, pages) = bytes[16..bytes.len() - blake3::OUT_LEN].split_at(length as usize);
    write_seed(model, [&[index as u8], header].concat());
    host.close_session(session).unwrap();
    Saved { host, preamble: bytes[..12].to_vec(), pages: pages.to_vec() }
}

libfuzzer_sys::fuzz_target!(
    init: {
        LazyLock::force(&SAVES);
    },
    |input: &[u8]| {
        let [model, header @ ..] = input else { return };
        let Saved { host, preamble, pages } = &SAVES[usize::from(*model) % SAVES.len()];
        let mut bytes = [&preamble[..], &(header.len() as u32).to_le_bytes(), header, pages].concat();
        bytes.extend(blake3::hash(&bytes).as_bytes());
        let Some(session) = accepted(host.restore_session(&bytes)) else { return };
        accepted(host.save_session(session, true));
        accepted(host.rewind_session(session, usize::from(*model) / 64));
        complete(host, Request { session: Some(session), ..chat(&[("user", "Hi")], 1) });
        host.close_session(session).unwrap();
        host.clear_cache().unwrap();
        host.finish();
        assert_eq!(host.stats().pages_in_use, 0);
    }
);
