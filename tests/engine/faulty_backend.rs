//! The CPU back end with a planted fault, or with tokens that a test picks.

use std::sync::Arc;
use std::time::Instant;

use engine::backend::{
    Address, Backend, Batch, BufferId, DeviceInfo, Limit, Pass, PassShape, Pick, Progress, Transfers,
};
use engine::model::{CacheLayout, Program};
use engine::{Hooks, Options, Result};
use testkit::host::Host;

type Fault = Arc<dyn Fn(Pass) -> Result<()> + Send + Sync>;
type Picker = Arc<dyn Fn(&Batch) -> u32 + Send + Sync>;

/// `fault` is called whenever a pass advances, and may fail or panic.
pub fn host_with_fault(
    model: &str,
    change: impl FnOnce(&mut Options),
    fault: impl Fn(Pass) -> Result<()> + Send + Sync + 'static,
) -> Host {
    wrapped_host(model, change, Arc::new(fault), None)
}

/// `pick` gives the token of a batch's first output.
pub fn host_with_picks(
    model: &str,
    change: impl FnOnce(&mut Options),
    pick: impl Fn(&Batch) -> u32 + Send + Sync + 'static,
) -> Host {
    wrapped_host(model, change, Arc::new(|_| Ok(())), Some(Arc::new(pick)))
}

fn wrapped_host(model: &str, change: impl FnOnce(&mut Options), fault: Fault, picker: Option<Picker>) -> Host {
    let wrap = move |inner| {
        Box::new(Faulty { inner, fault: fault.clone(), picker: picker.clone(), picks: Vec::new() }) as Box<dyn Backend>
    };
    Host::with_hooks(model, change, Hooks { wrap_backend: Some(Arc::new(wrap)), ..Hooks::default() }).unwrap()
}

struct Faulty {
    inner: Box<dyn Backend>,
    fault: Fault,
    picker: Option<Picker>,
    picks: Vec<Pick>,
}

/// Passes methods on to the inner back end.
macro_rules! forward {
    ($(fn $name:ident(&self $(, $argument:ident: $kind:ty)*) -> $result:ty;)+) => {
        $(fn $name(&self $(, $argument: $kind)*) -> $result { self.inner.$name($($argument),*) })+
    };
    ($(fn $name:ident(&mut self $(, $argument:ident: $kind:ty)*) $(-> $result:ty)?;)+) => {
        $(fn $name(&mut self $(, $argument: $kind)*) $(-> $result)? { self.inner.$name($($argument),*) })+
    };
}

impl Backend for Faulty {
    /// The fault comes after some of the work, so that the pass has stored keys and values.
    fn advance(&mut self, pass: Pass, limit: Limit) -> Result<Progress> {
        let progress = self.inner.advance(pass, limit)?;
        (self.fault)(pass)?;
        self.picks = self.inner.picks().to_vec();
        if let Some(picker) =
            self.picker.as_ref().filter(|_| progress == Progress::Finished && !pass.batch.outputs.is_empty())
        {
            self.picks[0].token = Some(picker(pass.batch));
        }
        Ok(progress)
    }

    fn picks(&self) -> &[Pick] {
        &self.picks
    }

    forward! {
        fn info(&self) -> &DeviceInfo;
        fn scratch_bytes(&self) -> usize;
        fn scratch_needed(&self, program: &Program, cache: &CacheLayout, shape: PassShape) -> Result<usize>;
        fn allocated_size(&self, bytes: usize) -> usize;
        fn has_host_tier(&self) -> bool;
        fn transfers(&self) -> Transfers;
    }

    forward! {
        fn available_bytes(&mut self) -> Result<usize>;
        fn reserve_scratch(&mut self, program: &Program, cache: &CacheLayout, shape: PassShape) -> Result<()>;
        fn release_scratch(&mut self);
        fn allocate_host(&mut self, bytes: usize) -> Result<BufferId>;
        fn allocate(&mut self, bytes: usize) -> Result<BufferId>;
        fn free(&mut self, buffer: BufferId);
        fn finish_memory_work(&mut self, deadline: Option<Instant>) -> bool;
        fn write(&mut self, to: Address, bytes: usize, fill: &mut dyn FnMut(&mut [u8])) -> Result<()>;
        fn read(&mut self, from: Address, out: &mut [u8]) -> Result<()>;
        fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()>;
        fn begin(&mut self, pass: Pass) -> Result<()>;
        fn read_logits(&mut self, output: usize, out: &mut [f32]) -> Result<()>;
    }
}
