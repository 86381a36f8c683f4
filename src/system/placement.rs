//! Which processors a thread may run on, and at what priority.
//!
//! A thread applies a [`Placement`] to itself, which is the only way on macOS. The host's threads are never changed.
#![allow(unsafe_code)]

use std::collections::BTreeSet;

use crate::Result;

/// How the system ranks a thread against the program's others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WorkerPriority {
    /// As any new thread has it.
    #[default]
    Normal,
    Low,
    Lowest,
    /// On Linux this needs the capability `CAP_SYS_NICE`, or a raised `RLIMIT_NICE`.
    High,
}

#[derive(Clone)]
pub struct Placement {
    /// Empty where none were asked for and threads inherit none.
    cpus: BTreeSet<usize>,
    priority: WorkerPriority,
}

impl Placement {
    /// Without `cpus` it takes those that a thread would inherit now, so that it does not matter which of the host's
    /// threads starts one later.
    pub fn new(cpus: &[usize], priority: WorkerPriority) -> Self {
        let cpus = if cpus.is_empty() { os::inherited_cpus() } else { cpus.iter().copied().collect() };
        Self { cpus, priority }
    }

    pub fn cpu_count(&self) -> usize {
        self.cpus.len()
    }

    /// Places the calling thread.
    pub fn apply(&self) -> Result<()> {
        if !self.cpus.is_empty() && self.cpus != os::inherited_cpus() {
            os::set_cpus(&self.cpus)?;
        }
        os::set_priority(self.priority)
    }

    /// For a placement that has worked before. If the system has since taken a processor away, the thread still runs.
    pub fn apply_if_possible(&self) {
        if self.apply().is_err() {
            let _ = os::set_priority(self.priority);
        }
    }
}

#[cfg(target_os = "linux")]
mod os {
    use std::collections::BTreeSet;
    use std::io;

    use super::WorkerPriority;
    use crate::Result;
    use crate::error::{ensure, error};

    const SET_CPUS: usize = libc::CPU_SETSIZE as usize;

    pub fn inherited_cpus() -> BTreeSet<usize> {
        // SAFETY: zeros are an empty set, which a failure leaves as it is. Every index is within the set.
        unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            libc::sched_getaffinity(0, size_of_val(&set), &mut set);
            (0..SET_CPUS).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
        }
    }

    pub fn set_cpus(cpus: &BTreeSet<usize>) -> Result<()> {
        // SAFETY: zeros are an empty set, and every index is within it.
        let status = unsafe {
            let mut set: libc::cpu_set_t = std::mem::zeroed();
            for &cpu in cpus.range(..SET_CPUS) {
                libc::CPU_SET(cpu, &mut set);
            }
            libc::sched_setaffinity(0, size_of_val(&set), &set)
        };
        let cause = io::Error::last_os_error();
        let is_allowed = status == 0 || cause.raw_os_error() == Some(libc::EINVAL);
        ensure!(is_allowed, Unsupported, "the system refuses to set a thread's processors: {cause}");
        // The kernel drops processors that it cannot give without a word, unless that leaves none.
        let granted = if status == 0 { inherited_cpus() } else { BTreeSet::new() };
        match cpus.difference(&granted).next() {
            Some(cpu) => Err(error!(InvalidArgument, "processor {cpu} does not exist, or this process may not use it")),
            None => Ok(()),
        }
    }

    /// On Linux a nice value belongs to one thread, and 0 names the caller. A higher value is a lower priority.
    pub fn set_priority(priority: WorkerPriority) -> Result<()> {
        // SAFETY: it takes only numbers, and cannot fail for the caller itself.
        let inherited = unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
        let nice = match priority {
            WorkerPriority::Normal => return Ok(()),
            WorkerPriority::Low => inherited.max(10),
            WorkerPriority::Lowest => 19,
            WorkerPriority::High => inherited.min(-5),
        };
        // SAFETY: it takes only numbers.
        let status = unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) };
        let cause = io::Error::last_os_error();
        ensure!(
            status == 0,
            Unsupported,
            "the system refuses a nice value of {nice}: {cause}; a high priority needs CAP_SYS_NICE or a raised RLIMIT_NICE"
        );
        Ok(())
    }
}

/// Windows' processor group, and the mask within it. Processor `n` is number `n % 64` of group `n / 64`.
#[cfg(any(windows, test))]
fn group_and_mask(cpus: &BTreeSet<usize>) -> Result<(u16, u64)> {
    use crate::error::{ensure, error};

    let (first, last) = cpus.first().zip(cpus.last()).expect("there are processors");
    ensure!(
        first / 64 == last / 64,
        Unsupported,
        "processors {first} and {last} are in different groups of 64, and on Windows a thread runs in one"
    );
    let group = u16::try_from(first / 64).map_err(|_| error!(InvalidArgument, "processor {first} does not exist"))?;
    Ok((group, cpus.iter().map(|cpu| 1 << (cpu % 64)).sum()))
}

