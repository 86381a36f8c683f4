//! Puts saved KV into the cache, a piece at a time and only between passes.
//!
//! The pages so far are parked as the session's own. If they have to give way, its next turn recomputes them.

use std::collections::VecDeque;

use super::Stepper;
use crate::Result;
use crate::backend::Limit;
use crate::engine::saves::{KvImport, RestoredKv, Restoring};
use crate::kv::ImportedPage;

/// After this much, running requests get a pass.
const BYTES_BETWEEN_PASSES: usize = 8 << 20;

#[derive(Default)]
pub struct Imports {
    pub waiting: VecDeque<Box<Restoring>>,
    /// In the first one's next session.
    cursor: ImportCursor,
    bytes_since_pass: usize,
}

#[derive(Clone, Copy, Default)]
enum ImportCursor {
    #[default]
    Unstarted,
    BetweenPages,
    Writing {
        page: ImportedPage,
        written_bytes: usize,
    },
}

/// What one piece came to.
enum Progress {
    Partly { cursor: ImportCursor, bytes: usize },
    Ended(RestoredKv),
}

impl Stepper {
    /// Returns whether there was a piece to do before the next pass. No copy of a page may be queued.
    pub(super) fn import_piece(&mut self, limit: Limit) -> Result<bool> {
        if self.imports.bytes_since_pass >= BYTES_BETWEEN_PASSES {
            self.imports.bytes_since_pass = 0;
            return Ok(false);
        }
        let Some(mut restoring) = self.imports.waiting.pop_front() else { return Ok(false) };
        let cursor = std::mem::take(&mut self.imports.cursor);
        let is_wanted = self.shared.mailbox().ticket(restoring.request).is_some();
        let Some(import) = restoring.opened.imports.last().filter(|_| is_wanted) else {
            self.shared.end_restore(restoring);
            return Ok(true);
        };
        match self.advance_import(import, &restoring.bytes[restoring.opened.pages.clone()], cursor, limit)? {
            Progress::Partly { cursor, bytes } => {
                self.imports.cursor = cursor;
                self.imports.bytes_since_pass += bytes;
            }
            Progress::Ended(outcome) => {
                self.end_import(import, outcome);
                restoring.opened.imports.pop();
            }
        }
        self.imports.waiting.push_front(restoring);
        Ok(true)
    }

    /// For a call that blocks.
    pub fn import_at_once(&mut self, import: &KvImport, pages: &[u8]) -> Result<()> {
        let mut cursor = ImportCursor::Unstarted;
        if !self.is_cached(import) {
            // Memory does not change under a pass.
            self.finish_pass()?;
        }
        loop {
            self.runner.finish_copies()?;
            match self.advance_import(import, pages, cursor, Limit::NONE)? {
                Progress::Partly { cursor: next, .. } => cursor = next,
                Progress::Ended(outcome) => {
                    self.end_import(import, outcome);
                    return Ok(());
                }
            }
        }
    }

    fn is_cached(&mut self, import: &KvImport) -> bool {
        self.scheduler.kv.lookup(import.scope, &import.tokens[..import.kv.tokens]).tokens == import.kv.tokens
    }

    fn advance_import(
        &mut self,
        import: &KvImport,
        pages: &[u8],
        cursor: ImportCursor,
        limit: Limit,
    ) -> Result<Progress> {
        let tokens = &import.tokens[..import.kv.tokens];
        let restored = Progress::Ended(RestoredKv::Restored { tokens: tokens.len() });
        let no_room = Progress::Ended(RestoredKv::NoRoom);
        if matches!(cursor, ImportCursor::Unstarted) {
            if self.is_cached(import) {
                return Ok(restored);
            }
            let firsts = import.kv.tables.iter().map(|table| table.first);
            let sequence = self.scheduler.kv.begin_import(import.scope, tokens, firsts);
            self.scheduler.park_sequence(import.session, sequence);
            return Ok(Progress::Partly { cursor: ImportCursor::BetweenPages, bytes: 0 });
        }
        let Some((kv, sequence)) = self.scheduler.parked_import(import.session) else { return Ok(no_room) };

        let ImportCursor::Writing { page, written_bytes } = cursor else {
            let Some(page) = kv.next_to_import(sequence, tokens.len()) else {
                kv.finish_import(sequence, tokens);
                return Ok(restored);
            };
            // Its frame may be one that a queued copy has yet to empty, so the writing waits for the next piece.
            let writing = Progress::Partly { cursor: ImportCursor::Writing { page, written_bytes: 0 }, bytes: 0 };
            return Ok(if kv.add_imported(sequence, page, &mut self.runner) { writing } else { no_room });
        };
        let page_bytes = self.runner.sizes.cache.page_bytes;
        let table = &import.kv.tables[page.table];
        let saved = &pages[table.pages[page.index - table.first] * page_bytes..][..page_bytes];
        let to = self.runner.address(kv.imported_place(sequence, page)).plus(written_bytes);
        let bytes = match self.runner.write_page_piece(to, &saved[written_bytes..], limit) {
            Err(error) if !error.stops_the_engine() => return Ok(no_room),
            written => written?,
        };
        let written_bytes = written_bytes + bytes;
        let is_whole = written_bytes == page_bytes;
        let cursor = if is_whole { ImportCursor::BetweenPages } else { ImportCursor::Writing { page, written_bytes } };
        Ok(Progress::Partly { cursor, bytes })
    }

    fn end_import(&mut self, import: &KvImport, outcome: RestoredKv) {
        self.scheduler.park_session(import.session, import.scope, &import.tokens);
        let mut mailbox = self.shared.mailbox();
        if !mailbox.sessions.set_restored_kv(import.session, outcome) {
            self.scheduler.drop_session(import.session);
        }
        self.report(&mut mailbox);
    }
}
