//! Flags that say what the calling thread is in the middle of.
//!
//! They need no destructor. One that did would keep the library loaded for as long as the host's thread lives.

use std::cell::Cell;
use std::thread::LocalKey;

type Flag = &'static LocalKey<Cell<bool>>;

/// Sets the flag for the work, and then puts back what it was, also after a panic.
pub fn while_set<T>(flag: Flag, work: impl FnOnce() -> T) -> T {
    struct Restore {
        flag: Flag,
        was_set: bool,
    }
    impl Drop for Restore {
        fn drop(&mut self) {
            self.flag.set(self.was_set);
        }
    }
    let _restore = Restore { flag, was_set: flag.replace(true) };
    work()
}
