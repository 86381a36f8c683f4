//! Memory straight from the operating system: it can fail without aborting, and really goes back when freed.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use super::pager::Pager;
use crate::Result;
use crate::backend::{Address, BufferId};
use crate::error::error;
use crate::system::claim_address_space;

const SMALL_PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// A step frees this much itself: 128 small pages take some tens of microseconds.
const MOST_BYTES_IN_A_STEP: usize = 512 << 10;

/// A step takes the faults for this much at once. One takes up to 12 µs in a virtual machine.
pub const TOUCH_BYTES: usize = 8 * SMALL_PAGE;

/// Makes the pages resident and writable, and leaves their contents as they are.
pub fn touch(bytes: &mut [u8]) {
    for byte in bytes.iter_mut().step_by(SMALL_PAGE) {
        // A read and then a write would fault twice. `black_box` keeps this from becoming a plain read.
        // SAFETY: the byte is borrowed exclusively.
        unsafe { AtomicU8::from_ptr(byte) }.fetch_or(std::hint::black_box(0), Relaxed);
    }
}

/// A region's pages, which go back to the system when it is dropped.
struct Mapping {
    map: MmapRaw,
    /// The bytes of `map` that the region lies in. A large region starts on a huge page.
    used: Range<usize>,
}

impl Mapping {
    fn new(bytes: usize) -> Result<Self> {
        let slack = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 0 };
        let _room = claim_address_space(bytes.saturating_add(slack), "a buffer")?;
        let map = MmapOptions::new().len(bytes.saturating_add(slack).max(1)).map_anon();
        let map =
            MmapRaw::from(map.map_err(|cause| error!(OutOfMemory, "cannot allocate {bytes} bytes of RAM: {cause}"))?);
        // A forked child has no use for the pages. Sharing them would make the parent's next write to each a fault, and
        // keep them taken after the parent has freed them.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::DontFork);
        Ok(Self { used: run(map.as_ptr().align_offset(slack.max(1)), bytes), map })
    }

    /// Huge pages raise the read rate. The tail stays on small ones, so that nothing extra becomes resident.
    fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        let _ =
            self.map.advise_range(memmap2::Advice::HugePage, self.used.start, self.used.len() / HUGE_PAGE * HUGE_PAGE);
    }
}

/// Unmapping holds a lock that every `mmap` in the process waits for, so most pages go back before it, in pieces.
#[cfg(target_os = "linux")]
impl Drop for Mapping {
    fn drop(&mut self) {
        for piece in 0..self.used.len() / HUGE_PAGE {
            let offset = self.used.start + piece * HUGE_PAGE;
            // SAFETY: nothing borrows the memory any more.
            let _ = unsafe { self.map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, HUGE_PAGE) };
        }
    }
}

/// An array that several threads use at once. Pages become resident only when touched, and start as zeros.
pub struct Region<T> {
    map: Option<Mapping>,
    start: *mut T,
    len: usize,
    /// What the last pass asked for, and the most that has been touched for any.
    wanted_bytes: usize,
    touched_bytes: usize,
    owns: PhantomData<T>,
}

// SAFETY: the region owns its plain data, and shared access goes through the unsafe methods' contracts.
unsafe impl<T: Pod> Send for Region<T> {}
// SAFETY: as above.
unsafe impl<T: Pod> Sync for Region<T> {}

impl<T> Default for Region<T> {
    fn default() -> Self {
        Self {
            map: None,
            start: std::ptr::dangling_mut(),
            len: 0,
            wanted_bytes: 0,
            touched_bytes: 0,
            owns: PhantomData,
        }
    }
}

impl<T: Pod> Region<T> {
    pub fn new(len: usize) -> Result<Self> {
        let mapping = Mapping::new(len.saturating_mul(size_of::<T>()))?;
        let start = mapping.map.as_mut_ptr().wrapping_add(mapping.used.start).cast();
        Ok(Self { start, map: Some(mapping), len, ..Self::default() })
    }

    /// Makes room for `len` elements, losing the contents if it has to grow.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.len {
            *self = Self::default();
            *self = Self::new(len)?;
        }
        self.wanted_bytes = self.wanted_bytes.max(len * size_of::<T>());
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

/// A region of any type, whose pages can be taken before they are used.
pub trait Touch {
    /// Starts a new count of what [`Region::reserve`] is asked for.
    fn want_nothing(&mut self);

    /// Touches the next of the wanted pages, and returns `false` if none was left.
    fn touch_piece(&mut self) -> bool;
}

impl<T: Pod> Touch for Region<T> {
    fn want_nothing(&mut self) {
        self.wanted_bytes = 0;
    }

    fn touch_piece(&mut self) -> bool {
        let piece = self.touched_bytes..self.wanted_bytes.min(self.touched_bytes + TOUCH_BYTES);
        if piece.is_empty() {
            return false;
        }
        self.touched_bytes = piece.end.next_multiple_of(SMALL_PAGE);
        touch(&mut bytemuck::cast_slice_mut(self.all_mut())[piece]);
        true
    }
}

/// `len` elements from `start`.
#[inline(always)]
pub fn run(start: usize, len: usize) -> Range<usize> {
    start..start + len
}

