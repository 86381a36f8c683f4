//! Reads a LoRA adapter, from a PEFT folder or a GGUF file, and fits it to a model from either container.

mod gguf;
mod peft;

use std::collections::{BTreeMap, HashMap};

use super::weights::{Container, Weights};
use super::{Matrix, Model, Op, ProjectInput, Source};
use crate::Result;
use crate::error::{ensure, error};
use crate::weights::{RowOrder, TensorData};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Role {
    Query,
    Key,
    Value,
    Output,
    Gate,
    Up,
    Down,
    /// The three inputs of a convolution.
    Entry,
    Exit,
    Filtered,
}

/// A module's name in PEFT and in GGUF, and the matrices that its rows are, one after another.
const MODULES: [([&str; 2], &[Role]); 20] = [
    (["self_attn.q_proj", "attn_q"], &[Role::Query]),
    (["self_attn.k_proj", "attn_k"], &[Role::Key]),
    (["self_attn.v_proj", "attn_v"], &[Role::Value]),
    (["self_attn.qkv_proj", "attn_qkv"], &[Role::Query, Role::Key, Role::Value]),
    (["self_attn.o_proj", "attn_output"], &[Role::Output]),
    (["mlp.gate_proj", "ffn_gate"], &[Role::Gate]),
    (["mlp.up_proj", "ffn_up"], &[Role::Up]),
    (["mlp.gate_up_proj", "ffn_up"], &[Role::Gate, Role::Up]),
    (["mlp.down_proj", "ffn_down"], &[Role::Down]),
    // Granite 4's names.
    (["shared_mlp.input_linear", "ffn_up"], &[Role::Gate, Role::Up]),
    (["shared_mlp.output_linear", "ffn_down"], &[Role::Down]),
    // Qwen3.5-MoE's.
    (["mlp.shared_expert.gate_proj", "ffn_gate_shexp"], &[Role::Gate]),
    (["mlp.shared_expert.up_proj", "ffn_up_shexp"], &[Role::Up]),
    (["mlp.shared_expert.down_proj", "ffn_down_shexp"], &[Role::Down]),
    // LFM2's.
    (["self_attn.out_proj", "attn_output"], &[Role::Output]),
    (["conv.in_proj", "shortconv.in_proj"], &[Role::Entry, Role::Exit, Role::Filtered]),
    (["conv.out_proj", "shortconv.out_proj"], &[Role::Output]),
    (["feed_forward.w1", "ffn_gate"], &[Role::Gate]),
    (["feed_forward.w3", "ffn_up"], &[Role::Up]),
    (["feed_forward.w2", "ffn_down"], &[Role::Down]),
];

/// What an adapter adds to one matrix, row after row: `down [rank][columns]` and `up [rows][rank]`.
pub struct Factors {
    pub matrix: Matrix,
    pub down: Vec<f32>,
    pub up: Vec<f32>,
}

impl Factors {
    pub const MAX_RANK: usize = 512;

    pub fn rank(&self) -> usize {
        self.down.len() / self.matrix.columns
    }
}

/// What a module's product is multiplied by, given its name and its rank.
type Scaling = dyn Fn(&str, usize) -> f32;

/// An adapter's files, before they meet a model.
struct AdapterFiles {
    tensors: Weights,
    /// How the names of a module's two tensors end.
    suffixes: [&'static str; 2],
    scaling: Box<Scaling>,
    /// Whether queries and keys have the row order that GGUF gives Llama's.
    is_permuted: bool,
}

/// The matrices of a model that an adapter may name.
pub struct Targets {
    architecture: String,
    /// The rows of such queries take turns with a gate's in the files, and no adapter adds to that gate.
    has_gated_queries: bool,
    /// By layer and role.
    matrices: HashMap<(usize, Role), Target>,
}

#[derive(Clone, Copy)]
struct Target {
    matrix: Matrix,
    /// Only a matrix whose output is rotated has one.
    head_size: Option<usize>,
}

/// An adapter that has been fitted to a model.
pub struct FittedAdapter {
    pub factors: Vec<Factors>,
    /// A hash of all that it adds to the model.
    pub fingerprint: [u8; 32],
}

/// The [`Factors`] of one matrix, before their values are read.
struct UnreadFactors<'a> {
    module: &'a str,
    matrix: Matrix,
    down: &'a TensorData,
    up: TensorData,
}

