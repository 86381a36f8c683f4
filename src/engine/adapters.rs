//! Low-rank adapters, from their loading to the end of the last request that uses them.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Engine;
use crate::Result;
use crate::backend::{Adapted, PackedAdapter};
use crate::error::{ensure, error};
use crate::kv::Scope;
use crate::model::{FittedAdapter, ModelKind, Source};
use crate::runner::LoadedAdapter;
use crate::system::on_large_stack;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AdapterId(pub u64);

/// A request's adapter. A scale of 1 applies it as it was trained, and 0 not at all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdapterChoice {
    pub id: AdapterId,
    pub scale: f32,
}

/// An [`AdapterChoice`] by the adapter's contents, which outlast an engine.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct RememberedAdapter {
    fingerprint: [u8; 32],
    scale: f32,
}

/// An [`AdapterChoice`] that keeps its adapter loaded.
#[derive(Clone)]
pub struct HeldAdapter {
    loaded: Arc<LoadedAdapter>,
    scale: f32,
}

impl HeldAdapter {
    pub fn adapted(&self) -> Adapted {
        Adapted { adapter: self.loaded.placed(), scale: self.scale }
    }

    /// It follows from the contents, so cached and saved KV is found again when the adapter is loaded again.
    pub fn scope(adapter: Option<&Self>) -> Scope {
        adapter.map_or(Scope::PLAIN, |Self { loaded, scale }| {
            let hash = blake3::keyed_hash(&loaded.fingerprint, &scale.to_le_bytes());
            Scope(bytemuck::pod_read_unaligned(&hash.as_bytes()[..size_of::<Scope>()]))
        })
    }
}

/// The adapters that requests may name.
#[derive(Default)]
pub struct Adapters {
    last_id: u64,
    open: HashMap<AdapterId, Arc<LoadedAdapter>>,
}

impl Adapters {
    fn get(&self, id: AdapterId) -> Result<&Arc<LoadedAdapter>> {
        self.open.get(&id).ok_or_else(|| error!(NotFound, "no adapter has the id {}", id.0))
    }

    pub fn remember(&self, AdapterChoice { id, scale }: AdapterChoice) -> Result<RememberedAdapter> {
        Ok(RememberedAdapter { fingerprint: self.get(id)?.fingerprint, scale })
    }

    pub fn recall(&self, remembered: &RememberedAdapter) -> Result<AdapterChoice> {
        let found = self.open.iter().find(|(_, loaded)| loaded.fingerprint == remembered.fingerprint);
        found.map(|(&id, _)| AdapterChoice { id, scale: remembered.scale }).ok_or_else(|| {
            error!(
                NotFound,
                "the adapter in the session's settings is not loaded; load it, or configure the session anew"
            )
        })
    }

    pub fn hold(&self, choice: Option<AdapterChoice>) -> Result<Option<HeldAdapter>> {
        let Some(AdapterChoice { id, scale }) = choice else { return Ok(None) };
        Ok(Some(HeldAdapter { loaded: self.get(id)?.clone(), scale }).filter(|_| scale != 0.0))
    }
}

impl Engine {
    /// Reads a PEFT folder or a GGUF adapter while steps go on. Requests may name it at once: the next steps make
    /// room for it within the budget and move it to the device.
    pub fn load_adapter(&self, source: impl Into<Source>) -> Result<AdapterId> {
        let shared = self.shared()?;
        let is_decoder = shared.info.model.kind == ModelKind::Decoder;
        ensure!(is_decoder, Unsupported, "adapters are not supported for encoders and rerankers");
        let source = source.into();
        let FittedAdapter { factors, fingerprint } = on_large_stack(|| shared.adapter_targets.read(&source))?;
        let packed = PackedAdapter::new(factors);
        self.driver.between_steps(|stepper| {
            let bytes = stepper.runner.backend().allocated_size(packed.bundle.bytes());
            let loaded = Arc::new(LoadedAdapter::new(fingerprint, bytes));
            let mut mailbox = shared.mailbox();
            let fits = mailbox.promises.add_adapter(bytes);
            fits.map_err(|error| error.within(format_args!("there is no room for an adapter of {bytes} bytes")))?;
            mailbox.adapters.last_id += 1;
            let id = AdapterId(mailbox.adapters.last_id);
            mailbox.adapters.open.insert(id, loaded.clone());
            drop(mailbox);
            stepper.change_memory(|runner| runner.add_adapter(loaded, packed));
            Ok(id)
        })
    }

    /// Requests that were submitted with it go on; a step frees its memory once they have ended.
    pub fn unload_adapter(&self, id: AdapterId) -> Result<()> {
        self.command(|mailbox| {
            mailbox.adapters.get(id)?;
            mailbox.adapters.open.remove(&id);
            Ok(())
        })
    }
}
