//! The calls that steer memory: the budget, the layers' tiers, pins and the prefix cache.

use std::ops::Range;

use super::adapters::HeldAdapter;
use super::mailbox::Command;
use super::{Budget, Engine, Request};
use crate::Result;
use crate::error::ensure;
use crate::kv::PerTier;
use crate::sched::RequestId;
use crate::tier::Home;

impl Engine {
    /// Takes effect over the next steps; [`super::Stats::memory_pending`] tells when it has.
    pub fn set_budget(&self, budget: Budget) -> Result<()> {
        let shared = self.shared()?;
        let wanted = budget.by_tier(shared.sizes.has_host_tier);
        shared.change(|mailbox| {
            let old = mailbox.promises.asked();
            let new = PerTier { device: wanted.device.unwrap_or(old.device), host: wanted.host.unwrap_or(old.host) };
            mailbox.promises.ask(new)?;
            mailbox.meter.stats.memory_pending |= u64::from(new != old);
            mailbox.keep_grammars_within(mailbox.ram_to_spare());
            Ok(())
        })
    }

    /// Layers with a lower number stay resident longer; all start at 0.
    pub fn set_layer_priority(&self, layers: Range<usize>, priority: i32) -> Result<()> {
        self.change_layers(layers.end, Command::SetLayerPriority { layers, priority })
    }

    /// Keeps layers out of the tiers faster than `home`, whatever room there is.
    pub fn evict_layers(&self, layers: Range<usize>, home: Home) -> Result<()> {
        ensure!(
            home == Home::Device || !self.shared.options.model_read_once,
            InvalidArgument,
            "layers cannot be evicted, as model_read_once keeps every weight on the device"
        );
        self.change_layers(layers.end, Command::SetLayerCeiling { layers, ceiling: home })
    }

    fn change_layers(&self, end: usize, command: Command) -> Result<()> {
        let count = self.shared.info.layers;
        ensure!(end <= count, InvalidArgument, "there is no layer {}; the model has {count}", end - 1);
        self.command(|mailbox| {
            mailbox.commands.push_back(command);
            mailbox.meter.stats.memory_pending = 1;
            Ok(())
        })
    }

    /// How many of the request's prompt tokens would come from the cache now, and how many it has.
    pub fn cached_tokens(&self, mut request: Request) -> Result<(usize, usize)> {
        let tokens = self.encode_now(&mut request)?;
        let scope = HeldAdapter::scope(self.shared.mailbox().adapters.hold(request.adapter)?.as_ref());
        let reusable = &tokens[..if request.needs_every_row() { 0 } else { tokens.len().saturating_sub(1) }];
        self.driver.between_steps(|stepper| Ok((stepper.scheduler.kv.lookup(scope, reusable).tokens, tokens.len())))
    }

    /// Releases the prompt that a completed request pinned.
    pub fn unpin(&self, id: RequestId) -> Result<()> {
        self.command(|mailbox| {
            ensure!(mailbox.pins.remove(&id), NotFound, "request {} holds no pin", id.0);
            mailbox.commands.push_back(Command::Unpin(id));
            Ok(())
        })
    }

    /// Drops all cached KV that no request, session or pin holds, and compiled grammars once no request has one.
    pub fn clear_cache(&self) -> Result<()> {
        self.command(|mailbox| {
            mailbox.commands.push_back(Command::ClearCache);
            mailbox.keep_grammars_within(0);
            Ok(())
        })
    }
}
