//! Cuts a batch's attention into tasks, the same way for every back end.
//!
//! Keys are cut into *segments* at absolute multiples of [`SEGMENT_TOKENS`]. A row's result is the fold, oldest
//! first, of one (max, sum, output) per segment, so who computes a segment never changes it.
//! - A long span is cut into tiles of rows. One task walks all of a tile's segments and folds as it goes.
//! - A short span gets a task per segment, which fills the device at long contexts. Rows of different sequences
//!   that see the same pages share that task, so a common prefix is read once.
//! - On a GPU that those tasks would not fill, long spans are cut like short ones.
//!
//! Each task leaves one *partial* per row; folding a row's partials in order gives its result. A GPU runs the rows in
//! *waves*, one after another, which use the same memory for their partials.

use std::ops::Range;

use super::{Address, Batch, PassShape};
use crate::model::{CacheKind, PAGE_TOKENS};

pub const SEGMENT_TOKENS: usize = 256;
/// A wave has at most this many partials beyond one per row.
pub const SPLIT_PARTIALS: usize = 2048;
/// The same for all the waves of a plan; past that, spans are not cut by segment.
const SPLIT_PARTIALS_IN_WAVES: usize = 8 * SPLIT_PARTIALS;

#[derive(Clone, Copy, Debug)]
pub struct TileLimits {
    /// The most rows in a task.
    pub rows: usize,
    /// Spans of up to this many rows are short.
    pub short_span_rows: usize,
    /// A long span's tiles get fewer rows to stay within this many (row, key) pairs.
    pub pairs: usize,
}

/// A row within a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Member {
    pub row: u32,
    /// The row sees the keys from this position...
    pub first_key: u32,
    /// ...up to this one, its own.
    pub position: u32,
    /// The partial that it writes.
    pub partial: u32,
}

/// Runs once per key and value head. Every key in `first_key..end_key` has been stored, and is in the pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct AttentionTask {
    /// Index into [`AttentionPlan::members`].
    pub first_member: u32,
    pub members: u32,
    pub first_key: u32,
    pub end_key: u32,
    /// The index in [`Batch::pages`] of the page that holds `first_key`; the later keys' pages follow it.
    pub first_page: u32,
}

impl AttentionTask {
    pub fn member_range(&self) -> Range<usize> {
        self.first_member as usize..(self.first_member + self.members) as usize
    }
}

/// Neighbouring rows, with the tasks and the partials that are theirs alone.
#[derive(Clone, Debug, Default)]
pub struct Wave {
    pub rows: Range<usize>,
    pub tasks: Range<usize>,
    pub partials: Range<usize>,
}

/// Which spans get a task for each segment.
#[derive(Clone, Copy)]
struct Splitting {
    long_spans: bool,
    /// The most partials beyond one per row.
    partials: usize,
}

/// One row of such a span, in one segment.
#[derive(Clone, Copy)]
struct Piece {
    last_page: Address,
    task: AttentionTask,
    member: Member,
}

/// The tasks for one cache group. Rebuilding reuses its memory.
#[derive(Default)]
pub struct AttentionPlan {
    pub tasks: Vec<AttentionTask>,
    pub members: Vec<Member>,
    /// Row `r` owns the partials `row_partials[r]..row_partials[r + 1]`.
    pub row_partials: Vec<u32>,
    pub waves: Vec<Wave>,
    pieces: Vec<Piece>,
}

impl AttentionPlan {
    pub fn partials(&self) -> usize {
        self.row_partials.last().map_or(0, |&count| count as usize)
    }

    /// The most tasks, and the most members, that [`AttentionPlan::build_in_waves`] makes.
    pub fn most_members_in_waves(shape: PassShape) -> usize {
        (shape.rows + SPLIT_PARTIALS_IN_WAVES).min(shape.rows * shape.context_tokens.div_ceil(SEGMENT_TOKENS))
    }

    /// Plans one wave.
    pub fn build(&mut self, batch: &Batch, group: usize, kind: CacheKind, limits: TileLimits) {
        self.cut(batch, group, kind, limits, Splitting { long_spans: false, partials: SPLIT_PARTIALS });
    }

    /// Plans for a device that takes `tasks_to_fill` tasks at once.
    pub fn build_in_waves(
        &mut self,
        batch: &Batch,
        group: usize,
        kind: CacheKind,
        limits: TileLimits,
        tasks_to_fill: usize,
    ) {
        let splitting = Splitting { long_spans: false, partials: SPLIT_PARTIALS_IN_WAVES };
        self.cut(batch, group, kind, limits, splitting);
        if self.tasks.len() < tasks_to_fill && batch.spans.iter().any(|span| span.rows.len() > limits.short_span_rows) {
            self.cut(batch, group, kind, limits, Splitting { long_spans: true, ..splitting });
        }
    }

