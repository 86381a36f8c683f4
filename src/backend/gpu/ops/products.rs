//! Matrix products, and what is fused into them.

use super::{CommandEncoder, DenseInput, Source, dense_products, matrix_bytes};
use crate::Result;
use crate::backend::LowRank;
use crate::backend::gpu::args::{
    Adapters, Finish, Form, LOWER_RANKS, LowerArgs, PARTS, PackArgs, PackedInput, Part, ProductArgs, Rows, Slices,
    TILE, Tail, Term, Tile, pack_format,
};
use crate::backend::gpu::commands::{Action, CpuProducts, HostMatrix};
use crate::backend::gpu::kernels::{Kernel, Kernels, Product};
use crate::backend::gpu::pacing::Work;
use crate::backend::gpu::scratch::{Area, SIDE_AREAS, first_group_counter, padded};
use crate::model::{Activation, MAX_ADAPTABLE, Matrix, Norm, Op, ProjectInput, Vector};
use crate::weights::BLOCK;
use crate::weights::packed::{Layout, STRIP};

/// A matrix, and what becomes of its product.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub matrix: Matrix,
    /// Its place among its op's matrices.
    pub index: usize,
    pub bias: Option<Vector>,
    pub out: Area,
    pub finish: Finish,
}

impl Target {
    pub fn store(matrix: Matrix, index: usize, out: Area) -> Self {
        Self { matrix, index, bias: None, out, finish: Finish::Store }
    }

    pub fn gated([gate, up]: [Matrix; 2], activation: Activation) -> [Self; 2] {
        let finish = match activation {
            Activation::Silu => Finish::Silu,
            Activation::GeluTanh => Finish::Gelu,
        };
        [Self::store(gate, 0, Area::Hidden), Self { finish, ..Self::store(up, 1, Area::Hidden) }]
    }
}

pub(super) fn share_launch(kernels: &dyn Kernels, a: &Target, b: &Target, tile: Tile) -> bool {
    a.matrix.kind == b.matrix.kind || kernels.share_launch([a.matrix.kind, b.matrix.kind], tile)
}

/// A gate and its up projection run in turn in the same blocks.
fn is_paired(run: &[Target]) -> bool {
    run.len() == 2 && run[0].out == run[1].out
}

fn grid(run: &[Target], rows: usize, tile: Tile) -> [usize; 3] {
    let side_by_side = if is_paired(run) { &run[..1] } else { run };
    let blocks = side_by_side.iter().map(|target| target.matrix.rows.div_ceil(STRIP * tile.strips()));
    [rows.div_ceil(tile.tokens()), blocks.sum(), 1]
}

