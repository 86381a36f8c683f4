//! What the driver says of a card, without a context on it.

use std::ffi::{CStr, c_int};

use cudarc::driver::sys::{CUdevice, CUdevice_attribute};

use super::api::{Api, call};
use crate::Result;
use crate::backend::{GpuInfo, GpuKind};
use crate::error::ensure;

const OLDEST_CAPABILITY: (c_int, c_int) = (7, 5);

pub struct Card {
    pub handle: CUdevice,
    pub name: String,
    pub capability: (c_int, c_int),
    pub multiprocessors: usize,
    pub kind: GpuKind,
}

impl Card {
    pub fn count(api: &Api) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api.cuDeviceGetCount(&mut count))? };
        Ok(count as usize)
    }

    pub fn at(api: &Api, index: usize) -> Result<Self> {
        let count = Self::count(api)?;
        ensure!(index < count, Device, "there is no CUDA device {index}: the driver lists {count}, from 0");
        let mut handle = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api.cuDeviceGet(&mut handle, index as c_int))? };
        Self::read(api, handle)
    }

    pub fn read(api: &Api, handle: CUdevice) -> Result<Self> {
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a local.
            unsafe { call!(api.cuDeviceGetAttribute(&mut value, attribute, handle)) }.map(|()| value)
        };
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the length given.
        unsafe { call!(api.cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle))? };
        Ok(Self {
            handle,
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            capability: (
                attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            multiprocessors: attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            kind: match attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? {
                0 => GpuKind::Discrete,
                _ => GpuKind::Integrated,
            },
        })
    }

    pub fn check_supported(&self) -> Result<()> {
        let Self { name, capability: (major, minor), .. } = self;
        ensure!(
            self.capability >= OLDEST_CAPABILITY,
            Device,
            "{name} has compute capability {major}.{minor} and 7.5 (GeForce 16 and 20 series) is needed; use the CPU"
        );
        Ok(())
    }

    /// The kernels wait for an earlier one only in their code for these cards.
    pub fn can_start_early(&self) -> bool {
        self.capability >= (9, 0)
    }

    pub fn describe(self, api: &Api) -> Result<GpuInfo> {
        let mut memory_bytes = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(api.cuDeviceTotalMem_v2(&mut memory_bytes, self.handle))? };
        let unusable_reason = self.check_supported().err().map(|error| error.message);
        Ok(GpuInfo { name: self.name, kind: self.kind, memory_bytes, unusable_reason })
    }
}
