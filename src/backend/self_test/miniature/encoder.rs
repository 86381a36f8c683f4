//! An encoder's probes: one layer with the model's size of heads, for each weight type that the model uses.

use std::sync::Arc;

use super::{Builder, Probe, SMALL_HIDDEN, kinds_in_use};
use crate::model::{Classifier, EncoderOp, Heads, Op, Program, ProjectInput, RankingHead};
use crate::weights::WeightType;

/// The longest text that a probe takes.
pub const POSITIONS: usize = 80;

pub fn probes(model: &Program) -> Vec<Probe> {
    kinds_in_use(model).map(|kind| probe(model, kind)).collect()
}

fn probe(model: &Program, kind: WeightType) -> Probe {
    let size = model.ops.iter().find_map(|op| match op {
        Op::Encoder(EncoderOp::Attend { heads, .. }) => Some(heads.size),
        _ => None,
    });
    let size = size.expect("an encoder attends");
    let block_columns = if kind.is_quantized() { kind.block_columns() } else { 1 };
    let count = (2..).find(|count: &usize| (count * size).is_multiple_of(block_columns)).expect("the range is endless");
    let width = count * size;
    let hidden = width.min(SMALL_HIDDEN);

    let mut builder = Builder::new(model, width, Some(kind));
    builder.ending.clear();
    let mut ops = vec![
        Op::Encoder(EncoderOp::AddPositions {
            positions: builder.vector(POSITIONS * width, 0.0),
            segments: builder.vector(2 * width, 0.0),
        }),
        builder.layer_norm(),
        Op::Encoder(EncoderOp::Attend {
            heads: Heads { query: count, kv: count, size },
            matrices: [(); 3].map(|()| builder.matrix(kind, width, width)),
            biases: [(); 3].map(|()| builder.vector(width, 0.0)),
        }),
        builder.biased_projection(ProjectInput::Attended, kind, width),
        Op::KeepOutputRows,
        builder.layer_norm(),
        Op::Encoder(EncoderOp::Expand {
            matrix: builder.matrix(kind, hidden, width),
            bias: builder.vector(hidden, 0.0),
        }),
        builder.biased_projection(ProjectInput::Hidden, kind, hidden),
        builder.layer_norm(),
    ];
    let head = model.classifier().map(|_| RankingHead {
        matrix: builder.matrix(kind, width, width),
        bias: builder.vector(width, 0.0),
        classifier: Arc::new(Classifier { weights: Vec::new(), bias: 0.0 }),
    });
    ops.push(Op::Encoder(EncoderOp::Pool { head }));
    builder.program.ops.append(&mut ops);
    builder.finish(format!("an encoder's layer with {} weights", kind.name()))
}

impl Builder<'_> {
    fn layer_norm(&mut self) -> Op {
        let width = self.program.width;
        Op::Encoder(EncoderOp::Normalize { norm: self.norm(width), bias: self.vector(width, 0.0) })
    }

    fn biased_projection(&mut self, input: ProjectInput, kind: WeightType, columns: usize) -> Op {
        let width = self.program.width;
        let matrix = self.matrix(kind, width, columns);
        Op::Project { input, matrix, bias: Some(self.vector(width, 0.0)), post_norm: None }
    }
}