impl CommandEncoder<'_> {
    pub(super) fn linear(&mut self, norm: Option<Norm>, matrices: &[Matrix]) -> Result<()> {
        self.store_products(norm, matrices, &[], &SIDE_AREAS)
    }

    /// Multiplies the residual by each matrix.
    pub(super) fn store_products(
        &mut self,
        norm: Option<Norm>,
        matrices: &[Matrix],
        biases: &[Vector],
        areas: &[Area],
    ) -> Result<()> {
        let targets: [Target; PARTS] = std::array::from_fn(|index| {
            let index = index.min(matrices.len() - 1);
            Target { bias: biases.get(index).copied(), ..Target::store(matrices[index], index, areas[index]) }
        });
        self.products(Source { area: self.residual(), norm }, &targets[..matrices.len()], ProductArgs::default())
    }

    pub(super) fn gate_up(&mut self, norm: Norm, matrices: [Matrix; 2], activation: Activation) -> Result<()> {
        self.state.handoff = None;
        let mut next = PackedInput::default();
        if self.kernels.finishes_in_last_block() {
            next = self.hand_off(ProjectInput::Hidden, matrices[0].rows);
        }
        let source = Source { area: self.residual(), norm: Some(norm) };
        self.products(source, &Target::gated(matrices, activation), ProductArgs { next, ..Default::default() })
    }

    pub(super) fn project(
        &mut self,
        input: ProjectInput,
        matrix: Matrix,
        bias: Option<Vector>,
        post_norm: Option<Norm>,
    ) -> Result<()> {
        let area = self.projected_area(input, &matrix);
        let residual = self.residual();
        let branch = Source { area: Area::Projected, norm: post_norm };
        let (out, finish) = if post_norm.is_some() { (branch.area, Finish::Store) } else { (residual, Finish::Add) };
        let target = [Target { matrix, index: 0, bias, out, finish }];

        let has_tail = self.kernels.finishes_in_last_block()
            && self.state.rows <= TILE
            && self.tile(&target) == Tile::Narrow
            && !self.is_for_cpu(&matrix);
        let mut tail = Tail::default();
        let next = self.next_input().filter(|_| has_tail);
        if has_tail && (post_norm.is_some() || next.is_some()) {
            tail.counter = self.scratch.address(Area::Counters);
            tail.residual = self.scratch.address(residual);
        }
        if has_tail && post_norm.is_some() {
            tail.branch = self.rows(branch, matrix.rows)?;
        }
        if let Some((source, form)) = next {
            tail.next = self.rows(source, matrix.rows)?;
            tail.to = self.packed(Area::Input, form, matrix.rows);
        }
        self.products(Source { area, norm: None }, &target, ProductArgs { tail, ..Default::default() })?;
        self.state.input = next;
        if post_norm.is_some() && !has_tail {
            self.add_normalized(branch)?;
        }
        Ok(())
    }

    pub(super) fn shared_expert(&mut self, down: Matrix) -> Result<()> {
        let source = Source { area: self.projected_area(ProjectInput::Hidden, &down), norm: None };
        self.products(source, &[Target::store(down, 0, Area::SharedExpert)], ProductArgs::default())
    }

    /// Where the input of a projection by `matrix` is.
    fn projected_area(&self, input: ProjectInput, matrix: &Matrix) -> Area {
        match input {
            _ if self.state.handoff == Some((input, self.kernels.form(matrix.kind))) && !self.is_for_cpu(matrix) => {
                Area::Handoff
            }
            ProjectInput::Attended => Area::Attended,
            ProjectInput::Hidden => Area::Hidden,
        }
    }

    /// How the next product wants the residual, if its norm is already on the device.
    fn next_input(&self) -> Option<(Source, Form)> {
        let ops = self.pass.program.ops.iter().enumerate().skip(self.state.op + 1);
        let keeps_all = self.tables.kept_rows == self.state.rows;
        let (index, op) = ops.into_iter().find(|(_, op)| !(keeps_all && matches!(op, Op::KeepOutputRows)))?;
        let (mut matrices, DenseInput::Residual(norm)) = dense_products(op) else { return None };
        let matrix = matrices.next()?;
        let own_layer = self.stream_of(self.state.op);
        let has_arrived = self.stream_of(index).is_none_or(|stream| Some(stream) == own_layer && !self.uses_cpu);
        has_arrived.then_some((Source { area: self.residual(), norm }, self.kernels.form(matrix.kind)))
    }

    /// Where to pack `made` if the next op projects it.
    pub(super) fn hand_off(&mut self, made: ProjectInput, columns: usize) -> PackedInput {
        self.state.handoff = match self.pass.program.ops.get(self.state.op + 1) {
            Some(Op::Project { input, matrix, .. }) if *input == made => Some((made, self.kernels.form(matrix.kind))),
            Some(Op::SharedExpert { down }) => Some((made, self.kernels.form(down.kind))),
            _ => None,
        };
        self.state.handoff.map_or_else(PackedInput::default, |(_, form)| self.packed(Area::Handoff, form, columns))
    }

    /// Multiplies one input by each matrix. `fused` says what else the kernels do.
    fn products(&mut self, source: Source, targets: &[Target], fused: ProductArgs) -> Result<()> {
        let rows = self.state.rows;
        let on_cpu = self.uses_cpu && self.stream_of(self.state.op).is_some();
        let tile = if on_cpu { Tile::Medium } else { self.tile(targets) };
        let kernels = self.kernels;
        for run in targets.chunk_by(|a, b| share_launch(kernels, a, b, tile)) {
            let mut args = self.product_args(run, fused)?;
            if run.iter().all(|target| self.is_for_cpu(&target.matrix)) {
                self.products_on_cpu(source, run, args)?;
                continue;
            }
            for (part, Target { matrix, .. }) in args.parts.iter_mut().zip(run) {
                part.weights = self.tensor(matrix.id, matrix_bytes(matrix))?;
            }
            args.input = self.pack(source, self.kernels.form(run[0].matrix.kind), run[0].matrix.columns)?;
            args.adapters = self.lower(run, args.input);
            self.launch_products(run, self.tile(run), rows, 1, args);
        }
        Ok(())
    }

    /// All but the weights and the input.
    pub(super) fn product_args(&mut self, run: &[Target], fused: ProductArgs) -> Result<ProductArgs> {
        let mut args = ProductArgs { tokens: self.state.rows as u32, paired: is_paired(run).into(), ..fused };
        for (part, target) in args.parts.iter_mut().zip(run) {
            *part = Part {
                weights: 0,
                bias: self.vector(target.bias)?,
                out: self.scratch.address(target.out),
                strips: target.matrix.rows.div_ceil(STRIP) as u32,
                finish: target.finish as u32,
                format: pack_format(target.matrix.kind),
                matrix: target.index as u32,
            };
        }
        let activated = run.iter().find(|target| matches!(target.finish, Finish::Silu | Finish::Gelu));
        if let Some(up) = activated.filter(|_| args.next.form == Form::Int8Group as u32) {
            let earlier_counters = first_group_counter(&up.matrix);
            args.group_counters = self.scratch.address(Area::Counters) + (earlier_counters * size_of::<u32>()) as u64;
        }
        Ok(args)
    }

    /// The grid covers `rows` rows, and reads as many `copies` of each matrix.
    pub(super) fn launch_products(
        &mut self,
        run: &[Target],
        tile: Tile,
        rows: usize,
        copies: usize,
        args: ProductArgs,
    ) {
        let matrices = || run.iter().map(|target| &target.matrix);
        let work = Work {
            bytes: copies * matrices().map(matrix_bytes).sum::<usize>(),
            multiplies: matrices().map(|matrix| rows * matrix.rows * matrix.columns).sum(),
        };
        let kinds: [_; PARTS] = std::array::from_fn(|index| run[index.min(run.len() - 1)].matrix.kind);
        // The tail has the first counter.
        let counters = self.scratch.address(Area::Counters) + size_of::<u32>() as u64;
        let product = Product {
            kinds: &kinds[..run.len()],
            columns: run[0].matrix.columns,
            rows,
            tile,
            tuning: self.choices.tuning(),
            grid: grid(run, rows, tile),
            args,
            slices: Slices { parts: self.scratch.address(Area::SlicedParts), counters },
        };
        if let Some(launch) = self.kernels.product(product) {
            self.push(work, Action::Launch(launch));
        }
    }

    /// The widest tile that has rows to fill it, and blocks enough for the device.
    fn tile(&self, run: &[Target]) -> Tile {
        let rows = self.state.rows;
        let suits = |&tile: &Tile| {
            let fewest_blocks = if tile == Tile::Wide { self.multiprocessors } else { self.multiprocessors / 2 };
            2 * rows > tile.tokens() && grid(run, rows, tile).iter().product::<usize>() >= fewest_blocks
        };
        self.choices.forced_tile.or_else(|| self.kernels.tiles().iter().copied().rfind(suits)).unwrap_or(Tile::Narrow)
    }

    /// Packs the source unless that has been done.
    fn pack(&mut self, source: Source, form: Form, columns: usize) -> Result<PackedInput> {
        if source.area == Area::Handoff {
            return Ok(self.packed(Area::Handoff, form, columns));
        }
        let to = self.packed(Area::Input, form, columns);
        if self.state.input.replace((source, form)) != Some((source, form)) {
            let from: Rows = self.rows(source, columns)?;
            let args = PackArgs { from, to, places: 0, copies: 1 };
            self.launch(Kernel::PackRows, [self.state.rows, 1, 1], args, self.row_work(columns));
        }
        Ok(to)
    }

    pub(super) fn packed(&self, area: Area, form: Form, columns: usize) -> PackedInput {
        PackedInput { data: self.scratch.address(area), form: form as u32, blocks: columns.div_ceil(BLOCK) as u32 }
    }

    /// Runs the first half of the rows' adapters, if they add to these matrices.
    fn lower(&mut self, run: &[Target], input: PackedInput) -> Adapters {
        let op = &self.pass.program.ops[self.state.op];
        let adapted = self.pass.batch.spans.iter();
        let terms = adapted.filter_map(|span| span.adapter.as_ref()).flat_map(|adapted| {
            op.adaptable().skip(run[0].index).take(run.len()).filter_map(|matrix| adapted.term(matrix.id))
        });
        let Some(rank) = terms.map(|term| term.rank.min(LowRank::MAX_RANK)).max() else { return Adapters::default() };
        let adapters = Adapters {
            rows: self.table(self.tables.row_adapters[usize::from(self.state.is_gathered)]),
            terms: self.table(self.tables.terms + (self.state.op * MAX_ADAPTABLE * size_of::<Term>()) as u64),
            lows: self.scratch.address(Area::Lows),
        };
        let args = LowerArgs { adapters, input, first_matrix: run[0].index as u64 };
        let grid = [self.state.rows, run.len(), rank.div_ceil(LOWER_RANKS)];
        self.launch(Kernel::LowerInput, grid, args, self.row_work(run.len() * rank * run[0].matrix.columns));
        adapters
    }

    /// The device normalizes the input and finishes the totals, as it does for its own products.
    fn products_on_cpu(&mut self, source: Source, run: &[Target], mut args: ProductArgs) -> Result<()> {
        let rows = self.state.rows;
        let columns = run[0].matrix.columns;
        let totals = self.scratch.address(Area::Given);
        let from = self.pack(source, Form::F32, columns)?.data;
        self.push(
            Work::default(),
            Action::Download { from, bytes: rows.div_ceil(TILE) * Form::F32.tile_bytes(columns) },
        );
        let mut job = CpuProducts { matrices: [None; PARTS], rows, columns, totals };
        let mut given = totals;
        for ((on_host, part), Target { matrix, .. }) in job.matrices.iter_mut().zip(&mut args.parts).zip(run) {
            let start = self.in_ram(matrix.id, matrix_bytes(matrix))?;
            let layout = Layout::new(matrix.kind, columns);
            *on_host = start.map(|start| HostMatrix { start, layout, rows: matrix.rows });
            part.weights = given;
            given += (padded(matrix.rows) * rows * size_of::<f32>()) as u64;
        }
        self.push(Work::default(), Action::Multiply(job));
        self.launch(Kernel::FinishGiven, grid(run, rows, Tile::Medium), args, Work::default());
        Ok(())
    }

    fn is_for_cpu(&self, matrix: &Matrix) -> bool {
        self.uses_cpu && matrix.kind.is_quantized() && matches!(self.in_ram(matrix.id, 0), Ok(Some(_)))
    }
}
