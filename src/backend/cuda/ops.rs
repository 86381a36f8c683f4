//! Turns a pass's ops into commands.

use bytemuck::Pod;

use super::buffers::Buffers;
use super::commands::{Action, Command, CpuProducts, HostMatrix};
use super::device::{HostAddress, Kernel};
use super::kernels::{
    AddNormalizedArgs, AttendArgs, EmbedArgs, FOLD_THREADS, Finish, FoldArgs, Form, GatherArgs, Kernels, LayerCache,
    OWN_INPUT_BYTES, PackArgs, PackedInput, Part, Partials, Picked, ProductArgs, Rows, STORE_WARPS, SampleArgs, Shape,
    StoreArgs, TILE,
};
use super::pacing::{Work, nominal_copy_seconds};
use super::scratch::{Area, Scratch, padded};
use super::tables::{TASK_QUERIES, Tables};
use crate::Result;
use crate::backend::Pass;
use crate::error::ensure;
use crate::model::{Activation, Heads, Matrix, Norm, Op, ProjectInput, Qkv, TensorId, Vector};
use crate::weights::BLOCK;
use crate::weights::packed::{Layout, STRIP};

/// Up to this many rows, each block of a product normalizes and packs its own input, which saves a launch.
const OWN_INPUT_ROWS: usize = 2;

/// Refuses an op that has no kernel.
pub fn check_supported(op: &Op) -> Result<()> {
    let has_kernel = match op {
        Op::Qkv(qkv) => qkv.matrices.len() == 3 && qkv.head_norms.len() < 3,
        Op::Attend { is_gated, .. } => !is_gated,
        Op::Embed { .. } | Op::GateUp { .. } | Op::Project { .. } => true,
        Op::KeepOutputRows | Op::Logits { .. } | Op::Sample => true,
        _ => false,
    };
    ensure!(has_kernel, Unsupported, "CUDA has no kernel for this model's {} op; use the CPU", op.name());
    Ok(())
}

#[derive(Default)]
pub struct State {
    op: usize,
    /// The rows that are left in the residual.
    rows: usize,
    residual: Area,
    /// What [`Area::Handoff`] holds.
    handoff: Option<(ProjectInput, Form)>,
}

/// A matrix, and what becomes of its product.
#[derive(Clone, Copy)]
struct Target {
    matrix: Matrix,
    bias: Option<Vector>,
    out: Area,
    finish: Finish,
}

impl Target {
    fn store(matrix: Matrix, out: Area) -> Self {
        Self { matrix, bias: None, out, finish: Finish::Store }
    }
}

/// Where a product's input is.
#[derive(Clone, Copy)]
enum Source {
    Rows(Rows),
    Handoff,
}

pub struct Encoder<'a> {
    pub kernels: &'a Kernels,
    pub buffers: &'a Buffers,
    pub scratch: &'a Scratch,
    pub tables: &'a Tables,
    pub pass: Pass<'a>,
    pub multiprocessors: usize,
    /// Whether layers in RAM stay there, but for the tensors that kernels need.
    pub uses_cpu: bool,
    pub commands: &'a mut Vec<Command>,
    pub state: State,
}

