//! Recurrent state in the cache. It sums up a whole prefix, so it serves only a sequence of exactly its length.
//!
//! After its groups' tables, a sequence has one for its state and one for the next. A pass reads the first and writes
//! the second, so a state is never changed once it exists. A node of the tree names a state's pages after its groups'.

use super::tree::NodeId;
use super::{Kv, PageMemory, Sequence, Table, Tier};
use crate::model::PAGE_TOKENS;

/// The device frames of one page of a pass's recurrent state.
#[derive(Clone, Copy)]
pub struct StateFrames {
    /// The state that the pass starts from. An empty sequence has none.
    pub before: Option<usize>,
    /// Where the pass writes the state that it ends with.
    pub after: usize,
}

impl Kv {
    pub fn state_pages(&self) -> usize {
        self.state_pages
    }

    /// One item for each page of the state. The pass must have been reserved.
    pub fn state_frames(&self, sequence: &Sequence) -> impl Iterator<Item = StateFrames> {
        let frame = |table: usize, index: usize| {
            sequence.tables[self.groups.len() + table].pages.get(index).map(|&page| self.pages.place(page).frame)
        };
        (0..self.state_pages).map(move |index| StateFrames {
            before: frame(0, index),
            after: frame(1, index).expect("the pass was reserved"),
        })
    }

    /// The longest start of `tokens` that has a whole state, and its node. The last lookup found their keys.
    pub(super) fn last_state(&self, tokens: &[u32]) -> Option<(usize, NodeId)> {
        let lanes = self.groups.len()..self.groups.len() + self.state_pages;
        tokens.chunks(PAGE_TOKENS).enumerate().rev().find_map(|(index, chunk)| {
            let is_whole =
                |&(node, _): &(NodeId, usize)| lanes.clone().all(|lane| self.tree.page(node, lane).is_some());
            let (node, len) = self.tree.starts(self.path[index], chunk).find(is_whole)?;
            Some((index * PAGE_TOKENS + len, node))
        })
    }

    /// The state that the last lookup found after `tokens`.
    pub(super) fn found_state(&self, tokens: &[u32]) -> Table {
        let pages =
            |(_, node)| (0..self.state_pages).filter_map(move |index| self.tree.page(node, self.groups.len() + index));
        Table { first: 0, pages: self.last_state(tokens).into_iter().flat_map(pages).collect() }
    }

    pub(super) fn reserve_state(&mut self, sequence: &mut Sequence, memory: &mut dyn PageMemory) -> bool {
        let Some(next) = sequence.tables.get_mut(self.groups.len() + 1) else { return true };
        while next.pages.len() < self.state_pages {
            let lane = self.groups.len() + next.pages.len();
            let Some(page) = self.pages.create(lane, sequence.serial, &mut self.tree, memory) else { return false };
            next.pages.push(page);
        }
        true
    }

    pub(super) fn commit_state(&mut self, sequence: &mut Sequence) {
        if let [state, next] = &mut sequence.tables[self.groups.len()..] {
            for page in state.pages.drain(..) {
                self.pages.release(page, sequence.serial);
            }
            std::mem::swap(state, next);
        }
    }

    /// `node` ends where the sequence does.
    pub(super) fn publish_state(&mut self, sequence: &Sequence, node: NodeId) {
        let pages = sequence.tables.get(self.groups.len()).into_iter().flat_map(|state| &state.pages);
        for (lane, &page) in (self.groups.len()..).zip(pages) {
            if self.tree.page(node, lane).is_none() {
                self.pages.publish(page, node, PAGE_TOKENS, &mut self.tree);
            }
        }
    }

    /// Makes a sequence that will never run keep, in place of a next state, the one that saving `tokens` would use.
    pub fn hold_state_for_saving(&mut self, sequence: &mut Sequence, tokens: &[u32]) {
        if self.state_pages == 0 {
            return;
        }
        let len = self.whole_pages(sequence.scope, tokens);
        let state = self.found_state(&tokens[..len]);
        if state.pages.iter().all(|&page| self.pages.place(page).tier == Tier::Device) {
            for &page in state.pages.iter() {
                self.pages.hold(page);
            }
            sequence.tables[self.groups.len() + 1] = state;
        }
    }
}
