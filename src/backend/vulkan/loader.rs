//! Finds Vulkan's loader when it is first needed, and makes instances with it.

use std::sync::OnceLock;

use ash::vk;

use crate::error::{ensure, error};
use crate::system::{FirstUser, load_driver};
use crate::{Error, ErrorKind, Result};

static GET_FUNCTION: OnceLock<vk::PFN_vkGetInstanceProcAddr> = OnceLock::new();

/// Lets a test stand between the library and the loader. It must come before any other use of Vulkan.
#[cfg(feature = "internals")]
pub fn replace_loader(get_function: vk::PFN_vkGetInstanceProcAddr) {
    assert!(GET_FUNCTION.set(get_function).is_ok(), "Vulkan has already been loaded");
}

const LOADER: &str = if cfg!(windows) {
    "vulkan-1.dll"
} else if cfg!(target_os = "android") {
    "libvulkan.so"
} else {
    "libvulkan.so.1"
};

fn find_loader() -> Result<vk::PFN_vkGetInstanceProcAddr> {
    if let Some(&found) = GET_FUNCTION.get() {
        return Ok(found);
    }
    let missing = || error!(Device, "no Vulkan loader was found; install a graphics driver, or use the CPU");
    let library = load_driver(LOADER)?.ok_or_else(missing)?;
    // SAFETY: this is the symbol's type, and the library is never unloaded.
    let found =
        *unsafe { library.get::<vk::PFN_vkGetInstanceProcAddr>(b"vkGetInstanceProcAddr") }.map_err(|_| missing())?;
    std::mem::forget(library);
    Ok(*GET_FUNCTION.get_or_init(|| found))
}

/// For `map_err`: names the call that has failed.
pub fn failed(function: &'static str) -> impl Fn(vk::Result) -> Error {
    move |status| {
        let is_full = matches!(
            status,
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
                | vk::Result::ERROR_OUT_OF_HOST_MEMORY
                | vk::Result::ERROR_TOO_MANY_OBJECTS
        );
        let kind = if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Error::new(kind, format!("{function} failed with VK_{status:?}"))
    }
}

pub struct Instance {
    pub entry: ash::Entry,
    pub api: ash::Instance,
}

impl Instance {
    pub fn new() -> Result<Self> {
        static USER: FirstUser = FirstUser::new();
        ensure!(
            USER.is_this_process(),
            Device,
            "this process was forked after its parent had looked for Vulkan's drivers, which cannot be used after a fork"
        );
        // SAFETY: the function is a loader's, which stays loaded.
        let entry = unsafe { ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr: find_loader()? }) };
        // SAFETY: the call takes no handle.
        let version =
            unsafe { entry.try_enumerate_instance_version() }.map_err(failed("vkEnumerateInstanceVersion"))?;
        ensure!(
            version.is_some_and(|version| version >= vk::API_VERSION_1_3),
            Device,
            "the Vulkan loader is older than 1.3; update the graphics driver, or use the CPU"
        );
        let application = vk::ApplicationInfo::default().engine_name(c"libengine").api_version(vk::API_VERSION_1_3);
        // SAFETY: the description refers only to locals.
        match unsafe { entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None) }
        {
            Ok(api) => Ok(Self { entry, api }),
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => {
                Err(error!(Device, "no Vulkan driver was found; install a graphics driver, or use the CPU"))
            }
            Err(status) => Err(failed("vkCreateInstance")(status)),
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: whatever was made from it has been destroyed, as it owned this.
        unsafe { self.api.destroy_instance(None) };
    }
}
