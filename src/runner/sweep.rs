//! Fills a model's buffers in the order of its file, for a host's read function that is slow to seek.
//!
//! The next piece is always the one that starts first, so tensors whose rows take turns in the file advance together.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::resources::Resources;
use crate::Result;
use crate::backend::{Address, Bundle, Written};

/// What the host is asked for at once, and so what a load holds beyond the packed weights.
const PIECE_BYTES: usize = 4 << 20;

struct Part {
    /// Of one tensor.
    bundle: Bundle,
    to: Address,
    written: Written,
}

pub struct Sweep {
    parts: Vec<Part>,
    /// One for each part that is not whole.
    next: BinaryHeap<Reverse<NextRead>>,
}

/// Ordered by its place in the file first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NextRead {
    file_position: usize,
    part: usize,
}

impl Sweep {
    /// Takes each bundle with the start of its buffer.
    pub fn new<'a>(bundles: impl Iterator<Item = (&'a Bundle, Address)>) -> Self {
        let mut sweep = Self { parts: Vec::new(), next: BinaryHeap::new() };
        for (bundle, start) in bundles {
            for (tensor, offset) in bundle.tensors().zip(bundle.offsets()) {
                let bundle = Bundle::new([tensor.clone()]);
                sweep.parts.push(Part { bundle, to: start.plus(offset), written: Written::default() });
                sweep.queue(sweep.parts.len() - 1);
            }
        }
        sweep
    }

    /// Returns whether there was anything left to write.
    pub fn write_piece(&mut self, resources: &mut Resources) -> Result<bool> {
        let Some(Reverse(NextRead { part: index, .. })) = self.next.pop() else {
            for bytes in self.parts.iter().flat_map(|part| part.bundle.file_bytes()) {
                bytes.forget_read_ahead();
            }
            return Ok(false);
        };
        let Part { bundle, to, written } = &mut self.parts[index];
        if resources.write_piece(bundle, *to, written, PIECE_BYTES)?.is_some() {
            self.queue(index);
        }
        Ok(true)
    }

    /// A part that has nothing to read goes first.
    fn queue(&mut self, index: usize) {
        let Part { bundle, written, .. } = &self.parts[index];
        self.next.push(Reverse(NextRead { file_position: bundle.next_position(written).unwrap_or(0), part: index }));
    }
}
