//! The latest phrase lists. A host sends the same list with every request, and building one reads the whole vocabulary.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::list::PhraseList;
use crate::Result;
use crate::text::Text;

const CACHED_LISTS: usize = 8;

struct Cached {
    source: Vec<String>,
    list: Arc<PhraseList>,
}

#[derive(Default)]
pub struct PhraseCache {
    /// The most recently used is last.
    cached: Mutex<Vec<Cached>>,
}

impl PhraseCache {
    fn cached(&self) -> MutexGuard<'_, Vec<Cached>> {
        self.cached.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, source: &[String]) -> Option<Arc<PhraseList>> {
        let mut cached = self.cached();
        let found = cached.extract_if(.., |cached| cached.source == source).last()?;
        let list = found.list.clone();
        cached.push(found);
        Some(list)
    }

    /// Whether a request with this list has to wait for it to be built.
    pub fn lacks(&self, source: &[String]) -> bool {
        !source.is_empty() && self.find(source).is_none()
    }

    pub fn find_or_build(&self, source: Vec<String>, text: &Text, vocabulary: usize) -> Result<Arc<PhraseList>> {
        if let Some(list) = self.find(&source) {
            return Ok(list);
        }
        let list = Arc::new(PhraseList::new(&source, text, vocabulary)?);
        let mut cached = self.cached();
        if cached.len() == CACHED_LISTS {
            cached.remove(0);
        }
        cached.push(Cached { source, list: list.clone() });
        Ok(list)
    }
}
