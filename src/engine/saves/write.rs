//! Writes a save. It takes the stepper only for moments, to copy a little KV, so steps go on meanwhile.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use super::format::{self, Index, SavedKv, SavedTable};
use crate::backend::Limit;
use crate::engine::Shared;
use crate::engine::driver::Driver;
use crate::engine::session::History;
use crate::engine::stepper::Stepper;
use crate::error::error;
use crate::headroom::claim;
use crate::kv::{CachedPrefix, LocatedTable};
use crate::model::PAGE_TOKENS;
use crate::{Error, Result, interrupt};

/// The most that is copied in one turn with the stepper, and in one read.
const BUFFER_BYTES: usize = 8 << 20;
const READ_BYTES: usize = 128 << 10;
/// A turn lasts for this share of the time that it was waited for, so that long steps do not make a save crawl.
const WAIT_PER_TURN: u32 = 4;
/// A session whose pages leave the cache this often while they are copied is saved without them.
const ATTEMPTS: usize = 3;

/// What to save: the sessions as they were when it was asked for.
pub struct Snapshot {
    pub histories: Vec<History>,
    pub with_kv: bool,
}

impl Snapshot {
    pub fn to_bytes(&self, shared: &Shared, driver: &Driver) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(shared, driver, &mut |more| {
            let grows = bytes.capacity() - bytes.len() < more.len();
            let _room = grows.then(|| claim(bytes.len() + more.len(), "the saved sessions")).transpose()?;
            let reserved = bytes.try_reserve(more.len());
            reserved.map_err(|cause| error!(OutOfMemory, "there is no RAM for the saved sessions: {cause}"))?;
            bytes.extend_from_slice(more);
            Ok(())
        })?;
        bytes.shrink_to_fit();
        Ok(bytes)
    }

    /// The file is replaced whole or not at all. Drawing the temporary name leaves a destructor on the thread, which
    /// would crash a host's after `dlclose`, so this runs on a thread of ours.
    pub fn to_file(&self, shared: &Shared, driver: &Driver, path: &Path) -> Result<()> {
        let failed = |cause: io::Error| -> Error { error!(Io, "cannot write {}: {cause}", path.display()) };
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file = tempfile::Builder::new().prefix(".saving").make_in(folder, |path| File::create_new(path));
        let mut file = BufWriter::new(file.map_err(failed)?);
        self.write(shared, driver, &mut |more| file.write_all(more).map_err(failed))?;
        let file = file.into_inner().map_err(|cause| failed(cause.into_error()))?;
        file.as_file().sync_all().map_err(failed)?;
        interrupt::check()?;
        file.persist(path).map(drop).map_err(|cause| failed(cause.error))
    }

    fn write(&self, shared: &Shared, driver: &Driver, output: &mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut writer = Writer {
            shared,
            driver,
            output,
            hasher: blake3::Hasher::new(),
            page_count: 0,
            written: HashMap::new(),
            buffer: Vec::new(),
        };
        writer.put(&format::write_start(&self.histories, shared)?)?;
        let mut index = Index { arithmetic: shared.identity.arithmetic.clone(), kv: Vec::new() };
        for history in &self.histories {
            index.kv.push(if self.with_kv { writer.put_kv(history)? } else { None });
        }
        writer.put(&format::write_index(&index)?)?;
        (writer.output)(writer.hasher.finalize().as_bytes())
    }
}

/// A page by what decides its contents.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PageName {
    /// Of the scope, and the tokens up to its end.
    prefix: blake3::Hash,
    table: usize,
    index: usize,
}

struct Writer<'a> {
    shared: &'a Shared,
    driver: &'a Driver,
    output: &'a mut dyn FnMut(&[u8]) -> Result<()>,
    hasher: blake3::Hasher,
    page_count: usize,
    /// The number of each page that is in the save.
    written: HashMap<PageName, usize>,
    buffer: Vec<u8>,
}

/// The pages of one session that are not yet in the save.
struct Copying<'a> {
    history: &'a History,
    tokens: &'a [u32],
    names: Vec<PageName>,
    copied_bytes: usize,
}

