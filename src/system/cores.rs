//! How many threads to compute with, unless the host says.
//!
//! Each system has a function that decides from plain values, which is tested everywhere, and one that asks for them.
#![allow(unsafe_code)]

/// One thread per fast physical core that the process may use, within any container limit. A core's second thread
/// adds no arithmetic or bandwidth, and an efficiency core would be the last to finish every stage.
pub fn default_threads() -> usize {
    // This follows the processor quota of the process's control group and of all its ancestors.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    let cores = fast_cores();
    #[cfg(not(target_os = "ios"))]
    let cores = cores.or_else(sysinfo::System::physical_core_count);
    allowed.min(cores.unwrap_or(allowed)).max(1)
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn fast_cores() -> Option<usize> {
    fast_linux_cores(|path| std::fs::read_to_string(path).ok())
}

#[cfg(any(target_os = "linux", target_os = "android", test))]
fn fast_linux_cores(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let status = read("/proc/thread-self/status")?;
    let allowed = cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    // Intel lists its efficiency cores; Arm gives each core a capacity.
    let atoms = read("/sys/devices/cpu_atom/cpus").and_then(|list| cpu_list(&list)).unwrap_or_default();
    let core = |cpu: usize| {
        let file = |name: &str| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{name}"));
        let capacity = file("cpu_capacity").and_then(|text| text.trim().parse().ok()).unwrap_or(1024);
        Some((file("topology/thread_siblings_list")?, if atoms.contains(&cpu) { 1 } else { capacity }))
    };
    let cores: std::collections::BTreeMap<String, u32> = allowed.into_iter().filter_map(core).collect();
    let fastest = cores.values().max()?;
    Some(cores.values().filter(|&capacity| 2 * capacity > *fastest).count())
}

/// Reads a list such as `0-3,8`.
#[cfg(any(target_os = "linux", target_os = "android", test))]
fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let range = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    Some(text.trim().split(',').map(range).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

#[cfg(target_vendor = "apple")]
fn fast_cores() -> Option<usize> {
    fast_apple_cores(|name| {
        let name = std::ffi::CString::new(name).ok()?;
        let mut value = vec![0u8; 64];
        let mut len = value.len();
        // SAFETY: the name is a C string, `value` has `len` bytes, and nothing is set.
        let status =
            unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0) };
        value.truncate(len);
        (status == 0).then_some(value)
    })
}

/// Levels are numbered from the fastest. The second is not always slow: some chips have "Super" and "Performance" cores.
#[cfg(any(target_vendor = "apple", test))]
fn fast_apple_cores(sysctl: impl Fn(&str) -> Option<Vec<u8>>) -> Option<usize> {
    let number = |name: &str| Some(u32::from_ne_bytes(sysctl(name)?.try_into().ok()?) as usize);
    let is_fast = |level: &usize| {
        *level == 0 || sysctl(&format!("hw.perflevel{level}.name")).is_some_and(|name| !name.starts_with(b"Efficiency"))
    };
    (0..number("hw.nperflevels")?)
        .filter(is_fast)
        .map(|level| number(&format!("hw.perflevel{level}.physicalcpu")))
        .sum()
}

#[cfg(any(windows, test))]
struct WindowsCore {
    /// A higher class is faster.
    efficiency_class: u8,
    group: u16,
    /// Its logical processors within the group.
    mask: usize,
}

#[cfg(windows)]
fn fast_cores() -> Option<usize> {
    use windows_sys::Win32::System::SystemInformation::{
        GetLogicalProcessorInformationEx, RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX as Record,
    };
    use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessAffinityMask};

    let mut len = 0;
    // SAFETY: without a buffer, the call only stores the length that it needs.
    unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, std::ptr::null_mut(), &mut len) };
    // A core's record is shorter than the type, so one more makes it safe to read the last as a whole.
    let mut buffer = vec![Record::default(); len as usize / size_of::<Record>() + 2];
    // SAFETY: the buffer is longer than `len`.
    if unsafe { GetLogicalProcessorInformationEx(RelationProcessorCore, buffer.as_mut_ptr(), &mut len) } == 0 {
        return None;
    }
    let mut cores = Vec::new();
    let mut offset = 0;
    while offset < len as usize {
        // SAFETY: a whole record fits after any offset below `len`, and any bytes are a valid one.
        let record = unsafe { buffer.as_ptr().byte_add(offset).read_unaligned() };
        // SAFETY: only cores were asked for.
        let core = unsafe { record.Anonymous.Processor };
        let [place] = core.GroupMask;
        cores.push(WindowsCore { efficiency_class: core.EfficiencyClass, group: place.Group, mask: place.Mask });
        offset += (record.Size as usize).max(1);
    }
    let mut allowed = 0;
    // SAFETY: both pointers are to locals. A failure leaves 0.
    unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut allowed, &mut 0) };
    fast_windows_cores(&cores, allowed)
}

