//! Handles are numbers in a table, so a stale one is an error and an engine cannot be freed under a call.
//!
//! A forked child inherits the table, but leaves its parent's engines untouched: their threads are gone, and may have
//! held any of their locks.

use std::collections::BTreeMap;
use std::ffi::c_char;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};

use super::barrier::guard;
use super::library::{EngineHandle, EngineStatus};
use crate::error::{ensure, error};
use crate::system::{ForkSafe, Process};
use crate::{Engine, Error, Loading, Result};

/// Far from any request or session id, yet exact as a JavaScript number.
static NEXT_HANDLE: AtomicU64 = AtomicU64::new(1 << 48);
static ENTRIES: Table<Arc<Entry>> = Table::new();

struct Entry {
    process: Process,
    /// Calls hold the read lock; destroying takes the write lock.
    instance: RwLock<Option<Instance>>,
}

/// A map for statics, which are never dropped: when empty it holds no memory for `dlclose` to leak.
pub struct Table<T>(ForkSafe<BTreeMap<u64, T>>);

impl<T> Table<T> {
    pub const fn new() -> Self {
        Self(ForkSafe::new(BTreeMap::new()))
    }

    pub fn insert(&self, key: u64, value: T) {
        self.0.with(|map| map.insert(key, value));
    }

    pub fn get(&self, key: u64) -> Option<T>
    where
        T: Clone,
    {
        self.0.with(|map| map.get(&key).cloned())
    }

    pub fn remove(&self, key: u64) -> Option<T> {
        self.0.with(|map| {
            let value = map.remove(&key);
            if map.is_empty() {
                *map = BTreeMap::new();
            }
            value
        })
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An engine, or the load that will give one.
pub struct Instance {
    loading: Mutex<Option<Loading>>,
    loaded: OnceLock<Result<Engine>>,
}

pub enum Stage<'a> {
    Loading(f32),
    Ready(&'a Engine),
}

impl Instance {
    pub fn ready(engine: Engine) -> Self {
        Self { loading: Mutex::new(None), loaded: Ok(engine).into() }
    }

    pub fn loading(loading: Loading) -> Self {
        Self { loading: Mutex::new(Some(loading)), loaded: OnceLock::new() }
    }

    pub fn stage(&self) -> Result<Stage<'_>> {
        let mut loading = lock(&self.loading);
        if let Some(load) = &mut *loading {
            let Some(outcome) = load.poll().transpose() else { return Ok(Stage::Loading(load.progress())) };
            self.loaded.get_or_init(|| outcome);
            *loading = None;
        }
        let loaded = self.loaded.get().ok_or_else(|| error!(InvalidArgument, "the engine is being destroyed"))?;
        loaded.as_ref().map(Stage::Ready).map_err(Error::clone)
    }

    /// Makes every call in flight return soon.
    fn stop(&self) {
        // Dropped outside the lock: it waits for the loading thread, which may be in a callback that calls us.
        let loading = lock(&self.loading).take();
        drop(loading);
        if let Some(Ok(engine)) = self.loaded.get() {
            engine.stop();
        }
    }
}

/// Handles of all kinds differ, so one of the wrong kind is an error.
pub fn new_handle() -> u64 {
    NEXT_HANDLE.fetch_add(1, Relaxed)
}

pub fn register(instance: Instance) -> EngineHandle {
    let handle = new_handle();
    ENTRIES.insert(handle, Arc::new(Entry { process: Process::current(), instance: RwLock::new(Some(instance)) }));
    handle
}

fn find(handle: EngineHandle) -> Result<Arc<Entry>> {
    ENTRIES.get(handle).ok_or_else(|| stale(handle))
}

pub fn destroy(handle: EngineHandle) -> Result<()> {
    if !find(handle)?.process.is_current() {
        return Ok(());
    }
    let entry = ENTRIES.remove(handle).ok_or_else(|| stale(handle))?;
    if let Some(instance) = &*entry.instance.read().unwrap_or_else(PoisonError::into_inner) {
        instance.stop();
    }
    let instance = entry.instance.write().unwrap_or_else(PoisonError::into_inner).take();
    drop(instance);
    Ok(())
}

pub fn with_instance(handle: EngineHandle, work: impl FnOnce(&Instance) -> Result<()>) -> Result<()> {
    let entry = find(handle)?;
    ensure!(
        entry.process.is_current(),
        InvalidArgument,
        "the engine was created before a fork, and works only in the parent process; create a new one here"
    );
    // Only a destroy makes this fail. Waiting behind it would deadlock a call made from a callback.
    let instance = entry.instance.try_read().map_err(|_| stale(handle))?;
    work(instance.as_ref().ok_or_else(|| stale(handle))?)
}

/// The body of an export that works on a loaded engine.
pub fn with_engine(
    handle: EngineHandle,
    error: Option<&mut *const c_char>,
    work: impl FnOnce(&Engine) -> Result<()>,
) -> EngineStatus {
    guard(error, || {
        with_instance(handle, |instance| match instance.stage()? {
            Stage::Ready(engine) => work(engine),
            Stage::Loading(_) => Err(error!(Busy, "the engine is still loading; ask engine_load_progress first")),
        })
    })
}

fn stale(handle: EngineHandle) -> Error {
    error!(InvalidArgument, "the handle {handle:#x} is not an engine: it was never created, or has been destroyed")
}