impl Writer<'_> {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        interrupt::check()?;
        self.hasher.update(bytes);
        (self.output)(bytes)
    }

    /// Writes as much of the session's KV as the cache has.
    fn put_kv(&mut self, history: &History) -> Result<Option<SavedKv>> {
        for _ in 0..ATTEMPTS {
            let CachedPrefix { len, tables: found } = self.driver.between_steps(|stepper| {
                let whole = stepper.scheduler.kv.whole_pages(history.scope, &history.tokens);
                Ok(stepper.scheduler.kv.locate(history.scope, &history.tokens[..whole]))
            })?;
            if len == 0 {
                break;
            }
            let tokens = &history.tokens[..len];
            let prefixes = prefix_hashes(history, tokens);
            let groups = self.shared.sizes.cache.groups.len();
            let name = |table: usize, index: usize| {
                let prefix = prefixes[if table < groups { index } else { prefixes.len() - 1 }];
                PageName { prefix, table, index }
            };
            let names_in = |table: usize| {
                let LocatedTable { first, places } = &found[table];
                (*first..first + places.len()).map(move |index| name(table, index))
            };
            let names = (0..found.len()).flat_map(names_in).filter(|name| !self.written.contains_key(name)).collect();
            if self.put_pages(Copying { history, tokens, names, copied_bytes: 0 })? {
                let table = |table: usize| SavedTable {
                    first: found[table].first,
                    pages: names_in(table).map(|name| self.written[&name]).collect(),
                };
                return Ok(Some(SavedKv { tokens: len, tables: (0..found.len()).map(table).collect() }));
            }
        }
        Ok(None)
    }

    /// Returns whether the cache kept them for long enough.
    fn put_pages(&mut self, mut copying: Copying) -> Result<bool> {
        let page_bytes = self.shared.sizes.cache.page_bytes;
        let total_bytes = copying.names.len() * page_bytes;
        let mut buffer = std::mem::take(&mut self.buffer);
        let wanted_bytes = total_bytes.min(BUFFER_BYTES).max(page_bytes);
        if buffer.len() < wanted_bytes {
            let _room = claim(wanted_bytes, "saving KV")?;
            // Not zeros, whose pages would first be touched while a step waits.
            buffer.resize(wanted_bytes, 1);
        }
        let mut is_cached = true;
        while is_cached && copying.copied_bytes < total_bytes {
            let before = copying.copied_bytes;
            let asked = Instant::now();
            is_cached = self
                .driver
                .between_steps(|stepper| copying.copy_some(stepper, &mut buffer, asked.elapsed() / WAIT_PER_TURN))?;
            self.put(&buffer[..copying.copied_bytes - before])?;
        }
        let whole_pages = copying.copied_bytes / page_bytes;
        self.written.extend(copying.names[..whole_pages].iter().copied().zip(self.page_count..));
        self.page_count += copying.copied_bytes.div_ceil(page_bytes);
        let padding = &mut buffer[..copying.copied_bytes.next_multiple_of(page_bytes) - copying.copied_bytes];
        padding.fill(0);
        self.put(padding)?;
        self.buffer = buffer;
        Ok(is_cached)
    }
}

impl Copying<'_> {
    /// Copies to the start of `buffer` for about `time`. Returns whether the pages are still in the cache.
    fn copy_some(&mut self, stepper: &mut Stepper, mut buffer: &mut [u8], time: Duration) -> Result<bool> {
        let deadline = Instant::now() + time;
        // A page is not at its place until the copy that moves it there is done.
        while stepper.runner.copies_queued() > 0 {
            stepper.runner.copy_piece(Limit { deadline: Some(deadline), device_time: None })?;
            if Instant::now() >= deadline {
                return Ok(true);
            }
        }
        let CachedPrefix { len, tables: found } = stepper.scheduler.kv.locate(self.history.scope, self.tokens);
        let page_bytes = stepper.runner.sizes.cache.page_bytes;
        while let Some(name) = self.names.get(self.copied_bytes / page_bytes).filter(|_| !buffer.is_empty()) {
            let LocatedTable { first, places } = &found[name.table];
            let place = name.index.checked_sub(*first).and_then(|index| places.get(index));
            let Some(&place) = place.filter(|_| len == self.tokens.len()) else { return Ok(false) };

            let cache = &stepper.runner.sizes.cache;
            let used_bytes =
                if name.table < cache.groups.len() { page_bytes } else { cache.state_bytes_in(name.index) };
            // Each read from a card has a fixed cost that is larger than that of its bytes.
            let most_bytes = if stepper.runner.backend().is_gpu() { page_bytes } else { READ_BYTES };
            let offset = self.copied_bytes % page_bytes;
            let (piece, rest) = buffer.split_at_mut(buffer.len().min(most_bytes).min(page_bytes - offset));
            self.copied_bytes += piece.len();
            let (used, unused) = piece.split_at_mut(piece.len().min(used_bytes.saturating_sub(offset)));
            let address = stepper.runner.address(place).plus(offset);
            stepper.runner.backend_mut().read(address, used)?;
            unused.fill(0);
            buffer = rest;
            if Instant::now() >= deadline {
                break;
            }
        }
        Ok(true)
    }
}

/// For each page of tokens, a hash of all that its keys and values depend on.
fn prefix_hashes(history: &History, tokens: &[u32]) -> Vec<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(bytemuck::cast_slice(&history.scope.0));
    tokens.chunks_exact(PAGE_TOKENS).map(|chunk| hasher.update(bytemuck::cast_slice(chunk)).finalize()).collect()
}
