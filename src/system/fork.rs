//! What the library does when its host forks.
//!
//! The child has only the thread that forked, so whatever another thread was changing stays half changed. An engine
//! therefore belongs to one [`Process`], and is never touched in another. Statics live on in the child, so they are
//! changed only inside [`ForkSafe::with`], for which a fork waits.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// How many forks lie between the process that first used the library and this one. Unlike a process id, it cannot
/// equal an ancestor's, and reading it needs no system call.
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// Held while a static changes, and across a fork.
static FORK_LOCK: Mutex<()> = Mutex::new(());

/// Tells the process that made something from a forked child that has inherited it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u64);

impl Process {
    pub fn current() -> Self {
        handlers::prepare();
        Self(GENERATION.load(Relaxed))
    }

    pub fn is_current(&self) -> bool {
        *self == Self::current()
    }
}

/// The process that first used a GPU's driver. The driver's threads and handles are of no use in a forked child.
pub struct FirstUser(ForkSafe<Option<Process>>);

impl FirstUser {
    pub const fn new() -> Self {
        Self(ForkSafe::new(None))
    }

    /// The first process to ask becomes it.
    pub fn is_this_process(&self) -> bool {
        let process = Process::current();
        self.0.with(|user| *user.get_or_insert(process)) == process
    }
}

/// A mutex for statics, which a forked child always finds unlocked and whole.
pub struct ForkSafe<T>(Mutex<T>);

impl<T> ForkSafe<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// All values share one lock, so `work` must be brief, and must not use another `ForkSafe` or call the host.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        handlers::prepare();
        let _no_fork = lock(&FORK_LOCK);
        work(&mut lock(&self.0))
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(unix)]
#[allow(unsafe_code)]
mod handlers {
    use std::cell::Cell;
    use std::mem::ManuallyDrop;
    use std::sync::MutexGuard;
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

    use super::{FORK_LOCK, GENERATION, lock};

    type Held = Option<MutexGuard<'static, ()>>;

    // These have no destructor, which would keep the library loaded.
    thread_local! {
        /// While this thread is inside `fork`: the parent's process id.
        static FORKING_FROM: Cell<Option<u32>> = const { Cell::new(None) };
        static HELD: Cell<ManuallyDrop<Held>> = const { Cell::new(ManuallyDrop::new(None)) };
    }

    /// Comes before every use of the lock or the generation.
    pub fn prepare() {
        register();
        // The host's own fork handlers may call us between two of ours, when this thread holds the lock.
        match FORKING_FROM.get() {
            None => {}
            Some(parent) if parent == std::process::id() => drop(replace_held(None)),
            Some(_) => in_child(),
        }
    }

    /// A `Once` could itself be cut short by a fork. Without one, racing threads may each register the handlers, so
    /// these do no harm when they run twice. glibc removes them when it unloads the library.
    fn register() {
        static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
        if IS_REGISTERED.load(Acquire) {
            return;
        }
        // SAFETY: the handlers take no arguments and do not unwind.
        let code = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
        if code == 0 {
            IS_REGISTERED.store(true, Release);
        }
    }

    fn replace_held(held: Held) -> Held {
        ManuallyDrop::into_inner(HELD.replace(ManuallyDrop::new(held)))
    }

    extern "C" fn before() {
        let guard = replace_held(None).unwrap_or_else(|| lock(&FORK_LOCK));
        replace_held(Some(guard));
        FORKING_FROM.set(Some(std::process::id()));
    }

    extern "C" fn after() {
        FORKING_FROM.set(None);
        drop(replace_held(None));
    }

    extern "C" fn in_child() {
        if FORKING_FROM.get().is_some() {
            GENERATION.fetch_add(1, Relaxed);
        }
        after();
    }
}

#[cfg(not(unix))]
mod handlers {
    pub fn prepare() {}
}
