//! Results for the host. Memory is on loan, filed under its address, so that one function frees every kind.

use std::ffi::{c_char, c_void};

use super::handles::Table;
use crate::Result;
use crate::error::error;

static LOANS: Table<Loan> = Table::new();

/// A result, and all that it points to.
#[derive(Default)]
pub struct Loan(Vec<Box<dyn Keep>>);

trait Keep {}
impl<T> Keep for Vec<T> {}

// SAFETY: it holds plain data, whose pointers are into the same loan, and it is only ever dropped.
unsafe impl Send for Loan {}

impl Loan {
    /// The pointer is never null or dangling, and no other loan has it.
    pub fn keep<T: Copy + 'static>(&mut self, mut items: Vec<T>) -> *const T {
        items.reserve_exact(usize::from(items.is_empty()));
        let pointer = items.as_ptr();
        self.0.push(Box::new(items));
        pointer
    }

    pub fn keep_text(&mut self, text: impl Into<String>) -> *const c_char {
        let mut bytes = text.into().into_bytes();
        bytes.push(0);
        self.keep(bytes).cast()
    }

    pub fn lend<T: Copy + 'static>(mut self, value: T) -> *const T {
        let pointer = self.keep(vec![value]);
        self.file(pointer)
    }

    fn file<T>(self, pointer: *const T) -> *const T {
        LOANS.insert(pointer.addr() as u64, self);
        pointer
    }
}

pub fn lend_items<T: Copy + 'static>(items: Vec<T>, len: Option<&mut u64>) -> *const T {
    put(len, items.len() as u64);
    let mut loan = Loan::default();
    let pointer = loan.keep(items);
    loan.file(pointer)
}

pub fn lend_text(text: String, len: Option<&mut u64>) -> *const c_char {
    put(len, text.len() as u64);
    let mut loan = Loan::default();
    let pointer = loan.keep_text(text);
    loan.file(pointer)
}

pub fn take_back(pointer: *const c_void) {
    LOANS.remove(pointer.addr() as u64);
}

/// Writes an output that the host may leave out.
pub fn put<T>(output: Option<&mut T>, value: T) {
    if let Some(output) = output {
        *output = value;
    }
}

/// Call it before doing the work, so that a refusal changes nothing.
pub fn required<'a, T>(name: &str, output: Option<&'a mut T>) -> Result<&'a mut T> {
    output.ok_or_else(|| error!(InvalidArgument, "the output {name} is NULL"))
}
