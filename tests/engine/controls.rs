//! Pausing, changing the threads and the duty, and sharing workers. None of them may change a bit of a reply.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use engine::clock::Clock;
use engine::{Completion, ErrorKind, Finish, Hooks, Request, RestoredKv, Saved, WorkerOptions, Workers};
use testkit::host::{Host, assert_same, ram, request, tokens};

const SMALLEST_STEP: Option<Duration> = Some(Duration::ZERO);
const PATIENCE: Duration = Duration::from_secs(300);

/// Time passes only when a test says so.
struct ManualClock {
    start: Instant,
    passed_us: AtomicU64,
}

impl Clock for ManualClock {
    fn now(&self) -> Instant {
        self.start + Duration::from_micros(self.passed_us.load(Relaxed))
    }

    fn begin_sleep(&self, time: Duration) -> Duration {
        time
    }
}

fn requests() -> Vec<Request> {
    (0..3).map(|seed| request(tokens(40 + 20 * seed, seed as u64), 6)).collect()
}

fn expected(model: &str) -> Vec<Completion> {
    Host::new(model, |_| ()).run_alone(&requests())
}

fn in_order(mut completions: Vec<Completion>) -> Vec<Completion> {
    completions.sort_by_key(|completion| completion.id);
    completions
}

fn await_completions(host: &Host, count: usize) -> Vec<Completion> {
    let next = |_| {
        assert!(host.wait(PATIENCE), "a request does not end");
        host.poll_completed().unwrap()
    };
    in_order((0..count).map(next).collect())
}

fn step_into_a_pass(host: &Host) {
    let batches = host.stats().batches;
    for _ in 0..60 {
        host.step(SMALLEST_STEP).unwrap();
    }
    assert_eq!(host.stats().batches, batches);
}

fn workers(threads: usize) -> Workers {
    Workers::new(&WorkerOptions { threads: Some(threads), ..WorkerOptions::default() }).unwrap()
}

#[test]
fn a_pause_stops_deadlines_and_timings() {
    let clock = Arc::new(ManualClock { start: Instant::now(), passed_us: AtomicU64::new(0) });
    let pass_time = |us| clock.passed_us.fetch_add(us, Relaxed);
    let host = Host::with_hooks("llama", |_| (), Hooks { clock: clock.clone(), ..Hooks::default() }).unwrap();
    let with_deadline = |us| Request { deadline_us: Some(us), ..request(tokens(5, 1), 100) };
    let early = host.submit(with_deadline(1000)).unwrap();
    host.steps(2);
    pass_time(600);
    host.pause().unwrap();
    pass_time(5_000_000);
    host.pause().unwrap();
    let late = host.submit(with_deadline(700)).unwrap();
    pass_time(2_000_000);
    assert_eq!(host.step(None), Ok(2));
    let stats = host.stats();
    assert_eq!([stats.is_paused, stats.paused_us, stats.generated_tokens], [1, 7_000_000, 2]);

    host.resume().unwrap();
    host.resume().unwrap();
    for (until_just_before_us, id, total_us) in [(399, early, 1000), (299, late, 700)] {
        pass_time(until_just_before_us);
        host.steps(1);
        assert!(host.poll_completed().is_none());
        pass_time(1);
        host.steps(1);
        let ended = host.poll_completed().unwrap();
        assert_eq!((ended.id, ended.finish, ended.timings.total_us), (id, Finish::Deadline, total_us));
    }
    assert_eq!([host.stats().is_paused, host.stats().paused_us], [0, 7_000_000]);
}

#[test]
fn a_pause_anywhere_in_a_pass_loses_none_of_its_work() {
    let host = Host::new("llama", |_| ());
    let count_steps = |pauses: bool| {
        host.clear_cache().unwrap();
        host.steps(1);
        host.submit(requests().remove(0)).unwrap();
        let mut steps = 0;
        while host.step(SMALLEST_STEP).unwrap() > 0 {
            steps += 1;
            assert!(steps < 100_000, "pauses keep the reply from ending");
            if pauses {
                host.pause().unwrap();
                host.step(Some(PATIENCE)).unwrap();
                host.resume().unwrap();
            }
        }
        assert_same(&host.finish(), &expected("llama")[..1]);
        steps
    };
    let without_pauses = count_steps(false);
    // A paused step does commit a pass that has been computed, and rearranges memory.
    assert!((without_pauses * 9 / 10..=without_pauses).contains(&count_steps(true)));
}

