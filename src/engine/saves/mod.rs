//! Sessions in saved games: the calls that block, and those that complete later as a request does.
//!
//! A save holds the histories as they were when it was asked for. A restore checks the whole save before it opens any
//! session, and one that fails or is cancelled closes those that it has opened.

mod format;
mod format_1;
mod identity;
mod restore;
mod write;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

pub use identity::Identity;
use restore::{Checked, read_file};
pub use restore::{KvImport, Opened, RestoredKv};
use write::Snapshot;

use super::completion::Finish;
use super::driver::Driver;
use super::mailbox::{Command, Ticket};
use super::prepare::{Lane, Preparation, Urgency};
use super::{Engine, Shared};
use crate::Result;
use crate::error::{catch_panic, ensure, error, within};
use crate::sched::{RequestId, SessionId};
use crate::system::on_large_stack;

pub const MAX_SAVED_SESSIONS: usize = 1 << 20;

/// Where a save is.
#[derive(Clone, Debug)]
pub enum Saved {
    Bytes(Vec<u8>),
    File(PathBuf),
}

/// A save or a restore that waits for a preparation thread.
pub struct Transfer {
    request: RequestId,
    work: TransferWork,
}

enum TransferWork {
    /// Without a path, the completion gets the bytes.
    Save {
        snapshot: Snapshot,
        path: Option<PathBuf>,
        driver: Weak<Driver>,
    },
    Restore(Saved),
}

/// What a transfer's completion gives.
#[derive(Default)]
pub struct Transferred {
    pub saved: Vec<u8>,
    pub sessions: Vec<SessionId>,
}

/// A restore that only lacks its KV, which steps put into the cache.
pub struct Restoring {
    pub request: RequestId,
    pub opened: Opened,
    pub bytes: Vec<u8>,
}

impl Engine {
    fn snapshot(&self, ids: &[SessionId], with_kv: bool) -> Result<Snapshot> {
        let shared = self.shared()?;
        within("the number of sessions", ids.len(), 0, MAX_SAVED_SESSIONS)?;
        let histories = ids.iter().map(|&id| shared.mailbox().sessions.history(id));
        Ok(Snapshot { histories: histories.collect::<Result<_>>()?, with_kv })
    }

    /// The session's completed turns. Without `with_kv` the result is small, and the next turn recomputes them.
    pub fn save_session(&self, id: SessionId, with_kv: bool) -> Result<Vec<u8>> {
        self.snapshot(&[id], with_kv)?.to_bytes(&self.shared, &self.driver)
    }

    /// The file is replaced whole or not at all.
    pub fn save_session_to(&self, id: SessionId, with_kv: bool, path: &Path) -> Result<()> {
        let snapshot = self.snapshot(&[id], with_kv)?;
        let shared = &self.shared;
        let driver = &self.driver;
        on_large_stack(|| snapshot.to_file(shared, driver, path))
    }

    pub fn restore_session_from(&self, path: &Path) -> Result<SessionId> {
        self.restore_session(&read_file(path)?).map_err(|error| error.within(path.display()))
    }

    /// A chat opens under any model. [`Engine::session_status`] tells whether its KV could be used.
    pub fn restore_session(&self, bytes: &[u8]) -> Result<SessionId> {
        let shared = self.shared()?;
        let checked = Checked::new(bytes, shared)?;
        let count = checked.session_count();
        ensure!(count == 1, InvalidArgument, "the save holds {count} sessions; restore them together");
        let opened = checked.open(shared);
        let imported = self.driver.between_steps(|stepper| {
            for import in &opened.imports {
                stepper.import_at_once(import, &bytes[opened.pages.clone()])?;
            }
            Ok(())
        });
        imported.inspect_err(|_| shared.change(|mailbox| opened.close(mailbox)))?;
        Ok(opened.sessions[0])
    }

    /// Saves the sessions as they are now, with what they share written once. The work is done between steps, and
    /// ends with a completion. That has the bytes as `saved`, unless they went to `path`.
    pub fn submit_save(&self, ids: &[SessionId], with_kv: bool, path: Option<PathBuf>) -> Result<RequestId> {
        let snapshot = self.snapshot(ids, with_kv)?;
        self.submit_transfer(TransferWork::Save { snapshot, path, driver: Arc::downgrade(&self.driver) })
    }

    /// Opens every session of a save. Steps put their KV into the cache, and a completion then has them as `sessions`,
    /// in the order that they were saved in.
    pub fn submit_restore(&self, saved: Saved) -> Result<RequestId> {
        self.submit_transfer(TransferWork::Restore(saved))
    }

    fn submit_transfer(&self, work: TransferWork) -> Result<RequestId> {
        let shared = self.shared()?;
        let mut mailbox = shared.mailbox();
        shared.check_room_in_queue(&mailbox)?;
        let ticket = Ticket::without_tokens(shared.now_us(), &mut mailbox.promises);
        let priority = ticket.priority;
        let request = mailbox.open_ticket(ticket);
        if matches!(work, TransferWork::Save { path: Some(_), .. }) {
            mailbox.file_saves.insert(request);
        }
        let urgency = Urgency::of_request(priority, request);
        mailbox.preparation.add(Lane::Transfer, urgency, Preparation::Transfer(Box::new(Transfer { request, work })));
        shared.publish_change(mailbox);
        Ok(request)
    }
}

impl Shared {
    pub(super) fn transfer(&self, Transfer { request, work }: Transfer) {
        let outcome = catch_panic(|| match work {
            TransferWork::Save { snapshot, path, driver } => self.save(request, &snapshot, path, &driver),
            TransferWork::Restore(Saved::Bytes(bytes)) => self.restore(request, bytes),
            TransferWork::Restore(Saved::File(path)) => {
                self.restore(request, read_file(&path)?).map_err(|error| error.within(path.display()))
            }
        });
        if let Err(error) = outcome {
            self.change(|mailbox| mailbox.stop_request(request, &Finish::Failed(error), self.now_us()));
        }
    }

    fn save(
        &self,
        request: RequestId,
        snapshot: &Snapshot,
        path: Option<PathBuf>,
        driver: &Weak<Driver>,
    ) -> Result<()> {
        let driver = driver.upgrade().ok_or_else(|| error!(Cancelled, "the engine has been stopped"))?;
        let saved = match path {
            Some(path) => snapshot.to_file(self, &driver, &path).map(|()| Vec::new())?,
            None => snapshot.to_bytes(self, &driver)?,
        };
        let transferred = Transferred { saved, sessions: Vec::new() };
        self.change(|mailbox| mailbox.end_transfer(request, transferred, self.now_us()));
        Ok(())
    }

    fn restore(&self, request: RequestId, bytes: Vec<u8>) -> Result<()> {
        let opened = Checked::new(&bytes, self)?.open(self);
        let restoring = Box::new(Restoring { request, opened, bytes });
        if restoring.opened.imports.is_empty() {
            self.end_restore(restoring);
        } else {
            self.change(|mailbox| mailbox.commands.push_back(Command::Import(restoring)));
        }
        Ok(())
    }

    /// Gives the host the sessions, or closes them if it has cancelled the restore.
    pub(super) fn end_restore(&self, mut restoring: Box<Restoring>) {
        self.change(|mailbox| {
            if mailbox.ticket(restoring.request).is_some() {
                let sessions = std::mem::take(&mut restoring.opened.sessions);
                mailbox.end_transfer(restoring.request, Transferred { saved: Vec::new(), sessions }, self.now_us());
            }
            restoring.opened.close(mailbox);
            mailbox.preparation.discard(restoring);
        });
    }
}
