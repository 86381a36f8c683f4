//! One GPU, as a guest uses it: a context that it shares, and everything created there, all released on drop.
//!
//! Waits are for events that put the thread to sleep. A wait for a stream would spin, unless the context's owner has
//! chosen otherwise.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::CString;
use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUcontext, CUdevice, CUevent, CUevent_flags, CUmodule, CUstream, CUstream_flags, CUstreamCaptureMode,
};
use memmap2::{MmapOptions, MmapRaw};

use super::api::{Api, NOT_READY, SUCCESS, call, created};
use super::card::Card;
use super::graph::{Function, Graph, with_extra};
use super::kernels::{FATBINS, Symbol, all_kernels, symbol_of};
use crate::backend::gpu::driver::{Current, Driver, Event, GraphId, Lane, Transfer};
use crate::backend::gpu::kernels::{Kernel, Launch};
use crate::error::error;
use crate::{ErrorKind, Result};

/// In the order of their numbers.
const CAPTURE_MODES: [CUstreamCaptureMode; 3] = [
    CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL,
    CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
    CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED,
];

enum HostBuffer {
    /// The driver owns it.
    Pinned,
    /// For when the driver would not pin any. Dropping the map frees it.
    Pageable { _map: MmapRaw },
}

pub struct Context {
    api: &'static Api,
    handle: CUcontext,
    /// The device whose primary context that is, unless it is the host's.
    retained: Option<CUdevice>,
    /// By [`FATBINS`].
    modules: Vec<CUmodule>,
    functions: HashMap<Kernel, Function>,
    allocations: BTreeSet<u64>,
    /// By their first byte.
    hosts: BTreeMap<*mut u8, HostBuffer>,
    /// By [`Lane`].
    streams: [CUstream; 2],
    events: Vec<CUevent>,
    graphs: BTreeMap<usize, Graph>,
}

// SAFETY: the driver's handles are valid on any thread on which their context is current.
unsafe impl Send for Context {}

impl Context {
    /// Works in the host's context, which must outlive it; or, if that is 0, on the GPU of this index.
    pub fn open(index: usize, host_context: usize) -> Result<(Self, Card)> {
        let api = Api::start()?;
        let mut context = Self {
            api,
            handle: std::ptr::with_exposed_provenance_mut(host_context),
            retained: None,
            modules: Vec::new(),
            functions: HashMap::new(),
            allocations: BTreeSet::new(),
            hosts: BTreeMap::new(),
            streams: [null_mut(); 2],
            events: Vec::new(),
            graphs: BTreeMap::new(),
        };
        let card = if host_context == 0 { Card::at(api, index)? } else { context.hosts_card()? };
        card.check_supported()?;
        if host_context == 0 {
            // SAFETY: the pointer is to a local.
            context.handle = created(|handle| unsafe { call!(api.cuDevicePrimaryCtxRetain(handle, card.handle)) })?;
            context.retained = Some(card.handle);
        }
        let _current = context.make_current()?;
        context.create_streams()?;
        context.load_kernels(&card)?;
        Ok((context, card))
    }

    fn hosts_card(&self) -> Result<Card> {
        let _current = self.make_current().map_err(|error| error.within("using the host's CUDA context"))?;
        let api = self.api;
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api.cuCtxGetDevice(&mut device))? };
        Card::read(api, device)
    }

    /// The least priority is also CUDA's default. It yields only to streams of this context that ask for more, and no
    /// priority ranks our work against a renderer's.
    fn create_streams(&mut self) -> Result<()> {
        let api = self.api;
        let mut least = 0;
        let mut greatest = 0;
        let non_blocking = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(api.cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            for stream in &mut self.streams {
                *stream = created(|stream| call!(api.cuStreamCreateWithPriority(stream, non_blocking, least)))?;
            }
        }
        Ok(())
    }

    fn load_kernels(&mut self, Card { name, capability: (major, minor), .. }: &Card) -> Result<()> {
        let api = self.api;
        for fatbin in FATBINS {
            // SAFETY: the image is a whole fatbin.
            let loaded = created(|module| unsafe { call!(api.cuModuleLoadData(module, fatbin.as_ptr().cast())) });
            self.modules.push(loaded.map_err(|error| {
                error.within(format_args!("loading the kernels on {name} (compute capability {major}.{minor})"))
            })?);
        }
        let mut by_name = HashMap::new();
        for kernel in all_kernels() {
            let symbol = symbol_of(kernel);
            let function = match by_name.get(&symbol.name) {
                Some(&function) => function,
                None => self.find_function(&symbol)?,
            };
            by_name.insert(symbol.name, function);
            self.functions.insert(kernel, function);
        }
        Ok(())
    }

    fn find_function(&self, Symbol { source, name, threads }: &Symbol) -> Result<Function> {
        let api = self.api;
        let module = self.modules[*source as usize];
        let symbol = CString::new(name.as_str()).map_err(|_| error!(Internal, "{name:?} is no kernel name"))?;
        // SAFETY: the module is loaded and the name ends in a zero.
        let found = created(|function| unsafe { call!(api.cuModuleGetFunction(function, module, symbol.as_ptr())) });
        let handle = found.map_err(|error| error.within(format_args!("loading the kernel {name}")))?;
        Ok(Function { handle, threads: *threads as u32 })
    }
}

