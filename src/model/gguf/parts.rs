//! The files of a split model: `NAME-00001-of-00003.gguf` has the keys, and each has some of the tensors.

use std::path::PathBuf;

use super::reader::{Header, Value};
use crate::Result;
use crate::error::{ensure, error};
use crate::model::Source;

/// Which part a file is, counting from 0, and of how many.
#[derive(Clone, Copy)]
pub struct Place {
    pub index: u16,
    pub count: u16,
}

pub fn place(header: &Header) -> Result<Place> {
    let count = header.optional("split.count", Value::integer)?.unwrap_or(1).max(1);
    let index = header.optional("split.no", |value| value.integer().filter(|&index: &u16| index < count))?;
    Ok(Place { index: index.unwrap_or(0), count })
}

/// The paths of all parts in order, given any one of them.
pub fn paths(source: &Source, Place { index, count }: Place) -> Result<Vec<PathBuf>> {
    let path = source.path().ok_or_else(|| {
        error!(Unsupported, "this is one of {count} parts, which load only from files of their own; merge them first")
    })?;
    let ending = |index: u16| format!("-{:05}-of-{count:05}.gguf", index + 1);
    let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(index))).ok_or_else(|| {
        error!(
            BadFile,
            "this is one of {count} parts; for the others to be found, its name must end in {}",
            ending(index)
        )
    })?;
    Ok((0..count).map(|index| path.with_file_name(stem.to_owned() + &ending(index))).collect())
}

pub fn check_place(header: &Header, index: usize, count: usize) -> Result<()> {
    let own = place(header)?;
    ensure!(
        usize::from(own.index) == index && usize::from(own.count) == count,
        BadFile,
        "its name says part {} of {count}, but it is part {} of {}",
        index + 1,
        own.index + 1,
        own.count
    );
    Ok(())
}
