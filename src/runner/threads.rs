//! Changes how many threads a model computes on.
//!
//! On the CPU each thread needs scratch of its own. That of the threads which the model began with is part of its
//! footprint. Room for any more is set aside in the budget first, and they start to work once it has been made.

use super::Runner;

#[derive(Clone, Copy)]
pub struct ThreadCounts {
    pub wanted: usize,
    /// Fewer until all have their scratch.
    pub working: usize,
}

impl Runner {
    pub fn threads(&self) -> usize {
        self.threads.working
    }

    /// The workers must exist. It may be called under a running pass, as a thread keeps nothing in its scratch from one
    /// task to the next.
    pub fn set_threads(&mut self, threads: usize) {
        self.threads.wanted = threads;
        let bytes = self.sizes.added_thread_bytes(threads);
        if bytes != self.budget().set_aside().threads {
            self.resources.backend.limit_thread_scratch(threads.max(self.sizes.first_threads));
            self.resources.has_memory_work = true;
            self.resources.budget.change_set_aside(|set_aside| set_aside.threads = bytes);
        }
        self.put_threads_to_work();
    }

    /// Off where each step follows the last at once: waking the workers again would only cost time.
    pub fn set_rests_between_steps(&mut self, rests: bool) {
        self.resources.pool.lock().rests_between_steps = rests;
    }

    /// Gives one more thread its scratch. Returns whether one lacked it. If the system refuses, the others do the work.
    pub(super) fn add_thread(&mut self) -> bool {
        if self.threads.working == self.threads.wanted {
            return false;
        }
        if let Err(error) = self.resources.backend.add_thread_scratch(&self.program, self.sizes.shape) {
            self.threads.wanted = self.threads.working;
            self.resources.traffic.refused += 1;
            self.resources.refusal = Some(error.within(format_args!("keeping to {} threads", self.threads.working)));
        }
        self.put_threads_to_work();
        true
    }

    fn put_threads_to_work(&mut self) {
        self.threads.working = self.threads.wanted.min(self.resources.backend.threads_with_scratch());
        self.resources.pool.lock().set_threads(self.threads.working);
    }
}
