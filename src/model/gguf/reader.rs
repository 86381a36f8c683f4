//! The GGUF format, versions 2 and 3, borrowed from a copy of the file's start. Nothing is allocated for an array's items.
//!
//! ```text
//! "GGUF" version:u32 tensors:u64 keys:u64  (key type:u32 value)*  (name rank:u32 size:u64* type:u32 offset:u64)*  data
//! ```

use std::collections::BTreeMap;

use crate::Result;
use crate::error::{ensure, error};
use crate::model::weights::MAX_TENSORS;
use crate::weights::FileBytes;

const MAX_HEADER_BYTES: usize = 128 << 20;
/// A header does not state its length, so the copy starts this long, and doubles until it holds the header.
const FIRST_READ_BYTES: usize = 1 << 20;
const RUNS_PAST_END: &str = "truncated or damaged: the header runs past the file's end";
const MAX_KEYS: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 1024;
const MAX_RANK: u32 = 4;
const DEFAULT_ALIGNMENT: usize = 32;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Clone, Copy)]
pub enum Value<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    String(&'a [u8]),
    Array(Array<'a>),
}

impl<'a> Value<'a> {
    pub fn integer<T: TryFrom<i128>>(self) -> Option<T> {
        if let Self::Integer(value) = self { value.try_into().ok() } else { None }
    }

    pub fn float(self) -> Option<f64> {
        if let Self::Float(value) = self { Some(value) } else { None }
    }

    pub fn flag(self) -> Option<bool> {
        if let Self::Bool(value) = self { Some(value) } else { None }
    }

    pub fn string(self) -> Option<&'a str> {
        if let Self::String(bytes) = self { str::from_utf8(bytes).ok() } else { None }
    }

    pub fn array(self) -> Option<Array<'a>> {
        if let Self::Array(array) = self { Some(array) } else { None }
    }
}

/// Items that have been checked to lie within the file.
#[derive(Clone, Copy)]
pub struct Array<'a> {
    kind: u32,
    len: usize,
    items: Cursor<'a>,
}

impl<'a> Iterator for Array<'a> {
    type Item = Value<'a>;

    fn next(&mut self) -> Option<Value<'a>> {
        self.len = self.len.checked_sub(1)?;
        self.items.value(self.kind).ok()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.len, Some(self.len))
    }
}

impl ExactSizeIterator for Array<'_> {}

pub struct TensorEntry<'a> {
    pub name: &'a str,
    /// Outermost first, the reverse of the file's order.
    pub shape: Vec<usize>,
    pub kind: u32,
    /// From the start of the file.
    pub start: usize,
}

pub struct Header<'a> {
    pub keys: BTreeMap<&'a str, Value<'a>>,
    pub tensors: Vec<TensorEntry<'a>>,
    len: usize,
}

/// The start of a file, for [`Header::parse`].
pub fn read_header(file: &FileBytes) -> Result<Vec<u8>> {
    let most = file.len().min(MAX_HEADER_BYTES);
    let mut bytes = file.read_start(FIRST_READ_BYTES)?;
    loop {
        let read = bytes.len();
        match Header::parse(&bytes).map(|header| header.len) {
            Ok(len) => {
                bytes.truncate(len);
                bytes.shrink_to_fit();
                return Ok(bytes);
            }
            Err(error) if read < most && error.message.contains(RUNS_PAST_END) => {
                file.read_more(&mut bytes, most.min(2 * read))?
            }
            Err(error) => return Err(error),
        }
    }
}

