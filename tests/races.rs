//! Threads that share the pool, the pager and an engine. `scripts/check-races` runs this under ThreadSanitizer, which
//! reports any two accesses that nothing orders, whether or not they went wrong this time.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use engine::backend::cpu::{Cpu, InstructionSet};
use engine::backend::{Address, Backend};
use engine::pool::{Pool, SharedPool, Tasks};
use engine::{Completion, Constraint, Request};
use testkit::host::{Host, assert_same, ram, request, tokens};

/// Plain memory, which only the code under test keeps in order.
struct Unguarded(std::cell::UnsafeCell<usize>);

// SAFETY: the pool must give each task to one thread and end a job before `run` returns. That is what is tested.
unsafe impl Sync for Unguarded {}

impl Unguarded {
    fn new() -> Self {
        Self(0.into())
    }

    fn increment(&self) -> usize {
        // SAFETY: see above.
        unsafe {
            *self.0.get() += 1;
            *self.0.get()
        }
    }
}

/// Each job's tasks change what the last job's tasks and the caller have written.
fn run_jobs(pool: &SharedPool, seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut tasks = Tasks::default();
    let counts: Vec<_> = (0..24).map(|_| Unguarded::new()).collect();
    for job in 1..=300 {
        tasks.load(counts.len(), pool.lock().threads());
        let task = |_, index: usize| {
            counts[index].increment();
            // Lets the workers in, however few cores there are.
            thread::yield_now();
        };
        loop {
            let deadline = rng.bool().then(|| Instant::now() + Duration::from_micros(rng.u64(..50)));
            if pool.lock().run(&mut tasks, deadline, &task) {
                break;
            }
            pool.lock().rest();
        }
        assert!(counts.iter().all(|count| count.increment() == 2 * job));
    }
}

#[test]
fn two_callers_pause_and_resume_their_jobs_on_one_pool() {
    let pool = SharedPool::new(3).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| run_jobs(&pool, 1));
        run_jobs(&pool, 2);
    });
}

#[test]
fn two_pools_run_their_jobs_on_one_set_of_workers() {
    let first = SharedPool::new(3).unwrap();
    let second = SharedPool::from(Pool::on(first.lock().workers().clone(), 2).unwrap());
    thread::scope(|scope| {
        scope.spawn(move || run_jobs(&first, 1));
        run_jobs(&second, 2);
    });
}

#[test]
fn a_sleeping_worker_wakes_for_every_job_and_for_the_end() {
    for _ in 0..20 {
        let mut pool = Pool::new(2).unwrap();
        let count = Unguarded::new();
        for job in 1..=5 {
            let worker_ran = AtomicBool::new(false);
            pool.run_all(2, &|thread, _| {
                if thread == 1 && !worker_ran.swap(true, Relaxed) {
                    count.increment();
                }
                while !worker_ran.load(Relaxed) {
                    thread::yield_now();
                }
            });
            assert_eq!(count.increment(), 2 * job);
            pool.rest();
        }
    }
}

#[test]
fn weights_are_written_and_freed_while_their_pages_are_being_taken() {
    let mut cpu = Cpu::new(InstructionSet::available()[0], 1).unwrap();
    for round in 0..20 {
        let buffer = cpu.allocate_weights(1 << 20).unwrap();
        cpu.finish_memory_work(Some(Instant::now()));
        if round % 2 == 0 {
            let mut byte = [0];
            cpu.write(Address::start_of(buffer), 1, &mut |bytes| bytes[0] = 7).unwrap();
            cpu.read(Address::start_of(buffer), &mut byte).unwrap();
            assert_eq!(byte, [7]);
        }
        cpu.free(buffer);
    }
}

fn requests() -> Vec<Request> {
    let one = |seed: usize| {
        let plain = Request { stream: true, ..request(tokens(3 + seed, seed as u64), 4) };
        let regex = Constraint::Regex("[a-z]+".into());
        if seed.is_multiple_of(3) { Request { constraint: Some(regex), ignore_eos: false, ..plain } } else { plain }
    };
    (0..6).map(one).collect()
}

/// Makes the calls that go through the mailbox, over and over.
fn meddle(host: &Host, is_over: &AtomicBool) {
    let stats = host.stats();
    let mut budgets = [stats.minimum_budget_bytes + (1 << 20), stats.ram_budget_bytes].into_iter().cycle();
    let mut thread_counts = [3, 1, 2].into_iter().cycle();
    let mut duties = [60, 100].into_iter().cycle();
    while !is_over.load(Relaxed) {
        host.pause().unwrap();
        host.set_budget(ram(budgets.next().unwrap())).unwrap();
        host.set_threads(thread_counts.next().unwrap()).unwrap();
        host.set_background_duty(host.options.background_duty_percent.and(duties.next())).unwrap();
        host.resume().unwrap();
        host.close_session(host.create_session()).unwrap();
        host.clear_cache().unwrap();
        host.flush();
        host.poll_text();
        host.stats();
        thread::sleep(Duration::from_millis(2));
    }
}

/// Ends the other threads' loops, also when an assertion fails.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// This thread submits, cancels and collects. A second meddles, and a third steps or waits for the engine's own.
fn share_an_engine(background_duty_percent: Option<u32>) {
    let requests = requests();
    let host = Host::new("llama", |options| {
        options.threads = Some(2);
        options.slots = 3;
        options.background_duty_percent = background_duty_percent;
    });
    let is_over = AtomicBool::new(false);
    let mut kept = Vec::new();
    let mut completions: Vec<Completion> = Vec::new();
    thread::scope(|scope| {
        let _ending = SetOnDrop(&is_over);
        scope.spawn(|| meddle(&host, &is_over));
        let stepper = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                match background_duty_percent {
                    None => _ = host.step(Some(Duration::from_micros(300))).unwrap(),
                    Some(_) => _ = host.wait(Duration::from_millis(1)),
                }
            }
        });
        for wanted in &requests {
            let unwanted = host.submit(request(tokens(2, 9), 40)).unwrap();
            kept.push(host.submit(wanted.clone()).unwrap());
            host.status(unwanted).unwrap();
            host.cancel(unwanted).unwrap();
        }
        while completions.len() < 2 * requests.len() && !stepper.is_finished() {
            host.wait(Duration::from_millis(50));
            completions.extend(host.poll_completed());
        }
    });
    completions.retain(|completion| kept.contains(&completion.id));
    completions.sort_by_key(|completion| completion.id);
    assert_same(&completions, &Host::new("llama", |_| ()).run_alone(&requests));
}

#[test]
fn host_threads_share_an_engine_that_one_of_them_steps() {
    share_an_engine(None);
}

#[test]
fn host_threads_share_an_engine_that_steps_itself() {
    share_an_engine(Some(100));
}

#[test]
#[ignore = "a deliberate race, with which scripts/check-races makes sure that the detector works"]
fn deliberate_race() {
    let count = Unguarded::new();
    let has_counted = AtomicBool::new(false);
    thread::scope(|scope| {
        // Dropping the handle of a thread that has ended would order the two accesses.
        let _handle = scope.spawn(|| has_counted.store(count.increment() == 1, Relaxed));
        while !has_counted.load(Relaxed) {
            thread::yield_now();
        }
        assert_eq!(count.increment(), 2);
    });
}
