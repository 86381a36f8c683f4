//! One budget over the owners of a model's memory. It records what each holds, and tells [`Tiers`] what is left for
//! weights and KV. It allocates nothing itself.
//!
//! When the system refuses an allocation that the budget allows, the tier *backs off*: its limit falls to what is in
//! use, and rises again as the system reports free memory. The limit is never above what the host allows.

use std::time::{Duration, Instant};

use crate::kv::{PerTier, Tier};
use crate::tier::{Footprint, Tiers};

/// How long a backoff lasts before the system is asked for its free memory again.
const BACKOFF_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Weights,
    Kv,
    Adapters,
}

/// The bytes that each owner holds in one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub weights: usize,
    pub kv: usize,
    pub adapters: usize,
}

impl Held {
    pub fn of(&mut self, owner: Owner) -> &mut usize {
        match owner {
            Owner::Weights => &mut self.weights,
            Owner::Kv => &mut self.kv,
            Owner::Adapters => &mut self.adapters,
        }
    }
}

/// Parts of the device's budget that layers and KV may not use.
#[derive(Clone, Copy, Default)]
pub struct SetAside {
    pub adapters: usize,
    pub draft_model: usize,
    /// The scratch of threads that were added after the load.
    pub threads: usize,
}

impl SetAside {
    fn total(self) -> usize {
        self.adapters + self.draft_model + self.threads
    }
}

/// A limit below the budget, set because something else has taken the rest of the memory.
#[derive(Clone, Copy)]
struct Backoff {
    bytes: usize,
    since: Instant,
}

pub struct Budget {
    pub tiers: Tiers,
    pub held: PerTier<Held>,
    allowed: PerTier<usize>,
    set_aside: SetAside,
    backoffs: PerTier<Option<Backoff>>,
}

impl Budget {
    pub fn new(footprint: Footprint, allowed: PerTier<usize>) -> Self {
        Self {
            tiers: Tiers::new(footprint, allowed),
            held: PerTier::default(),
            allowed,
            set_aside: SetAside::default(),
            backoffs: PerTier::default(),
        }
    }

    pub fn allowed(&self) -> PerTier<usize> {
        self.allowed
    }

    pub fn allow(&mut self, allowed: PerTier<usize>) {
        self.allowed = allowed;
        self.backoffs = PerTier::default();
        self.replan();
    }

    pub fn set_aside(&self) -> SetAside {
        self.set_aside
    }

    pub fn change_set_aside(&mut self, change: impl FnOnce(&mut SetAside)) {
        change(&mut self.set_aside);
        self.replan();
    }

    /// What is allowed, or less during a backoff.
    pub fn limit(&self, tier: Tier) -> usize {
        self.backoffs[tier].map_or(usize::MAX, |backoff| backoff.bytes).min(self.allowed[tier])
    }

    /// What counts against [`Budget::limit`].
    pub fn used(&self, tier: Tier) -> usize {
        let fixed = match tier {
            Tier::Device => self.tiers.footprint.scratch_bytes + self.set_aside.total(),
            Tier::Host => 0,
        };
        fixed + self.held[tier].weights + self.held[tier].kv
    }

    pub fn has_room_for(&self, tier: Tier, bytes: usize) -> bool {
        self.used(tier) + bytes <= self.limit(tier)
    }

    /// Whether the plan leaves less on the device or in RAM than is there now.
    pub fn must_give_back(&self) -> bool {
        let demotes = self.tiers.next_move().is_some_and(|next| next.to > self.tiers.home(next.layer));
        demotes || Tier::ALL.iter().any(|&tier| !self.has_room_for(tier, 0))
    }

    /// After a refused allocation, what is in use becomes the limit for a while. Returns whether that is news.
    pub fn back_off(&mut self, tier: Tier) -> bool {
        // Strictly less each time, so that retries end.
        let bytes = self.used(tier).min(self.limit(tier).saturating_sub(1));
        let earlier = self.backoffs[tier].replace(Backoff { bytes, since: Instant::now() });
        self.replan();
        earlier.is_none()
    }

    pub fn is_backoff_over(&self, tier: Tier) -> bool {
        self.backoffs[tier].is_some_and(|backoff| backoff.since.elapsed() >= BACKOFF_TIME)
    }

    /// Lifts a backoff by most of what has become free since.
    pub fn ease_backoff(&mut self, tier: Tier, free_bytes: usize) {
        let bytes = (self.used(tier) + free_bytes - free_bytes / 5).max(self.limit(tier));
        self.backoffs[tier] = (bytes < self.allowed[tier]).then(|| Backoff { bytes, since: Instant::now() });
        self.replan();
    }

    fn replan(&mut self) {
        let device = self.limit(Tier::Device).saturating_sub(self.set_aside.total());
        self.tiers.set_budget(PerTier { device, host: self.limit(Tier::Host) });
    }
}