/// Undoes the exchange and the push in [`Driver::make_current`].
fn restore_thread(earlier_mode: Option<u32>) {
    let Some(api) = Api::started() else { return };
    // SAFETY: the pointers are to locals.
    unsafe {
        if let Some(mut mode) = earlier_mode.map(|mode| CAPTURE_MODES[mode as usize]) {
            (api.cuThreadExchangeStreamCaptureMode)(&mut mode);
        }
        (api.cuCtxPopCurrent_v2)(&mut null_mut());
    }
}

impl Driver for Context {
    /// It also relaxes the thread's capture mode. Otherwise, while any thread of the host captures a graph in global
    /// mode, our allocations and waits would fail and spoil that capture.
    fn make_current(&self) -> Result<Current> {
        let api = self.api;
        // SAFETY: the context is retained until drop, or the host keeps it alive.
        unsafe { call!(api.cuCtxPushCurrent_v2(self.handle))? };
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a local, in which the driver stores one of the three modes.
        let status = unsafe { (api.cuThreadExchangeStreamCaptureMode)(&mut mode) };
        // If that failed, a call that needed it will say so.
        Ok(Current { restore: Some(restore_thread), earlier_state: (status == SUCCESS).then_some(mode as u32) })
    }

    #[cfg(feature = "internals")]
    fn name_of(&self, kernel: Kernel) -> String {
        symbol_of(kernel).name
    }

    fn free_bytes(&self) -> Result<usize> {
        let api = self.api;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to locals.
        unsafe { call!(api.cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }

    fn allocate(&mut self, bytes: usize) -> Result<u64> {
        let api = self.api;
        let mut address = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api.cuMemAlloc_v2(&mut address, bytes))? };
        self.allocations.insert(address);
        Ok(address)
    }

    fn free(&mut self, address: u64) -> Result<()> {
        let api = self.api;
        // SAFETY: the address was allocated here.
        if self.allocations.remove(&address) { unsafe { call!(api.cuMemFree_v2(address)) } } else { Ok(()) }
    }

    /// Pinned, or else pageable.
    fn allocate_host(&mut self, bytes: usize) -> Result<*mut u8> {
        let api = self.api;
        // SAFETY: the pointer is to a local.
        let (start, buffer) = match created(|start| unsafe { call!(api.cuMemAllocHost_v2(start, bytes)) }) {
            Ok(start) => (start.cast(), HostBuffer::Pinned),
            // Drivers refuse with several codes. One that has failed for good says so again at the next call.
            Err(_) => {
                let map = MmapOptions::new().len(bytes).map_anon();
                let map = map.map_err(|cause| error!(OutOfMemory, "cannot allocate {bytes} bytes of RAM: {cause}"))?;
                let map = MmapRaw::from(map);
                (map.as_mut_ptr(), HostBuffer::Pageable { _map: map })
            }
        };
        self.hosts.insert(start, buffer);
        Ok(start)
    }

    unsafe fn free_host(&mut self, start: *mut u8) {
        if let Some(HostBuffer::Pinned) = self.hosts.remove(&start) {
            // SAFETY: the driver allocated it, and the caller promises that it is unused.
            unsafe { (self.api.cuMemFreeHost)(start.cast()) };
        }
    }

    unsafe fn copy(&mut self, lane: Lane, transfer: Transfer, bytes: usize) -> Result<()> {
        let api = self.api;
        let stream = self.streams[lane as usize];
        // SAFETY: the caller's promise.
        unsafe {
            match transfer {
                Transfer::Upload { from, to } => call!(api.cuMemcpyHtoDAsync_v2(to, from.cast(), bytes, stream)),
                Transfer::Download { from, to } => call!(api.cuMemcpyDtoHAsync_v2(to.cast(), from, bytes, stream)),
                Transfer::Within { from, to } => call!(api.cuMemcpyDtoDAsync_v2(to, from, bytes, stream)),
            }
        }
    }

    fn launch(&mut self, launch: &Launch) -> Result<()> {
        let api = self.api;
        let stream = self.streams[Lane::Compute as usize];
        let Function { handle, threads } = self.functions[&launch.kernel];
        let [x, y, z] = launch.grid;
        // SAFETY: the driver copies the arguments before it returns, and kernels touch only device memory.
        with_extra(launch, |extra| unsafe {
            call!(api.cuLaunchKernel(handle, x, y, z, threads, 1, 1, 0, stream, null_mut(), extra))
        })
    }