impl Encoder<'_> {
    pub fn encode(&mut self) -> Result<()> {
        self.commands.clear();
        self.state.rows = self.pass.batch.inputs.len();
        while let Some(op) = self.pass.program.ops.get(self.state.op).filter(|_| self.state.rows > 0) {
            self.encode_op(op)?;
            self.state.op += 1;
        }
        Ok(())
    }

    fn push(&mut self, nominal_seconds: f32, action: Action) {
        self.commands.push(Command { op: self.state.op, nominal_seconds, action });
    }

    fn launch<Args: Pod>(&mut self, kernel: &Kernel<Args>, grid: [usize; 3], args: Args, work: Work) -> Result<()> {
        kernel
            .with(grid, args)
            .into_iter()
            .for_each(|launch| self.push(work.nominal_seconds(), Action::Launch(launch)));
        Ok(())
    }

    fn encode_op(&mut self, op: &Op) -> Result<()> {
        match op {
            Op::Embed { table, scale } => self.embed(table, *scale),
            Op::Qkv(qkv) => self.qkv(qkv),
            Op::Attend { layer, .. } => self.attend(*layer),
            Op::GateUp { norm, gate, up, activation } => self.gate_up(norm, *gate, *up, *activation),
            Op::Project { input, matrix, bias, post_norm } => self.project(*input, *matrix, *bias, post_norm.as_ref()),
            Op::KeepOutputRows => self.keep_output_rows(),
            Op::Logits { norm, head } => {
                let source = self.normalized_residual(norm)?;
                self.products(source, &[Target::store(*head, Area::Logits)], PackedInput::default())
            }
            Op::Sample => self.sample(),
            _ => check_supported(op),
        }
    }

    fn embed(&mut self, table: &Matrix, scale: f32) -> Result<()> {
        let vocabulary = self.pass.program.vocabulary;
        ensure!(table.rows >= vocabulary, Internal, "{} embeddings cannot serve {vocabulary} tokens", table.rows);
        let args = EmbedArgs {
            table: self.matrix(table)?,
            tokens: self.table(self.tables.tokens),
            residual: self.scratch.address(Area::Residual),
            columns: table.columns as u32,
            scale,
        };
        self.launch(&self.kernels.for_weights(table.kind).embed, [self.state.rows, 1, 1], args, Work::default())
    }

    fn qkv(&mut self, qkv: &Qkv) -> Result<()> {
        let areas = [Area::Queries, Area::Keys, Area::Values];
        let targets: [Target; 3] = std::array::from_fn(|index| Target {
            bias: qkv.biases.get(index).copied(),
            ..Target::store(qkv.matrices[index], areas[index])
        });
        let source = self.normalized_residual(&qkv.norm)?;
        self.products(source, &targets, PackedInput::default())?;

        let Pass { program, cache, .. } = self.pass;
        let [queries, keys, values] = areas.map(|area| self.scratch.address(area));
        let [query_norm, key_norm] = [0, 1].map(|part| qkv.head_norms.get(part));
        let args = StoreArgs {
            cache: self.layer_cache(qkv.layer),
            queries,
            keys,
            values,
            query_norm: self.vector(query_norm.map(|norm| norm.weight))?,
            key_norm: self.vector(key_norm.map(|norm| norm.weight))?,
            angles: self.table(self.tables.angles[qkv.rope]),
            slots: self.table(self.tables.groups[cache.slots[qkv.layer].group].slots),
            query_epsilon: query_norm.map_or(0.0, |norm| norm.epsilon),
            key_epsilon: key_norm.map_or(0.0, |norm| norm.epsilon),
            query_scale: qkv.query_scale,
            pairs: program.ropes[qkv.rope].frequencies.len() as u32,
        };
        let heads = program.heads(qkv.layer);
        let grid = [self.state.rows, (heads.query + heads.kv).div_ceil(STORE_WARPS), 1];
        self.launch(&self.kernels.for_cache(cache.kv_type).store, grid, args, Work::default())
    }

    fn attend(&mut self, layer: usize) -> Result<()> {
        let Pass { program, cache, .. } = self.pass;
        let (heads, group) = (program.heads(layer), &self.tables.groups[cache.slots[layer].group]);
        let partials = Partials {
            weights: self.scratch.address(Area::PartialWeights),
            outputs: self.scratch.address(Area::PartialOutputs),
        };
        let args = AttendArgs {
            cache: self.layer_cache(layer),
            queries: self.scratch.address(Area::Queries),
            tasks: self.table(group.tasks),
            members: self.table(group.members),
            partials,
        };
        let (kernels, queries) = (self.kernels.for_cache(cache.kv_type), group.most_members * heads.per_kv());
        let (kernel, block_queries) = if queries > TASK_QUERIES / 2 && heads.size <= Heads::MAX_SIZE / 2 {
            (&kernels.attend_32, TASK_QUERIES)
        } else {
            (&kernels.attend_16, TASK_QUERIES / 2)
        };
        let elements = group.keys * 2 * heads.size;
        let work = Work { bytes: elements * heads.kv * 2, multiplies: elements * heads.query * group.most_members };
        self.launch(kernel, [group.task_count, heads.kv, queries.div_ceil(block_queries)], args, work)?;

        let columns = heads.query * heads.size;
        let args = FoldArgs {
            partials,
            row_partials: self.table(group.row_partials),
            attended: self.scratch.address(Area::Attended),
            next: self.hand_off(ProjectInput::Attended, columns),
            heads: heads.query as u32,
            head_size: heads.size as u32,
        };
        let grid = [self.state.rows, padded(columns).div_ceil(4 * FOLD_THREADS), 1];
        self.launch(&self.kernels.fold_partials, grid, args, Work::default())
    }

    fn gate_up(&mut self, norm: &Norm, gate: Matrix, up: Matrix, activation: Activation) -> Result<()> {
        let finish = match activation {
            Activation::Silu => Finish::Silu,
            Activation::GeluTanh => Finish::Gelu,
        };
        let targets = [Target::store(gate, Area::Hidden), Target { finish, ..Target::store(up, Area::Hidden) }];
        let next = self.hand_off(ProjectInput::Hidden, gate.rows);
        let source = self.normalized_residual(norm)?;
        self.products(source, &targets, next)
    }

    fn project(
        &mut self,
        input: ProjectInput,
        matrix: Matrix,
        bias: Option<Vector>,
        post_norm: Option<&Norm>,
    ) -> Result<()> {
        let source = match input {
            _ if self.state.handoff == Some((input, Form::of(matrix.kind))) => Source::Handoff,
            ProjectInput::Attended => Source::Rows(self.rows(Area::Attended, matrix.columns, None)?),
            ProjectInput::Hidden => Source::Rows(self.rows(Area::Hidden, matrix.columns, None)?),
        };
        let residual = self.state.residual;
        let (out, finish) =
            if post_norm.is_some() { (Area::Projected, Finish::Store) } else { (residual, Finish::Add) };
        self.products(source, &[Target { matrix, bias, out, finish }], PackedInput::default())?;
        if post_norm.is_some() {
            let from = self.rows(out, matrix.rows, post_norm)?;
            let args = AddNormalizedArgs { from, residual: self.scratch.address(residual) };
            self.launch(&self.kernels.add_normalized, [self.state.rows, 1, 1], args, Work::default())?;
        }
        Ok(())
    }

    fn keep_output_rows(&mut self) -> Result<()> {
        // Outputs are in ascending order, so as many outputs as rows are all the rows.
        let outputs = self.pass.batch.outputs.len();
        if std::mem::replace(&mut self.state.rows, outputs) == outputs {
            return Ok(());
        }
        self.state.residual = Area::Kept;
        let args = GatherArgs {
            from: self.scratch.address(Area::Residual),
            to: self.scratch.address(Area::Kept),
            rows: self.table(self.tables.output_rows),
            stride: padded(self.pass.program.width) as u64,
        };
        self.launch(&self.kernels.gather_rows, [outputs, 1, 1], args, Work::default())
    }

    fn sample(&mut self) -> Result<()> {
        let outputs = self.pass.batch.outputs.len();
        let args = SampleArgs {
            logits: self.scratch.address(Area::Logits),
            masses: self.scratch.address(Area::Masses),
            choices: self.table(self.tables.choices),
            picks: self.scratch.address(Area::Picks),
            vocabulary: self.pass.program.vocabulary as u64,
        };
        let bytes = (outputs + 8 * self.tables.draws) * self.pass.program.vocabulary * size_of::<f32>();
        self.launch(&self.kernels.sample, [outputs, 1, 1], args, Work { bytes, multiplies: 0 })?;
        self.push(0.0, Action::Download { from: args.picks, bytes: outputs * size_of::<Picked>() });
        Ok(())
    }

    /// Multiplies one input by each matrix. Neighbours of one type share a launch.
    fn products(&mut self, source: Source, targets: &[Target], next: PackedInput) -> Result<()> {
        let rows = self.state.rows;
        let mut packed_as = None;
        for run in targets.chunk_by(|a, b| a.matrix.kind == b.matrix.kind) {
            let Matrix { kind, columns, .. } = run[0].matrix;
            let paired = run.len() == 2 && run[0].out == run[1].out;
            let side_by_side = if paired { &run[..1] } else { run };
            let grid = |shape: Shape| {
                let blocks = side_by_side.iter().map(|target| target.matrix.rows.div_ceil(STRIP * shape.strips()));
                [rows.div_ceil(shape.tokens()), blocks.sum(), 1]
            };
            if let (Source::Rows(from), true) = (source, self.is_for_cpu(&run[0].matrix)) {
                self.products_on_cpu(from, run, next, grid(Shape::Medium), paired)?;
                packed_as = None;
                continue;
            }
            let wide_fills_device = grid(Shape::Wide).iter().product::<usize>() >= self.multiprocessors;
            let shape = match rows {
                _ if rows <= Shape::Narrow.tokens() => Shape::Narrow,
                _ if rows > Shape::Medium.tokens() && wide_fills_device => Shape::Wide,
                _ => Shape::Medium,
            };

            let form = Form::of(kind);
            let area = if matches!(source, Source::Handoff) { Area::Handoff } else { Area::Input };
            let input = self.packed(area, form, columns);
            let mut args =
                ProductArgs { input, next, tokens: rows as u32, paired: paired.into(), ..Default::default() };
            for (part, target) in args.parts.iter_mut().zip(run) {
                let weights = self.matrix(&target.matrix)?;
                *part = self.part(target, weights)?;
            }
            if let Source::Rows(from) = source {
                // The output head has so many blocks that packing in each would cost more than a launch.
                let small = rows <= OWN_INPUT_ROWS && form.short_tile_bytes(rows, columns) <= OWN_INPUT_BYTES;
                if small && run[0].out != Area::Logits {
                    args.source = from;
                } else if packed_as.replace(form) != Some(form) {
                    self.launch(&self.kernels.pack_rows, [rows, 1, 1], PackArgs { from, to: input }, Work::default())?;
                }
            }
            let bytes = run.iter().map(|target| matrix_bytes(&target.matrix)).sum();
            let work = Work { bytes, multiplies: run.iter().map(|target| rows * target.matrix.rows * columns).sum() };
            self.launch(&self.kernels.for_weights(kind).products[shape as usize], grid(shape), args, work)?;
        }
        Ok(())
    }

    /// The device normalizes the input and finishes the totals, as it does for its own products.
    fn products_on_cpu(
        &mut self,
        from: Rows,
        run: &[Target],
        next: PackedInput,
        grid: [usize; 3],
        paired: bool,
    ) -> Result<()> {
        let (rows, columns, totals) = (self.state.rows, run[0].matrix.columns, self.scratch.address(Area::Given));
        let to = self.packed(Area::Input, Form::F32, columns);
        self.launch(&self.kernels.pack_rows, [rows, 1, 1], PackArgs { from, to }, Work::default())?;
        self.push(0.0, Action::Download { from: to.data, bytes: rows.div_ceil(TILE) * Form::F32.tile_bytes(columns) });
        let mut job = CpuProducts { matrices: [None; 3], rows, columns, totals };
        for (on_host, Target { matrix, .. }) in job.matrices.iter_mut().zip(run) {
            let start = self.in_ram(matrix.id, matrix_bytes(matrix))?;
            *on_host =
                start.map(|start| HostMatrix { start, layout: Layout::new(matrix.kind, columns), rows: matrix.rows });
        }
        self.push(0.0, Action::Multiply(job));

        let mut args = ProductArgs { next, tokens: rows as u32, paired: paired.into(), ..Default::default() };
        let mut given = totals;
        for (part, target) in args.parts.iter_mut().zip(run) {
            *part = self.part(target, given)?;
            given += (padded(target.matrix.rows) * rows * size_of::<f32>()) as u64;
        }
        self.launch(&self.kernels.finish_given, grid, args, Work::default())
    }

    fn is_for_cpu(&self, matrix: &Matrix) -> bool {
        matrix.kind.is_quantized() && matches!(self.in_ram(matrix.id, 0), Ok(Some(_)))
    }

    /// Where a tensor is, if its layer stays in RAM for this pass.
    fn in_ram(&self, id: TensorId, bytes: usize) -> Result<Option<HostAddress>> {
        let (at, streams) = (self.pass.tensors[id.0 as usize], if self.uses_cpu { self.pass.streams } else { &[] });
        let stream = streams.iter().find(|stream| stream.ops.contains(&self.state.op) && stream.to.buffer == at.buffer);
        let from = stream.and_then(|stream| Some(stream.from?.plus(at.offset.checked_sub(stream.to.offset)?)));
        from.map(|from| self.buffers.on_host(from, bytes)).transpose()
    }

    /// Where to pack `made` if the next op projects it.
    fn hand_off(&mut self, made: ProjectInput, columns: usize) -> PackedInput {
        self.state.handoff = match self.pass.program.ops.get(self.state.op + 1) {
            Some(Op::Project { input, matrix, .. }) if *input == made && !self.is_for_cpu(matrix) => {
                Some((made, Form::of(matrix.kind)))
            }
            _ => None,
        };
        self.state.handoff.map_or_else(PackedInput::default, |(_, form)| self.packed(Area::Handoff, form, columns))
    }

    fn packed(&self, area: Area, form: Form, columns: usize) -> PackedInput {
        PackedInput { data: self.scratch.address(area), form: form as u32, blocks: columns.div_ceil(BLOCK) as u32 }
    }

    fn part(&mut self, target: &Target, weights: u64) -> Result<Part> {
        Ok(Part {
            weights,
            bias: self.vector(target.bias)?,
            out: self.scratch.address(target.out),
            strips: target.matrix.rows.div_ceil(STRIP) as u32,
            finish: target.finish as u32,
        })
    }

    fn normalized_residual(&mut self, norm: &Norm) -> Result<Source> {
        self.rows(self.state.residual, self.pass.program.width, Some(norm)).map(Source::Rows)
    }

    fn rows(&mut self, area: Area, columns: usize, norm: Option<&Norm>) -> Result<Rows> {
        Ok(Rows {
            data: self.scratch.address(area),
            norm: self.vector(norm.map(|norm| norm.weight))?,
            columns: columns as u32,
            epsilon: norm.map_or(0.0, |norm| norm.epsilon),
        })
    }

    fn layer_cache(&self, layer: usize) -> LayerCache {
        let (heads, cache) = (self.pass.program.heads(layer), self.pass.cache);
        LayerCache {
            pages: self.table(self.tables.pages),
            offset: cache.slots[layer].offset as u64,
            query_heads: heads.query as u32,
            kv_heads: heads.kv as u32,
            head_size: heads.size as u32,
            half_bytes: cache.kv_type.head_bytes(heads) as u32,
        }
    }

    fn table(&self, offset: u64) -> u64 {
        self.scratch.address(Area::Tables) + offset
    }

    fn matrix(&mut self, matrix: &Matrix) -> Result<u64> {
        self.tensor(matrix.id, matrix_bytes(matrix))
    }

    /// Null for `None`.
    fn vector(&mut self, vector: Option<Vector>) -> Result<u64> {
        vector.map_or(Ok(0), |vector| self.tensor(vector.id, padded(vector.len) * size_of::<f32>()))
    }

    fn tensor(&mut self, id: TensorId, bytes: usize) -> Result<u64> {
        let to = self.buffers.on_device(self.pass.tensors[id.0 as usize], bytes)?;
        if let Some(from) = self.in_ram(id, bytes)? {
            self.push(
                Work::default().nominal_seconds() + nominal_copy_seconds(bytes),
                Action::Upload { from, to, bytes },
            );
        }
        Ok(to)
    }
}

fn matrix_bytes(matrix: &Matrix) -> usize {
    Layout::new(matrix.kind, matrix.columns).matrix_bytes(matrix.rows)
}
