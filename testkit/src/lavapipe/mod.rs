//! Vulkan's software driver, with the validation layers and a spy of our own between it and the library.
//!
//! The spy counts calls and memory, checks the [`order`] of commands, makes calls fail, and can pass the driver off as
//! another kind of device. `scripts/test` says through the environment where the loader and the driver are.
#![allow(unsafe_code)]

mod order;
mod planted;
mod spy;
mod statistics;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use ash::vk;

pub use self::spy::FALLIBLE;
pub use self::statistics::Compiled;

/// Something that the spy keeps from the driver, as a library with that bug would.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Omission {
    BarriersAfterDispatches,
    BarriersAfterCopies,
    BarriersForTheHost,
    WaitsForTheOtherLane,
}

/// A call that fails.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub function: &'static str,
    /// Which of its calls since the spy was taken, from 1.
    pub nth: u64,
    pub status: vk::Result,
}

#[derive(Clone, Default)]
pub struct Settings {
    pub device_type: Option<vk::PhysicalDeviceType>,
    pub api_version: Option<u32>,
    /// The nanoseconds in a tick of the device's clock.
    pub timestamp_period: Option<f32>,
    /// The device's memory, which it reports as its budget. Like real drivers, it still grants more.
    pub vram_bytes: Option<u64>,
    pub hidden_extensions: Vec<&'static std::ffi::CStr>,
    pub refuses_low_priority: bool,
    /// After `ERROR_DEVICE_LOST`, every submission and wait fails.
    pub fault: Option<Fault>,
    /// A faulty device: a dispatch that has several blocks in its second dimension leaves out the last.
    pub drops_last_blocks: bool,
    /// A faulty device, on which cooperative matrices take no time and compute nothing.
    pub skips_matrices: bool,
    /// A lost device on Windows: waits succeed, and every semaphore has the largest value.
    pub is_silently_lost: bool,
    pub omission: Option<Omission>,
    /// The validation layers take longer than a small test's own work.
    pub skips_validation: bool,
    /// Whether the driver is asked for each pipeline's statistics and assembly.
    pub inspects_pipelines: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// By function, since the spy was taken.
    pub calls: BTreeMap<&'static str, u64>,
    /// Those that a thread has called which the library did not start.
    pub called_by_the_host: BTreeSet<&'static str>,
    /// In buffers that have an address on the device.
    pub vram_bytes: u64,
    pub vram_peak_bytes: u64,
    /// Instances, devices and allocations. The validation layers report anything else that outlives its device.
    pub live_objects: u64,
    pub low_priority_devices: u64,
    pub most_dispatches_in_a_submission: usize,
}

impl Counters {
    pub fn calls_of(&self, function: &str) -> u64 {
        self.calls.get(function).copied().unwrap_or(0)
    }
}

/// Sole use of Vulkan within this process. Take it before opening a device. When it is dropped, it fails the test if
/// the validation layers or the spy have found anything.
pub struct Lavapipe {
    _turn: MutexGuard<'static, ()>,
}

impl Lavapipe {
    /// What the back end keeps on the device for itself, outside any budget: its arguments and its tables.
    pub const OWN_BYTES: u64 = (64 + 80) << 10;

    /// Waits for other tests to finish with it, and restores its default settings.
    pub fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        static INSTALL: Once = Once::new();
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        INSTALL.call_once(spy::install);
        *spy::state() = spy::State::default();
        Self { _turn: turn }
    }

    pub fn change(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut spy::state().settings);
    }

    /// Makes the `nth` call of a function from now fail. 1 is the next.
    pub fn fail_call(&self, function: &'static str, nth: u64, status: vk::Result) {
        let mut state = spy::state();
        state.settings.fault = Some(Fault { function, nth: state.counters.calls_of(function) + nth, status });
        state.is_lost = false;
    }

    pub fn counters(&self) -> Counters {
        spy::state().counters.clone()
    }

    pub fn reset_peak(&self) {
        let counters = &mut spy::state().counters;
        counters.vram_peak_bytes = counters.vram_bytes;
    }

    /// What has been found since the last call.
    pub fn take_findings(&self) -> Vec<String> {
        std::mem::take(&mut spy::state().findings)
    }

    /// The last pipeline that was built under [`Settings::inspects_pipelines`].
    pub fn take_compiled(&self) -> Option<Compiled> {
        spy::state().compiled.take()
    }
}

impl Drop for Lavapipe {
    fn drop(&mut self) {
        let findings = self.take_findings();
        if !findings.is_empty() {
            let report = format!("{} findings, the first of which is: {}", findings.len(), findings[0]);
            // A second panic would end the process.
            if std::thread::panicking() { println!("{report}") } else { panic!("{report}") }
        }
    }
}
