//! Models that come through a read callback, and models that are read only once.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use engine::{Completion, ErrorKind, Finish, Home, Loading, Options, Request, Source, WeightType};
use testkit::host::{Host, assert_same, ram, request, tokens};
use testkit::tiny_encoder;
use testkit::tiny_gguf::{self, Gguf};

/// A member of an archive that notes what it is asked for.
#[derive(Default)]
struct Archive {
    bytes: Vec<u8>,
    /// The offset of each call.
    offsets: Mutex<Vec<usize>>,
    bytes_read: AtomicUsize,
    is_broken: AtomicBool,
    is_garbled: AtomicBool,
}

impl Archive {
    fn new(gguf: &Gguf) -> Arc<Self> {
        Arc::new(Self { bytes: gguf.to_bytes(), ..Self::default() })
    }

    fn llama() -> Arc<Self> {
        Self::new(&Gguf::new("llama", WeightType::Q8_0))
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<usize> {
        self.offsets.lock().unwrap().push(offset as usize);
        if self.is_broken.load(Relaxed) {
            return Err(io::Error::other("the disc is out"));
        }
        out.copy_from_slice(&self.bytes[offset as usize..][..out.len()]);
        out[0] ^= u8::from(self.is_garbled.load(Relaxed));
        self.bytes_read.fetch_add(out.len(), Relaxed);
        Ok(out.len())
    }

    fn source(self: &Arc<Self>) -> Source {
        let archive = self.clone();
        Source::reader(self.bytes.len() as u64, move |offset, out| archive.read(offset, out))
    }

    fn calls(&self) -> usize {
        self.offsets.lock().unwrap().len()
    }

    /// How often a call after the header's has gone back in the file.
    fn turns_back(&self) -> usize {
        let offsets = self.offsets.lock().unwrap();
        let after_header = &offsets[offsets.iter().rposition(|&offset| offset == 0).unwrap()..];
        after_header.windows(2).filter(|pair| pair[1] < pair[0]).count()
    }

    fn in_memory(&self) -> Host {
        load(Source::memory(self.bytes.clone()), |_| ()).unwrap()
    }
}

fn load(source: Source, change: impl FnOnce(&mut Options)) -> engine::Result<Host> {
    Host::try_new("llama", |options| {
        options.model = source;
        options.threads = Some(2);
        change(options);
    })
}

fn question() -> Request {
    request(tokens(20, 1), 4)
}

fn answer(host: &Host) -> [Completion; 1] {
    host.clear_cache().unwrap();
    [host.run(&question())]
}

#[track_caller]
fn assert_error(error: Option<engine::Error>, kind: ErrorKind, words: &str) {
    let error = error.expect("it must fail");
    assert!(error.kind == kind && error.message.contains(words), "{error:?}");
}

fn failure_of(host: &Host) -> Option<engine::Error> {
    let [Completion { finish, .. }] = answer(host);
    if let Finish::Failed(error) = finish { Some(error) } else { None }
}

#[test]
fn every_family_loads_in_two_sweeps_and_answers_as_from_memory() {
    for name in tiny_gguf::NAMES {
        let mut gguf = Gguf::new(name, WeightType::F16);
        // So that the file's order is not the program's.
        fastrand::Rng::with_seed(1).shuffle(&mut gguf.tensors);
        let archive = Archive::new(&gguf);
        let host = load(archive.source(), |_| ()).unwrap();
        let calls = archive.calls();
        assert_eq!(archive.turns_back(), 1, "{name}");

        let reference = archive.in_memory();
        assert_eq!(host.info().model.fingerprint, reference.info().model.fingerprint);
        assert_same(&answer(&host), &answer(&reference));
        assert!(name.starts_with("gemma4") || archive.calls() == calls, "{name} is read after its load");
    }
}

#[test]
fn an_encoder_with_many_positions_loads_in_two_sweeps_and_embeds_as_from_memory() {
    let model = tiny_encoder::get("bert");
    let mut gguf = model.to_gguf();
    let positions = gguf.tensors.iter_mut().find(|tensor| tensor.name == "position_embd.weight").unwrap();
    positions.shape[0] *= 16;
    positions.bytes = positions.bytes.repeat(16);
    let rows = positions.shape[0];
    gguf.set("bert.context_length", rows);
    let archive = Archive::new(&gguf);
    let host = load(archive.source(), |_| ()).unwrap();
    assert_eq!(archive.turns_back(), 1);
    let embeddings = |host: &Host| tiny_encoder::results(&host.run_all(&model.requests()));
    assert_eq!(embeddings(&host), embeddings(&archive.in_memory()));
}

#[test]
fn a_tensor_of_many_pieces_is_read_once_and_never_whole() {
    let mut gguf = Gguf::new("llama", WeightType::F16);
    gguf.tensors.retain(|tensor| tensor.name != "output.weight");
    let embedding = gguf.tensors.iter().position(|tensor| tensor.name == "token_embd.weight").unwrap();
    let width = gguf.tensors.remove(embedding).shape[1];
    let rows = (9 << 20) / (2 * width);
    let values: Vec<f32> = (0..rows * width).map(|index| (index % 251) as f32 / 251.0 - 0.5).collect();
    gguf.add_tensor("token_embd.weight", &[rows, width], WeightType::F16, &values);
    let archive = Archive::new(&gguf);
    let inner = archive.clone();
    let source = Source::reader(archive.bytes.len() as u64, move |offset, out| {
        assert!(out.len() <= 4 << 20);
        inner.read(offset, out)
    });
    let host = load(source, |_| ()).unwrap();
    // The header's first read is a mebibyte.
    assert!(archive.bytes_read.load(Relaxed) < archive.bytes.len() + (5 << 18));
    assert_same(&answer(&host), &answer(&archive.in_memory()));
}

#[test]
fn short_and_interrupted_reads_are_repeated() {
    let archive = Archive::llama();
    let inner = archive.clone();
    let mut rng = fastrand::Rng::with_seed(1);
    let source = Source::reader(archive.bytes.len() as u64, move |offset, out| match rng.usize(..100).min(out.len()) {
        0 => Err(io::ErrorKind::Interrupted.into()),
        count => inner.read(offset, &mut out[..count]),
    });
    assert_same(&answer(&load(source, |_| ()).unwrap()), &answer(&archive.in_memory()));
}

#[test]
fn a_failure_of_any_call_ends_the_load_with_its_cause() {
    let archive = Archive::llama();
    load(archive.source(), |_| ()).unwrap();
    let failing_at = |mut calls_left: usize, fault: fn(usize) -> io::Result<usize>| {
        let inner = archive.clone();
        let source = Source::reader(archive.bytes.len() as u64, move |offset, out| {
            calls_left = calls_left.wrapping_sub(1);
            if calls_left == 0 { fault(out.len()) } else { inner.read(offset, out) }
        });
        load(source, |_| ()).err()
    };
    let calls = archive.calls();
    for call in (1..=calls).rev().step_by(3) {
        assert_error(failing_at(call, |_| Err(io::Error::other("bad key"))), ErrorKind::Io, "read callback: bad key");
    }
    assert_error(failing_at(calls, |_| Ok(0)), ErrorKind::BadFile, "truncated: the read callback has no byte");
    assert_error(failing_at(calls, |asked| Ok(asked + 1)), ErrorKind::Io, "but was asked for");
    assert_eq!(Arc::strong_count(&archive), 1, "a failed load has kept the reader");
}

#[test]
fn a_smaller_budget_reads_again_and_a_fault_then_fails_only_the_request() {
    let archive = Archive::llama();
    let expected = answer(&archive.in_memory());
    let host = load(archive.source(), |_| ()).unwrap();
    let calls = archive.calls();
    host.set_budget(ram(host.stats().minimum_budget_bytes)).unwrap();
    assert_same(&answer(&host), &expected);
    assert!(host.stats().layers_in_file > 0 && archive.calls() > calls);

    let faults = [
        (&archive.is_broken, ErrorKind::Io, "the disc is out"),
        (&archive.is_garbled, ErrorKind::BadFile, "other bytes"),
    ];
    for (fault, kind, words) in faults {
        fault.store(true, Relaxed);
        assert_error(failure_of(&host), kind, words);
        fault.store(false, Relaxed);
        assert_same(&answer(&host), &expected);
    }

    let small = load(archive.source(), |options| options.budget = ram(host.stats().minimum_budget_bytes)).unwrap();
    assert_same(&answer(&small), &expected);
}

#[test]
fn a_callback_that_calls_its_engine_does_not_wait_for_itself() {
    let archive = Archive::llama();
    let own_host = Arc::new(OnceLock::<Weak<Host>>::new());
    let calls = Arc::new(AtomicUsize::new(0));
    let inner = archive.clone();
    let slot = own_host.clone();
    let count = calls.clone();
    let source = Source::reader(archive.bytes.len() as u64, move |offset, out| {
        if let Some(host) = slot.get().and_then(Weak::upgrade) {
            assert_error(host.cached_tokens(question()).err(), ErrorKind::Busy, "read callback");
            assert_error(host.step(None).err(), ErrorKind::Busy, "read callback");
            host.close_session(host.create_session()).unwrap();
            count.fetch_add(1, Relaxed);
        }
        inner.read(offset, out)
    });
    let host = Arc::new(load(source, |_| ()).unwrap());
    own_host.set(Arc::downgrade(&host)).unwrap();
    host.evict_layers(0..1, Home::File).unwrap();
    assert_same(&answer(&host), &answer(&archive.in_memory()));
    assert!(calls.load(Relaxed) > 0);
}

#[test]
fn a_slow_load_is_cancelled_between_two_calls() {
    let archive = Archive::llama();
    let inner = archive.clone();
    let source = Source::reader(archive.bytes.len() as u64, move |offset, out| {
        std::thread::sleep(Duration::from_millis(1));
        inner.read(offset, &mut out[..1])
    });
    let loading = Loading::start(Options::new(source)).unwrap();
    while archive.calls() == 0 {
        std::thread::yield_now();
    }
    drop(loading);
    assert!(archive.calls() < archive.bytes.len() / 2 && Arc::strong_count(&archive) == 1);
}

#[test]
fn an_engine_that_reads_once_lets_go_and_keeps_every_weight() {
    struct Lent(Arc<Archive>);
    impl AsRef<[u8]> for Lent {
        fn as_ref(&self) -> &[u8] {
            &self.0.bytes
        }
    }
    let once = |options: &mut Options| options.model_read_once = true;
    for name in ["llama", "qwen3-moe"] {
        let archive = Archive::new(&Gguf::new(name, WeightType::F16));
        let reference = archive.in_memory();
        for source in [archive.source(), Source::memory(Lent(archive.clone()))] {
            let owners = Arc::strong_count(&archive);
            let mut host = load(source, once).unwrap();
            let plan = engine::plan(&host.options).unwrap();
            host.options.model = "".into();
            assert_eq!(Arc::strong_count(&archive), owners - 1, "the engine has kept its source");

            let minimum = host.stats().minimum_budget_bytes;
            assert!(minimum == plan.minimum_bytes && minimum > plan.core_bytes + plan.layer_bytes + plan.scratch_bytes);
            assert_error(host.set_budget(ram(minimum - 1)).err(), ErrorKind::OutOfMemory, "minimum");
            assert_error(host.evict_layers(0..1, Home::File).err(), ErrorKind::InvalidArgument, "model_read_once");
            host.set_budget(ram(minimum)).unwrap();
            // Together they want more KV than the minimum holds, which would otherwise displace layers.
            let crowd: Vec<_> = (0..12).map(|seed| request(tokens(20, seed), 4)).collect();
            assert_same(&host.run_all(&crowd), &reference.run_all(&crowd));
            assert_eq!([host.stats().layer_evictions, host.stats().layer_misses], [0, 0]);
        }
    }
    let gemma = Archive::new(&Gguf::new("gemma4", WeightType::F16));
    assert_error(load(gemma.source(), once).err(), ErrorKind::Unsupported, "per-layer embeddings");
}