#[cfg(windows)]
mod os {
    use std::collections::BTreeSet;
    use std::io;

    use windows_sys::Win32::System::SystemInformation::GROUP_AFFINITY;
    use windows_sys::Win32::System::Threading::{
        GetCurrentThread, SetThreadGroupAffinity, SetThreadPriority, THREAD_PRIORITY_ABOVE_NORMAL,
        THREAD_PRIORITY_BELOW_NORMAL, THREAD_PRIORITY_LOWEST,
    };

    use super::WorkerPriority;
    use crate::Result;
    use crate::error::ensure;

    /// A new thread takes the process's processors, whichever thread starts it.
    pub fn inherited_cpus() -> BTreeSet<usize> {
        BTreeSet::new()
    }

    pub fn set_cpus(cpus: &BTreeSet<usize>) -> Result<()> {
        let (group, mask) = super::group_and_mask(cpus)?;
        let affinity = GROUP_AFFINITY { Mask: mask as usize, Group: group, Reserved: [0; 3] };
        // SAFETY: the handle names the caller, the affinity is a local, and the old one is not asked for.
        let is_set = unsafe { SetThreadGroupAffinity(GetCurrentThread(), &affinity, std::ptr::null_mut()) } != 0;
        let cause = io::Error::last_os_error();
        ensure!(
            is_set,
            InvalidArgument,
            "a processor of {cpus:?} does not exist, or this process may not use it: {cause}"
        );
        Ok(())
    }

    pub fn set_priority(priority: WorkerPriority) -> Result<()> {
        let level = match priority {
            WorkerPriority::Normal => return Ok(()),
            WorkerPriority::Low => THREAD_PRIORITY_BELOW_NORMAL,
            WorkerPriority::Lowest => THREAD_PRIORITY_LOWEST,
            WorkerPriority::High => THREAD_PRIORITY_ABOVE_NORMAL,
        };
        // SAFETY: the handle names the caller.
        let is_set = unsafe { SetThreadPriority(GetCurrentThread(), level) } != 0;
        let cause = io::Error::last_os_error();
        ensure!(is_set, Unsupported, "the system refuses the thread priority {priority:?}: {cause}");
        Ok(())
    }
}

#[cfg(not(any(target_os = "linux", windows)))]
mod os {
    use std::collections::BTreeSet;
    use std::env::consts::OS;

    use super::WorkerPriority;
    use crate::Result;
    use crate::error::{ensure, error};

    pub fn inherited_cpus() -> BTreeSet<usize> {
        BTreeSet::new()
    }

    pub fn set_cpus(_: &BTreeSet<usize>) -> Result<()> {
        Err(error!(Unsupported, "threads cannot be bound to processors on {OS}; leave cpus empty"))
    }

    /// A quality-of-service class also steers a thread between the fast and the efficiency cores.
    #[cfg(target_vendor = "apple")]
    pub fn set_priority(priority: WorkerPriority) -> Result<()> {
        let class = match priority {
            WorkerPriority::Normal => return Ok(()),
            WorkerPriority::Low => libc::qos_class_t::QOS_CLASS_UTILITY,
            WorkerPriority::Lowest => libc::qos_class_t::QOS_CLASS_BACKGROUND,
            WorkerPriority::High => libc::qos_class_t::QOS_CLASS_USER_INTERACTIVE,
        };
        // SAFETY: it takes only numbers.
        let code = unsafe { libc::pthread_set_qos_class_self_np(class, 0) };
        let cause = std::io::Error::from_raw_os_error(code);
        ensure!(code == 0, Unsupported, "the system refuses the thread priority {priority:?}: {cause}");
        Ok(())
    }

    #[cfg(not(target_vendor = "apple"))]
    pub fn set_priority(priority: WorkerPriority) -> Result<()> {
        ensure!(priority == WorkerPriority::Normal, Unsupported, "a thread's priority cannot be set on {OS}");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_takes_processors_of_one_group() {
        assert_eq!(group_and_mask(&[0, 2, 63].into()), Ok((0, 0x8000_0000_0000_0005)));
        assert_eq!(group_and_mask(&[129, 130].into()), Ok((2, 0b110)));
        assert!(group_and_mask(&[63, 64].into()).unwrap_err().message.contains("different groups"));
        assert!(group_and_mask(&[1 << 30].into()).unwrap_err().message.contains("does not exist"));
    }
}
