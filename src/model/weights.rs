//! The tensors in a model's files. A family takes each by name and shape, which lists it for the device.
//!
//! A tensor is taken at most once, and a model is refused if one is left over. The order of taking gives the tensors
//! their ids and goes into the model's fingerprint, which saves hold, so a family must keep to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Matrix, TensorId, Vector};
use crate::Result;
use crate::error::{ensure, error};
use crate::weights::packed::STRIP;
use crate::weights::rearranged::{LastTransposed, RowChoice, SplitMxfp4, Transposed};
use crate::weights::{BLOCK, FileBytes, RowOrder, Tensor, TensorData, WeightType};

pub const MAX_TENSORS: usize = 1 << 16;
/// How the names end of the codes and of the exponents of an MXFP4 tensor in safetensors.
pub const MXFP4_SUFFIXES: [&str; 2] = ["_blocks", "_scales"];
/// The largest vector, or small F32 tensor such as a convolution's, that [`Weights::sample_in_file_order`] keeps whole.
const MOST_SAMPLE_BYTES: usize = 512 << 10;
/// How the GGUF names end of larger tensors that are read whole too: experts' biases, and an encoder's positions.
const LARGE_VECTOR_ENDINGS: [&str; 2] = ["_exps.bias", "position_embd.weight"];
const MOST_LARGE_VECTOR_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    Folder,
    Gguf,
}

/// What each container calls a tensor.
#[derive(Clone, Copy)]
pub struct Name {
    folder: &'static str,
    gguf: &'static str,
    layer: Option<usize>,
    expert: Option<usize>,
    suffix: &'static str,
}

impl Name {
    pub const fn new(folder: &'static str, gguf: &'static str) -> Self {
        Self { folder, gguf, layer: None, expert: None, suffix: ".weight" }
    }

    /// Names that are spelled out, as they do not both end in `.weight`.
    pub const fn whole(folder: &'static str, gguf: &'static str) -> Self {
        Self { suffix: "", ..Self::new(folder, gguf) }
    }

    pub fn of_expert(self, expert: usize) -> Self {
        Self { expert: Some(expert), ..self }
    }

    pub fn in_layer(self, layer: usize) -> Self {
        Self { layer: Some(layer), ..self }
    }

    /// The two tensors of bytes in which safetensors holds an MXFP4 tensor of a [`Name::whole`].
    fn mxfp4_parts(self) -> [Self; 2] {
        MXFP4_SUFFIXES.map(|suffix| Self { suffix, ..self })
    }

    pub fn bias(self) -> Self {
        Self { suffix: ".bias", ..self }
    }
}

struct FileTensor {
    bytes: FileBytes,
    kind: WeightType,
    shape: Vec<usize>,
    order: RowOrder,
    /// Whether it is a part of a tensor that has been taken, and so stands in the fingerprint already.
    is_part: bool,
}

pub struct Weights {
    pub container: Container,
    /// Where a family's files depart from the usual names: a name or its first dotted parts, and what they call it.
    pub renames: &'static [(&'static str, &'static str)],
    /// For a family that loses too much when a product's input is rounded to bf16. Its BF16 matrices are held as F16,
    /// whose products keep more of their input. The embedding and the head gain too little, and stay as they are.
    pub holds_bf16_as_f16: bool,
    quantize: Option<WeightType>,
    unused: BTreeMap<String, FileTensor>,
    taken: Vec<FileTensor>,
    listed: Vec<Tensor>,
    last_transposed: Arc<LastTransposed>,
    /// The type, shape and ends of each tensor that has been taken, for the fingerprint.
    samples: Vec<u8>,
}

impl Weights {
    pub fn new(container: Container, quantize: Option<WeightType>) -> Self {
        Self {
            container,
            renames: &[],
            holds_bf16_as_f16: false,
            quantize,
            unused: BTreeMap::new(),
            taken: Vec::new(),
            listed: Vec::new(),
            last_transposed: Arc::default(),
            samples: Vec::new(),
        }
    }