/// `allowed` is the process's affinity mask, or 0 if that is unknown. It means nothing where there are several groups.
#[cfg(any(windows, test))]
fn fast_windows_cores(cores: &[WindowsCore], allowed: usize) -> Option<usize> {
    let allows_all = allowed == 0 || cores.iter().any(|core| core.group != 0);
    let classes = cores.iter().filter(|core| allows_all || core.mask & allowed != 0).map(|core| core.efficiency_class);
    let fastest = classes.clone().max()?;
    Some(classes.filter(|&class| class == fastest).count())
}

#[cfg(not(any(target_os = "linux", target_os = "android", target_vendor = "apple", windows)))]
fn fast_cores() -> Option<usize> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Processors 0 to 7 are four cores of two threads; 8 to 11 are slower, in Intel's way or in Arm's.
    fn cores(allowed: &str, is_arm: bool) -> Option<usize> {
        fast_linux_cores(|path| {
            let numbered = path.strip_prefix("/sys/devices/system/cpu/cpu").and_then(|rest| rest.split_once('/'));
            match numbered.map(|(cpu, file)| (cpu.parse::<usize>().unwrap(), file)) {
                Some((cpu, "cpu_capacity")) => is_arm.then(|| ["1024\n", "850\n", "400\n"][cpu / 4].into()),
                Some((cpu, _)) if cpu < 8 => Some(format!("{}-{}\n", cpu & !1, cpu | 1)),
                Some((cpu, _)) => Some(format!("{cpu}\n")),
                None if path.contains("atom") => (!is_arm).then(|| "8-11\n".into()),
                None => Some(format!("Name:\tgame\nCpus_allowed_list:\t{allowed}\n")),
            }
        })
    }

    #[test]
    fn default_threads_count_the_fast_cores_that_are_allowed() {
        for is_arm in [false, true] {
            assert_eq!(["0-11", "0-1,4,9", "8-10"].map(|allowed| cores(allowed, is_arm)), [4, 2, 3].map(Some));
        }
    }

    #[test]
    fn apples_efficiency_cores_are_left_out() {
        let cores = |levels: &[(&str, u32)]| {
            let mut values = std::collections::HashMap::new();
            for (level, (name, count)) in levels.iter().enumerate() {
                values.insert("hw.nperflevels".to_owned(), (levels.len() as u32).to_ne_bytes().to_vec());
                values.insert(format!("hw.perflevel{level}.name"), format!("{name}\0").into_bytes());
                values.insert(format!("hw.perflevel{level}.physicalcpu"), count.to_ne_bytes().to_vec());
            }
            fast_apple_cores(|name| values.get(name).cloned())
        };
        assert_eq!(cores(&[("Performance", 4), ("Efficiency", 6)]), Some(4));
        assert_eq!(cores(&[("Super", 6), ("Performance", 12)]), Some(18));
        assert_eq!(cores(&[]), None, "before macOS 12 there are no levels");
    }

    #[test]
    fn windows_counts_the_fastest_class_that_is_allowed() {
        // Six fast cores of two threads, then eight efficiency cores.
        let fast = (0..6).map(|core| WindowsCore { efficiency_class: 1, group: 0, mask: 0b11 << (2 * core) });
        let slow = (12..20).map(|cpu| WindowsCore { efficiency_class: 0, group: 0, mask: 1 << cpu });
        let mut cores: Vec<_> = fast.chain(slow).collect();
        let counts = [0xf_ffff, 0, 0x0_1007, 0x7_0000].map(|allowed| fast_windows_cores(&cores, allowed));
        assert_eq!(counts, [6, 6, 2, 3].map(Some));
        cores.push(WindowsCore { efficiency_class: 1, group: 1, mask: 1 });
        assert_eq!(fast_windows_cores(&cores, 1), Some(7));
    }
}
