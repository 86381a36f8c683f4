//! An adapter's term, one element at a time.

use engine::backend::{Adapted, Address};
use engine::model::Matrix;
use engine::weights::packed::{GROUP, STRIP};
use engine::weights::{BLOCK, InputType};

use super::{Reference, math};

impl Reference {
    pub(super) fn add_low_rank(&self, adapted: &Adapted, matrix: Matrix, input: &[f32], out: &mut [f32]) {
        let Some(term) = adapted.term(matrix.id) else { return };
        let weight =
            |at: Address, index: usize| -> f32 { bytemuck::pod_read_unaligned(&self.bytes(at)[4 * index..][..4]) };
        let input: Vec<f32> = match matrix.kind.input_type() {
            InputType::F32 => input.to_vec(),
            InputType::Int16Group => {
                let groups = input.chunks(GROUP).map(math::round_to_16_bits);
                groups.flat_map(|group| group.codes.into_iter().map(move |code| code as f32 * group.scale)).collect()
            }
            InputType::Int8 | InputType::Int8Group => {
                let blocks = input.chunks(math::scale_columns(matrix.kind)).map(math::quantize);
                blocks.flat_map(|(scale, codes)| codes.into_iter().map(move |code| f32::from(code) * scale)).collect()
            }
        };
        let lower = |rank: usize| {
            let mut lanes = [0.0; 16];
            for (column, &x) in input.iter().enumerate() {
                let weight = weight(term.down, rank * matrix.columns.next_multiple_of(BLOCK) + column);
                lanes[column % 16] = weight.mul_add(x, lanes[column % 16]);
            }
            math::lane_sum(0, &lanes, |_, lane| lane) * adapted.scale
        };
        let low: Vec<f32> = (0..term.rank).map(lower).collect();
        for (row, out) in out.iter_mut().enumerate() {
            let up = |rank: usize| weight(term.up, (row / STRIP * term.rank + rank) * STRIP + row % STRIP);
            *out += (0..term.rank).fold(0.0, |sum, rank| up(rank).mul_add(low[rank], sum));
        }
    }
}
