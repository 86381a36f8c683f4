//! One GPU, as a guest uses it: its primary context, one stream, and everything created there, all released on drop.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_int, c_void};
use std::marker::PhantomData;
use std::ptr::null_mut;

use bytemuck::Pod;
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUevent, CUfunction, CUmodule, CUstream, CUstream_flags,
};

use super::driver::{Driver, NOT_READY, call};
use crate::Result;
use crate::error::{ensure, error};

const OLDEST_CAPABILITY: (c_int, c_int) = (7, 5);

pub struct Properties {
    pub name: String,
    pub capability: (c_int, c_int),
    pub multiprocessors: usize,
}

/// Bytes of device memory.
#[derive(Clone, Copy, Default)]
pub struct Region {
    pub address: u64,
    pub bytes: usize,
}

/// A kernel whose one parameter has the layout of `Args`.
pub struct Kernel<Args> {
    function: CUfunction,
    threads: u32,
    args: PhantomData<Args>,
}

// SAFETY: a function handle is valid on any thread.
unsafe impl<Args> Send for Kernel<Args> {}

/// Page-locked host memory, which a copy can use while the host goes on.
struct Pinned {
    start: *mut c_void,
    capacity: usize,
    /// The last item of the stream that uses it.
    last_use: u64,
}

/// Keeps the device's context current on this thread, and then restores the one before.
pub struct Current(&'static Driver);

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: this undoes the push that made the value.
        unsafe { (self.0.cuCtxPopCurrent_v2)(&mut null_mut()) };
    }
}

/// Its methods need a [`Current`] to be alive; without one the driver returns an error.
pub struct Device {
    pub properties: Properties,
    driver: &'static Driver,
    handle: CUdevice,
    context: CUcontext,
    module: CUmodule,
    stream: CUstream,
    /// Recorded before and after the work that is being timed.
    events: [CUevent; 2],
    allocations: BTreeSet<u64>,
    outbox: Pinned,
    inbox: Pinned,
    /// Counts of the stream's items: all, those before the second event, and those known to have finished.
    enqueued: u64,
    timed: u64,
    finished: u64,
}

// SAFETY: the driver's handles are valid on any thread on which their context is current.
unsafe impl Send for Device {}

