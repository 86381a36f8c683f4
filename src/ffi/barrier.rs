//! What stands between every export and its caller: no panic, message or floating-point mode gets past it.

use std::cell::Cell;
use std::ffi::c_char;
use std::panic::{self, PanicHookInfo};
use std::sync::OnceLock;
use std::thread;

use super::library::{ENGINE_OK, EngineStatus, status_of};
use super::output::lend_text;
use crate::Result;
use crate::error::{catch_panic, ensure};
use crate::float_env::with_default_float_mode;
use crate::system::{ForkSafe, is_own_thread};
use crate::thread_flag::while_set;

thread_local! {
    static IN_CALL: Cell<bool> = const { Cell::new(false) };
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub fn guard(error: Option<&mut *const c_char>, work: impl FnOnce() -> Result<()>) -> EngineStatus {
    let quiet_work = || {
        silence_our_panics();
        work()
    };
    let Err(cause) = while_set(&IN_CALL, || with_default_float_mode(|| catch_panic(quiet_work))) else {
        return ENGINE_OK;
    };
    if let Some(error) = error {
        *error = lend_text(cause.message, None);
    }
    status_of(cause.kind)
}

/// Calls one of the host's functions.
pub fn call_back<T>(callback: impl FnOnce() -> T) -> T {
    while_set(&IN_CALLBACK, callback)
}

/// For calls that would wait for the very work that made the callback.
pub fn refuse_in_callback(function: &str) -> Result<()> {
    ensure!(!IN_CALLBACK.get(), Busy, "{function} may not be called from a callback; call it afterwards");
    Ok(())
}

/// A host that links statically may share the hook with us, so its own panics still reach the hook that it had.
fn silence_our_panics() {
    type Hook = Box<dyn Fn(&PanicHookInfo) + Send + Sync>;
    static EARLIER: OnceLock<Hook> = OnceLock::new();
    static INSTALLING: ForkSafe<()> = ForkSafe::new(());
    if EARLIER.get().is_some() || thread::panicking() {
        return;
    }
    let install = || {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(|info| {
            if !IN_CALL.get() && !is_own_thread() {
                EARLIER.wait()(info);
            }
        }));
        earlier
    };
    INSTALLING.with(|()| _ = EARLIER.get_or_init(install));
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::super::library::ENGINE_ERROR_INTERNAL;
    use super::*;

    #[test]
    fn our_panics_become_silent_errors_and_the_hosts_still_print() {
        if std::env::var_os("PANIC_NOW").is_some() {
            assert_eq!(guard(None, || panic!("ours, in a call")), ENGINE_ERROR_INTERNAL);
            let on_our_thread = || crate::system::on_large_stack(|| panic!("ours, on a thread"));
            assert_eq!(guard(None, on_our_thread), ENGINE_ERROR_INTERNAL);
            assert!(panic::catch_unwind(|| panic!("the host's")).is_err());
            return;
        }
        let mut this_test = Command::new(std::env::current_exe().unwrap());
        let output = this_test.args(["our_panics_become", "--nocapture"]).env("PANIC_NOW", "1").output().unwrap();
        let printed = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && printed.contains("the host's") && !printed.contains("ours,"), "{printed}");
    }
}