impl<'a> Header<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let Some(rest) = bytes.strip_prefix(b"GGUF") else {
            return Err(error!(BadFile, "not a GGUF file; for a safetensors model, give the path of its folder"));
        };
        let mut cursor = Cursor(rest);
        let version = cursor.u32()?;
        ensure!(!matches!(version.swap_bytes(), 2 | 3), Unsupported, "big-endian GGUF is not supported");
        ensure!(matches!(version, 2 | 3), Unsupported, "GGUF version {version} is not supported; supported: 2, 3");
        let tensors = cursor.size()?;
        let keys = cursor.size()?;
        ensure!(tensors <= MAX_TENSORS, BadFile, "it claims {tensors} tensors; the limit is {MAX_TENSORS}");
        ensure!(keys <= MAX_KEYS, BadFile, "it claims {keys} keys; the limit is {MAX_KEYS}");

        let mut header = Self { keys: BTreeMap::new(), tensors: Vec::new(), len: 0 };
        for _ in 0..keys {
            let key = cursor.name()?;
            let kind = cursor.u32()?;
            let value = cursor.value(kind).map_err(|error| error.within(key))?;
            ensure!(header.keys.insert(key, value).is_none(), BadFile, "key {key} is there twice");
        }
        for _ in 0..tensors {
            let name = cursor.name()?;
            let rank = cursor.u32()?;
            ensure!(rank <= MAX_RANK, BadFile, "tensor {name} claims {rank} dimensions");
            let mut shape = (0..rank).map(|_| cursor.size()).collect::<Result<Vec<_>>>()?;
            shape.reverse();
            header.tensors.push(TensorEntry { name, shape, kind: cursor.u32()?, start: cursor.size()? });
        }

        let alignment = header
            .optional("general.alignment", |value| value.integer::<u32>().filter(|bytes| bytes.is_power_of_two()))?;
        let alignment = alignment.map_or(DEFAULT_ALIGNMENT, |bytes| bytes as usize);
        header.len = bytes.len() - cursor.0.len();
        let data_start = header.len.next_multiple_of(alignment);
        for tensor in &mut header.tensors {
            ensure!(tensor.start.is_multiple_of(alignment), BadFile, "tensor {} is not aligned", tensor.name);
            tensor.start = tensor.start.saturating_add(data_start);
        }
        Ok(header)
    }

    /// `convert` gives `None` for a value that the key cannot have.
    pub fn optional<T>(&self, key: &str, convert: impl FnOnce(Value<'a>) -> Option<T>) -> Result<Option<T>> {
        let converted = self.keys.get(key).map(|&value| convert(value));
        converted.map(|value| value.ok_or_else(|| error!(BadFile, "key {key} has a wrong type or value"))).transpose()
    }

    pub fn required<T>(&self, key: &str, convert: impl FnOnce(Value<'a>) -> Option<T>) -> Result<T> {
        self.optional(key, convert)?.ok_or_else(|| error!(BadFile, "key {key} is missing"))
    }
}

#[derive(Clone, Copy)]
struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(|| error!(BadFile, "{RUNS_PAST_END} or {MAX_HEADER_BYTES} bytes"))
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(bytemuck::pod_read_unaligned)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.bytes()?).try_into().unwrap_or(usize::MAX))
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.size()?;
        self.take(len)
    }

    fn name(&mut self) -> Result<&'a str> {
        let name = Some(self.string()?).filter(|name| name.len() <= MAX_NAME_BYTES);
        name.and_then(|name| str::from_utf8(name).ok())
            .ok_or_else(|| error!(BadFile, "damaged: a name is not UTF-8 of at most {MAX_NAME_BYTES} bytes"))
    }

    fn value(&mut self, kind: u32) -> Result<Value<'a>> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            STRING => Value::String(self.string()?),
            ARRAY => Value::Array(self.array()?),
            10 => Value::Integer(u64::from_le_bytes(self.bytes()?).into()),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?).into()),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(error!(BadFile, "damaged: there is no value type {kind}")),
        })
    }

    fn array(&mut self) -> Result<Array<'a>> {
        let array = Array { kind: self.u32()?, len: self.size()?, items: *self };
        ensure!(array.kind != ARRAY, Unsupported, "arrays of arrays are not supported");
        if array.kind == STRING {
            for _ in 0..array.len {
                self.string()?;
            }
        } else if array.len > 0 {
            self.value(array.kind)?;
            let item_bytes = array.items.0.len() - self.0.len();
            self.take(item_bytes.saturating_mul(array.len - 1))?;
        }
        Ok(array)
    }
}
