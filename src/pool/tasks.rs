//! The numbered tasks of one job. Each thread starts on its own run of them, which keeps its memory reads sequential,
//! and then takes from the others. So any number of threads, down to one, finishes the job.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::is_past;

/// Called with the thread's index and the task's.
pub type Task<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// The tasks that one thread starts on, in cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Run {
    next: AtomicUsize,
    end: usize,
}

/// The tasks of a job that have not run yet. It is loaded again for each job, and keeps its memory.
#[derive(Default)]
pub struct Tasks {
    runs: Vec<Run>,
    /// How many tasks follow a look at the clock without another.
    unchecked_tasks: usize,
}

impl Tasks {
    /// Makes `0..count` the tasks to run, dropping any that remain. Only threads below `threads` will run them.
    pub fn load(&mut self, count: usize, threads: usize) {
        self.unchecked_tasks = 0;
        self.runs.resize_with(threads, Run::default);
        for (thread, run) in self.runs.iter_mut().enumerate() {
            run.next.store((count * thread).div_ceil(threads), Relaxed);
            run.end = (count * (thread + 1)).div_ceil(threads);
        }
    }

    /// For loaded tasks that are too short to read the clock after each. A thread still reads it after its first.
    pub fn check_deadline_every(&mut self, tasks: usize) {
        self.unchecked_tasks = tasks.saturating_sub(1);
    }

    /// What they were loaded for.
    pub fn threads(&self) -> usize {
        self.runs.len()
    }

    pub(super) fn remaining(&self) -> usize {
        self.runs.iter().map(|run| run.end.saturating_sub(run.next.load(Relaxed))).sum()
    }

    /// Runs at least one task, if any remains.
    pub(super) fn work(&self, thread: usize, deadline: Option<Instant>, task: &Task) {
        let mut unchecked_left = 0;
        for run in self.runs[thread..].iter().chain(&self.runs[..thread]) {
            while run.next.load(Relaxed) < run.end {
                let index = run.next.fetch_add(1, Relaxed);
                if index >= run.end {
                    break;
                }
                task(thread, index);
                if unchecked_left > 0 {
                    unchecked_left -= 1;
                } else if is_past(deadline) {
                    return;
                } else {
                    unchecked_left = self.unchecked_tasks;
                }
            }
        }
    }
}
