//! Follows the host's [`Controls`], and does the little that there is to do while the engine is paused.

use super::{Phase, Stepper, Work};
use crate::Result;
use crate::backend::Limit;
use crate::engine::controls::Controls;

impl Stepper {
    pub(super) fn follow_controls(&mut self, controls: Controls) {
        self.controls = controls;
        self.runner.set_rests_between_steps(controls.rests_between_steps());
        if self.runner.sizes.added_thread_bytes(controls.threads) == self.runner.budget().set_aside().threads {
            self.runner.set_threads(controls.threads);
        } else {
            self.change_memory(|runner| runner.set_threads(controls.threads));
        }
    }

    /// A pass stays as far as it has come, unless memory has to be rearranged or saved KV put in. One that has been
    /// computed is committed.
    pub(super) fn work_while_paused(&mut self, limit: Limit) -> Result<Work> {
        match self.phase {
            Phase::Committing(cursor) => self.commit(cursor),
            Phase::Rebalancing => {
                let work = self.rebalance(limit)?;
                self.phase = Phase::Rebalancing;
                Ok(if work == Work::NextPhase { Work::Nothing } else { work })
            }
            _ if self.rebalancing.is_asked_for()
                || self.runner.has_adapter_work()
                || !self.imports.waiting.is_empty() =>
            {
                self.abandon_pass();
                Ok(Work::Piece)
            }
            _ => {
                self.inbox.is_stale = false;
                Ok(Work::Nothing)
            }
        }
    }
}