    /// Adds the tensor that starts at `start` in `file`. Its shape ends with the columns.
    pub fn add(
        &mut self,
        name: &str,
        kind: WeightType,
        shape: Vec<usize>,
        file: &FileBytes,
        start: usize,
    ) -> Result<()> {
        ensure!(self.unused.len() < MAX_TENSORS, BadFile, "there are more than {MAX_TENSORS} tensors");
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let is_half = self.container == Container::Folder && kind == WeightType::Mxfp4;
        // In a folder, MXFP4 is two tensors whose shapes count bytes.
        let row_bytes = if is_half { Some(columns) } else { kind.row_bytes(columns) };
        let len = row_bytes.and_then(|row| outer.iter().try_fold(row, |len, &size| len.checked_mul(size)));
        let end = len.and_then(|len| len.checked_add(start));
        let end =
            end.ok_or_else(|| error!(BadFile, "tensor {name} of type {} cannot have shape {shape:?}", kind.name()))?;
        let bytes = file.slice(start..end).ok_or_else(|| {
            error!(BadFile, "truncated: tensor {name} ends at byte {end} of {}; download the file again", file.len())
        })?;
        self.insert(name, FileTensor { bytes, kind, shape, order: RowOrder::Plain, is_part: false })
    }

    pub fn has(&self, name: Name) -> bool {
        self.unused.contains_key(&self.spell(name))
    }

    pub fn shape(&self, name: Name) -> Option<&[usize]> {
        Some(&self.unused.get(&self.spell(name))?.shape)
    }

    pub fn rows(&self, name: Name) -> Option<usize> {
        self.shape(name)?.first().copied()
    }

    /// Forgets a tensor if it is a second copy of another, as some checkpoints keep of a tied head.
    pub fn drop_copy(&mut self, copy: Name, original: Name) -> Result<()> {
        let [copy, original] = [copy, original].map(|name| self.spell(name));
        if let (Some(one), Some(other)) = (self.unused.get(&copy), self.unused.get(&original))
            && one.shape == other.shape
            && one.bytes.read_ends()? == other.bytes.read_ends()?
        {
            self.unused.remove(&copy);
        }
        Ok(())
    }

    /// Forgets a tensor that checkpoints may hold though the model never reads it.
    pub fn discard(&mut self, name: Name) {
        self.unused.remove(&self.spell(name));
    }

    /// Replaces the first of these endings that a tensor's name has with the second of its pair.
    pub fn rename_endings(&mut self, endings: &[(&str, &str)]) -> Result<()> {
        for (name, tensor) in std::mem::take(&mut self.unused) {
            let renamed = endings.iter().find_map(|(from, to)| Some([name.strip_suffix(from)?, to].concat()));
            self.insert(&renamed.unwrap_or(name), tensor)?;
        }
        Ok(())
    }

    /// [`Weights::discard`], for every name that begins with `prefix`.
    pub fn discard_all(&mut self, prefix: &str) {
        self.unused.retain(|name, _| !name.starts_with(prefix));
    }

    /// Forgets all tensors of a layer in GGUF.
    pub fn discard_layer(&mut self, layer: usize) {
        self.unused.extract_if(format!("blk.{layer}.")..format!("blk.{layer}/"), |_, _| true).for_each(drop);
    }

    /// If the files hold `fused`, puts its `parts` in its place: runs of so many rows, or of a vector's elements.
    pub fn split(
        &mut self,
        fused: Name,
        shape: &[usize],
        parts: impl IntoIterator<Item = (Name, usize)>,
    ) -> Result<()> {
        if !self.has(fused) {
            return Ok(());
        }
        let &FileTensor { ref bytes, kind, .. } = self.take(fused, shape)?;
        let bytes = bytes.clone();
        let mut start = 0;
        for (name, len) in parts {
            let shape = if let [_, .., columns] = *shape { vec![len, columns] } else { vec![len] };
            let end = kind.row_bytes(shape.iter().product()).map(|len| start + len);
            let part = end.and_then(|end| bytes.slice(std::mem::replace(&mut start, end)..end));
            let bytes = part.ok_or_else(|| error!(BadFile, "tensor {} cannot be split", self.spell(fused)))?;
            self.add_part(name, bytes, kind, shape, RowOrder::Plain)?;
        }
        Ok(())
    }

