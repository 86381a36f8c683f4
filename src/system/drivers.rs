//! Opens a GPU driver's library, which the machine may lack.
#![allow(unsafe_code)]

use libloading::Library;

use crate::Result;
use crate::error::ensure;

/// `None` if it is not installed.
pub fn load_driver(name: &str) -> Result<Option<Library>> {
    // The driver would bring a second C library into the process, and crash it.
    ensure!(!is_statically_linked(), Device, "a statically linked program cannot load a GPU's driver; use the CPU");
    Ok(open(name).ok())
}

#[cfg(not(windows))]
fn open(name: &str) -> std::result::Result<Library, libloading::Error> {
    // SAFETY: loading a driver runs only its own initializers.
    unsafe { Library::new(name) }
}

/// Drivers are in the system's folder. A file of the same name beside the program or on the path is not one.
#[cfg(windows)]
fn open(name: &str) -> std::result::Result<Library, libloading::Error> {
    use libloading::os::windows;
    // SAFETY: loading a driver runs only its own initializers.
    unsafe { windows::Library::load_with_flags(name, windows::LOAD_LIBRARY_SEARCH_SYSTEM32) }.map(Library::from)
}

/// Such a program names no dynamic loader.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
fn is_statically_linked() -> bool {
    // SAFETY: Linux gives every process the address and the number of its program headers, which stay mapped.
    let headers = unsafe {
        let first = libc::getauxval(libc::AT_PHDR) as *const libc::Elf64_Phdr;
        std::slice::from_raw_parts(first, libc::getauxval(libc::AT_PHNUM) as usize)
    };
    headers.iter().all(|header| header.p_type != libc::PT_INTERP)
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
fn is_statically_linked() -> bool {
    false
}