impl Targets {
    #[deny(clippy::wildcard_enum_match_arm)]
    pub fn new<T>(model: &Model<T>) -> Self {
        let program = &model.program;
        let mut matrices = HashMap::new();
        for (layer, ops) in program.layer_ops.iter().cloned().enumerate() {
            for op in &program.ops[ops] {
                let (roles, head_size): (&[Role], _) = match op {
                    Op::Qkv(qkv) => (&[Role::Query, Role::Key, Role::Value], Some(program.heads(qkv.layer).size)),
                    Op::GateUp { .. } => (&[Role::Gate, Role::Up], None),
                    Op::Project { input: ProjectInput::Attended, .. } => (&[Role::Output], None),
                    Op::Project { input: ProjectInput::Hidden, .. } | Op::SharedExpert { .. } => (&[Role::Down], None),
                    Op::Convolution(_) => (&[Role::Entry, Role::Exit, Role::Filtered], None),
                    Op::Encoder(_)
                    | Op::Embed { .. }
                    | Op::Attend { .. }
                    | Op::Linear { .. }
                    | Op::DeltaNet(_)
                    | Op::LayerInputs { .. }
                    | Op::GateLayerInput { .. }
                    | Op::Route { .. }
                    | Op::Experts { .. }
                    | Op::Scale { .. }
                    | Op::KeepOutputRows
                    | Op::Logits { .. }
                    | Op::CapLogits { .. }
                    | Op::Sample => continue,
                };
                for (&role, &matrix) in roles.iter().zip(op.adaptable()) {
                    let head_size = head_size.filter(|_| role != Role::Value);
                    matrices.entry((layer, role)).or_insert(Target { matrix, head_size });
                }
            }
        }
        let has_gated_queries = program.ops.iter().any(|op| matches!(op, Op::Attend { is_gated: true, .. }));
        Self { architecture: model.info.architecture.clone(), has_gated_queries, matrices }
    }

    pub fn read(&self, source: &Source) -> Result<FittedAdapter> {
        let files = match source.folder() {
            Some(folder) => peft::open(folder)?,
            None => gguf::open(&source.bytes()?, &self.architecture).map_err(|error| error.within(source))?,
        };
        let factors = self.fit(files).map_err(|error| error.within(source))?;
        let mut hasher = blake3::Hasher::new();
        for Factors { matrix, down, up } in &factors {
            hasher.update(format!("{} {}", matrix.id.0, down.len()).as_bytes());
            hasher.update(bytemuck::cast_slice(down)).update(bytemuck::cast_slice(up));
        }
        Ok(FittedAdapter { factors, fingerprint: hasher.finalize().into() })
    }

