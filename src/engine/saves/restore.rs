//! Opens the sessions of a save in this engine, and decides for each whether its KV can be used.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::format::{self, Contents, MAGIC, SavedKv, damaged};
use crate::Result;
use crate::engine::mailbox::{Command, Mailbox};
use crate::engine::request::check_tokens;
use crate::engine::session::History;
use crate::engine::{LogLevel, Shared};
use crate::error::ensure;
use crate::kv::Scope;
use crate::model::{CacheLayout, PAGE_TOKENS};
use crate::sched::SessionId;
use crate::weights::FileBytes;

/// What became of a restored session's KV. Whatever is missing, its next turn computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestoredKv {
    /// The save had none, or the session is not from a save.
    NotSaved,
    Restored {
        tokens: usize,
    },
    /// The save is from another model, or another file of this one.
    OtherModel,
    /// The save is from another device, release, KV type or quantizing on load.
    OtherArithmetic,
    NoRoom,
}

/// A session's saved pages, for the stepper to put into the cache.
pub struct KvImport {
    pub session: SessionId,
    pub scope: Scope,
    pub tokens: Arc<[u32]>,
    pub kv: SavedKv,
}

/// A save's sessions once they are open.
pub struct Opened {
    pub sessions: Vec<SessionId>,
    /// The next one is the last.
    pub imports: Vec<KvImport>,
    /// Where the pages lie in the save.
    pub pages: Range<usize>,
}

/// A save that this engine can open.
pub struct Checked {
    sessions: Vec<CheckedSession>,
    pages: Range<usize>,
}

struct CheckedSession {
    history: History,
    /// The pages to use, or why there are none.
    kv: std::result::Result<SavedKv, RestoredKv>,
}

pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    let file = FileBytes::open(path)?;
    // Another kind of file may be huge, and its start is enough to refuse it.
    let start = file.read_start(MAGIC.len())?;
    if start == MAGIC { file.read_all() } else { Ok(start) }
}

impl Checked {
    pub fn new(bytes: &[u8], shared: &Shared) -> Result<Self> {
        let Contents { model, model_fingerprint, vocabulary_fingerprint, histories, index, pages } =
            format::read(bytes)?;
        let is_same_model = model_fingerprint == shared.model_fingerprint();
        let has_same_ids =
            is_same_model || vocabulary_fingerprint.is_some_and(|saved| saved == shared.vocabulary_fingerprint());
        let cache = &shared.sizes.cache;
        let mut sessions = Vec::new();
        let mut has_lost_ids = false;
        for (mut history, kv) in histories.into_iter().zip(index.kv) {
            if !has_same_ids {
                ensure!(
                    !history.is_raw,
                    InvalidArgument,
                    "a session of raw text is saved as tokens, and those of the model that saved it ({model}) may not \
                     be this one's ({}); only a chat opens under any model",
                    shared.info.model.name
                );
                history.tokens = Arc::default();
                if let Some(settings) = history.settings.as_mut().filter(|settings| settings.has_token_ids()) {
                    Arc::make_mut(settings).forget_token_ids();
                    has_lost_ids = true;
                }
            }
            if is_same_model || history.is_raw {
                check_tokens(&history.tokens, shared.info.vocabulary)?;
            }
            let kv = match kv {
                None => Err(RestoredKv::NotSaved),
                Some(_) if !is_same_model => Err(RestoredKv::OtherModel),
                Some(_) if index.arithmetic != shared.identity.arithmetic => Err(RestoredKv::OtherArithmetic),
                Some(kv) if is_whole(&kv, &history, cache, pages.len() / cache.page_bytes) => Ok(kv),
                Some(_) => return Err(damaged("its pages do not match its header")),
            };
            sessions.push(CheckedSession { history, kv });
        }
        if has_lost_ids {
            let warning = format!(
                "the saved settings' logit_bias and stop_token_ids are left out, as the ids are those of {model}"
            );
            shared.options.log(LogLevel::Warning, &warning);
        }
        Ok(Self { sessions, pages })
    }

    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    /// No host knows their ids yet. The lock is taken for each, so that thousands hold up no step.
    pub fn open(self, shared: &Shared) -> Opened {
        let mut opened = Opened { sessions: Vec::new(), imports: Vec::new(), pages: self.pages };
        for CheckedSession { history, kv } in self.sessions {
            let scope = history.scope;
            let tokens = history.tokens.clone();
            let mut mailbox = shared.mailbox();
            let session = mailbox.sessions.add(history);
            opened.sessions.push(session);
            match kv {
                Ok(kv) => opened.imports.push(KvImport { session, scope, tokens, kv }),
                Err(reason) => {
                    mailbox.sessions.set_restored_kv(session, reason);
                    mailbox.commands.push_back(Command::ParkSession(session));
                }
            }
        }
        opened.imports.reverse();
        opened
    }
}

impl Opened {
    /// For a restore that has been cancelled or has failed.
    pub fn close(&self, mailbox: &mut Mailbox) {
        for &session in &self.sessions {
            if let Ok(closed) = mailbox.sessions.remove(session) {
                mailbox.preparation.discard(closed);
                mailbox.commands.push_back(Command::ParkSession(session));
            }
        }
    }
}

fn is_whole(kv: &SavedKv, history: &History, cache: &CacheLayout, page_count: usize) -> bool {
    let has_its_tokens = kv.tokens.is_multiple_of(PAGE_TOKENS) && (1..=history.tokens.len()).contains(&kv.tokens);
    if !has_its_tokens || kv.tables.len() != cache.groups.len() + usize::from(cache.state_pages > 0) {
        return false;
    }
    let (groups, state) = kv.tables.split_at(cache.groups.len());
    let covers_windows = groups.iter().zip(&cache.groups).all(|(table, kind)| {
        table.first <= kind.first_visible(kv.tokens - 1) / PAGE_TOKENS
            && table.first + table.pages.len() == kv.tokens / PAGE_TOKENS
    });
    covers_windows
        && state.iter().all(|table| table.first == 0 && table.pages.len() == cache.state_pages)
        && kv.tables.iter().flat_map(|table| &table.pages).all(|&number| number < page_count)
}
