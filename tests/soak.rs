//! A long run of mixed requests, cancels and budget changes. It has a process to itself, so that it can measure it.
//! `LIBENGINE_SOAK_REQUESTS` sets its length.
#![cfg(all(target_os = "linux", target_env = "gnu"))]
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::time::Duration;

use engine::{Budget, Completion, Embedding, Finish, Pooling, Prompt, Request, RequestId, Sampling, SessionId};
use testkit::host::{Host, assert_same, chat, request, tokens};

const IN_FLIGHT: usize = 24;

fn catalogue() -> Vec<Request> {
    let one = |index: usize| {
        let seed = index as u64;
        let prompt = [tokens(index % 5 * 12, seed % 7), tokens(1 + index % 9, seed)].concat();
        let plain = Request { seed: Some(seed), priority: (index % 3) as i32, ..request(prompt, 1 + index % 7) };
        let kind = match index % 11 {
            0 => chat(&[("user", &index.to_string())], 4),
            1 => Request { prompt: Prompt::Text(format!("Line {index}")), stop: vec!["e".into()], ..plain },
            2 => Request { embedding: Some(Embedding { pooling: Pooling::Last, normalize: true }), ..plain },
            3 => Request { prompt_logprobs: true, ..plain },
            4 => Request { sampling: Sampling::GREEDY, ..plain },
            _ => plain,
        };
        Request { stream: true, ..kind }
    };
    (0..400).map(one).collect()
}

#[derive(Debug)]
struct Holdings {
    heap_bytes: usize,
    resident_bytes: usize,
    threads: usize,
    files: usize,
}

impl Holdings {
    /// Once the engine has let go of its cache.
    fn of(host: &Host) -> Self {
        host.clear_cache().unwrap();
        host.step(None).unwrap();
        assert_eq!((host.stats().pages_in_use, host.stats().sessions), (0, 0));
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let field = |name| status.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
        // SAFETY: it only reads the allocator's counts.
        let heap = unsafe { libc::mallinfo2() };
        Self {
            heap_bytes: heap.uordblks + heap.hblkhd,
            resident_bytes: 1024_usize * field("RssAnon:"),
            threads: field("Threads:"),
            files: std::fs::read_dir("/proc/self/fd").unwrap().count(),
        }
    }
}

struct Open {
    index: usize,
    session: Option<SessionId>,
    may_be_cut: bool,
    streamed: String,
}

struct Soak {
    host: Host,
    requests: Vec<Request>,
    alone: Vec<Completion>,
    rng: fastrand::Rng,
    open: HashMap<RequestId, Open>,
}

impl Soak {
    fn submit(&mut self) {
        let index = self.rng.usize(..self.requests.len());
        let request = self.requests[index].clone();
        let session = (request.embedding.is_none() && self.rng.u8(..10) == 0).then(|| self.host.create_session());
        let deadline_us = (self.rng.u8(..30) == 0).then(|| self.rng.u64(..3000));
        let id = self.host.submit(Request { session, deadline_us, ..request }).unwrap();
        self.open.insert(id, Open { index, session, may_be_cut: deadline_us.is_some(), streamed: String::new() });
    }

    fn disturb(&mut self) {
        if self.rng.u8(..4) == 0
            && let Some((&id, open)) = self.open.iter_mut().next()
        {
            open.may_be_cut = true;
            self.host.cancel(id).unwrap();
        }
        if self.rng.u8(..20) == 0 {
            let spare = [0, 30_000, 150_000, 1 << 24][self.rng.usize(..4)];
            let ram_bytes = Some(self.host.stats().minimum_budget_bytes as usize + spare);
            self.host.set_budget(Budget { ram_bytes, vram_bytes: None }).unwrap();
        }
    }

    fn check_what_has_ended(&mut self) {
        let ended: Vec<_> = std::iter::from_fn(|| self.host.poll_completed()).collect();
        while let Some(piece) = self.host.poll_text() {
            self.open.get_mut(&piece.id).expect("no piece follows a completion").streamed += &piece.text;
        }
        for done in ended {
            let open = self.open.remove(&done.id).expect("a request ends once");
            let alone = &self.alone[open.index];
            open.session.inspect(|&session| self.host.close_session(session).unwrap());
            assert_eq!(open.streamed, done.text);
            if matches!(done.finish, Finish::Cancelled | Finish::Deadline) {
                assert!(open.may_be_cut && alone.tokens.starts_with(&done.tokens), "{done:?}");
            } else {
                assert_eq!(done.embedding, alone.embedding);
                assert_same(&[done], std::slice::from_ref(alone));
            }
        }
    }

    fn run(&mut self, mut left: usize) -> Holdings {
        while left > 0 || !self.open.is_empty() {
            while left > 0 && self.open.len() < IN_FLIGHT {
                self.submit();
                left -= 1;
            }
            self.disturb();
            self.host.step(self.rng.bool().then(|| Duration::from_micros(self.rng.u64(..200)))).unwrap();
            self.check_what_has_ended();
        }
        Holdings::of(&self.host)
    }
}

#[test]
fn a_long_mixed_run_stays_flat_and_every_reply_is_its_solo_run() {
    let count: usize = std::env::var("LIBENGINE_SOAK_REQUESTS").map_or(10_000, |count| count.parse().unwrap());
    let host = Host::new("llama", |options| (options.slots, options.threads) = (16, Some(2)));
    let requests = catalogue();
    let alone = host.run_alone(&requests);
    while host.poll_text().is_some() {}
    let mut soak = Soak { host, requests, alone, rng: fastrand::Rng::with_seed(1), open: HashMap::new() };
    let early = soak.run(count / 5);
    let late = soak.run(count - count / 5);
    let stats = soak.host.stats();
    println!("after a fifth: {early:?}\nat the end: {late:?}\n{stats:?}");
    assert_eq!((late.threads, late.files), (early.threads, early.files));
    assert!(late.heap_bytes < early.heap_bytes + (384 << 10) && late.resident_bytes < early.resident_bytes + (2 << 20));
    let disturbances = [stats.requests_cancelled, stats.preemptions, stats.layer_evictions, stats.prefix_evictions];
    assert!(disturbances.iter().all(|&times| times > count as u64 / 1000), "{disturbances:?}");
}
