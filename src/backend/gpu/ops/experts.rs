//! Mixtures of experts. Routes stay on the device, so a pass's commands do not depend on them.

use super::products::{Target, share_launch};
use super::{CommandEncoder, Source};
use crate::Result;
use crate::backend::gpu::args::{
    ClampArgs, CombineArgs, Experts, PackArgs, PackedInput, PlaceArgs, ProductArgs, ROW_THREADS, Route, RouteArgs,
    TILE, Tile,
};
use crate::backend::gpu::commands::Action;
use crate::backend::gpu::kernels::Kernel;
use crate::backend::gpu::pacing::Work;
use crate::backend::gpu::scratch::{Area, SIDE_AREAS, expert_tiles};
use crate::model::{ClampedGating, Expert, Gating, MixtureOfExperts, Routing, Shared, Weighing};
use crate::weights::BLOCK;

/// For experts that get this many routes on average. An expert's rows are too short for the medium tile, whose one
/// block on a multiprocessor needs eight groups to keep its warps busy.
fn expert_tile(routes: usize) -> Tile {
    match routes {
        0..8 => Tile::Narrow,
        8..32 => Tile::Small,
        32.. => Tile::Wide,
    }
}

impl CommandEncoder<'_> {
    pub(super) fn route(&mut self, routing: &Routing) -> Result<()> {
        let Routing { experts, chosen, .. } = *routing;
        self.state.chosen = chosen;
        let args = RouteArgs {
            scores: self.scratch.address(SIDE_AREAS[0]),
            routes: self.scratch.address(Area::Routes),
            biases: self.vector(routing.biases)?,
            scales: self.vector(routing.scales)?,
            experts: experts as u32,
            chosen: chosen as u32,
            renormalizes: routing.renormalizes.into(),
            is_sigmoid: (routing.weighing == Weighing::Sigmoid).into(),
        };
        self.launch(Kernel::Route, [self.state.rows, 1, 1], args, self.row_work(experts));
        if self.state.op + 1 >= self.pass.ready_ops {
            let bytes = self.state.rows * chosen * size_of::<Route>();
            self.push(Work::default(), Action::Download { from: args.routes, bytes });
        }
        Ok(())
    }

    pub(super) fn experts(&mut self, mixture: &MixtureOfExperts) -> Result<()> {
        let MixtureOfExperts { norm, ref experts, gating, .. } = *mixture;
        let rows = self.state.rows;
        let chosen = self.state.chosen;
        let Expert { gate, up, down } = experts[0];
        let weights = self.table(self.tables.experts[self.state.op]);
        if self.state.op >= self.pass.ready_ops {
            self.push(Work::default(), Action::SendExperts { to: weights });
        }
        let [routes, places, tiles] =
            [Area::Routes, Area::Places, Area::ExpertTiles].map(|area| self.scratch.address(area));
        let tile = self.choices.forced_tile.unwrap_or(expert_tile(rows * chosen / experts.len()));
        let tile_count = expert_tiles(rows * chosen, experts.len(), tile);
        let args = PlaceArgs {
            routes,
            places,
            tiles,
            route_count: (rows * chosen) as u32,
            tile_count: tile_count as u32,
            experts: experts.len() as u32,
            tile_tokens: tile.tokens() as u32,
        };
        self.launch(Kernel::PlaceRoutes, [1; 3], args, self.row_work(chosen));

        let width = gate.columns;
        let grid_rows = tile_count * tile.tokens();
        let most_experts_read = experts.len().min(rows * chosen);
        let from = self.rows(Source { area: self.residual(), norm: Some(norm) }, width)?;
        let hidden = self.packed(Area::Handoff, self.kernels.form(down.kind), down.columns);
        let fused = ProductArgs { experts: Experts { tiles, weights }, ..Default::default() };
        let targets = match gating {
            Gating::Plain(activation) => Target::gated([gate, up], activation),
            // A kernel of its own adds each expert's biases, which keeps them out of every other product.
            Gating::Clamped(_) => [Target::store(gate, 0, Area::Hidden), Target::store(up, 1, Area::Projected)],
        };
        let kernels = self.kernels;
        let next = if kernels.finishes_in_last_block() { hidden } else { PackedInput::default() };
        for run in targets.chunk_by(|a, b| share_launch(kernels, a, b, tile)) {
            let input = self.packed(Area::Input, self.kernels.form(run[0].matrix.kind), width);
            let args = PackArgs { from, to: input, places, copies: chosen as u64 };
            self.launch(Kernel::PackRows, [rows, chosen, 1], args, self.row_work(chosen * width));
            let args = self.product_args(run, ProductArgs { input, next, ..fused })?;
            self.launch_products(run, tile, grid_rows, most_experts_read, args);
        }
        if let Gating::Clamped(gating) = gating {
            self.clamp_experts(gating, hidden)?;
        } else if next.data == 0 {
            let from = self.rows(Source { area: Area::Hidden, norm: None }, down.columns)?;
            let grid = [expert_tiles(rows * chosen, experts.len(), Tile::Narrow) * TILE, 1, 1];
            let args = PackArgs { from, to: hidden, places: 0, copies: 1 };
            self.launch(Kernel::PackRows, grid, args, self.row_work(chosen * down.columns));
        }
        let run = [Target::store(down, 2, Area::Projected)];
        let args = self.product_args(&run, ProductArgs { input: hidden, ..fused })?;
        self.launch_products(&run, tile, grid_rows, most_experts_read, args);

        self.state.input = None;
        self.state.handoff = None;
        self.combine_experts(mixture)
    }

    fn clamp_experts(&mut self, gating: ClampedGating, to: PackedInput) -> Result<()> {
        let args = ClampArgs {
            routes: self.scratch.address(Area::Routes),
            places: self.scratch.address(Area::Places),
            gates: self.scratch.address(Area::Hidden),
            ups: self.scratch.address(Area::Projected),
            gate_biases: self.vector(Some(gating.gate_biases))?,
            up_biases: self.vector(Some(gating.up_biases))?,
            to,
            limit: gating.limit,
            slope: gating.slope,
        };
        let chosen = self.state.chosen;
        let columns = to.blocks as usize * BLOCK;
        let grid = [self.state.rows * chosen, columns.div_ceil(4 * ROW_THREADS), 1];
        self.launch(Kernel::ClampExperts, grid, args, self.row_work(chosen * columns));
        Ok(())
    }

    fn combine_experts(&mut self, mixture: &MixtureOfExperts) -> Result<()> {
        let width = self.pass.program.width;
        let chosen = self.state.chosen;
        let residual = self.scratch.address(self.residual());
        let mut args = CombineArgs {
            routes: self.scratch.address(Area::Routes),
            places: self.scratch.address(Area::Places),
            outputs: self.scratch.address(Area::Projected),
            addend: residual,
            out: residual,
            chosen: chosen as u32,
            columns: width as u32,
            ..Default::default()
        };
        if let Gating::Clamped(gating) = mixture.gating {
            args.biases = self.vector(Some(gating.down_biases))?;
        }
        match mixture.shared {
            None => {}
            Some(Shared::Plain) => args.shared = self.scratch.address(Area::SharedExpert),
            Some(Shared::Gated) => {
                args.shared = self.scratch.address(Area::SharedExpert);
                args.shared_gates = self.scratch.address(SIDE_AREAS[1]);
            }
            Some(Shared::Normalized { .. }) => {
                args.addend = 0;
                args.out = self.scratch.address(Area::RoutedExperts);
            }
        }
        let grid = [self.state.rows, width.div_ceil(ROW_THREADS), 1];
        self.launch(Kernel::CombineExperts, grid, args, self.row_work(chosen * width));

        if let Some(Shared::Normalized { shared_norm, routed_norm, sum_norm }) = mixture.shared {
            let sum = Area::Projected;
            self.normalize_into(Source { area: Area::SharedExpert, norm: Some(shared_norm) }, sum, false)?;
            self.normalize_into(Source { area: Area::RoutedExperts, norm: Some(routed_norm) }, sum, true)?;
            self.add_normalized(Source { area: sum, norm: Some(sum_norm) })?;
        }
        Ok(())
    }
}
