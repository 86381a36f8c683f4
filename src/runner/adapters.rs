//! The owner of adapters' buffers. They are always resident, so their bytes are set aside from the budget.
//!
//! An adapter is freed only once nothing else refers to its [`LoadedAdapter`].

use std::sync::{Arc, OnceLock};

use super::budget::Owner;
use super::resources::{Allocation, Resources};
use crate::Result;
use crate::backend::{Adapter, PackedAdapter, Written};
use crate::error::ensure;
use crate::kv::Tier;

pub struct LoadedAdapter {
    pub fingerprint: [u8; 32],
    /// What it takes on the device.
    pub bytes: usize,
    placed: OnceLock<Arc<Adapter>>,
}

impl LoadedAdapter {
    pub fn new(fingerprint: [u8; 32], bytes: usize) -> Self {
        Self { fingerprint, bytes, placed: OnceLock::new() }
    }

    /// The runner must have settled since the adapter was added.
    pub fn placed(&self) -> Arc<Adapter> {
        self.placed.get().expect("memory is settled before a batch is built").clone()
    }
}

/// An adapter's copy in RAM, until all of it is written.
struct Arriving {
    packed: PackedAdapter,
    written: Written,
}

struct Stored {
    loaded: Arc<LoadedAdapter>,
    buffer: Option<Allocation>,
    arriving: Option<Arriving>,
}

impl Stored {
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.loaded) == 1
    }
}

#[derive(Default)]
pub struct AdapterBuffers {
    stored: Vec<Stored>,
    /// Copies in RAM that are no longer needed. Freeing one takes too long for a step.
    pub spent: Vec<PackedAdapter>,
}

impl AdapterBuffers {
    #[cfg(feature = "internals")]
    pub fn allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.stored.iter().filter_map(|stored| stored.buffer.as_ref())
    }

    pub fn add(&mut self, resources: &mut Resources, loaded: Arc<LoadedAdapter>, packed: PackedAdapter) {
        resources.budget.change_set_aside(|set_aside| set_aside.adapters += loaded.bytes);
        let arriving = Some(Arriving { packed, written: Written::default() });
        self.stored.push(Stored { loaded, buffer: None, arriving });
    }

    pub fn is_settled(&self) -> bool {
        self.stored.iter().all(|stored| stored.arriving.is_none() && !stored.is_unused())
    }

    /// Returns whether there was one to free.
    pub fn free_one_unused(&mut self, resources: &mut Resources) -> bool {
        let Some(index) = self.stored.iter().position(Stored::is_unused) else { return false };
        let Stored { loaded, buffer, arriving } = self.stored.remove(index);
        if let Some(buffer) = buffer {
            resources.free(buffer);
        }
        self.spent.extend(arriving.map(|arriving| arriving.packed));
        resources.budget.change_set_aside(|set_aside| set_aside.adapters -= loaded.bytes);
        true
    }

    /// Call once layers and KV have made room. Returns whether there was anything to write.
    pub fn write_piece(&mut self, resources: &mut Resources, piece_bytes: usize) -> Result<bool> {
        let stored = self.stored.iter_mut().find(|stored| stored.arriving.is_some());
        let Some(Stored { loaded, buffer, arriving }) = stored else { return Ok(false) };
        let Arriving { packed, written } = arriving.as_mut().expect("it was found by this");
        let Some(start) = buffer.as_ref().map(Allocation::start) else {
            let tiers = &resources.budget.tiers;
            let layers_can_leave =
                tiers.wanted_resident() > 0 && tiers.footprint.all_layer_bytes() > tiers.footprint.ring_bytes;
            *buffer = resources.try_allocate(Owner::Adapters, Tier::Device, packed.bundle.bytes())?;
            ensure!(
                buffer.is_some() || layers_can_leave,
                OutOfMemory,
                "{} has no free memory left for an adapter of {} bytes; unload it",
                resources.backend.info().name,
                loaded.bytes
            );
            return Ok(true);
        };
        if resources.write_piece(&packed.bundle, start, written, piece_bytes)?.is_none() {
            loaded.placed.get_or_init(|| Arc::new(packed.placed_at(start)));
            self.spent.extend(arriving.take().map(|arriving| arriving.packed));
        }
        Ok(true)
    }
}
