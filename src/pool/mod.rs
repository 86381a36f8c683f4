//! Runs jobs made of small numbered tasks on lasting threads. A job can stop at a deadline and go on later.
//!
//! A [`Pool`] is one caller's use of some [`Workers`], which other pools may use at the same time. The calling thread
//! works too, and never waits for another caller. The pool remembers nothing of a paused job: the caller keeps its
//! [`Tasks`], so the pool may run other jobs meanwhile, and may change its number of threads.
#![allow(unsafe_code)]

mod board;
mod job_slot;
mod tasks;
mod workers;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use job_slot::Job;
use tasks::Task;
pub use tasks::Tasks;
pub use workers::{WorkerOptions, Workers};

use crate::Result;
use crate::error::error;

pub const MAX_THREADS: usize = 1024;

pub struct Pool {
    workers: Workers,
    slot: usize,
    threads: usize,
    /// Off where each step follows the last at once: waking the workers again would only cost time.
    pub rests_between_steps: bool,
}

impl Pool {
    /// With workers of its own. `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        Self::on(Workers::unshared(threads)?, threads)
    }

    /// It uses the first of the workers, as many as make `threads` with the caller.
    pub fn on(workers: Workers, threads: usize) -> Result<Self> {
        let slot = workers.board().take_slot().ok_or_else(|| {
            error!(InvalidArgument, "{} engines share these workers already, which is the limit", board::SLOTS)
        })?;
        Ok(Self { workers, slot, threads, rests_between_steps: true })
    }

    pub fn workers(&self) -> &Workers {
        &self.workers
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Fewer threads also hold for a paused job, and more for jobs that are loaded from now on.
    pub fn set_threads(&mut self, threads: usize) {
        self.threads = threads;
    }

    /// Runs the tasks `0..count` to their end.
    pub fn run_all(&mut self, count: usize, task: &Task) {
        let mut tasks = Tasks::default();
        tasks.load(count, self.threads);
        self.run(&mut tasks, None, task);
    }

    /// Runs remaining tasks, at least one, until the deadline. Returns whether all have run.
    pub fn run(&mut self, tasks: &mut Tasks, deadline: Option<Instant>, task: &Task) -> bool {
        let threads = self.threads.min(tasks.threads());
        if threads == 1 || tasks.remaining() <= 1 {
            tasks.work(0, deadline, task);
        } else {
            let board = self.workers.board();
            // SAFETY: the slot is this pool's alone, and `&mut self` keeps other callers out.
            unsafe { board.slot(self.slot).run(Job { tasks, task, deadline }, threads, || board.wake(threads)) };
        }
        deadline.is_none() || tasks.remaining() == 0
    }

    /// Lets the workers sleep now, without their usual spin.
    pub fn rest(&self) {
        self.workers.board().slot(self.slot).expects_more.store(!self.rests_between_steps, Relaxed);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.workers.board().free_slot(self.slot);
    }
}

/// One engine's pool, for its back ends and for packing weights, which take turns.
#[derive(Clone)]
pub struct SharedPool(Arc<Mutex<Pool>>);

impl SharedPool {
    #[cfg(feature = "internals")]
    pub fn new(threads: usize) -> Result<Self> {
        Pool::new(threads).map(Self::from)
    }

    pub fn lock(&self) -> MutexGuard<'_, Pool> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl From<Pool> for SharedPool {
    fn from(pool: Pool) -> Self {
        Self(Arc::new(Mutex::new(pool)))
    }
}

