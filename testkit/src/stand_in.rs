//! Builds, loads and controls the stand-in CUDA driver of `tests/cuda/stand_in`.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use engine::clock::{Clock, SharedClock};

/// What the stand-in pretends to be.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Settings {
    /// It may be lowered below what is in use, as when another program takes the rest.
    pub vram_bytes: u64,
    /// Pinning more than this fails.
    pub pinned_bytes: u64,
    /// 12090 is CUDA 12.9.
    pub driver_version: u64,
    pub devices: u64,
    /// 86 is 8.6. Below 80 the kernels take their Turing paths.
    pub compute_capability: u64,
    pub multiprocessors: u64,
    pub is_integrated: u64,
    /// The call that brings [`Counters::calls`] to this number is the first of `failing_calls` that fail.
    pub failing_call: u64,
    pub failing_calls: u64,
    /// The card's time for starting a kernel or a copy.
    pub launch_nanoseconds: u64,
    /// The rate of the link, in either direction.
    pub upload_nanoseconds_a_kilobyte: u64,
    /// With 1, an upload runs as early as its stream allows, instead of as late.
    pub hasty_uploads: u64,
    /// The card's time for starting a kernel of a graph.
    pub graph_node_nanoseconds: u64,
    /// What each block of a kernel is taken to read. A large value lets a tiny model take the time of a real one.
    pub block_bytes: u64,
    pub memory_nanoseconds_a_megabyte: u64,
    /// Sleeps on [`StandIn::clock`] end at a multiple of this.
    pub tick_nanoseconds: u64,
    /// A renderer has the card for the first `render_nanoseconds` of every `frame_nanoseconds`, which must be more.
    /// Kernels stand still meanwhile, and events count that time.
    pub frame_nanoseconds: u64,
    pub render_nanoseconds: u64,
    /// The `CUresult` for pinning more than `pinned_bytes`.
    pub pinning_error: u64,
    /// With 1, every call answers as a toolkit's stub does.
    pub is_stub: u64,
    /// With 1, another thread is capturing a graph in global mode.
    pub host_is_capturing: u64,
    /// The share of its time for reading weights that the staged product takes.
    pub staged_percent: u64,
    /// With 0, a graph refuses an edge that lets a kernel start early.
    pub takes_early_starts: u64,
    /// With 1, a wait for an event lasts until another thread sets this to 0.
    pub is_frozen: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Counters {
    // Totals since the process began.
    pub calls: u64,
    /// Kernels, alone or in a graph.
    pub launches: u64,
    /// Synchronizations, polls that end a wait, and copies of pageable memory.
    pub waits: u64,
    /// Of device and of pinned memory.
    pub allocations: u64,
    pub bytes_to_device: u64,
    pub bytes_to_host: u64,
    pub graphs_built: u64,
    pub graph_launches: u64,
    /// Nodes whose grid or arguments were changed.
    pub graph_updates: u64,
    /// Calls made in [`StandIn::host_context`].
    pub host_context_calls: u64,
    /// The part of `launches` that was in graphs.
    pub graph_kernels: u64,
    /// The virtual time in which any kernel or copy of ours ran.
    pub busy_nanoseconds: u64,
    /// The virtual time that threads spent polling, or in waits that spin.
    pub spun_nanoseconds: u64,
    /// Calls that were refused because of `host_is_capturing`.
    pub spoiled_captures: u64,
    /// The part of `calls` that the calling thread made.
    pub thread_calls: u64,
    // The present state.
    pub queued_launches: u64,
    pub queued_upload_bytes: u64,
    pub vram_used_bytes: u64,
    /// The most in use since the settings last changed.
    pub vram_peak_bytes: u64,
    pub pinned_used_bytes: u64,
    /// Allocations, modules, streams, events and graphs.
    pub live_objects: u64,
    pub context_references: u64,
    /// Contexts pushed on the calling thread.
    pub context_depth: u64,
    /// The total of objects that were still alive when their context was last released.
    pub leaked_objects: u64,
    /// The calling thread's `CUstreamCaptureMode`.
    pub capture_mode: u64,
    /// Threads that `is_frozen` holds.
    pub frozen_threads: u64,
}

/// The folder to put in a child process's `LD_LIBRARY_PATH`. `LIBENGINE_STAND_IN` names one that is already built.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        std::env::var_os("LIBENGINE_STAND_IN").map(PathBuf::from).unwrap_or_else(|| {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/build-stand-in");
            let built = Command::new(script).output().expect("scripts/build-stand-in starts");
            assert!(built.status.success(), "the stand-in needs g++:\n{}", String::from_utf8_lossy(&built.stderr));
            String::from_utf8_lossy(&built.stdout).trim_end().into()
        })
    });
    &FOLDER
}

struct Controls {
    get: unsafe extern "C" fn(*mut Settings, *mut Counters),
    set: unsafe extern "C" fn(*const Settings),
    host_context: extern "C" fn() -> usize,
    clock: VirtualClock,
    plant_fault: unsafe extern "C" fn(*const c_char, u32),
    take_kernels_run: extern "C" fn() -> *const c_char,
}

