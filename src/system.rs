//! What this machine has to spare.

use sysinfo::System;

/// RAM that can be taken without swapping, within any container limit.
pub fn available_ram_bytes() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    // The container's own count of free memory includes the page cache as used, so only resident memory is subtracted.
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(container) as usize
}

/// One thread per physical core that the process may use: a core's second thread adds no arithmetic or bandwidth.
pub fn default_threads() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    allowed.min(System::physical_core_count().unwrap_or(allowed)).max(1)
}
