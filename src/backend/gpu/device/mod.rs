//! A [`Driver`], with the bookkeeping that is the same for all: what has finished, what may be lent, and what it cost.

mod graph;
#[allow(unsafe_code)]
mod host;
mod queue;
mod timing;

use std::time::Instant;

use self::graph::Graphs;
use self::host::HostMemory;
pub use self::host::{HostAddress, HostId};
use self::queue::{Mark, Queue};
pub use self::timing::Timed;
use self::timing::Timing;
use super::driver::{Current, Driver, Lane, Properties};
use crate::Result;
use crate::clock::SharedClock;

/// Bytes of device memory.
#[derive(Clone, Copy, Default)]
pub struct Region {
    pub address: u64,
    pub bytes: usize,
}

/// Its methods need a [`Current`] to be alive.
pub struct Device {
    pub properties: Properties,
    pub driver: Box<dyn Driver>,
    /// By [`Lane`].
    queues: [Queue; 2],
    /// By [`super::driver::Event`].
    marks: Vec<Mark>,
    hosts: Vec<Option<HostMemory>>,
    graphs: Graphs,
    clock: SharedClock,
    timing: Timing,
}

impl Device {
    pub fn new(driver: Box<dyn Driver>, properties: Properties, clock: SharedClock) -> Result<Self> {
        let mut device = Self {
            properties,
            driver,
            queues: Default::default(),
            marks: Vec::new(),
            hosts: Vec::new(),
            graphs: Graphs::default(),
            clock,
            timing: Timing::default(),
        };
        let _current = device.make_current()?;
        for lane in [Lane::Compute, Lane::Copy] {
            device.queues[lane as usize].end = device.create_awaited_event()?;
        }
        device.timing.slice_start = device.create_event()?;
        Ok(device)
    }

    pub fn make_current(&self) -> Result<Current> {
        self.driver.make_current()
    }

    pub fn now(&self) -> Instant {
        self.clock.now()
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<Region> {
        let allocated = self.driver.allocate(bytes.max(1));
        let name = &self.properties.name;
        let address = allocated.map_err(|error| error.within(format_args!("allocating {bytes} bytes on {name}")))?;
        Ok(Region { address, bytes })
    }

    /// Waits first for the work that may be using the memory.
    pub fn free(&mut self, region: Region) -> Result<()> {
        if region.address == 0 {
            return Ok(());
        }
        let waited = self.wait_for_all();
        waited.and(self.driver.free(region.address))
    }
}