    /// Puts each expert's matrices of `shape` in the place of a folder's stack in which their rows take turns. It is
    /// either MXFP4, or floats that are transposed: `[expert][column][row]`.
    pub fn split_woven_stack(&mut self, stack: Name, shape: [usize; 2], experts: &[Vec<Name>]) -> Result<()> {
        if self.has(stack.mxfp4_parts()[0]) {
            self.split_mxfp4(stack, shape, experts)
        } else {
            self.split_transposed(stack, shape, experts)
        }
    }

    fn split_mxfp4(&mut self, stack: Name, [rows, columns]: [usize; 2], experts: &[Vec<Name>]) -> Result<()> {
        let count = experts.len();
        let step = experts[0].len();
        let row_blocks = columns / BLOCK;
        ensure!(
            columns.is_multiple_of(BLOCK),
            BadFile,
            "MXFP4 tensor {} cannot have {columns} columns",
            self.spell(stack)
        );
        let mut take = |name: Name, shape: &[usize]| {
            let spelled = self.spell(name);
            let tensor = self.take(name, shape)?;
            ensure!(tensor.kind == WeightType::Mxfp4, BadFile, "tensor {spelled} must have type U8");
            Ok(tensor.bytes.clone())
        };
        let [codes, exponents] = stack.mxfp4_parts();
        let codes = take(codes, &[count, step * rows, row_blocks, SplitMxfp4::CODE_BYTES])?;
        let exponents = take(exponents, &[count, step * rows, row_blocks])?;
        for ((codes, exponents), names) in equal_parts(&codes, count).zip(equal_parts(&exponents, count)).zip(experts) {
            let codes = codes.with_pieces(rows.div_ceil(STRIP));
            let exponents = exponents.with_pieces(rows.div_ceil(STRIP));
            for (first, &name) in names.iter().enumerate() {
                let choice = RowChoice { first, step };
                let bytes =
                    SplitMxfp4 { codes: codes.clone(), exponents: exponents.clone(), row_blocks, choice }.into_bytes();
                self.add_part(name, bytes, WeightType::Mxfp4, vec![rows, columns], RowOrder::Plain)?;
            }
        }
        Ok(())
    }

    fn split_transposed(&mut self, stack: Name, [rows, columns]: [usize; 2], experts: &[Vec<Name>]) -> Result<()> {
        let step = experts[0].len();
        let &FileTensor { ref bytes, kind, .. } = self.take(stack, &[experts.len(), columns, step * rows])?;
        let bytes = bytes.clone();
        let value_bytes = kind.row_bytes(1).expect("a folder's stack holds floats");
        for (stored, names) in equal_parts(&bytes, experts.len()).zip(experts) {
            let stored = stored.with_pieces(1);
            for (first, &name) in names.iter().enumerate() {
                let choice = RowChoice { first, step };
                let last = self.last_transposed.clone();
                let bytes = Transposed { stored: stored.clone(), value_bytes, columns, choice, last }.into_bytes();
                self.add_part(name, bytes, kind, vec![rows, columns], RowOrder::Plain)?;
            }
        }
        Ok(())
    }

    /// Makes a vector a matrix of one row. GGUF tools drop an outer size of 1.
    pub fn widen_to_matrix(&mut self, name: Name) {
        let name = self.spell(name);
        if let Some(tensor) = self.unused.get_mut(&name).filter(|tensor| tensor.shape.len() == 1) {
            tensor.shape.insert(0, 1);
        }
    }

    /// Puts two matrices of `shape` in the place of one in which they take turns, `run` rows at a time.
    pub fn unweave(&mut self, woven: Name, [rows, columns]: [usize; 2], run: usize, parts: [Name; 2]) -> Result<()> {
        let &FileTensor { ref bytes, kind, .. } = self.take(woven, &[2 * rows, columns])?;
        let bytes = bytes.clone();
        let order = RowOrder::EveryOtherRun { run };
        for (name, first_row) in parts.into_iter().zip([0, run]) {
            let bytes =
                bytes.slice(bytes.len() / (2 * rows) * first_row..bytes.len()).expect("a run is within its matrix");
            self.add_part(name, bytes, kind, vec![rows, columns], order)?;
        }
        Ok(())
    }

    /// A small matrix that steers, such as a router; it is never quantized on load.
    pub fn precise_matrix(&mut self, name: Name, rows: usize, columns: usize) -> Result<Matrix> {
        self.list_matrix(name, [rows, columns], RowOrder::Plain, None, self.holds_bf16_as_f16)
    }

