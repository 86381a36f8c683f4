//! Turns a shortage of memory into an error before it becomes an abort.
//!
//! Rust's collections, and the JSON and template libraries, abort when an allocation fails. So work whose size comes
//! from input first claims what it may need, and is refused unless the system would give that and a reserve. The
//! reserve serves all small allocations, the host's too.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapOptions;

use crate::Result;
use crate::error::error;

const RESERVE_BYTES: usize = 16 << 20;
/// Asking the system takes microseconds, so small claims add up to this before one does.
const UNCHECKED_BYTES: usize = 1 << 20;

static CLAIMED: AtomicUsize = AtomicUsize::new(0);
static SINCE_CHECK: AtomicUsize = AtomicUsize::new(0);

/// Keeps other threads' claims off the room until it is dropped.
pub struct Claim(usize);

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Relaxed);
    }
}

/// `purpose` completes "there is no RAM for".
pub fn claim(bytes: usize, purpose: &str) -> Result<Claim> {
    let claim = Claim(bytes.min(1 << 48));
    let wanted = CLAIMED.fetch_add(claim.0, Relaxed) + claim.0 + RESERVE_BYTES;
    if SINCE_CHECK.fetch_add(claim.0, Relaxed).saturating_add(claim.0) >= UNCHECKED_BYTES {
        // The pages are never touched, and go back at once.
        let outcome = MmapOptions::new().len(wanted).map_anon();
        SINCE_CHECK.store(if outcome.is_ok() { 0 } else { UNCHECKED_BYTES }, Relaxed);
        outcome.map_err(|cause| error!(OutOfMemory, "there is no RAM for {purpose} ({bytes} bytes): {cause}"))?;
    }
    Ok(claim)
}

/// For parsing JSON into a tree, in which each value takes far more room than its text.
pub fn claim_for_json(json: &[u8], purpose: &str) -> Result<Claim> {
    let values = json.iter().filter(|byte| b",:[".contains(byte)).count();
    claim(3 * json.len() + 320 * values.min(crate::json::MAX_VALUES), purpose)
}
