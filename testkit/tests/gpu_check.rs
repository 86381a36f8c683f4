//! `gpu-check` in its small mode, through the stand-in driver.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tempfile::TempDir;

/// A folder for the report. It is also the whole search path, which hides any PyTorch, as that needs a real driver.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn install(&self, program: &str, script: &str) {
        let path = self.0.path().join(program);
        std::fs::write(&path, format!("#!/bin/sh\n{script}\n")).unwrap();
        std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn gpu_check(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-check"));
        command.env("LD_LIBRARY_PATH", testkit::stand_in::folder()).env("PATH", self.0.path()).args(arguments);
        command
    }

    /// Requires the exit status, and that the report holds each phrase.
    #[track_caller]
    fn expect(&self, command: &mut Command, status: i32, phrases: &[&str]) {
        let report = self.0.path().join("report.txt");
        let output = command.arg("--small").arg(&report).output().unwrap();
        let text = std::fs::read_to_string(report).unwrap();
        assert_eq!(output.status.code(), Some(status), "{text}");
        for phrase in phrases {
            assert!(text.contains(phrase), "no {phrase} in\n{text}");
        }
    }
}

#[test]
fn the_checks_pass_on_a_sound_card() {
    let machine = Machine::new();
    // The `cuda` tests run the other checks of ops.
    let parts = "check/ops/later-nan,check/tiers,check/self-test,check/shapes,check/races";
    let phrases = ["passed check/shapes/toy-experts", "passes gave the same bits", "11 passed, 0 skipped, 0 failed"];
    machine.expect(&mut machine.gpu_check(&["--only", parts]), 0, &phrases);
}

#[test]
fn every_measurement_runs_and_says_that_its_timings_mean_nothing() {
    let machine = Machine::new();
    let workloads = ["prefill", "decode", "sampled", "squad", "crowd", "deep", "town", "by variant", "rows streamed"];
    let kernels = ["TOPS", "product_narrow", "combine_experts", "delta_scan", "The trial takes", "late prefetch"];
    let stepping = ["a frame loop", "with a grammar", "10% duty", "1 thread)"];
    let others = ["MEANINGLESS", "SKIPPED speed/toy/torch", "7 passed, 1 skipped, 0 failed"];
    let phrases = [&workloads[..], &kernels, &stepping, &others].concat();
    machine.expect(&mut machine.gpu_check(&["--only", "card,speed"]), 0, &phrases);
}

#[test]
fn a_wrong_result_or_a_crash_fails_its_own_part_and_spoils_no_other() {
    let machine = Machine::new();
    let parts = "check/shapes/toy-experts,check/shapes/toy-recurrent,speed/cpu";
    let mut command = machine.gpu_check(&["--only", parts]);
    // Spoilt places of rows make the next kernel run past its memory.
    command.env("STAND_IN_FAULTY_KERNELS", "[pd][le][al][ct][ea]_[rs]*");
    let phrases = ["It ended with signal", "against the CPU", "passed speed/cpu", "1 passed, 0 skipped, 2 failed"];
    machine.expect(&mut command, 1, &phrases);
}

#[test]
fn a_result_that_changes_between_repeats_is_found() {
    let machine = Machine::new();
    let mut command = machine.gpu_check(&["--only", "check/races/toy"]);
    // Only a forced variant runs this kernel on so few rows.
    command.env("STAND_IN_FAULTY_KERNELS", "product_wide*");
    machine.expect(&mut command, 1, &["differs from the first"]);
}

#[test]
fn a_part_that_hangs_is_stopped() {
    let machine = Machine::new();
    // It lasts as long as the part that started it.
    machine.install("python3", "while kill -0 $PPID; do /bin/sleep 0.1; done");
    let mut command = machine.gpu_check(&["--only", "speed/toy/torch", "--timeout", "1"]);
    machine.expect(&mut command, 1, &["taking too long", "FAILED speed/toy/torch"]);
}

#[test]
fn the_sanitizer_is_given_checks_to_run_and_its_verdict_counts() {
    let machine = Machine::new();
    let script = r#"case $2 in
        memcheck) while [ "$2" != --here ]; do shift; done; exec "$@" --list ;;
        racecheck) echo "========= RACECHECK SUMMARY: 1 hazard displayed"; exit 1 ;;
        *) echo "========= Error: Device not supported"; exit 1 ;;
    esac"#;
    machine.install("compute-sanitizer", script);
    let phrases = ["check/self-test/toy-experts", "1 hazard", "FAILED sanitize/racecheck", "1 passed, 1 skipped"];
    machine.expect(&mut machine.gpu_check(&["--only", "sanitize"]), 1, &phrases);
}

#[test]
fn parts_are_listed_without_a_driver_and_an_unknown_name_is_refused() {
    let machine = Machine::new();
    let listed = machine.gpu_check(&["--list"]).env_remove("LD_LIBRARY_PATH").output().unwrap();
    let text = String::from_utf8(listed.stdout).unwrap();
    for name in ["check/ops/attention", "check/races/qwen-experts", "speed/llama-8b/q4_k_m", "sanitize/racecheck"] {
        assert!(text.lines().any(|line| line == name), "no {name} in\n{text}");
    }
    let refused = machine.gpu_check(&["--only", "check/race"]).output().unwrap();
    assert_eq!(refused.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&refused.stderr).contains("no part is named check/race"));
}

#[test]
fn a_vulkan_device_is_checked_and_measured_too() {
    let machine = Machine::new();
    let loader = std::path::PathBuf::from(std::env::var_os("LIBENGINE_VULKAN_LOADER").expect("run scripts/test"));
    let parts = "card,check/ops/later-nan,check/tiers,speed/frames,speed/toy/q4_0";
    let mut command = machine.gpu_check(&["--device", "vulkan", "--device-index", "0", "--only", parts]);
    let phrases = ["llvmpipe", "TOPS", "product_split 1 Q4_0", "cooperative matrices", "5 passed, 0 skipped, 0 failed"];
    machine.expect(command.env("LD_LIBRARY_PATH", loader.parent().unwrap()), 0, &phrases);
}
