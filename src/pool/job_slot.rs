//! Where one caller offers its jobs to the workers, one job at a time.
//!
//! One word holds the whole state, so a worker checks that a job is open to it and joins it in one exchange:
//!
//! ```text
//! | job's number: 41 bits | open: 1 | threads that may join: 11 | workers inside: 11 |
//! ```
#![allow(unsafe_code)]

use std::any::Any;
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::tasks::{Task, Tasks};
use super::{MAX_THREADS, is_past};

const ONE_THREAD: u64 = 1 << 11;
const OPEN: u64 = 1 << 22;
const NEXT_JOB: u64 = OPEN << 1;
const _: () = assert!((MAX_THREADS as u64) < ONE_THREAD);

#[derive(Clone, Copy)]
struct State(u64);

impl State {
    fn workers_inside(self) -> u64 {
        self.0 % ONE_THREAD
    }

    fn is_open(self) -> bool {
        self.0 & OPEN != 0
    }

    fn job_number(self) -> u64 {
        self.0 / NEXT_JOB
    }

    /// Whether the job is one that this thread may join, and not the last that it has seen.
    fn is_news(self, thread: usize, last_seen: u64) -> bool {
        self.job_number() != last_seen && (thread as u64) < self.0 % OPEN / ONE_THREAD
    }
}

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub tasks: &'a Tasks,
    pub task: &'a Task<'a>,
    pub deadline: Option<Instant>,
}

#[derive(Default)]
#[repr(align(128))]
pub struct JobSlot {
    state: AtomicU64,
    job: UnsafeCell<Option<Job<'static>>>,
    /// Whether another job is likely soon, so that workers should spin for it.
    pub expects_more: AtomicBool,
    /// A worker's panic, until the caller takes it.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    has_panic: AtomicBool,
}

// SAFETY: `job` is written only while the state word is closed with nobody inside, and read only from inside. What it
// refers to is `Sync`.
unsafe impl Sync for JobSlot {}

impl JobSlot {
    /// Offers the job to the threads below `threads`, and works on it as thread 0. It waits only for workers that have
    /// joined, so one that sleeps, that the system has put aside, or that is in another slot's job costs nothing.
    ///
    /// # Safety
    /// No other call of `run` on this slot may be under way.
    pub unsafe fn run(&self, job: Job, threads: usize, wake_workers: impl FnOnce()) {
        // SAFETY: the last job is closed and empty. Only the lifetime changes, and `close` waits for every worker to
        // leave before what the job borrows can end.
        unsafe { *self.job.get() = Some(std::mem::transmute::<Job, Job<'static>>(job)) };
        self.expects_more.store(true, Relaxed);
        let number = State(self.state.load(Relaxed)).job_number() + 1;
        self.state.store(number.wrapping_mul(NEXT_JOB) | OPEN | (threads as u64 * ONE_THREAD), SeqCst);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            wake_workers();
            job.tasks.work(0, job.deadline, job.task);
        }));
        self.close();
        let mut worker_panic = None;
        if self.has_panic.load(Relaxed) {
            self.has_panic.store(false, Relaxed);
            worker_panic = self.panic().take();
        }
        if let Some(panic) = outcome.err().or(worker_panic) {
            resume_unwind(panic);
        }
    }

    fn close(&self) {
        let mut state = State(self.state.fetch_and(!OPEN, SeqCst));
        let mut spins = 0u32;
        while state.workers_inside() != 0 {
            spins = spins.saturating_add(1);
            // A worker that takes this long has probably lost its core, perhaps to us.
            if spins > 1 << 12 {
                std::thread::yield_now()
            } else {
                std::hint::spin_loop()
            }
            state = State(self.state.load(Acquire));
        }
    }

    /// Whether a job is open to this worker that it has not been in.
    pub fn has_job_for(&self, thread: usize, last_seen: u64) -> bool {
        let state = State(self.state.load(SeqCst));
        state.is_open() && state.is_news(thread, last_seen)
    }

    /// Has a worker work on any such job. Returns whether there has been a new one for it, open or already over.
    pub fn help(&self, thread: usize, last_seen: &mut u64) -> bool {
        let state = State(self.state.load(Relaxed));
        if !state.is_news(thread, *last_seen) {
            return false;
        }
        if !state.is_open() {
            *last_seen = state.job_number();
        } else if self.state.compare_exchange(state.0, state.0 + 1, Acquire, Relaxed).is_ok() {
            *last_seen = state.job_number();
            // SAFETY: we are inside an open job, so the caller has written it and keeps what it refers to alive.
            if let Some(Job { tasks, task, deadline }) = unsafe { *self.job.get() }
                && !is_past(deadline)
                && let Err(panic) = catch_unwind(AssertUnwindSafe(|| tasks.work(thread, deadline, task)))
            {
                *self.panic() = Some(panic);
                self.has_panic.store(true, Relaxed);
            }
            self.state.fetch_sub(1, Release);
        }
        true
    }

    fn panic(&self) -> MutexGuard<'_, Option<Box<dyn Any + Send>>> {
        self.panic.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