#[derive(Clone, Copy)]
struct VirtualClock {
    start: Instant,
    spend: extern "C" fn(u64) -> u64,
    sleep: extern "C" fn(u64) -> u64,
}

impl Clock for VirtualClock {
    fn now(&self) -> Instant {
        self.start + Duration::from_nanos((self.spend)(0))
    }

    fn begin_sleep(&self, time: Duration) -> Duration {
        (self.sleep)(time.as_nanos() as u64);
        Duration::ZERO
    }

    /// The host's own work takes no virtual time, however long it really takes.
    fn deadline_after(&self, time: Duration) -> Instant {
        Instant::now() + if time.is_zero() { time } else { Duration::from_secs(3600) }
    }
}

unsafe extern "C" {
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
}

/// Once loaded, the library answers to its soname, `libcuda.so.1`, ahead of any real driver.
static CONTROLS: LazyLock<Mutex<Controls>> = LazyLock::new(|| {
    const RTLD_NOW: c_int = 2;
    let path = CString::new(folder().join("libcuda.so.1").into_os_string().into_vec()).expect("a path has no zeros");
    // SAFETY: the strings end in zeros, and the functions have these signatures in controls.h.
    unsafe {
        unsafe fn function<F>(library: *mut c_void, name: &CStr) -> F {
            // SAFETY: the caller gives a loaded library and a function pointer type.
            let found: Option<F> = unsafe { std::mem::transmute_copy(&dlsym(library, name.as_ptr())) };
            found.expect("the stand-in exports its controls")
        }
        let library = dlopen(path.as_ptr(), RTLD_NOW);
        assert!(!library.is_null(), "cannot load {path:?}");
        Mutex::new(Controls {
            get: function(library, c"stand_in_get"),
            set: function(library, c"stand_in_set"),
            host_context: function(library, c"stand_in_host_context"),
            clock: VirtualClock {
                start: Instant::now(),
                spend: function(library, c"stand_in_spend"),
                sleep: function(library, c"stand_in_sleep"),
            },
            plant_fault: function(library, c"stand_in_plant_fault"),
            take_kernels_run: function(library, c"stand_in_take_kernels_run"),
        })
    }
});

/// Sole use of the stand-in within this process. Take it before creating a back end, and drop it afterwards.
pub struct StandIn(MutexGuard<'static, Controls>);

impl StandIn {
    /// Waits for other tests to finish with the stand-in, and restores its default settings.
    pub fn take() -> Self {
        let controls = CONTROLS.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: null asks for the defaults.
        unsafe { (controls.set)(std::ptr::null()) };
        let stand_in = Self(controls);
        stand_in.plant_fault("", 0);
        stand_in
    }

    pub fn counters(&self) -> Counters {
        self.state().1
    }

    pub fn change(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = self.state().0;
        change(&mut settings);
        // SAFETY: the struct has the layout of its namesake in controls.h.
        unsafe { (self.0.set)(&settings) };
    }

    /// Makes the `nth` driver call from now fail, once. 1 is the next.
    pub fn fail_call(&self, nth: u64) {
        let calls = self.counters().calls;
        self.change(|settings| settings.failing_call = calls + nth);
    }

    /// Makes every driver call from the `nth` on fail, as after a fault or when the card is removed.
    pub fn lose_device(&self, nth: u64) {
        self.fail_call(nth);
        self.change(|settings| settings.failing_calls = u64::MAX);
    }

    /// Flips `bits` in each 32-bit word that a kernel changes, if its name matches the shell pattern `kernels`.
    pub fn plant_fault(&self, kernels: &str, bits: u32) {
        let kernels = CString::new(kernels).expect("a pattern has no zeros");
        // SAFETY: the string ends in a zero, and is copied.
        unsafe { (self.0.plant_fault)(kernels.as_ptr(), bits) };
    }

    /// The names of the kernels that have run since the last call.
    pub fn take_kernels_run(&self) -> BTreeSet<String> {
        // SAFETY: the text ends in a zero and lasts until the next call, which only this thread can make.
        let names = unsafe { CStr::from_ptr((self.0.take_kernels_run)()) };
        names.to_string_lossy().lines().map(String::from).collect()
    }

    /// The modelled card's time. Only driver calls, sleeps on this clock and [`StandIn::pass_time`] move it.
    pub fn clock(&self) -> SharedClock {
        Arc::new(self.0.clock)
    }

    pub fn pass_time(&self, time: Duration) {
        (self.0.clock.spend)(time.as_nanos() as u64);
    }

    /// A `CUcontext` such as a host would create for itself.
    pub fn host_context(&self) -> usize {
        (self.0.host_context)()
    }

    fn state(&self) -> (Settings, Counters) {
        let (mut settings, mut counters) = Default::default();
        // SAFETY: the structs have the layouts of their namesakes in controls.h.
        unsafe { (self.0.get)(&mut settings, &mut counters) };
        (settings, counters)
    }
}
