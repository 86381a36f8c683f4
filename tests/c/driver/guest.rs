//! The library as a guest in a process. These programs measure or limit the process, so they run without sanitizers.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::programs::{SHARED, build, start};
use crate::{library_folder, output_of};

#[test]
fn memory_threads_files_and_time_are_bounded_and_given_back() {
    // Blocks in glibc's per-thread cache would count as in use.
    let exact_heap = ["env", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0"];
    assert_eq!(start(&build("tests/c/resources.c", SHARED), &exact_heap), "");
}

#[test]
fn pauses_threads_and_shared_workers_are_what_the_system_sees() {
    assert_eq!(start(&build("tests/c/controls.c", SHARED), &[]), "");
}

#[test]
fn under_any_memory_cap_calls_work_or_say_why_not() {
    assert_eq!(start(&build("tests/c/memory_cap.c", SHARED), &[]), "");
}

#[test]
fn locale_float_mode_signals_and_environment_stay_the_hosts() {
    let folder = build("tests/c/settings.c", SHARED);
    output_of(Command::new("localedef").args(["-i", "de_DE", "-f", "ISO-8859-1", "./comma"]).current_dir(&folder));
    assert_eq!(start(&folder, &["env", "LOCPATH=."]), "");
}

/// A driver that starts a thread when it is loaded, and has nothing else.
const THREADED_DRIVER: &str = r#"
    #define _GNU_SOURCE
    #include <pthread.h>
    #include <unistd.h>
    static void *idle(void *unused) { for (;;) pause(); }
    __attribute__((constructor)) static void start(void) {
        static pthread_t thread;
        pthread_create(&thread, 0, idle, 0);
        pthread_setname_np(thread, "driver");
    }"#;

#[test]
fn our_threads_and_the_drivers_take_none_of_the_hosts_signals() {
    let folder = build("tests/c/signals.c", SHARED);
    fs::write(folder.path().join("driver.c"), THREADED_DRIVER).unwrap();
    let flags = ["-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete", "driver.c", "-o", "libcuda.so.1"];
    output_of(Command::new("cc").args(flags).current_dir(&folder));
    assert_eq!(start(&folder, &["env", &with_driver_in(folder.path())]), "");
}

/// The setting of the environment that makes a program find `libcuda.so.1` in `folder`.
fn with_driver_in(folder: &Path) -> String {
    format!("LD_LIBRARY_PATH={}:{}", folder.display(), library_folder().display())
}

#[test]
fn a_forked_child_gets_errors_from_its_parents_engines_and_can_make_its_own() {
    assert_eq!(start(&build("tests/c/fork.c", SHARED), &[]), "");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_child_whose_parent_used_cuda_takes_the_cpu() {
    let stand_in = with_driver_in(testkit::stand_in::folder());
    assert_eq!(start(&build("tests/c/fork_cuda.c", SHARED), &["env", &stand_in]), "");
}

/// It has names that other engines export, and gives wrong answers unless its calls reach its own functions.
const SPEECH: &str = "
    int ggml_init(void) { return 1; }
    int quantize_row_q8_0(void) { return 20; }
    int blake3_hash_many_avx2(void) { return 300; }
    int llg_new_constraint(void) { return 4000; }
    int speech_works(void) { return ggml_init() + quantize_row_q8_0() + blake3_hash_many_avx2() + llg_new_constraint() == 4321; }";
/// It has an allocator, threads, unwinding and a panic hook of its own.
const RUST: &str = r#"
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
    static HOOKED: AtomicBool = AtomicBool::new(false);
    #[no_mangle]
    pub extern "C" fn rust_works() -> i32 {
        std::panic::set_hook(Box::new(|_| HOOKED.store(true, Relaxed)));
        (std::thread::spawn(|| panic!("its own")).join().is_err() && HOOKED.swap(false, Relaxed)).into()
    }"#;

#[test]
fn other_libraries_work_beside_it_in_any_order() {
    let folder = build("tests/c/neighbours.c", &["-ldl"]);
    fs::write(folder.path().join("speech.c"), SPEECH).unwrap();
    fs::write(folder.path().join("rust.rs"), RUST).unwrap();
    output_of(Command::new("cc").args(["-shared", "-fPIC", "speech.c", "-o", "libspeech.so"]).current_dir(&folder));
    output_of(Command::new("rustc").args(["--crate-type=cdylib", "rust.rs"]).current_dir(&folder));
    assert_eq!(start(&folder, &[]), "");
}

/// Unlike AddressSanitizer, valgrind sees the library's own loads and stores, and its use of unwritten memory.
#[test]
#[ignore = "needs valgrind; `.ci/run memcheck` runs it"]
fn valgrind_finds_nothing() {
    let valgrind = [
        "valgrind",
        "-q",
        "--error-exitcode=1",
        "--leak-check=full",
        "--show-leak-kinds=definite",
        "--errors-for-leak-kinds=definite",
        "--fair-sched=yes",
    ];
    for program in ["requests", "state", "features", "bad_input", "host"] {
        assert_eq!(start(&build(&format!("tests/c/{program}.c"), SHARED), &valgrind), "");
    }
}

#[test]
#[ignore = "needs qemu; `.ci/run old_cpu` runs it"]
fn the_shared_library_runs_on_a_processor_without_avx() {
    assert_eq!(start(&build("tests/c/requests.c", SHARED), &["qemu-x86_64", "-cpu", "qemu64"]), "");
}
