//! `gpu-check`'s measuring code, through the stand-in driver. Its checks are those of the `cuda` tests.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

use std::process::Command;

#[test]
fn the_report_has_every_part_and_says_that_its_timings_mean_nothing() {
    let report = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-check"));
    // An empty search path hides any PyTorch, which would need a real driver.
    command.env("LD_LIBRARY_PATH", testkit::stand_in::folder()).env("PATH", "");
    let status = command.arg("--no-checks").arg(report.path()).output().unwrap().status;
    let text = std::fs::read_to_string(&report).unwrap();
    assert!(status.success(), "{status}\n{text}");
    let workloads = ["prefill", "decode", "squad", "crowd", "deep", "town"];
    let others = ["MEANINGLESS", "TOPS", "product_narrow_Q4_K", "by tile", "rows streamed", "SKIPPED: cannot run"];
    for part in workloads.into_iter().chain(others) {
        assert!(text.contains(part), "no {part} in\n{text}");
    }
}