    fn cut(&mut self, batch: &Batch, group: usize, kind: CacheKind, limits: TileLimits, splitting: Splitting) {
        self.waves.clear();
        self.tasks.clear();
        self.members.clear();
        self.row_partials.clear();
        self.row_partials.push(0);
        for (index, span) in batch.spans.iter().enumerate() {
            let table = batch.table(index, group);
            let task = |keys: Range<usize>| AttentionTask {
                first_member: 0,
                members: 0,
                first_key: keys.start as u32,
                end_key: keys.end as u32,
                first_page: table.page_of(keys.start) as u32,
            };
            let end = span.position + span.rows.len();
            let tile_rows = (limits.pairs / (end - kind.first_visible(end - 1))).clamp(1, limits.rows);
            let segments = end.div_ceil(SEGMENT_TOKENS) - kind.first_visible(span.position) / SEGMENT_TOKENS;
            let is_short = span.rows.len() <= limits.short_span_rows;
            let splits = (is_short || (splitting.long_spans && segments > 1))
                && segments <= SPLIT_PARTIALS
                && self.partials() + span.rows.len() * segments <= span.rows.end + splitting.partials;
            for (within, row) in span.rows.clone().enumerate() {
                let position = span.position + within;
                let first_key = kind.first_visible(position);
                let own_segments = first_key / SEGMENT_TOKENS..position / SEGMENT_TOKENS + 1;
                let wave = self.open_wave();
                if splits && wave.partials.len() + own_segments.len() > wave.rows.len() + 1 + SPLIT_PARTIALS {
                    self.end_wave(batch, limits.rows);
                }
                let mut partial = self.partials() as u32;
                let mut next_member = || {
                    partial += 1;
                    let row = row as u32;
                    let first_key = first_key as u32;
                    let position = position as u32;
                    Member { row, first_key, position, partial: partial - 1 }
                };
                if !splits {
                    if within % tile_rows == 0 {
                        self.open(task(first_key..end.min(position + tile_rows)));
                    }
                    self.join(next_member());
                } else {
                    for segment in own_segments {
                        let start = segment * SEGMENT_TOKENS;
                        let keys = first_key.max(start)..(position + 1).min(start + SEGMENT_TOKENS);
                        let last_page = batch.pages[table.page_of(keys.end - 1)];
                        self.pieces.push(Piece { last_page, task: task(keys), member: next_member() });
                    }
                }
                self.row_partials.push(partial);
            }
        }
        self.end_wave(batch, limits.rows);
    }

    /// All that has been planned since the last wave ended.
    fn open_wave(&self) -> Wave {
        let last = self.waves.last().cloned().unwrap_or_default();
        Wave {
            rows: last.rows.end..self.row_partials.len() - 1,
            tasks: last.tasks.end..self.tasks.len(),
            partials: last.partials.end..self.partials(),
        }
    }

    fn end_wave(&mut self, batch: &Batch, most_rows: usize) {
        self.gather_pieces(batch, most_rows);
        self.waves.push(self.open_wave());
    }

    /// Puts pieces that read the same pages into one task.
    fn gather_pieces(&mut self, batch: &Batch, most_rows: usize) {
        let pages = |task: &AttentionTask| {
            let count = (task.end_key as usize).div_ceil(PAGE_TOKENS) - task.first_key as usize / PAGE_TOKENS;
            &batch.pages[task.first_page as usize..][..count]
        };
        let mut pieces = std::mem::take(&mut self.pieces);
        pieces.sort_unstable_by_key(|piece| (piece.last_page, piece.task.first_key, piece.member.partial));
        for run in pieces.chunk_by(|a, b| a.last_page == b.last_page && pages(&a.task) == pages(&b.task)) {
            for tile in run.chunks(run.len().div_ceil(run.len().div_ceil(most_rows))) {
                let end_key = tile.iter().fold(0, |end, piece| piece.task.end_key.max(end));
                self.open(AttentionTask { end_key, ..tile[0].task });
                for piece in tile.iter() {
                    self.join(piece.member);
                }
            }
        }
        pieces.clear();
        self.pieces = pieces;
    }

    fn open(&mut self, task: AttentionTask) {
        self.tasks.push(AttentionTask { first_member: self.members.len() as u32, ..task });
    }

    fn join(&mut self, member: Member) {
        self.members.push(member);
        self.tasks.last_mut().expect("a task is opened before its members join").members += 1;
    }
}
