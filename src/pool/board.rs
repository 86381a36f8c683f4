//! What a set of workers has in common with its callers: a [`JobSlot`] for each caller, and the means to wake workers.
//!
//! A worker goes round the slots and joins any job that is open to it. It spins briefly between jobs and then sleeps.
//! Callers share no lock, so none can hold up another.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::MAX_THREADS;
use super::job_slot::JobSlot;

/// Longer than the serial gaps inside a pass, and far shorter than a frame.
const SPIN: Duration = Duration::from_micros(150);
pub const SLOTS: usize = u64::BITS as usize;

/// Each worker is woken by itself, so that those which a job has no use for sleep on.
#[derive(Default)]
struct Sleeper {
    is_asleep: AtomicBool,
    lock: Mutex<()>,
    woken: Condvar,
}

pub struct Board {
    slots: Box<[JobSlot]>,
    /// A bit for each slot that has a caller.
    taken: AtomicU64,
    /// No slot from this one on has ever been taken.
    slots_in_use: AtomicUsize,
    /// By thread. Thread 0 is a job's caller, which never sleeps here.
    sleepers: Box<[Sleeper]>,
    is_stopping: AtomicBool,
}

impl Board {
    pub fn new() -> Self {
        Self {
            slots: (0..SLOTS).map(|_| JobSlot::default()).collect(),
            taken: AtomicU64::new(0),
            slots_in_use: AtomicUsize::new(0),
            sleepers: (0..MAX_THREADS).map(|_| Sleeper::default()).collect(),
            is_stopping: AtomicBool::new(false),
        }
    }

    /// The index of a slot that is the caller's until it frees it; `None` if all are taken.
    pub fn take_slot(&self) -> Option<usize> {
        let with_lowest_free = |taken: u64| Some(taken | taken.checked_add(1)?);
        let index = self.taken.fetch_update(Acquire, Relaxed, with_lowest_free).ok()?.trailing_ones() as usize;
        self.slots_in_use.fetch_max(index + 1, SeqCst);
        Some(index)
    }

    pub fn free_slot(&self, index: usize) {
        self.slots[index].expects_more.store(false, Relaxed);
        self.taken.fetch_and(!(1 << index), Release);
    }

    pub fn slot(&self, index: usize) -> &JobSlot {
        &self.slots[index]
    }

    /// Wakes the workers below `threads`.
    pub fn wake(&self, threads: usize) {
        for sleeper in &self.sleepers[1..threads] {
            if sleeper.is_asleep.load(SeqCst) && sleeper.is_asleep.swap(false, SeqCst) {
                drop(sleeper.lock.lock());
                sleeper.woken.notify_one();
            }
        }
    }

    /// Makes every worker return from [`Board::serve`].
    pub fn stop(&self) {
        self.is_stopping.store(true, SeqCst);
        self.wake(MAX_THREADS);
    }

    /// A worker's whole life.
    pub fn serve(&self, thread: usize) {
        let mut last_seen = [0; SLOTS];
        let mut idle_since = Instant::now();
        while !self.is_stopping.load(Relaxed) {
            let slots = self.slots_in_use();
            // Workers start at different slots, which spreads them over jobs that open together.
            let first = thread % slots.len().max(1);
            let mut has_seen_a_job = false;
            for _ in 0..64 {
                for index in (first..slots.len()).chain(0..first) {
                    has_seen_a_job |= slots[index].help(thread, &mut last_seen[index]);
                }
                std::hint::spin_loop();
            }
            if has_seen_a_job {
                idle_since = Instant::now();
            } else if !slots.iter().any(|slot| slot.expects_more.load(Relaxed)) || idle_since.elapsed() > SPIN {
                self.sleep(thread, &last_seen);
            }
        }
    }

    fn slots_in_use(&self) -> &[JobSlot] {
        &self.slots[..self.slots_in_use.load(SeqCst)]
    }

    /// A caller opens its job and then looks for sleepers; a worker says that it sleeps and then looks for jobs. So at
    /// least one of them sees the other.
    fn sleep(&self, thread: usize, last_seen: &[u64]) {
        let Sleeper { is_asleep, lock, woken } = &self.sleepers[thread];
        is_asleep.store(true, SeqCst);
        let has_job = self.slots_in_use().iter().zip(last_seen).any(|(slot, &seen)| slot.has_job_for(thread, seen));
        if !has_job && !self.is_stopping.load(SeqCst) {
            let guard = lock.lock().unwrap_or_else(PoisonError::into_inner);
            drop(woken.wait_while(guard, |()| is_asleep.load(SeqCst)));
        }
        is_asleep.store(false, SeqCst);
    }
}
