//! What the owners of memory work with: the back end, the threads and the budget. Every buffer is allocated and freed
//! here, so that the budget's record is always true.

use std::time::{Duration, Instant};

use super::budget::{Budget, Owner};
use crate::backend::{Address, Backend, BufferId, Bundle, Written};
use crate::kv::Tier;
use crate::pool::SharedPool;
use crate::{Error, ErrorKind, Result};

/// A buffer that counts against the budget until it is given to [`Resources::free`].
#[must_use]
pub struct Allocation {
    id: BufferId,
    pub owner: Owner,
    pub tier: Tier,
    pub bytes: usize,
}

impl Allocation {
    pub fn start(&self) -> Address {
        Address::start_of(self.id)
    }
}

/// Totals for the stats.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// Layers and experts that a pass found resident, and those that it had to fetch.
    pub hits: u64,
    pub misses: u64,
    pub promotions: u64,
    pub evictions: u64,
    pub bytes_moved: u64,
    pub stalled: Duration,
    pub allocated: u64,
    pub freed: u64,
    pub refused: u64,
    pub page_copies: u64,
}

pub struct Resources {
    pub backend: Box<dyn Backend>,
    pub pool: SharedPool,
    pub budget: Budget,
    pub traffic: Traffic,
    /// The refusal that began a backoff, until the host has been told.
    pub refusal: Option<Error>,
    /// Whether the back end may still be taking or returning pages of earlier calls.
    pub has_memory_work: bool,
}

impl Resources {
    /// For a buffer that the model cannot run without.
    pub fn allocate(&mut self, owner: Owner, tier: Tier, bytes: usize) -> Result<Allocation> {
        let mut outcome = self.ask_backend(owner, tier, bytes);
        if self.has_memory_work && outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::OutOfMemory) {
            // Buffers that are still on their way back to the system may be what it lacks.
            self.finish_memory_work(None);
            outcome = self.ask_backend(owner, tier, bytes);
        }
        let allocation = Allocation { id: outcome?, owner, tier, bytes: self.backend.allocated_size(bytes) };
        *self.budget.held[tier].of(owner) += allocation.bytes;
        self.traffic.allocated += 1;
        self.has_memory_work |= owner != Owner::Kv;
        Ok(allocation)
    }

    fn ask_backend(&mut self, owner: Owner, tier: Tier, bytes: usize) -> Result<BufferId> {
        match (tier, owner) {
            (Tier::Host, _) => self.backend.allocate_host(bytes),
            (Tier::Device, Owner::Kv) => self.backend.allocate(bytes),
            (Tier::Device, Owner::Weights | Owner::Adapters) => self.backend.allocate_weights(bytes),
        }
    }

    /// `None` if something else has taken the room. The budget then backs off, which changes the plan.
    pub fn try_allocate(&mut self, owner: Owner, tier: Tier, bytes: usize) -> Result<Option<Allocation>> {
        match self.allocate(owner, tier, bytes) {
            Ok(allocation) => Ok(Some(allocation)),
            Err(error) if error.kind == ErrorKind::OutOfMemory => {
                self.traffic.refused += 1;
                if self.budget.back_off(tier) {
                    let message = format!("{error}; keeping to the {} bytes already held", self.budget.limit(tier));
                    self.refusal = Some(Error::new(error.kind, message));
                }
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    pub fn free(&mut self, allocation: Allocation) {
        self.backend.free(allocation.id);
        *self.budget.held[allocation.tier].of(allocation.owner) -= allocation.bytes;
        self.traffic.freed += 1;
        self.has_memory_work = true;
    }

    pub fn finish_memory_work(&mut self, deadline: Option<Instant>) {
        self.has_memory_work = !self.backend.finish_memory_work(deadline);
    }

    /// Packs the next piece of a bundle into the buffer at `to`. Returns its bytes, or `None` at the end.
    pub fn write_piece(
        &mut self,
        bundle: &Bundle,
        to: Address,
        written: &mut Written,
        piece_bytes: usize,
    ) -> Result<Option<usize>> {
        let bytes = bundle.write_piece(&mut *self.backend, &mut self.pool.lock(), to, written, piece_bytes)?;
        self.traffic.bytes_moved += bytes.unwrap_or(0) as u64;
        Ok(bytes)
    }

    /// Asks the system again about each tier that has been in backoff for a while.
    pub fn ease_backoffs(&mut self) -> Result<()> {
        if self.budget.is_backoff_over(Tier::Device) {
            self.budget.ease_backoff(Tier::Device, self.backend.available_bytes()?);
        }
        if self.budget.is_backoff_over(Tier::Host) {
            self.budget.ease_backoff(Tier::Host, crate::system::available_ram_bytes());
        }
        Ok(())
    }
}
