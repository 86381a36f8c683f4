//! The ops of a model that is an encoder.

use super::CommandEncoder;
use crate::Result;
use crate::backend::gpu::args::{BothWaysArgs, GeluArgs, LayerNormArgs, MapArgs, Mapping, PositionArgs, ROW_THREADS};
use crate::backend::gpu::kernels::Kernel;
use crate::backend::gpu::pacing::Work;
use crate::backend::gpu::scratch::{Area, QKV_AREAS, padded};
use crate::model::{EncoderOp, Heads, Matrix, Norm, RankingHead, Vector};

impl CommandEncoder<'_> {
    pub(super) fn encoder_op(&mut self, op: &EncoderOp) -> Result<()> {
        match op {
            EncoderOp::AddPositions { positions, segments } => self.add_positions(*positions, *segments),
            EncoderOp::Normalize { norm, bias } => self.layer_norm(*norm, *bias),
            EncoderOp::Attend { heads, matrices, biases } => {
                self.store_products(None, matrices, biases, &QKV_AREAS)?;
                self.attend_both_ways(*heads);
                Ok(())
            }
            EncoderOp::Expand { matrix, bias } => self.expand(*matrix, *bias),
            EncoderOp::Pool { head } => self.pool(head.as_ref()),
        }
    }

    fn add_positions(&mut self, positions: Vector, segments: Vector) -> Result<()> {
        let width = self.pass.program.width;
        let args = PositionArgs {
            residual: self.scratch.address(self.residual()),
            positions: self.vector(Some(positions))?,
            segments: self.vector(Some(segments))?,
            places: self.table(self.tables.places),
            columns: width as u32,
            last_segment: (segments.len / width - 1) as u32,
        };
        self.launch(Kernel::AddPositions, [self.state.rows, 1, 1], args, self.row_work(width));
        Ok(())
    }

    fn layer_norm(&mut self, norm: Norm, bias: Vector) -> Result<()> {
        self.state.input = None;
        let args = LayerNormArgs {
            residual: self.scratch.address(self.residual()),
            weights: self.vector(Some(norm.weight))?,
            bias: self.vector(Some(bias))?,
            columns: norm.weight.len as u32,
            epsilon: norm.epsilon,
        };
        self.launch(Kernel::LayerNorm, [self.state.rows, 1, 1], args, self.row_work(norm.weight.len));
        Ok(())
    }

    fn attend_both_ways(&mut self, heads: Heads) {
        self.state.handoff = None;
        let width = self.pass.program.width;
        let [queries, keys, values] = QKV_AREAS.map(|area| self.scratch.address(area));
        let args = BothWaysArgs {
            queries,
            keys,
            values,
            attended: self.scratch.address(Area::Attended),
            tiles: self.table(self.tables.query_tiles),
            columns: width as u32,
            head_size: heads.size as u32,
        };
        let pairs: usize = self.pass.batch.spans.iter().map(|span| span.rows.len().pow(2)).sum();
        // Scores are computed twice and values once. Without tensor cores, a multiply costs as much as 16 in a product.
        let work = Work { multiplies: 3 * 16 * pairs * width, ..self.row_work(2 * width) };
        self.launch(Kernel::attend_both_ways(heads.size), [self.tables.query_tile_count, heads.query, 1], args, work);
    }

    fn expand(&mut self, matrix: Matrix, bias: Vector) -> Result<()> {
        self.store_products(None, &[matrix], &[bias], &[Area::Hidden])?;
        self.state.handoff = None;
        let stride = padded(matrix.rows);
        let args = GeluArgs { rows: self.scratch.address(Area::Hidden), stride: stride as u64 };
        let grid = [self.state.rows, stride.div_ceil(ROW_THREADS), 1];
        self.launch(Kernel::ExactGelu, grid, args, self.row_work(stride));
        Ok(())
    }

    fn pool(&mut self, head: Option<&RankingHead>) -> Result<()> {
        let mut rows = self.residual();
        if let Some(head) = head {
            rows = Area::Projected;
            self.store_products(None, &[head.matrix], &[head.bias], &[rows])?;
            // A cap of 1 is the hyperbolic tangent.
            self.map(rows, head.matrix.rows, Mapping::Cap, MapArgs { constant: 1.0, ..Default::default() });
        }
        self.sum_pools(rows);
        Ok(())
    }
}