    /// Checks every name and shape before it reads any values.
    fn fit(&self, files: AdapterFiles) -> Result<Vec<Factors>> {
        let container = files.tensors.container;
        let mut modules = BTreeMap::<String, [Option<TensorData>; 2]>::new();
        for (name, data) in files.tensors.into_matrices() {
            let factor = (0..2).find_map(|index| Some((name.strip_suffix(files.suffixes[index])?, index)));
            let (Some((module, index)), Some(data)) = (factor, data) else {
                return Err(error!(
                    Unsupported,
                    "tensor {name} is not supported; an adapter may hold only LoRA's A and B matrices"
                ));
            };
            modules.entry(module.to_owned()).or_default()[index] = Some(data);
        }
        ensure!(!modules.is_empty(), BadFile, "the adapter has no tensors for the language model");

        let mut parts = BTreeMap::new();
        for (module, pair) in &modules {
            let [Some(down), Some(up)] = pair else {
                return Err(error!(BadFile, "{module} lacks its A or its B matrix"));
            };
            let rank = down.rows;
            let most = Factors::MAX_RANK;
            ensure!(rank <= most, Unsupported, "{module} has rank {rank}; the limit is {most}");
            ensure!(up.columns == rank, BadFile, "{module} has rank {rank} in A and {} in B", up.columns);
            let mut first_row = 0;
            for Target { matrix, head_size } in self.find(container, module, [up.rows, down.columns])? {
                let permuted =
                    head_size.filter(|_| files.is_permuted).map(|head_size| RowOrder::PairsAdjacent { head_size });
                let bytes = up.bytes.slice(first_row * up.row_bytes()..(first_row + matrix.rows) * up.row_bytes());
                let bytes = bytes.expect("the matrices' rows add up to the module's");
                let up = TensorData { bytes, rows: matrix.rows, order: permuted.unwrap_or(RowOrder::Plain), ..*up };
                let is_new = parts.insert(matrix.id.0, UnreadFactors { module, matrix, down, up }).is_none();
                ensure!(is_new, BadFile, "{module} adapts a matrix that another of its modules adapts too");
                first_row += matrix.rows;
            }
        }
        let read = |UnreadFactors { module, matrix, down, up }| {
            let scaling = (files.scaling)(module, down.rows);
            let down = values(down, 1.0)?;
            let up = values(&up, scaling)?;
            let is_finite = down.iter().chain(&up).all(|value| value.is_finite());
            ensure!(is_finite, BadFile, "{module} holds a value that is not finite");
            Ok(Factors { matrix, down, up })
        };
        parts.into_values().map(read).collect()
    }

    fn find(&self, container: Container, module: &str, shape: [usize; 2]) -> Result<Vec<Target>> {
        let (column, prefix) = if container == Container::Gguf { (1, "blk.") } else { (0, "layers.") };
        let in_layer = |(layer, name): (&str, _)| Some((layer.parse::<usize>().ok()?, name));
        let (layer, name) =
            module.strip_prefix(prefix).and_then(|rest| in_layer(rest.split_once('.')?)).unwrap_or_default();
        let named = || MODULES.iter().filter(|(names, _)| names[column] == name);
        if named().next().is_none() {
            let all = MODULES.map(|(names, _)| names[column]);
            let is_first = |index: &usize| !all[..*index].contains(&all[*index]);
            let supported: Vec<_> = (0..all.len()).filter(is_first).map(|index| all[index]).collect();
            return Err(error!(
                Unsupported,
                "adapting {module} is not supported; supported in each layer: {}",
                supported.join(", ")
            ));
        }
        ensure!(
            !self.has_gated_queries || named().all(|(_, roles)| !roles.contains(&Role::Query)),
            Unsupported,
            "adapting {module} is not supported in a {} model; train the adapter without that module",
            self.architecture
        );
        let matrices = |roles: &[Role]| roles.iter().map(|&role| self.matrices.get(&(layer, role)).copied()).collect();
        let shape_of = |parts: &[Target]| [parts.iter().map(|part| part.matrix.rows).sum(), parts[0].matrix.columns];
        let candidates: Vec<Vec<_>> = named().filter_map(|(_, roles)| matrices(roles)).collect();
        candidates.iter().find(|parts| shape_of(parts) == shape).cloned().ok_or_else(|| {
            let own =
                candidates.first().map_or("has no such matrix".into(), |parts| format!("needs {:?}", shape_of(parts)));
            error!(
                InvalidArgument,
                "the adapter is for another model: {module} has shape {shape:?}, and this model {own}"
            )
        })
    }
}

fn values(data: &TensorData, scale: f32) -> Result<Vec<f32>> {
    // A row may have only a few bytes, so all are read at once.
    let data = TensorData { bytes: data.bytes.read_all()?.into(), ..*data };
    let mut values = vec![0.0; data.rows * data.columns];
    for (row, out) in values.chunks_exact_mut(data.columns).enumerate() {
        data.read_row(row, out)?;
        for value in out.iter_mut() {
            *value *= scale;
        }
    }
    Ok(values)
}
