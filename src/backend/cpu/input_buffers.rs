//! Where a product's input rows are kept, and how a stage rounds them to the form that the weights ask for.
//!
//! A form with a scale for each group cannot be rounded a block at a time. Its blocks wait as floats, and one more stage
//! calls [`InputBuffers::round_waiting`] for each row.
#![allow(unsafe_code)]

use super::kernels::inputs::{
    FloatBlock, Inputs, Int8Block, Int16Group, block_index, round_group, round_to_int8, round_to_int16,
    round_with_scale,
};
use super::kernels::math::quantizing_scale;
use super::memory::{Region, Touch, run};
use super::simd::Simd;
use crate::Result;
use crate::model::Matrix;
use crate::weights::packed::{GROUP, GROUP_BLOCKS};
use crate::weights::{BLOCK, InputType};

/// Input rows in each form that some matrix of the program asks for.
#[derive(Default)]
pub struct InputBuffers {
    int8: Region<Int8Block>,
    int8_groups: Region<Int8Block>,
    f32: Region<FloatBlock>,
    int16: Region<Int16Group>,
}

impl InputBuffers {
    fn len(rows: usize, matrix: &Matrix) -> usize {
        rows * matrix.columns.div_ceil(GROUP) * GROUP_BLOCKS
    }

    pub fn reserve(&mut self, rows: usize, matrix: &Matrix) -> Result<()> {
        let len = Self::len(rows, matrix);
        match matrix.kind.input_type() {
            InputType::Int8 => self.int8.reserve(len),
            InputType::Int8Group => self.int8_groups.reserve(len).and_then(|()| self.f32.reserve(len)),
            InputType::F32 => self.f32.reserve(len),
            InputType::Int16Group => self.int16.reserve(len / GROUP_BLOCKS).and_then(|()| self.f32.reserve(len)),
        }
    }

    pub fn bytes(&self) -> usize {
        self.int8.bytes() + self.int8_groups.bytes() + self.f32.bytes() + self.int16.bytes()
    }

    pub fn regions(&mut self) -> [&mut dyn Touch; 4] {
        [&mut self.int8, &mut self.int8_groups, &mut self.f32, &mut self.int16]
    }

    /// # Safety
    /// No other thread may be using this block of this row.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(
        &self,
        s: S,
        form: InputType,
        rows: usize,
        row: usize,
        block: usize,
        values: &FloatBlock,
    ) {
        let at = run(block_index(rows, row, block), 1);
        // SAFETY: the caller's promise.
        unsafe {
            match form {
                InputType::Int8 => round_to_int8(s, values, &mut self.int8.write(at)[0]),
                InputType::F32 | InputType::Int8Group | InputType::Int16Group => self.f32.write(at)[0] = *values,
            }
        }
    }

    /// [`InputBuffers::store`] for many blocks; `place` gives each one's row and block. Finding several scales before
    /// any is used lets the processor overlap their long chains of instructions.
    ///
    /// # Safety
    /// No other thread may be using these blocks.
    #[inline(always)]
    pub unsafe fn store_all<S: Simd>(
        &self,
        s: S,
        form: InputType,
        rows: usize,
        blocks: &[FloatBlock],
        place: impl Fn(usize) -> (usize, usize),
    ) {
        const TOGETHER: usize = 12;
        for (first, blocks) in (0..).step_by(TOGETHER).zip(blocks.chunks(TOGETHER)) {
            let mut scales = [(0.0, s.splat(0.0)); TOGETHER];
            if form == InputType::Int8 {
                for (scale, values) in scales.iter_mut().zip(blocks) {
                    *scale = quantizing_scale(s, values);
                }
            }
            for (index, values) in blocks.iter().enumerate() {
                let (row, block) = place(first + index);
                // SAFETY: the caller's promise.
                unsafe {
                    if form == InputType::Int8 {
                        let out = self.int8.write(run(block_index(rows, row, block), 1));
                        round_with_scale(s, values, scales[index], &mut out[0]);
                    } else {
                        self.store(s, form, rows, row, block, values);
                    }
                }
            }
        }
    }

    /// Stores a whole row, which then needs no [`InputBuffers::round_waiting`].
    ///
    /// # Safety
    /// No other thread may be using this row.
    #[inline(always)]
    pub unsafe fn store_row<S: Simd>(&self, s: S, form: InputType, rows: usize, row: usize, blocks: &[FloatBlock]) {
        // SAFETY: the caller's promise.
        unsafe {
            if form.has_group_scale() {
                for (group, values) in blocks.chunks(GROUP_BLOCKS).enumerate() {
                    self.store_group(s, form, group * rows + row, values);
                }
            } else {
                self.store_all(s, form, rows, blocks, |block| (row, block));
            }
        }
    }

    /// Rounds the groups of a row whose blocks were stored one by one.
    ///
    /// # Safety
    /// No other thread may be using this row.
    #[inline(always)]
    pub unsafe fn round_waiting<S: Simd>(&self, s: S, consumer: &Matrix, rows: usize, row: usize) {
        let blocks = consumer.columns.div_ceil(BLOCK);
        for (group, first) in (0..blocks).step_by(GROUP_BLOCKS).enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                let values = self.f32.read(run(block_index(rows, row, first), GROUP_BLOCKS.min(blocks - first)));
                self.store_group(s, consumer.kind.input_type(), group * rows + row, values);
            }
        }
    }

    /// # Safety
    /// No other thread may be using the group at this index.
    #[inline(always)]
    unsafe fn store_group<S: Simd>(&self, s: S, form: InputType, index: usize, values: &[FloatBlock]) {
        // SAFETY: the caller's promise.
        unsafe {
            if form == InputType::Int16Group {
                round_to_int16(s, values, &mut self.int16.write(run(index, 1))[0]);
            } else {
                let out = self.int8_groups.write(run(index * GROUP_BLOCKS, GROUP_BLOCKS));
                round_group(s, &values.as_chunks().0[0], &mut out.as_chunks_mut().0[0]);
            }
        }
    }

    /// # Safety
    /// No thread may be storing.
    pub unsafe fn view(&self, rows: usize, matrix: &Matrix) -> Inputs<'_> {
        let used = 0..Self::len(rows, matrix);
        let mut inputs = Inputs { rows, int8: &[], f32: &[], int16: &[] };
        // SAFETY: the caller's promise.
        unsafe {
            match matrix.kind.input_type() {
                InputType::Int8 => inputs.int8 = self.int8.read(used),
                InputType::Int8Group => inputs.int8 = self.int8_groups.read(used),
                InputType::F32 => inputs.f32 = self.f32.read(used),
                InputType::Int16Group => inputs.int16 = self.int16.read(0..used.end / GROUP_BLOCKS),
            }
        }
        inputs
    }
}