    /// A matrix that stays in its file and is read a row at a time, without listing it.
    pub fn table(&mut self, name: Name, [rows, columns]: [usize; 2]) -> Result<TensorData> {
        self.take_matrix(name, [rows, columns], rows)
    }

    pub fn matrix(&mut self, name: Name, rows: usize, columns: usize, order: RowOrder) -> Result<Matrix> {
        self.list_matrix(name, [rows, columns], order, self.quantize, self.holds_bf16_as_f16)
    }

    /// An embedding or output head. Four bits would cost these more accuracy than any other matrix.
    pub fn token_matrix(&mut self, name: Name, rows: usize, columns: usize) -> Result<Matrix> {
        let quantize = self.quantize.map(|kind| if kind == WeightType::Q4_0 { WeightType::Q8_0 } else { kind });
        self.list_matrix(name, [rows, columns], RowOrder::Plain, quantize, false)
    }

    /// A vector's values, without listing it.
    pub fn values(&mut self, name: Name, len: usize, order: RowOrder) -> Result<Vec<f32>> {
        let mut values = self.all_values(name, &[len])?;
        if let RowOrder::PairsAdjacent { head_size } = order {
            let halves = values.chunks(head_size).flat_map(|head| [head, &head[1..]]);
            values = halves.flat_map(|half| half.iter().step_by(2)).copied().collect();
        }
        Ok(values)
    }

    /// All values of a small tensor, without listing it.
    pub fn all_values(&mut self, name: Name, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.take(name, shape)?;
        let mut values = vec![0.0; shape.iter().product()];
        tensor.kind.decode(&tensor.bytes.read_all()?, &mut values);
        let is_finite = values.iter().all(|value| value.is_finite());
        ensure!(is_finite, BadFile, "tensor {} holds a value that is not finite", self.spell(name));
        Ok(values)
    }

    pub fn list_vector(&mut self, values: Vec<f32>) -> Vector {
        Vector { len: values.len(), id: self.list(Tensor::Vector(values)) }
    }

    /// A tensor that no op uses would mean an answer from a different model than the files hold.
    pub fn refuse_unused(&self) -> Result<()> {
        match self.unused.keys().next() {
            Some(name) => Err(error!(Unsupported, "tensor {name} is not supported in this architecture and config")),
            None => Ok(()),
        }
    }

    /// Takes from a host's read function, in one sweep, all that a family may then read in any order.
    pub fn sample_in_file_order(&self) -> Result<()> {
        let mut tensors: Vec<_> = self.unused.iter().collect();
        tensors.sort_by_key(|(_, tensor)| tensor.bytes.position_in_reader());
        for (name, FileTensor { bytes, kind, shape, .. }) in tensors {
            let is_large_vector = LARGE_VECTOR_ENDINGS.iter().any(|ending| name.ends_with(ending));
            let may_be_read_whole = is_large_vector || shape.len() == 1 || *kind == WeightType::F32;
            let most_bytes = if is_large_vector { MOST_LARGE_VECTOR_BYTES } else { MOST_SAMPLE_BYTES };
            bytes.sample_ahead(may_be_read_whole && bytes.len() <= most_bytes)?;
        }
        Ok(())
    }

    pub fn hash_samples(&self, hasher: &mut blake3::Hasher) {
        hasher.update(&self.samples);
    }

    pub fn parameters(&self) -> u64 {
        let count = |tensor: &Tensor| match tensor {
            Tensor::Matrix { data, .. } => data.rows as u64 * data.columns as u64,
            Tensor::Vector(values) => values.len() as u64,
        };
        self.listed.iter().map(count).sum()
    }

    pub fn dominant_type(&self) -> WeightType {
        let parameters = |kind: &WeightType| -> usize {
            let count = |tensor: &Tensor| match tensor {
                Tensor::Matrix { data, stored } => {
                    let precision = if tensor.is_bf16_as_f16() { WeightType::Bf16 } else { *stored };
                    if precision == *kind { data.rows * data.columns } else { 0 }
                }
                Tensor::Vector(_) => 0,
            };
            self.listed.iter().map(count).sum()
        };
        WeightType::ALL.into_iter().max_by_key(parameters).unwrap_or(WeightType::F32)
    }

