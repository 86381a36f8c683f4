//! The driver's entry points, found once.
//!
//! cudarc gives the types, but it prefers a toolkit's stub to the driver, its wrappers panic on a missing symbol, and
//! they read result codes into an enum that lacks those of newer drivers. So the calls go through this table, whose
//! signatures the compiler checks against cudarc's.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::{
    self, CUDA_KERNEL_NODE_PARAMS, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUgraph,
    CUgraphExec, CUgraphNode, CUmodule, CUresult, CUstream, CUstreamCaptureMode,
};
use libloading::Library;

use crate::error::{ensure, error};
use crate::system::FirstUser;
use crate::{Error, ErrorKind, Result};

/// A `CUresult`.
pub type Status = c_uint;

pub const SUCCESS: Status = CUresult::CUDA_SUCCESS as Status;
pub const NOT_READY: Status = CUresult::CUDA_ERROR_NOT_READY as Status;
const OUT_OF_MEMORY: Status = CUresult::CUDA_ERROR_OUT_OF_MEMORY as Status;
const NO_DEVICE: Status = CUresult::CUDA_ERROR_NO_DEVICE as Status;
const STUB_LIBRARY: Status = CUresult::CUDA_ERROR_STUB_LIBRARY as Status;
const OLDEST_VERSION: c_int = 12_000;

/// It came with CUDA 12.3, and cudarc is set to 12.0, so its types are declared here.
pub const ADD_EDGES: &str = "cuGraphAddDependencies_v2";
type AddEdges = unsafe extern "C" fn(CUgraph, *const CUgraphNode, *const CUgraphNode, *const EdgeData, usize) -> Status;

/// A `CUgraphEdgeData`.
#[repr(C)]
pub struct EdgeData {
    from_port: u8,
    to_port: u8,
    kind: u8,
    reserved: [u8; 5],
}

impl EdgeData {
    /// `CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC` and `CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC`.
    pub const PROGRAMMATIC: Self = Self { from_port: 1, to_port: 0, kind: 1, reserved: [0; 5] };
}

macro_rules! entry_points {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> Status,)*
            /// [`ADD_EDGES`], if the driver has it.
            pub add_edges: Option<AddEdges>,
            error_name: unsafe extern "C" fn(Status, *mut *const c_char) -> Status,
            _library: Library,
        }

        $(const _: unsafe fn($($argument),*) -> CUresult = sys::$name;)*

        impl Api {
            fn find() -> Result<Self> {
                let library = crate::system::load_driver(DRIVER)?.ok_or_else(|| {
                    error!(Device, "no NVIDIA driver was found; install one, or use the CPU")
                })?;
                // SAFETY: each field has the signature of its symbol, and the library stays loaded with them.
                unsafe {
                    Ok(Self {
                        $($name: symbol(&library, stringify!($name))?,)*
                        add_edges: symbol(&library, ADD_EDGES).ok(),
                        error_name: symbol(&library, "cuGetErrorName")?,
                        _library: library,
                    })
                }
            }
        }
    };
}

entry_points! {
    cuDriverGetVersion(*mut c_int);
    cuInit(c_uint);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemAllocHost_v2(*mut *mut c_void, usize);
    cuMemFreeHost(*mut c_void);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuStreamCreateWithPriority(*mut CUstream, c_uint, c_int);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    );
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuEventSynchronize(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
    cuGraphCreate(*mut CUgraph, c_uint);
    cuGraphDestroy(CUgraph);
    cuGraphAddKernelNode_v2(*mut CUgraphNode, CUgraph, *const CUgraphNode, usize, *const CUDA_KERNEL_NODE_PARAMS);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphExecKernelNodeSetParams_v2(CUgraphExec, CUgraphNode, *const CUDA_KERNEL_NODE_PARAMS);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphLaunch(CUgraphExec, CUstream);
}

/// Every driver has this name. A bare `libcuda.so` is often the stub that a toolkit has for linking.
const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// # Safety
/// `F` must be the symbol's type, and must not be used once the library is dropped.
unsafe fn symbol<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found
        .map(|function| *function)
        .map_err(|_| error!(Device, "the NVIDIA driver lacks {name}; update it to 525 or later"))
}

/// `call!(driver.cuName(arguments))` makes a driver call, which is unsafe, and turns its status into a `Result`.
macro_rules! call {
    ($driver:ident.$name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}

pub(super) use call;

/// The handle that `create` stores, which means nothing if it fails.
pub fn created<T>(create: impl FnOnce(*mut *mut T) -> Result<()>) -> Result<*mut T> {
    let mut handle = std::ptr::null_mut();
    create(&mut handle)?;
    Ok(handle)
}

static API: OnceLock<Api> = OnceLock::new();

impl Api {
    /// What [`Api::start`] has found.
    pub fn started() -> Option<&'static Self> {
        API.get()
    }

    /// The driver, initialized, if it is recent enough and has a device.
    pub fn start() -> Result<&'static Self> {
        static USER: FirstUser = FirstUser::new();
        ensure!(
            USER.is_this_process(),
            Device,
            "this process was forked after its parent had looked for the NVIDIA driver, which cannot be used after a fork"
        );
        let driver = match API.get() {
            Some(driver) => driver,
            None => Self::find().map(|found| API.get_or_init(|| found))?,
        };
        let mut version = 0;
        // SAFETY: the pointer is to a local, and the call needs no initialization.
        unsafe { call!(driver.cuDriverGetVersion(&mut version))? };
        let major = version / 1000;
        let minor = version % 1000 / 10;
        ensure!(
            version >= OLDEST_VERSION,
            Device,
            "the NVIDIA driver supports CUDA {major}.{minor} and 12.0 is needed; update it to 525 or later"
        );
        // SAFETY: 0 is the only valid argument.
        let status = unsafe { (driver.cuInit)(0) };
        ensure!(
            status != NO_DEVICE,
            Device,
            "the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES, or use the CPU"
        );
        driver.check("cuInit", status)?;
        Ok(driver)
    }

    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        ensure!(
            status != STUB_LIBRARY,
            Device,
            "the CUDA toolkit's stub was loaded in place of the NVIDIA driver; take its folder off the library path"
        );
        let mut name = std::ptr::null();
        // SAFETY: the driver stores null or a static string.
        let name = unsafe {
            (self.error_name)(status, &mut name);
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let kind = if status == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Err(Error::new(kind, format!("{function} failed with {} ({status})", name.to_string_lossy())))
    }
}
