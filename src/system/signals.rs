//! Keeps the host's signals off our threads.
//!
//! A new thread inherits the mask of the one that starts it. Blocking around the start therefore leaves no moment in
//! which the new thread could take a signal, and it also covers the threads that a driver starts.
#![allow(unsafe_code)]

/// Blocks the calling thread's signals until it is dropped. Those that report the thread's own faults are left as they
/// were: a blocked one would end the process without reaching the host's crash handler.
pub struct BlockedSignals {
    #[cfg(unix)]
    before: libc::sigset_t,
}

#[cfg(unix)]
impl BlockedSignals {
    pub fn on_this_thread() -> Self {
        use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
        // SAFETY: zeros are a valid set of signals, and every pointer is to a local.
        unsafe {
            let mut blocked = std::mem::zeroed();
            let mut before = std::mem::zeroed();
            libc::sigfillset(&mut blocked);
            for fault in [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP] {
                libc::sigdelset(&mut blocked, fault);
            }
            // Mono and Unity stop a thread that has run a callback with one of these, and wait until it has taken it.
            #[cfg(any(target_os = "linux", target_os = "android"))]
            for signal in [libc::SIGPWR, libc::SIGXCPU].into_iter().chain(libc::SIGRTMIN() + 1..libc::SIGRTMAX()) {
                libc::sigdelset(&mut blocked, signal);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut before);
            Self { before }
        }
    }
}

#[cfg(unix)]
impl Drop for BlockedSignals {
    fn drop(&mut self) {
        // SAFETY: the set came from the same call.
        unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.before, std::ptr::null_mut()) };
    }
}

#[cfg(not(unix))]
impl BlockedSignals {
    pub fn on_this_thread() -> Self {
        Self {}
    }
}