/// The buffers that the engine has allocated, by id.
#[derive(Default)]
pub struct Buffers {
    /// First, so that its thread has ended before the regions are dropped.
    pager: Pager,
    regions: Vec<Option<Region<u8>>>,
    /// Large buffers for weights that nothing has used yet.
    untouched: Vec<BufferId>,
    /// Those whose pages the pager may be touching.
    with_pager: Vec<BufferId>,
}

impl Buffers {
    /// KV gets small pages: it is first touched in the middle of a pass, where clearing 2 MB would overrun the step.
    pub fn allocate(&mut self, bytes: usize) -> Result<BufferId> {
        let region = Region::new(bytes)?;
        let index = self.regions.iter().position(Option::is_none).unwrap_or(self.regions.len());
        self.regions.resize_with(self.regions.len().max(index + 1), || None);
        self.regions[index] = Some(region);
        Ok(BufferId(index as u32))
    }

    pub fn allocate_weights(&mut self, bytes: usize) -> Result<BufferId> {
        let buffer = self.allocate(bytes)?;
        if bytes > MOST_BYTES_IN_A_STEP {
            self.mapping(buffer).prefer_huge_pages();
            self.untouched.push(buffer);
            // The first weights are allocated while loading, so that no step has to start the thread.
            self.pager.start();
        }
        Ok(buffer)
    }

    pub fn free(&mut self, buffer: BufferId) {
        self.untouched.retain(|&other| other != buffer);
        self.with_pager.retain(|&other| other != buffer);
        if let Some(region) = self.regions[buffer.0 as usize].take() {
            self.give_back(region.bytes(), region);
        }
    }

    /// Drops something that holds `bytes` in regions: at once if that is little, otherwise on the pager's thread.
    pub fn give_back(&mut self, bytes: usize, owner: impl Send + 'static) {
        if bytes > MOST_BYTES_IN_A_STEP {
            self.pager.push(Box::new(move |_| drop(owner)));
        }
    }

    /// Without a deadline, new weights are left to the threads that pack them, which take their pages in parallel.
    pub fn finish_work(&mut self, deadline: Option<Instant>) -> bool {
        while deadline.is_some()
            && let Some(buffer) = self.untouched.pop()
        {
            // SAFETY: nothing has used the buffer, and its first use waits in `start_using`. It outlives the job: it
            // is large, so a later job frees it, or else it is dropped after the pager.
            let bytes: &'static mut [u8] =
                unsafe { &mut *std::ptr::from_mut(self.get(buffer).write(0..self.get(buffer).len)) };
            let job = move |goes_on: &dyn Fn() -> bool| {
                for piece in bytes.chunks_mut(TOUCH_BYTES).take_while(|_| goes_on()) {
                    touch(piece);
                }
            };
            self.pager.push(Box::new(job));
            self.with_pager.push(buffer);
        }
        let is_done = self.pager.wait(deadline);
        if is_done {
            self.with_pager.clear();
        }
        is_done
    }

    /// Keeps the pager away from a buffer that is about to be used.
    fn start_using(&mut self, buffer: BufferId) {
        self.untouched.retain(|&other| other != buffer);
        if self.with_pager.contains(&buffer) {
            self.finish_work(None);
        }
    }

    #[inline(always)]
    pub fn get(&self, buffer: BufferId) -> &Region<u8> {
        self.regions[buffer.0 as usize].as_ref().expect("a freed buffer is not used")
    }

    fn mapping(&self, buffer: BufferId) -> &Mapping {
        self.get(buffer).map.as_ref().expect("a buffer has pages")
    }

    pub fn bytes_mut(&mut self, at: Address, len: usize) -> &mut [u8] {
        self.start_using(at.buffer);
        // SAFETY: `&mut self` excludes every other use.
        unsafe { self.get(at.buffer).write(run(at.offset, len)) }
    }

    pub fn copy(&mut self, from: Address, to: Address, len: usize) {
        assert!(from.buffer != to.buffer || from.offset.abs_diff(to.offset) >= len, "a copy does not overlap itself");
        self.start_using(from.buffer);
        self.start_using(to.buffer);
        // SAFETY: the ranges are apart, and `&mut self` excludes every other use.
        unsafe {
            let source = self.get(from.buffer).read(run(from.offset, len));
            self.get(to.buffer).write(run(to.offset, len)).copy_from_slice(source);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};

    use super::*;

    #[test]
    fn a_large_buffer_goes_back_on_the_pagers_thread_and_only_then_is_the_work_done() {
        let mut buffers = Buffers::default();
        let large = Arc::new(());
        let small = Arc::new(());
        let (let_go, held_up) = mpsc::channel::<()>();
        buffers.pager.push(Box::new(move |_| _ = held_up.recv()));

        buffers.give_back(HUGE_PAGE, large.clone());
        buffers.give_back(SMALL_PAGE, small.clone());
        assert!(!buffers.finish_work(Some(Instant::now())));
        assert_eq!([&large, &small].map(Arc::strong_count), [2, 1]);
        drop(let_go);
        assert!(buffers.finish_work(None));
        assert_eq!(Arc::strong_count(&large), 1);
    }
}
