//! The latest compiled grammars. Its lock is never held while one is compiled or freed, so a step may look into it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::Result;
use crate::constraint::{Compiler, Grammar, GrammarSource};

const CACHED_GRAMMARS: usize = 32;
/// Large grammars take many times their size, so the cache holds only a few of them.
const CACHED_SOURCE_BYTES: usize = 1 << 20;

/// A grammar's source, with the digest by which it is cached.
pub struct NamedGrammar {
    source: GrammarSource,
    digest: [u8; 32],
}

impl NamedGrammar {
    pub fn new(source: GrammarSource) -> Self {
        Self { digest: source.digest(), source }
    }

    pub fn json_schema(&self) -> Option<&str> {
        self.source.json_schema()
    }

    pub fn bytes(&self) -> usize {
        self.source.bytes()
    }
}

struct Cached {
    digest: [u8; 32],
    source_bytes: usize,
    grammar: Arc<Grammar>,
}

pub struct GrammarCache {
    compiler: Compiler,
    /// The most recently used is last.
    cached: Mutex<Vec<Cached>>,
}

impl GrammarCache {
    pub fn new(compiler: Compiler) -> Self {
        Self { compiler, cached: Mutex::default() }
    }

    fn cached(&self) -> MutexGuard<'_, Vec<Cached>> {
        self.cached.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn find(&self, name: &NamedGrammar) -> Option<Arc<Grammar>> {
        let mut cached = self.cached();
        let index = cached.iter().position(|cached| cached.digest == name.digest)?;
        cached[index..].rotate_left(1);
        cached.last().map(|found| found.grammar.clone())
    }

    pub fn find_or_compile(&self, name: &NamedGrammar) -> Result<Arc<Grammar>> {
        if let Some(grammar) = self.find(name) {
            return Ok(grammar);
        }
        let grammar = Arc::new(self.compiler.compile(&name.source)?);
        let mut evicted = Vec::new();
        let mut cached = self.cached();
        cached.push(Cached { digest: name.digest, source_bytes: name.bytes(), grammar: grammar.clone() });
        while cached.len() > CACHED_GRAMMARS
            || cached.iter().map(|cached| cached.source_bytes).sum::<usize>() > CACHED_SOURCE_BYTES
        {
            evicted.push(cached.remove(0));
        }
        drop(cached);
        drop(evicted);
        Ok(grammar)
    }

    /// Frees the grammars and the vocabulary tries, unless the tries fit in `bytes`.
    pub fn keep_within(&self, bytes: usize) {
        if self.compiler.resident_bytes() > bytes {
            let evicted = std::mem::take(&mut *self.cached());
            drop(evicted);
            self.compiler.release();
        }
    }
}