#[test]
fn a_paused_engine_cancels_saves_and_gives_memory_back() {
    let host = Host::new("llama", |_| ());
    let session = host.create_session();
    host.run(&Request { session: Some(session), ..request(tokens(30, 9), 3) });
    let before = host.stats();
    host.submit_all(&requests());
    let unwanted = host.submit(request(tokens(9, 8), 5)).unwrap();
    step_into_a_pass(&host);
    host.pause().unwrap();

    host.cancel(unwanted).unwrap();
    assert_eq!(host.step(None), Ok(3));
    assert_eq!(host.poll_completed().unwrap().finish, Finish::Cancelled);
    let minimum = host.stats().minimum_budget_bytes;
    assert!(host.stats().ram_bytes > minimum);
    host.set_budget(ram(minimum)).unwrap();
    host.steps(1);
    assert!(host.stats().ram_bytes <= minimum && host.stats().memory_pending == 0);
    host.set_budget(ram(before.ram_budget_bytes)).unwrap();

    host.resume().unwrap();
    while host.stats().memory_pending == 1 {
        host.step(SMALLEST_STEP).unwrap();
    }
    step_into_a_pass(&host);
    host.pause().unwrap();
    host.restore_session(&host.save_session(session, true).unwrap()).unwrap();
    assert_eq!(host.stats().batches, before.batches);
    host.resume().unwrap();
    assert_same(&in_order(host.finish()), &expected("llama"));
}

#[test]
fn a_pause_menu_saves_and_restores_over_steps() {
    let host = Host::new("llama", |_| ());
    let await_completion = || loop {
        host.step(SMALLEST_STEP).unwrap();
        if let Some(completion) = host.poll_completed() {
            break completion;
        }
    };
    let session = host.create_session();
    host.run(&Request { session: Some(session), ..request(tokens(100, 9), 3) });
    let batches = host.stats().batches;
    host.submit_all(&requests());
    step_into_a_pass(&host);
    host.pause().unwrap();
    host.submit_save(&[session], true, None).unwrap();
    let saved = await_completion().saved;
    host.close_session(session).unwrap();
    host.clear_cache().unwrap();

    host.resume().unwrap();
    step_into_a_pass(&host);
    host.pause().unwrap();
    host.submit_restore(Saved::Bytes(saved)).unwrap();
    let restored_kv = host.session_status(await_completion().sessions[0]).unwrap().restored_kv;
    assert_eq!(restored_kv, RestoredKv::Restored { tokens: 96 }, "a save holds whole pages");
    assert_eq!(host.stats().batches, batches);
    host.resume().unwrap();
    assert_same(&in_order(host.finish()), &expected("llama"));
}

#[test]
fn a_paused_background_engine_takes_requests_and_cancels_and_computes_nothing() {
    let host = Host::new("llama", |options| options.background_duty_percent = Some(100));
    host.pause().unwrap();
    host.submit_all(&requests());
    let unwanted = host.submit(request(tokens(9, 8), 5)).unwrap();
    assert!(!host.wait(Duration::from_millis(30)));
    host.cancel(unwanted).unwrap();
    assert_eq!(await_completions(&host, 1)[0].finish, Finish::Cancelled);
    assert_eq!(host.stats().batches, 0);
    host.resume().unwrap();
    assert_same(&await_completions(&host, 3), &expected("llama"));
}

#[test]
fn threads_may_change_between_any_two_tasks() {
    for model in testkit::tiny::NAMES.into_iter().step_by(3) {
        let host = Host::new(model, |options| options.threads = Some(3));
        let mut rng = fastrand::Rng::with_seed(1);
        host.submit_all(&requests());
        while host.step(Some(Duration::from_micros(rng.u64(..3) * 20))).unwrap() > 0 {
            host.set_threads(rng.usize(1..=4)).unwrap();
        }
        assert_same(&in_order(host.finish()), &expected(model));
    }
}

