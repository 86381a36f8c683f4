//! Prompts that stay on the device, whatever else needs the room.

use std::collections::HashMap;

use super::{Job, RequestId};
use crate::kv::{Kv, PageId, Scope, Sequence, common_len};

struct Pin {
    scope: Scope,
    tokens: Vec<u32>,
    sequence: Sequence,
}

#[derive(Default)]
pub struct Pins {
    pins: HashMap<RequestId, Pin>,
    /// How many pins hold each page.
    holders: HashMap<PageId, u32>,
}

impl Pins {
    /// Keeps what is cached of the job's prompt, unless the request has a pin already.
    pub fn add(&mut self, id: RequestId, job: &Job, kv: &mut Kv) {
        self.pins.entry(id).or_insert_with(|| {
            let sequence = kv.hold(job.scope, &job.tokens[..job.prompt_len]);
            sequence.pages().for_each(|page| *self.holders.entry(page).or_default() += 1);
            Pin { scope: job.scope, tokens: job.tokens[..sequence.computed()].to_vec(), sequence }
        });
    }

    pub fn remove(&mut self, id: RequestId, kv: &mut Kv) -> bool {
        let Some(mut pin) = self.pins.remove(&id) else { return false };
        for page in pin.sequence.pages() {
            let others = self.holders.remove(&page).unwrap_or(1) - 1;
            self.holders.extend((others > 0).then_some((page, others)));
        }
        kv.release(&mut pin.sequence);
        true
    }

    pub fn pages(&self) -> usize {
        self.holders.len()
    }

    /// The longest start of the job's tokens that a pin holds.
    pub fn shared_with(&self, job: &Job) -> usize {
        let in_scope = self.pins.values().filter(|pin| pin.scope == job.scope);
        in_scope.map(|pin| common_len(&pin.tokens, &job.tokens)).max().unwrap_or(0)
    }

    pub fn sequences(&self) -> impl Iterator<Item = &Sequence> {
        self.pins.values().map(|pin| &pin.sequence)
    }
}
