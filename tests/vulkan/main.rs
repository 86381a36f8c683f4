//! The Vulkan back end and its shaders, run on lavapipe. See `docs/contributing/gpu.md`.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod choice;
mod failures;
mod families;
mod guest;
mod kernels;
mod other_drivers;
mod support;