#[test]
fn added_threads_take_their_scratch_from_the_budget_and_give_it_back() {
    let host = Host::new("llama", |_| ());
    let with_one = host.stats();
    let with_five = Host::new("llama", |options| options.threads = Some(5)).stats();
    let needs = |stats: engine::Stats| [stats.threads, stats.scratch_bytes, stats.minimum_budget_bytes];
    assert!(with_five.scratch_bytes > with_one.scratch_bytes);

    host.set_budget(ram(with_five.minimum_budget_bytes - 1)).unwrap();
    let refusal = host.set_threads(5).unwrap_err();
    assert!(refusal.kind == ErrorKind::OutOfMemory && refusal.message.contains("no room for 5 threads"), "{refusal}");
    host.steps(1);
    assert_eq!(needs(host.stats()), needs(with_one));

    host.set_budget(ram(with_five.minimum_budget_bytes)).unwrap();
    host.set_threads(5).unwrap();
    assert_eq!(host.stats().memory_pending, 1);
    assert_eq!(host.set_budget(ram(with_one.minimum_budget_bytes)).unwrap_err().kind, ErrorKind::OutOfMemory);
    host.steps(1);
    assert_eq!(needs(host.stats()), needs(with_five));
    assert!(host.stats().ram_bytes <= with_five.minimum_budget_bytes && host.stats().memory_pending == 0);

    host.set_threads(1).unwrap();
    host.set_budget(ram(with_one.minimum_budget_bytes)).unwrap();
    host.steps(1);
    assert_eq!(needs(host.stats()), needs(with_one));
}

#[test]
fn a_host_hands_stepping_over_and_takes_it_back() {
    let host = Host::new("llama", |_| ());
    let expected = expected("llama");
    for percent in [100, 50, 100] {
        host.clear_cache().unwrap();
        host.steps(1);
        host.submit_all(&requests());
        step_into_a_pass(&host);
        host.set_background_duty(Some(1)).unwrap();
        assert_eq!(host.step(None).unwrap_err().kind, ErrorKind::InvalidArgument);
        host.set_background_duty(Some(percent)).unwrap();
        assert_eq!(host.stats().background_duty_percent, u64::from(percent));
        assert_same(&await_completions(&host, 3), &expected);

        host.set_background_duty(None).unwrap();
        // The slice that was under way may still take a request.
        let waits_for_a_step = || {
            let id = host.submit(request(tokens(3, 1), 1)).unwrap();
            let has_waited = !host.wait(Duration::from_millis(30)) && host.status(id).unwrap().generated_tokens == 0;
            assert_eq!(host.finish().len(), 1);
            has_waited
        };
        assert!(waits_for_a_step() || waits_for_a_step());
    }
}

#[test]
fn engines_on_one_set_of_workers_run_from_two_threads_and_end_in_any_order() {
    let shared = workers(3);
    let on_shared =
        |model| Host::new(model, |options| (options.workers, options.threads) = (Some(shared.clone()), None));
    let hosts = Mutex::new(["llama", "mistral"].map(|model| (model, on_shared(model))).into_iter());
    drop(shared);
    std::thread::scope(|scope| {
        for rounds in [1, 4] {
            let hosts = &hosts;
            scope.spawn(move || {
                let (model, mut host) = hosts.lock().unwrap().next().unwrap();
                assert_eq!(host.stats().threads, 3);
                host.budget = Some(Duration::from_micros(100));
                for round in 0..rounds {
                    host.clear_cache().unwrap();
                    host.set_threads(3 - round % 3).unwrap();
                    assert_same(&host.run_all(&requests()), &expected(model));
                }
            });
        }
    });
}

#[test]
fn bad_controls_are_refused_by_name_and_change_nothing() {
    let refused = |outcome: engine::Result<()>, words: &str| {
        let error = outcome.unwrap_err();
        assert!(error.kind == ErrorKind::InvalidArgument && error.message.contains(words), "{error}");
    };
    let on_two =
        |threads| Host::try_new("llama", |options| (options.workers, options.threads) = (Some(workers(2)), threads));
    refused(on_two(Some(3)).map(drop), "threads is 3, but the shared workers were created for 2");
    let host = on_two(Some(1)).unwrap();
    refused(host.set_threads(3), "created for 2");
    refused(host.set_threads(0), "threads is 0");
    refused(host.set_threads(usize::MAX), "from 1 to 1024");
    refused(host.set_background_duty(Some(0)), "duty is 0");
    refused(host.set_background_duty(Some(101)), "duty is 101");
    refused(Workers::new(&WorkerOptions { threads: Some(0), ..WorkerOptions::default() }).map(drop), "threads is 0");
    host.steps(1);
    assert_eq!([host.stats().threads, host.stats().background_duty_percent], [1, 0]);
}
