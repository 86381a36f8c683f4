//! Builds a sequence from saved pages, one at a time. Nothing can find them until all are there.

use super::{Kv, PageMemory, Place, Scope, Sequence, Tier};
use crate::model::PAGE_TOKENS;

#[derive(Clone, Copy)]
pub struct ImportedPage {
    /// A cache group's, or after those the recurrent state's.
    pub table: usize,
    /// From the start of the sequence or the state.
    pub index: usize,
}

impl Sequence {
    pub fn is_being_imported(&self) -> bool {
        self.is_being_imported
    }
}

impl Kv {
    /// A sequence whose tables start at the indices `firsts`, with those of their first pages that are cached already.
    pub fn begin_import(&mut self, scope: Scope, tokens: &[u32], firsts: impl Iterator<Item = usize>) -> Sequence {
        let mut sequence = Sequence { is_being_imported: true, ..self.sequence(scope, 0) };
        self.lookup(scope, tokens);
        for (group, (table, first)) in sequence.tables[..self.groups.len()].iter_mut().zip(firsts).enumerate() {
            table.first = first;
            for &node in self.path.iter().skip(1 + first) {
                let page = self.tree.page(node, group).filter(|&page| self.pages.place(page).tier == Tier::Device);
                let Some(page) = page else { break };
                self.pages.hold(page);
                table.pages.push(page);
            }
        }
        sequence
    }

    /// The first page that a sequence of `len` tokens still lacks.
    pub fn next_to_import(&self, sequence: &Sequence, len: usize) -> Option<ImportedPage> {
        let ends = self.groups.iter().map(|_| len / PAGE_TOKENS).chain([self.state_pages]);
        let mut tables = sequence.tables.iter().zip(ends).enumerate();
        tables.find_map(|(table, (own, end))| (own.end() < end).then_some(ImportedPage { table, index: own.end() }))
    }

    /// Returns whether there was room for the page that [`Kv::next_to_import`] named.
    pub fn add_imported(&mut self, sequence: &mut Sequence, page: ImportedPage, memory: &mut dyn PageMemory) -> bool {
        let lane = if page.table < self.groups.len() { page.table } else { page.table + page.index };
        let created = self.pages.create(lane, sequence.serial, &mut self.tree, memory);
        sequence.tables[page.table].pages.extend(created);
        created.is_some()
    }

    pub fn imported_place(&self, sequence: &Sequence, page: ImportedPage) -> Place {
        let table = &sequence.tables[page.table];
        self.pages.place(table.pages[page.index - table.first])
    }

    /// Every page has been written.
    pub fn finish_import(&mut self, sequence: &mut Sequence, tokens: &[u32]) {
        sequence.len = tokens.len();
        sequence.is_being_imported = false;
        self.publish(sequence, tokens, true);
    }
}
