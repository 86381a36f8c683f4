//! How much RAM the process can still take.

/// Within any container's limit.
#[cfg(not(target_os = "ios"))]
pub fn available_ram_bytes() -> usize {
    use super::{Until, container_room_bytes};
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.available_memory().min(container_room_bytes(Until::Throttled).unwrap_or(u64::MAX)) as usize
}

/// iOS ends an app at a limit of its own, long before the device's RAM is full.
#[cfg(target_os = "ios")]
#[allow(unsafe_code)]
pub fn available_ram_bytes() -> usize {
    // SAFETY: this is its declaration in `os/proc.h`, from iOS 13 on, and it may be called at any time.
    unsafe extern "C" {
        safe fn os_proc_available_memory() -> usize;
    }
    os_proc_available_memory()
}