impl Device {
    /// Opens the first GPU, and loads `image`, a fatbin, on it.
    pub fn open(image: &'static [u8]) -> Result<Self> {
        let driver = Driver::start()?;
        let (mut handle, mut context) = (0, null_mut());
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver.cuDeviceGet(&mut handle, 0))? };
        let properties = Properties::read(driver, handle)?;
        let Properties { name, capability: capability @ (major, minor), .. } = &properties;
        ensure!(
            *capability >= OLDEST_CAPABILITY,
            Device,
            "{name} has compute capability {major}.{minor} and 7.5 (GeForce 16 and 20 series) is needed; use the CPU"
        );
        let loading = format!("loading the kernels on {name} (compute capability {major}.{minor})");
        // SAFETY: the pointer is to a local.
        unsafe { call!(driver.cuDevicePrimaryCtxRetain(&mut context, handle))? };
        let mut device = Self {
            properties,
            driver,
            handle,
            context,
            module: null_mut(),
            stream: null_mut(),
            events: [null_mut(); 2],
            allocations: BTreeSet::new(),
            outbox: Pinned::EMPTY,
            inbox: Pinned::EMPTY,
            enqueued: 0,
            timed: 0,
            finished: 0,
        };
        let _current = device.make_current()?;
        let (mut least, mut greatest) = (0, 0);
        let non_blocking = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the image is a whole fatbin, and the other pointers are to locals.
        unsafe {
            let loaded = created(|module| call!(driver.cuModuleLoadData(module, image.as_ptr().cast())));
            device.module = loaded.map_err(|error| error.within(loading))?;
            call!(driver.cuCtxGetStreamPriorityRange(&mut least, &mut greatest))?;
            device.stream = created(|stream| call!(driver.cuStreamCreateWithPriority(stream, non_blocking, least)))?;
            for event in &mut device.events {
                *event = created(|event| call!(driver.cuEventCreate(event, 0)))?;
            }
        }
        Ok(device)
    }

    pub fn make_current(&self) -> Result<Current> {
        let driver = self.driver;
        // SAFETY: the context is retained until drop.
        unsafe { call!(driver.cuCtxPushCurrent_v2(self.context))? };
        Ok(Current(driver))
    }

    pub fn kernel<Args>(&self, name: &str, threads: u32) -> Result<Kernel<Args>> {
        let driver = self.driver;
        let symbol = CString::new(name).map_err(|_| error!(Internal, "{name:?} is no kernel name"))?;
        // SAFETY: the module is loaded and the name ends in a zero.
        let found =
            created(|function| unsafe { call!(driver.cuModuleGetFunction(function, self.module, symbol.as_ptr())) });
        let function = found.map_err(|error| error.within(format_args!("loading the kernel {name}")))?;
        Ok(Kernel { function, threads, args: PhantomData })
    }

    pub fn free_bytes(&self) -> Result<usize> {
        let (driver, mut free, mut total) = (self.driver, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(driver.cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<Region> {
        let (driver, mut address) = (self.driver, 0);
        // SAFETY: the pointer is to a local.
        let allocated = unsafe { call!(driver.cuMemAlloc_v2(&mut address, bytes.max(1))) };
        allocated
            .map_err(|error| error.within(format_args!("allocating {bytes} bytes on {}", self.properties.name)))?;
        self.allocations.insert(address);
        Ok(Region { address, bytes })
    }

    /// Waits first for the work that may be using the memory.
    pub fn free(&mut self, region: Region) -> Result<()> {
        if !self.allocations.remove(&region.address) {
            return Ok(());
        }
        let (driver, waited) = (self.driver, self.wait());
        // SAFETY: the address was allocated here, and nothing is running.
        waited.and(unsafe { call!(driver.cuMemFree_v2(region.address)) })
    }

    /// Copies and waits.
    pub fn write(&mut self, to: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the wait ends the copy while `bytes` is still borrowed.
        unsafe { self.enqueue_upload(to, bytes.as_ptr().cast(), bytes.len())? };
        self.wait()
    }

    /// Copies and waits.
    pub fn read(&mut self, from: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the wait ends the copy while `out` is still borrowed.
        unsafe { self.enqueue_download(out.as_mut_ptr().cast(), from, out.len())? };
        self.wait()
    }

    pub fn enqueue_copy(&mut self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: only device memory is involved.
        self.enqueue(bytes, |driver, stream| unsafe { call!(driver.cuMemcpyDtoDAsync_v2(to, from, bytes, stream)) })
    }

    /// Copies through pinned memory. It waits only if the last such copy may still be running.
    pub fn send(&mut self, to: u64, bytes: &[u8]) -> Result<()> {
        self.wait_for(self.outbox.last_use)?;
        self.outbox.reserve(self.driver, bytes.len())?;
        self.outbox.last_use = self.enqueued + 1;
        // SAFETY: the outbox has room, and is left alone until `last_use` has finished.
        unsafe {
            self.outbox.start.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len());
            self.enqueue_upload(to, self.outbox.start, bytes.len())
        }
    }

    /// Starts the copy that [`Device::received`] gives.
    pub fn receive(&mut self, from: u64, bytes: usize) -> Result<()> {
        if bytes > self.inbox.capacity {
            self.wait_for(self.inbox.last_use)?;
            self.inbox.reserve(self.driver, bytes)?;
        }
        self.inbox.last_use = self.enqueued + 1;
        // SAFETY: the inbox has room, and is left alone until `last_use` has finished.
        unsafe { self.enqueue_download(self.inbox.start, from, bytes) }
    }

    pub fn received(&mut self) -> Result<&[u8]> {
        self.wait_for(self.inbox.last_use)?;
        self.inbox.reserve(self.driver, 0)?;
        // SAFETY: the inbox is allocated and initialized, and no copy is writing it.
        Ok(unsafe { std::slice::from_raw_parts(self.inbox.start.cast(), self.inbox.capacity) })
    }

    pub fn launch<Args: Pod>(&mut self, kernel: &Kernel<Args>, grid: [usize; 3], mut args: Args) -> Result<()> {
        // CU_LAUNCH_PARAM_BUFFER_POINTER, _BUFFER_SIZE and _END. Unlike a list of pointers, this form states its size.
        let [pointer_key, size_key, end_key] = [1, 2, 0].map(std::ptr::without_provenance_mut::<c_void>);
        let mut size = size_of::<Args>();
        let mut extra = [pointer_key, (&raw mut args).cast(), size_key, (&raw mut size).cast(), end_key];
        let [x, y, z] = grid.map(|blocks| u32::try_from(blocks).unwrap_or(u32::MAX));
        let Kernel { function, threads, .. } = *kernel;
        // SAFETY: the driver copies the arguments before it returns, and kernels touch only device memory.
        self.enqueue(grid.iter().product(), |driver, stream| unsafe {
            call!(driver.cuLaunchKernel(function, x, y, z, threads, 1, 1, 0, stream, null_mut(), extra.as_mut_ptr()))
        })
    }

    pub fn start_timing(&mut self) -> Result<()> {
        self.record(self.events[0])
    }

    pub fn stop_timing(&mut self) -> Result<()> {
        self.record(self.events[1])?;
        self.timed = self.enqueued;
        Ok(())
    }

    pub fn timed_work_has_ended(&mut self) -> Result<bool> {
        // SAFETY: the event lives until drop.
        let status = unsafe { (self.driver.cuEventQuery)(self.events[1]) };
        if status == NOT_READY {
            return Ok(false);
        }
        self.driver.check("cuEventQuery", status)?;
        self.finished = self.finished.max(self.timed);
        Ok(true)
    }

    /// The timed work must have ended.
    pub fn timed_seconds(&self) -> Result<f32> {
        let (driver, [start, stop], mut milliseconds) = (self.driver, self.events, 0.0);
        // SAFETY: the events live until drop, and the pointer is to a local.
        unsafe { call!(driver.cuEventElapsedTime(&mut milliseconds, start, stop))? };
        Ok(milliseconds / 1000.0)
    }

    /// Waits for all the stream's work.
    pub fn wait(&mut self) -> Result<()> {
        self.wait_for(self.enqueued)
    }

    fn wait_for(&mut self, item: u64) -> Result<()> {
        if self.finished < item {
            let driver = self.driver;
            // SAFETY: the stream lives until drop.
            unsafe { call!(driver.cuStreamSynchronize(self.stream))? };
            self.finished = self.enqueued;
        }
        Ok(())
    }

    /// Skips work of size 0, which the driver refuses.
    fn enqueue(&mut self, size: usize, work: impl FnOnce(&Driver, CUstream) -> Result<()>) -> Result<()> {
        self.enqueued += 1;
        if size == 0 { Ok(()) } else { work(self.driver, self.stream) }
    }

    fn record(&mut self, event: CUevent) -> Result<()> {
        // SAFETY: the event and the stream live until drop.
        self.enqueue(1, |driver, stream| unsafe { call!(driver.cuEventRecord(event, stream)) })
    }

    /// # Safety
    /// The bytes must stay readable until the copy has finished.
    unsafe fn enqueue_upload(&mut self, to: u64, from: *const c_void, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.enqueue(bytes, |driver, stream| unsafe { call!(driver.cuMemcpyHtoDAsync_v2(to, from, bytes, stream)) })
    }

    /// # Safety
    /// Nothing else may use the bytes until the copy has finished.
    unsafe fn enqueue_download(&mut self, to: *mut c_void, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.enqueue(bytes, |driver, stream| unsafe { call!(driver.cuMemcpyDtoHAsync_v2(to, from, bytes, stream)) })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        let driver = self.driver;
        // Nothing can be done about a failure here. The driver reclaims the rest with the context's last reference.
        if let Ok(_current) = self.make_current() {
            let _ = self.wait();
            self.outbox.release(driver);
            self.inbox.release(driver);
            // SAFETY: nothing is running, and each handle that is not null was created here and is used no more.
            unsafe {
                for &address in &self.allocations {
                    (driver.cuMemFree_v2)(address);
                }
                for event in self.events.into_iter().filter(|event| !event.is_null()) {
                    (driver.cuEventDestroy_v2)(event);
                }
                if !self.stream.is_null() {
                    (driver.cuStreamDestroy_v2)(self.stream);
                }
                if !self.module.is_null() {
                    (driver.cuModuleUnload)(self.module);
                }
            }
        }
        // SAFETY: this undoes the retain in `open`.
        unsafe { (driver.cuDevicePrimaryCtxRelease_v2)(self.handle) };
    }
}

/// The handle that `create` stores, which means nothing if it fails.
fn created<T>(create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<*mut T> {
    let mut handle = null_mut();
    create(&mut handle)?;
    Ok(handle)
}

impl Properties {
    fn read(driver: &Driver, device: CUdevice) -> Result<Self> {
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(driver.cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value)
        };
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { call!(driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))? };
        Ok(Self {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: (
                attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
        })
    }
}

impl Pinned {
    const EMPTY: Self = Self { start: null_mut(), capacity: 0, last_use: 0 };
    const SMALLEST: usize = 64 << 10;

    /// No copy may be using the memory.
    fn reserve(&mut self, driver: &Driver, bytes: usize) -> Result<()> {
        if self.start.is_null() || bytes > self.capacity {
            self.release(driver);
            let capacity = bytes.max(Self::SMALLEST).next_power_of_two();
            // SAFETY: on success the driver gives `capacity` writable bytes.
            unsafe {
                self.start = created(|start| call!(driver.cuMemAllocHost_v2(start, capacity)))?;
                self.start.write_bytes(0, capacity);
            }
            self.capacity = capacity;
        }
        Ok(())
    }

    fn release(&mut self, driver: &Driver) {
        if !self.start.is_null() {
            // SAFETY: the driver allocated it, and it is forgotten below.
            unsafe { (driver.cuMemFreeHost)(self.start) };
        }
        *self = Self::EMPTY;
    }
}
