//! Memory straight from the operating system: it can fail without aborting, and really goes back when freed.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::Result;
use crate::backend::{Address, BufferId};
use crate::error::error;
use crate::headroom::claim;

const HUGE_PAGE: usize = 2 << 20;

/// An array that several threads use at once. Pages become resident only when touched, and start as zeros.
pub struct Region<T> {
    map: Option<MmapRaw>,
    start: *mut T,
    len: usize,
    owns: PhantomData<T>,
}

// SAFETY: the region owns its plain data, and shared access goes through the unsafe methods' contracts.
unsafe impl<T: Pod> Send for Region<T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Sync for Region<T> {}

impl<T> Default for Region<T> {
    fn default() -> Self {
        Self { map: None, start: std::ptr::dangling_mut(), len: 0, owns: PhantomData }
    }
}

impl<T: Pod> Region<T> {
    pub fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<T>());
        let slack = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let _room = claim(bytes.saturating_add(slack), "a buffer")?;
        let map = MmapOptions::new().len(bytes.saturating_add(slack).max(1)).map_anon();
        let map =
            MmapRaw::from(map.map_err(|cause| error!(OutOfMemory, "cannot allocate {bytes} bytes of RAM: {cause}"))?);
        let skipped = map.as_ptr().align_offset(slack.max(1));
        Ok(Self { start: map.as_mut_ptr().wrapping_add(skipped).cast(), map: Some(map), len, owns: PhantomData })
    }

    /// Huge pages raise the read rate. The tail stays on small ones, so that nothing extra becomes resident.
    fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if let Some(map) = &self.map {
            let _ = map.advise_range(
                memmap2::Advice::HugePage,
                self.start.addr() - map.as_ptr().addr(),
                self.bytes() / HUGE_PAGE * HUGE_PAGE,
            );
        }
    }

    /// Makes room for `len` elements, losing the contents if it has to grow.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            *self = Self::default();
            *self = Self::new(len)?;
        }
        Ok(())
    }

    pub fn bytes(&self) -> usize {
        self.map.as_ref().map_or(0, |_| self.len * size_of::<T>())
    }

    pub fn all_mut(&mut self) -> &mut [T] {
        // SAFETY: `&mut self` excludes every other use.
        unsafe { self.write(0..self.len) }
    }

    /// # Safety
    /// No thread may write the range while the slice lives.
    #[inline(always)]
    pub unsafe fn read(&self, range: Range<usize>) -> &[T] {
        assert!(range.start <= range.end && range.end <= self.len, "a range lies outside its buffer");
        // SAFETY: in bounds, initialized by the system, and unchanging by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }

    /// # Safety
    /// Nothing else may use the range while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn write(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len, "a range lies outside its buffer");
        // SAFETY: in bounds, initialized by the system, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// `len` elements from `start`.
#[inline(always)]
pub fn run(start: usize, len: usize) -> Range<usize> {
    start..start + len
}

/// The buffers that the engine has allocated, by id.
#[derive(Default)]
pub struct Buffers(Vec<Option<Region<u8>>>);

impl Buffers {
    pub fn allocate(&mut self, bytes: usize) -> Result<BufferId> {
        let region = Region::new(bytes)?;
        let index = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        self.0.resize_with(self.0.len().max(index + 1), || None);
        self.0[index] = Some(region);
        Ok(BufferId(index as u32))
    }

    pub fn free(&mut self, buffer: BufferId) {
        self.0[buffer.0 as usize] = None;
    }

    #[inline(always)]
    pub fn get(&self, buffer: BufferId) -> &Region<u8> {
        self.0[buffer.0 as usize].as_ref().expect("a freed buffer is not used")
    }

    /// Weights are filled from their start, and get huge pages then. KV and scratch are first touched in the middle of
    /// a pass, where clearing 2 MB at once would overrun the step.
    pub fn bytes_to_fill(&mut self, at: Address, len: usize) -> &mut [u8] {
        if at.offset == 0 {
            self.get(at.buffer).prefer_huge_pages();
        }
        self.bytes_mut(at, len)
    }

    pub fn bytes_mut(&mut self, at: Address, len: usize) -> &mut [u8] {
        // SAFETY: `&mut self` excludes every other use.
        unsafe { self.get(at.buffer).write(run(at.offset, len)) }
    }

    pub fn copy(&mut self, from: Address, to: Address, len: usize) {
        assert!(from.buffer != to.buffer || from.offset.abs_diff(to.offset) >= len, "a copy does not overlap itself");
        // SAFETY: the ranges are apart, and `&mut self` excludes every other use.
        unsafe {
            let source = self.get(from.buffer).read(run(from.offset, len));
            self.get(to.buffer).write(run(to.offset, len)).copy_from_slice(source);
        }
    }
}
