//! Loads an engine on a thread of its own, for hosts that poll.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;

use super::{Engine, Options};
use crate::Result;
use crate::error::{catch_panic, ensure, error};
use crate::interrupt::Interrupt;
use crate::system::{Process, spawn};

#[derive(Default)]
struct Progress {
    loaded_bits: AtomicU32,
    /// It also ends a slow read callback's work between two reports of progress.
    cancel: Interrupt,
}

/// Dropping it cancels the load and waits for its thread.
pub struct Loading {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<Result<Engine>>>,
    process: Process,
}

impl Loading {
    pub fn start(options: Options) -> Result<Self> {
        options.check()?;
        let progress = Arc::<Progress>::default();
        let shared = progress.clone();
        let mut report = move |loaded: f32| {
            shared.loaded_bits.store(loaded.to_bits(), Relaxed);
            !shared.cancel.is_raised()
        };
        let cancel = progress.cancel.clone();
        let load = move || cancel.watch(|| Engine::create(&options, &mut report));
        let thread = spawn("engine-load", move || catch_panic(load))?;
        Ok(Self { progress, thread: Some(thread), process: Process::current() })
    }

    /// The share that is loaded, from 0 to 1.
    pub fn progress(&self) -> f32 {
        f32::from_bits(self.progress.loaded_bits.load(Relaxed))
    }

    /// The engine or the load's error, once; `None` until then.
    pub fn poll(&mut self) -> Result<Option<Engine>> {
        ensure!(self.process.is_current(), InvalidArgument, "this load was started before a fork; start another");
        if self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return Ok(None);
        }
        let thread =
            self.thread.take().ok_or_else(|| error!(InvalidArgument, "this load has already given its result"))?;
        thread.join().map_err(|_| error!(Internal, "the loading thread failed"))?.map(Some)
    }
}

impl Drop for Loading {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // A forked child does not have the thread.
            return std::mem::forget(self.thread.take());
        }
        self.progress.cancel.raise();
        drop(self.thread.take().map(JoinHandle::join));
    }
}