    /// Each tensor that has not been taken, with its data if it is a matrix.
    pub fn into_matrices(self) -> impl Iterator<Item = (String, Option<TensorData>)> {
        self.unused.into_iter().map(|(name, FileTensor { bytes, kind, shape, .. })| match shape[..] {
            [rows, columns] if !bytes.is_empty() => {
                (name, Some(TensorData { bytes, kind, rows, columns, order: RowOrder::Plain }))
            }
            _ => (name, None),
        })
    }

    pub fn into_tensors(self) -> Vec<Tensor> {
        self.listed
    }

    fn spell(&self, name: Name) -> String {
        let (own, layers, experts) = match self.container {
            Container::Folder => (name.folder, "layers", "mlp.experts"),
            Container::Gguf => (name.gguf, "blk", "experts"),
        };
        let renamed = |usual: &str| {
            let found = self.renames.iter().find_map(|(start, other)| {
                let rest = usual.strip_prefix(start).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
                Some([other, rest].concat())
            });
            found.unwrap_or_else(|| usual.to_owned())
        };
        let within = |list: &str, index: Option<usize>| index.map_or(String::new(), |index| format!("{list}.{index}."));
        within(layers, name.layer) + &within(&renamed(experts), name.expert) + &renamed(own) + name.suffix
    }

    fn list_matrix(
        &mut self,
        name: Name,
        shape: [usize; 2],
        order: RowOrder,
        quantize: Option<WeightType>,
        bf16_as_f16: bool,
    ) -> Result<Matrix> {
        let [rows, columns] = shape;
        let mut data = self.take_matrix(name, shape, rows.div_ceil(STRIP))?;
        if order != RowOrder::Plain {
            data.order = order;
        }
        let stored = match quantize {
            Some(kind) if !data.kind.is_quantized() && columns.is_multiple_of(BLOCK) => kind,
            _ if bf16_as_f16 && data.kind == WeightType::Bf16 => WeightType::F16,
            _ => data.kind,
        };
        Ok(Matrix { id: self.list(Tensor::Matrix { data, stored }), kind: stored, rows, columns })
    }

    fn add_part(
        &mut self,
        name: Name,
        bytes: FileBytes,
        kind: WeightType,
        shape: Vec<usize>,
        order: RowOrder,
    ) -> Result<()> {
        self.insert(&self.spell(name), FileTensor { bytes, kind, shape, order, is_part: true })
    }

    fn insert(&mut self, name: &str, tensor: FileTensor) -> Result<()> {
        ensure!(self.unused.insert(name.to_owned(), tensor).is_none(), BadFile, "tensor {name} is there twice");
        Ok(())
    }

    fn list(&mut self, tensor: Tensor) -> TensorId {
        self.listed.push(tensor);
        TensorId(self.listed.len() as u32 - 1)
    }

    /// It will be read in so many `pieces`.
    fn take_matrix(&mut self, name: Name, [rows, columns]: [usize; 2], pieces: usize) -> Result<TensorData> {
        let tensor = self.take(name, &[rows, columns])?;
        let bytes = tensor.bytes.clone().with_pieces(pieces);
        Ok(TensorData { bytes, kind: tensor.kind, rows, columns, order: tensor.order })
    }

    fn take(&mut self, name: Name, shape: &[usize]) -> Result<&FileTensor> {
        let name = self.spell(name);
        let mut tensor = self.unused.remove(&name).ok_or_else(|| error!(BadFile, "tensor {name} is missing"))?;
        let found = &tensor.shape;
        ensure!(found == shape, BadFile, "tensor {name} has shape {found:?}, but the model's settings need {shape:?}");
        if !tensor.is_part {
            self.samples.extend(format!("{} {:?}", tensor.kind.name(), tensor.shape).as_bytes());
            self.samples.extend(tensor.bytes.sample_ends()?);
        }
        self.taken.push(tensor);
        Ok(&self.taken[self.taken.len() - 1])
    }
}

fn equal_parts(bytes: &FileBytes, count: usize) -> impl Iterator<Item = FileBytes> {
    let len = bytes.len() / count;
    (0..count).map(move |index| bytes.slice(index * len..(index + 1) * len).expect("a part is within the whole"))
}