pub fn is_past(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
    use std::sync::atomic::Ordering::SeqCst;
    use std::sync::atomic::{AtomicBool, AtomicUsize};
    use std::time::Duration;

    use super::*;

    #[test]
    fn paused_job_runs_each_task_once_while_others_use_the_pool() {
        let mut pool = Pool::new(4).unwrap();
        let mut tasks = Tasks::default();
        for count in [0, 1, 2, 3, 97] {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            let others = AtomicUsize::new(0);
            tasks.load(count, 4);
            let mut calls = 1;
            while !pool.run(&mut tasks, Some(Instant::now()), &|_, task| _ = runs[task].fetch_add(1, Relaxed)) {
                pool.run_all(5, &|_, _| _ = others.fetch_add(1, Relaxed));
                calls += 1;
            }
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            assert_eq!(calls, count.max(1), "a call past its deadline runs exactly one task");
            assert_eq!(others.load(Relaxed), 5 * (calls - 1));
        }
    }

    #[test]
    fn short_tasks_pass_a_deadline_by_no_more_than_one_check() {
        let mut pool = Pool::new(1).unwrap();
        let mut tasks = Tasks::default();
        let mut count_runs = |time: Duration, late_task: usize| {
            tasks.load(100, 1);
            tasks.check_deadline_every(8);
            let deadline = Instant::now() + time;
            pool.run(&mut tasks, Some(deadline), &|_, task| {
                if task == late_task {
                    std::thread::sleep(time);
                }
            });
            100 - tasks.remaining()
        };
        assert_eq!(count_runs(Duration::ZERO, 0), 1);
        // Checks follow the tasks 0, 8 and 16. A machine that stalls may stop at an earlier one.
        assert!([1, 9, 17].contains(&count_runs(Duration::from_millis(20), 10)));
    }

    /// Each task waits until all are under way, so it ends only if every thread has taken one.
    fn meet(pool: &mut Pool, threads: usize, meanwhile: &(dyn Fn() + Sync)) {
        let barrier = std::sync::Barrier::new(threads);
        pool.run_all(threads, &|thread, _| {
            assert!(thread < threads);
            barrier.wait();
            if thread == 0 {
                meanwhile();
            }
            barrier.wait();
        });
    }

    #[test]
    fn a_pool_uses_as_many_threads_as_it_is_set_to() {
        let mut pool = Pool::new(2).unwrap();
        for threads in [2, 5, 1, 3, 5] {
            pool.workers().grow_to(threads).unwrap();
            pool.set_threads(threads);
            meet(&mut pool, threads, &|| ());
            pool.run_all(200, &|thread, _| {
                assert!(thread < threads);
                std::thread::yield_now();
            });
        }
    }

    #[test]
    fn a_caller_does_not_wait_for_workers_that_another_holds() {
        let workers = Workers::unshared(3).unwrap();
        let mut holder = Pool::on(workers.clone(), 3).unwrap();
        let other = Mutex::new(Pool::on(workers, 3).unwrap());
        let count = AtomicUsize::new(0);
        meet(&mut holder, 3, &|| other.lock().unwrap().run_all(50, &|_, _| _ = count.fetch_add(1, Relaxed)));
        assert_eq!(count.load(Relaxed), 50);
        drop(holder);
        meet(&mut other.lock().unwrap(), 3, &|| ());
    }

    #[test]
    fn a_slot_that_is_freed_can_be_taken_again() {
        let workers = Workers::unshared(2).unwrap();
        let mut pools: Vec<_> = (0..board::SLOTS).map(|_| Pool::on(workers.clone(), 2).unwrap()).collect();
        assert!(Pool::on(workers.clone(), 2).is_err_and(|error| error.message.contains("64 engines")));
        meet(&mut pools.remove(40), 2, &|| ());
        meet(&mut Pool::on(workers, 2).unwrap(), 2, &|| ());
    }

    #[test]
    fn worker_panic_reaches_the_caller() {
        let mut pool = Pool::new(2).unwrap();
        let worker_ran = AtomicBool::new(false);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            pool.run_all(2, &|thread, _| {
                if thread == 1 {
                    worker_ran.store(true, SeqCst);
                    resume_unwind(Box::new("from the worker"));
                }
                while !worker_ran.load(SeqCst) {
                    std::thread::yield_now();
                }
            })
        }));
        assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"from the worker"));
    }
}
