//! What the fuzz targets share. A finding is a panic, a hang, a large allocation or an internal error.

use std::fs;
use std::path::Path;

use engine::{Budget, Completion, Device, Engine, ErrorKind, Finish, Options, Prompt, Request, Result, Source};
use testkit::host::{chat, request};

/// Gives libFuzzer a valid input to start from, in the corpus folder that cargo-fuzz passes last.
pub fn write_seed(name: &str, bytes: impl AsRef<[u8]>) {
    let corpus = std::env::args().next_back().expect("a program has a name");
    if Path::new(&corpus).is_dir() {
        fs::write(Path::new(&corpus).join(name), bytes).expect("a writable corpus");
    }
}

/// `None` for a proper refusal.
pub fn accepted<T>(result: Result<T>) -> Option<T> {
    result.inspect_err(|error| assert!(error.kind != ErrorKind::Internal, "{error}")).ok()
}

pub fn complete(engine: &Engine, request: Request) -> Option<Completion> {
    accepted(engine.submit(request))?;
    while engine.step(None).expect("one request cannot fail the engine") > 0 {}
    let completion = engine.poll_completed().expect("an accepted request completes");
    match completion.finish {
        Finish::Failed(error) => accepted(Err(error)),
        _ => Some(completion),
    }
}

/// A model that loads must also run.
pub fn load_and_run(model: impl Into<Source>) {
    let options = Options {
        device: Device::Cpu,
        threads: Some(1),
        slots: 1,
        chunk_tokens: Some(8),
        budget: Budget { ram_bytes: Some(256 << 20), vram_bytes: None },
        ..Options::new(model)
    };
    if let Some(engine) = accepted(Engine::create(&options, &mut |_| true)) {
        complete(&engine, Request { prompt: Prompt::Text("Hé 12".into()), ..request(Vec::new(), 2) });
        complete(&engine, chat(&[("user", "Hi")], 1));
    }
}
