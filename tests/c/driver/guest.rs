//! The library as a guest in a process. These programs measure or limit the process, so they run without sanitizers.

use std::fs;
use std::process::Command;

use crate::output_of;
use crate::programs::{SHARED, build, start};

#[test]
fn memory_threads_files_and_time_are_bounded_and_given_back() {
    // Blocks in glibc's per-thread cache would count as in use.
    let exact_heap = ["env", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0"];
    assert_eq!(start(&build("tests/c/resources.c", SHARED), &exact_heap), "");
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
