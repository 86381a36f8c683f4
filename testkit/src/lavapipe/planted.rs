//! Shaders with planted bugs, which `scripts/check-planted-shader-bugs` builds, in the place of the library's own.

use std::path::Path;

/// Enough of a module's end to tell it from all others. The library changes only a module's start.
const ENDING_BYTES: usize = 2048;

/// The module to compile in place of `given`, if `LIBENGINE_PLANTED_SHADERS` names a folder that has one.
pub fn replacement(given: &[u8]) -> Option<Vec<u32>> {
    let folder = std::env::var_os("LIBENGINE_PLANTED_SHADERS")?;
    let built = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shaders/built");
    let planted = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap()).find(|entry| {
        let clean = std::fs::read(built.join(entry.file_name())).unwrap();
        given.ends_with(&clean[clean.len().saturating_sub(ENDING_BYTES).max(clean.len() / 2)..])
    })?;
    Some(bytemuck::pod_collect_to_vec(&std::fs::read(planted.path()).unwrap()))
}
