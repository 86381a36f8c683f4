//! Runs our arithmetic under the default floating-point mode, whatever the host has set.
//!
//! Games turn on flush-to-zero or unmask exceptions; either would change our results or raise a signal.
#![allow(unsafe_code)]

/// Calls `work` with round-to-nearest, subnormals and masked exceptions, then restores the thread's mode and flags.
pub fn with_default_float_mode<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(control::Word);
    impl Drop for Restore {
        fn drop(&mut self) {
            control::set(self.0);
        }
    }
    // Not inlined, so that the compiler cannot move arithmetic across the change of mode.
    #[inline(never)]
    fn call<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let _restore = Restore(control::get());
    control::set(control::DEFAULT);
    call(work)
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub type Word = u32;
    pub const DEFAULT: Word = 0x1f80;

    pub fn get() -> Word {
        let mut word = 0;
        // SAFETY: stores four bytes to a local.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack)) };
        word
    }

    pub fn set(word: Word) {
        // SAFETY: the word is the default or came from `get`, so its reserved bits are clear.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    #[derive(Clone, Copy)]
    pub struct Word {
        mode: u64,
        flags: u64,
    }

    pub const DEFAULT: Word = Word { mode: 0, flags: 0 };

    pub fn get() -> Word {
        let (mode, flags);
        // SAFETY: reads two registers that user code may read.
        unsafe { asm!("mrs {}, fpcr", "mrs {}, fpsr", out(reg) mode, out(reg) flags, options(nostack)) };
        Word { mode, flags }
    }

    pub fn set(Word { mode, flags }: Word) {
        // SAFETY: the words are the defaults or came from `get`.
        unsafe { asm!("msr fpcr, {}", "msr fpsr, {}", in(reg) mode, in(reg) flags, options(nostack)) };
    }
}
