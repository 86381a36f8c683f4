//! Quantized products on their own, for a GPU whose weights are in RAM.
#![allow(unsafe_code)]

use std::time::Instant;

use super::kernels::inputs::{Inputs, Int8Block, block_index, round_group, round_to_int8};
use super::kernels::product::{Lanes, strip_product};
use super::memory::{Region, run};
use super::simd::{InstructionSet, with_simd};
use crate::Result;
use crate::pool::{SharedPool, Tasks};
use crate::weights::packed::{GROUP_BLOCKS, Layout};
use crate::weights::{BLOCK, InputType};

/// Packed matrices of one width and one form of input.
type Matrices<'a> = [Option<(Layout, &'a [u8])>];

pub struct Multiplier {
    set: InstructionSet,
    pool: SharedPool,
    tasks: Tasks,
    rows: usize,
    inputs: Region<Int8Block>,
    input_blocks: usize,
    /// `[strip][row]`.
    totals: Region<Lanes>,
}

fn strips(&(layout, bytes): &(Layout, &[u8])) -> usize {
    bytes.len() / layout.strip_bytes()
}

impl Multiplier {
    pub fn new(set: InstructionSet, pool: SharedPool) -> Self {
        let tasks = Tasks::default();
        Self { set, pool, tasks, rows: 0, inputs: Region::default(), input_blocks: 0, totals: Region::default() }
    }

    /// `input` gives a block of a row.
    pub fn start(
        &mut self,
        matrices: &Matrices,
        rows: usize,
        input: impl Fn(usize, usize) -> [f32; BLOCK],
    ) -> Result<()> {
        let first = matrices.iter().flatten().next().map(|(layout, _)| layout);
        let blocks = first.map_or(0, |layout| layout.blocks);
        let strips: usize = matrices.iter().flatten().map(strips).sum();
        self.rows = rows;
        self.input_blocks = rows * blocks.next_multiple_of(GROUP_BLOCKS);
        self.inputs.reserve(self.input_blocks)?;
        self.totals.reserve(strips * rows)?;
        let inputs = self.inputs.all_mut();
        with_simd!(self.set, |s| for row in 0..rows {
            if first.is_some_and(|layout| layout.kind.input_type() == InputType::Int8Group) {
                for start in (0..blocks).step_by(GROUP_BLOCKS) {
                    let values = std::array::from_fn(|block| input(row, start + block));
                    round_group(s, &values, &mut inputs[block_index(rows, row, start)..].as_chunks_mut().0[0]);
                }
            } else {
                for block in 0..blocks {
                    round_to_int8(s, &input(row, block), &mut inputs[block_index(rows, row, block)]);
                }
            }
        });
        self.tasks.load(strips, self.pool.lock().threads());
        Ok(())
    }

    /// Works until the deadline. Once all is done, gives the totals as `[strip][row][32]` floats.
    pub fn advance(&mut self, matrices: &Matrices, deadline: Option<Instant>) -> Option<&[u8]> {
        let inputs =
            Inputs { rows: self.rows, int8: &self.inputs.all_mut()[..self.input_blocks], f32: &[], int16: &[] };
        let mut pool = self.pool.lock();
        let is_done = pool.run(&mut self.tasks, deadline, &|_, task| {
            let mut strip = task;
            for matrix @ &(layout, bytes) in matrices.iter().flatten() {
                if strip < strips(matrix) {
                    let weights = &bytes[run(strip * layout.strip_bytes(), layout.strip_bytes())];
                    // SAFETY: each task owns one strip's totals.
                    let totals = unsafe { self.totals.write(run(task * self.rows, self.rows)) };
                    return strip_product(self.set, layout.kind, weights, inputs, 0, totals);
                }
                strip -= strips(matrix);
            }
        });
        if !is_done {
            pool.rest();
        }
        let strips: usize = matrices.iter().flatten().map(strips).sum();
        is_done.then(|| bytemuck::cast_slice(&self.totals.all_mut()[..strips * self.rows]))
    }
}