    fn create_event(&mut self, is_awaited: bool) -> Result<Event> {
        let api = self.api;
        let flags = if is_awaited { CUevent_flags::CU_EVENT_BLOCKING_SYNC } else { CUevent_flags::CU_EVENT_DEFAULT };
        // SAFETY: the pointer is to a local.
        self.events.push(created(|event| unsafe { call!(api.cuEventCreate(event, flags as u32)) })?);
        Ok(Event(self.events.len() - 1))
    }

    fn record(&mut self, event: Event, lane: Lane) -> Result<()> {
        let api = self.api;
        // SAFETY: the event and the stream live until drop.
        unsafe { call!(api.cuEventRecord(self.events[event.0], self.streams[lane as usize])) }
    }

    fn hold_until(&mut self, lane: Lane, event: Event) -> Result<()> {
        let api = self.api;
        // SAFETY: the event and the stream live until drop.
        unsafe { call!(api.cuStreamWaitEvent(self.streams[lane as usize], self.events[event.0], 0)) }
    }

    fn wait_until(&mut self, event: Event, polls: usize) -> Result<()> {
        let api = self.api;
        let handle = self.events[event.0];
        // SAFETY: the event lives until drop.
        unsafe {
            match (0..polls).map(|_| (api.cuEventQuery)(handle)).find(|&status| status != NOT_READY) {
                Some(status) => api.check("cuEventQuery", status),
                None => call!(api.cuEventSynchronize(handle)),
            }
        }
    }

    fn drain(&mut self, lane: Lane) {
        // SAFETY: the stream lives until drop.
        unsafe { (self.api.cuStreamSynchronize)(self.streams[lane as usize]) };
    }

    fn seconds_between(&self, events: [Event; 2]) -> Result<f32> {
        let api = self.api;
        let mut milliseconds = 0.0;
        let [start, stop] = events.map(|event| self.events[event.0]);
        // SAFETY: the events live until drop, and the pointer is to a local.
        unsafe { call!(api.cuEventElapsedTime(&mut milliseconds, start, stop))? };
        Ok(milliseconds / 1000.0)
    }

    fn build_graph(&mut self, launches: &[Launch]) -> Result<Option<GraphId>> {
        match Graph::build(self.api, &self.functions, launches) {
            Ok(graph) => {
                let id = self.graphs.last_key_value().map_or(0, |(last, _)| last + 1);
                self.graphs.insert(id, graph);
                Ok(Some(GraphId(id)))
            }
            // Plain launches need no memory, and none of the early starts that a driver may refuse.
            Err(error) if error.kind == ErrorKind::OutOfMemory => Ok(None),
            Err(_) if launches.iter().any(|launch| launch.starts_early) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn replay(&mut self, graph: GraphId, old: &[Launch], new: &[Launch]) -> Result<bool> {
        let graph = &self.graphs[&graph.0];
        // A driver may refuse a change. If the device itself has failed, the plain launches say so.
        if graph.update(&self.functions, old, new).is_err() {
            return Ok(false);
        }
        match graph.launch(self.streams[Lane::Compute as usize]) {
            Err(error) if error.kind == ErrorKind::OutOfMemory => Ok(false),
            launched => launched.map(|()| true),
        }
    }

    fn release_graph(&mut self, graph: GraphId) {
        self.graphs.remove(&graph.0);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let api = self.api;
        // Nothing can be done about a failure here. The driver reclaims the rest with the context's last reference.
        if !self.handle.is_null()
            && let Ok(_current) = self.make_current()
        {
            // SAFETY: once the streams are done nothing is running, and each handle was created here and is used no more.
            unsafe {
                for &stream in self.streams.iter().filter(|stream| !stream.is_null()) {
                    (api.cuStreamSynchronize)(stream);
                    (api.cuStreamDestroy_v2)(stream);
                }
                self.graphs.clear();
                while let Some((&start, _)) = self.hosts.first_key_value() {
                    self.free_host(start);
                }
                for &event in &self.events {
                    (api.cuEventDestroy_v2)(event);
                }
                for &address in &self.allocations {
                    (api.cuMemFree_v2)(address);
                }
                for &module in &self.modules {
                    (api.cuModuleUnload)(module);
                }
            }
        }
        // Without a current context they cannot be destroyed.
        for graph in std::mem::take(&mut self.graphs).into_values() {
            graph.abandon();
        }
        if let Some(device) = self.retained {
            // SAFETY: this undoes the retain in `open`.
            unsafe { (api.cuDevicePrimaryCtxRelease_v2)(device) };
        }
    }
}
