//! A set of worker threads, which end with the last of its owners: the host's handle, and each engine that uses it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

use super::MAX_THREADS;
use super::board::Board;
use crate::Result;
use crate::error::{ensure, within};
use crate::system::{Placement, Process, WorkerPriority, default_threads, on_large_stack, spawn_worker};

/// What a host chooses when it creates [`Workers`].
#[derive(Clone, Debug, Default)]
pub struct WorkerOptions {
    /// Counts the thread that steps, so one less is started. The default is one for each of `cpus`, or else for each
    /// core that the process may use.
    pub threads: Option<usize>,
    /// The logical processors that the workers may run on, by the system's numbers. Empty leaves that to the system.
    pub cpus: Vec<usize>,
    pub priority: WorkerPriority,
}

/// Threads that several engines compute on. A clone is another handle to the same threads.
#[derive(Clone)]
pub struct Workers(Arc<Threads>);

struct Threads {
    board: Arc<Board>,
    placement: Placement,
    handles: Mutex<Vec<JoinHandle<()>>>,
    process: Process,
}

impl Workers {
    /// Fails if the system does not grant the processors or the priority.
    pub fn new(options: &WorkerOptions) -> Result<Self> {
        let placement = Placement::new(&options.cpus, options.priority);
        // On a thread that is thrown away, as there may be no worker to try it, and a priority cannot always be undone.
        on_large_stack(|| placement.apply())?;
        let default = if options.cpus.is_empty() { default_threads() } else { placement.cpu_count() };
        Self::start(options.threads.unwrap_or(default), placement)
    }

    /// For one engine alone.
    pub(crate) fn unshared(threads: usize) -> Result<Self> {
        Self::start(threads, Placement::new(&[], WorkerPriority::Normal))
    }

    fn start(threads: usize, placement: Placement) -> Result<Self> {
        let board = Arc::new(Board::new());
        let workers =
            Self(Arc::new(Threads { board, placement, handles: Mutex::default(), process: Process::current() }));
        workers.grow_to(threads)?;
        Ok(workers)
    }

    /// The most threads that an engine can compute on with them, counting the one that steps.
    pub(crate) fn threads(&self) -> Result<usize> {
        Ok(self.handles()?.len() + 1)
    }

    /// Starts any workers that are missing for so many threads. It holds up no job.
    pub(crate) fn grow_to(&self, threads: usize) -> Result<()> {
        within("threads", threads, 1, MAX_THREADS)?;
        let mut handles = self.handles()?;
        for thread in handles.len() + 1..threads {
            let board = self.0.board.clone();
            let placement = self.0.placement.clone();
            handles.push(spawn_worker(&format!("engine-work-{thread}"), move || {
                placement.apply_if_possible();
                board.serve(thread);
            })?);
        }
        Ok(())
    }

    /// Gives the calling thread, which must be one of ours, the workers' processors and priority.
    pub(crate) fn place_this_thread(&self) {
        self.0.placement.apply_if_possible();
    }

    pub(super) fn board(&self) -> &Board {
        &self.0.board
    }

    fn handles(&self) -> Result<MutexGuard<'_, Vec<JoinHandle<()>>>> {
        ensure!(
            self.0.process.is_current(),
            InvalidArgument,
            "these workers were created before a fork; create others"
        );
        Ok(self.0.handles.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        let handles = std::mem::take(self.handles.get_mut().unwrap_or_else(PoisonError::into_inner));
        if !self.process.is_current() {
            // A forked child does not have the threads.
            return std::mem::forget(handles);
        }
        self.board.stop();
        for handle in handles {
            let _ = handle.join();
        }
    }
}
