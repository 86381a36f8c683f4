//! A batch is plain data: prefill chunks and decode tokens packed into one list of rows.

use std::ops::Range;

use super::{Adapted, Address};
use crate::model::PAGE_TOKENS;
use crate::sample::{Adjustment, Choice, MAX_TOP_TOKENS, TopToken};

/// What a row starts from. It is an enum so that a row can be an embedding too, as for an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Token(u32),
}

/// Consecutive tokens of one sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    /// Its rows in the batch. Spans follow one another without gaps.
    pub rows: Range<usize>,
    /// The position of its first token.
    pub position: usize,
    /// Added to its rows' products, before any bias.
    pub adapter: Option<Adapted>,
    /// In a reranker's pair of texts, the position where the document starts.
    pub second_segment: Option<usize>,
}

impl Span {
    /// 0 or 1.
    pub fn segment_at(&self, position: usize) -> usize {
        usize::from(self.second_segment.is_some_and(|start| position >= start))
    }
}

/// Where a row's token stands.
#[derive(Clone, Copy, Debug)]
pub struct RowPlace {
    /// An index into [`Batch::spans`].
    pub span: usize,
    /// In the span's sequence.
    pub position: usize,
}

/// Some of an encoder's rows, and the rows that they attend to: their whole span.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct QueryTile {
    first_query: u32,
    end_query: u32,
    first_key: u32,
    end_key: u32,
}

impl QueryTile {
    pub fn queries(self) -> Range<usize> {
        self.first_query as usize..self.end_query as usize
    }

    pub fn keys(self) -> Range<usize> {
        self.first_key as usize..self.end_key as usize
    }
}

/// A span's pages in one cache group: from the first key that its first row sees to its last row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PageTable {
    /// The first listed page holds positions from `first_page * PAGE_TOKENS`.
    pub first_page: usize,
    /// A range of [`Batch::pages`].
    pub pages: Range<usize>,
}

/// A page of a span's recurrent state. A pass never writes the state that it starts from, so that others may share
/// it and the pass may be abandoned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StatePage {
    /// The state before the span's first token; `None` at position 0, where it is all zeros.
    pub before: Option<Address>,
    /// Where the state after its last token goes. It holds arbitrary bytes.
    pub after: Address,
}

/// The choice is made from the logits after the adjustments and the mask.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    pub row: usize,
    pub choice: Choice,
    pub wants_logprob: bool,
    /// How many of [`Pick::top`] to fill, if it wants a log probability; at most the vocabulary.
    pub top_tokens: usize,
    /// A range of [`Batch::adjustments`], with at most one for a token.
    pub adjustments: Range<usize>,
    /// A range of [`Batch::masks`]: empty, or one whole mask that allows some token.
    pub mask: Range<usize>,
}

impl Output {
    pub fn new(row: usize, choice: Choice, wants_logprob: bool) -> Self {
        Self { row, choice, wants_logprob, top_tokens: 0, adjustments: 0..0, mask: 0..0 }
    }

    pub fn changes_logits(&self) -> bool {
        !self.adjustments.is_empty() || !self.mask.is_empty()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pick {
    /// `None` if any of the row's logits is not finite.
    pub token: Option<u32>,
    /// The model's own, before any adjustment, mask, temperature or filter; 0 unless it was wanted.
    pub logprob: f32,
    /// The likeliest tokens by that measure, in order; the lowest id wins a tie.
    pub top: [TopToken; MAX_TOP_TOKENS],
}

/// Spans may share pages, but no two store to one page. Slots past a sequence's end hold arbitrary bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Batch {
    /// One per row.
    pub inputs: Vec<Input>,
    pub spans: Vec<Span>,
    /// `[span][cache group]`.
    pub tables: Vec<PageTable>,
    pub pages: Vec<Address>,
    /// `[span][state page]`.
    pub states: Vec<StatePage>,
    /// In ascending order of row.
    pub outputs: Vec<Output>,
    pub adjustments: Vec<Adjustment>,
    /// See [`crate::sample::mask_words`]. The bits may change until [`crate::model::Op::Sample`] is ready.
    pub masks: Vec<u32>,
    /// Runs of rows whose `residual`, after the norm of [`crate::model::Op::Logits`], is summed for
    /// [`super::Backend::read_pooled_sum`]. They get no logits. No range is empty; they ascend, and follow every
    /// output's row.
    pub pooled_ranges: Vec<Range<usize>>,
    /// `[pooled range][width]`: the sums so far, to which each range adds its rows one after another.
    pub pooled_before: Vec<f32>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.inputs.clear();
        self.spans.clear();
        self.tables.clear();
        self.pages.clear();
        self.states.clear();
        self.outputs.clear();
        self.adjustments.clear();
        self.masks.clear();
        self.pooled_ranges.clear();
        self.pooled_before.clear();
    }

    pub fn most_top_tokens(&self) -> usize {
        self.outputs.iter().map(|output| output.top_tokens).max().unwrap_or(0)
    }

    pub fn has_adapters(&self) -> bool {
        self.spans.iter().any(|span| span.adapter.is_some())
    }

    /// The rows that [`crate::model::Op::KeepOutputRows`] keeps, ascending: the outputs', then the pooled ones.
    pub fn kept_rows(&self) -> impl Iterator<Item = usize> {
        self.outputs.iter().map(|output| output.row).chain(self.pooled_ranges.iter().flat_map(Range::clone))
    }

    /// Starts a span; [`Batch::push_table`] follows for each cache group.
    pub fn push_span(&mut self, position: usize, inputs: impl IntoIterator<Item = Input>) -> Range<usize> {
        let first = self.inputs.len();
        self.inputs.extend(inputs);
        self.spans.push(Span { rows: first..self.inputs.len(), adapter: None, second_segment: None, position });
        first..self.inputs.len()
    }

    pub fn push_table(&mut self, first_page: usize, pages: impl IntoIterator<Item = Address>) {
        let first = self.pages.len();
        self.pages.extend(pages);
        self.tables.push(PageTable { first_page, pages: first..self.pages.len() });
    }

    pub fn table(&self, span: usize, group: usize) -> &PageTable {
        &self.tables[span * (self.tables.len() / self.spans.len()) + group]
    }

    pub fn state(&self, span: usize, page: usize) -> StatePage {
        self.states[span * (self.states.len() / self.spans.len()) + page]
    }

    /// Cuts each span into tiles of up to `most_rows` rows.
    pub fn query_tiles(&self, most_rows: usize) -> impl Iterator<Item = QueryTile> {
        self.spans.iter().flat_map(move |Span { rows, .. }| {
            rows.clone().step_by(most_rows).map(move |first| QueryTile {
                first_query: first as u32,
                end_query: rows.end.min(first + most_rows) as u32,
                first_key: rows.start as u32,
                end_key: rows.end as u32,
            })
        })
    }

    pub fn rows(&self) -> impl Iterator<Item = RowPlace> {
        self.spans.iter().enumerate().flat_map(|(index, span)| {
            (span.position..span.position + span.rows.len()).map(move |position| RowPlace { span: index, position })
        })
    }
}

impl PageTable {
    /// The index in [`Batch::pages`] of the page that holds `position`.
    pub fn page_of(&self, position: usize) -> usize {
        self.pages.start + position / PAGE_TOKENS - self.first_page
    }
}
