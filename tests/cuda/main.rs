//! The CUDA back end and its kernels, run through the stand-in driver. See `docs/contributing/gpu.md`.

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod encoders;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod failures;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod families;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod injected;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod kernels;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod library;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod pacing;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod passes;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod requests;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod scratch;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod self_test;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod steady;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod support;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod tiers;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod types;
mod variants;

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "the script needs Linux")]
fn fatbins_were_built_from_these_sources() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/build-kernels");
    let result = std::process::Command::new(script).arg("--hashes").output().unwrap();
    assert!(result.status.success(), "{}", String::from_utf8_lossy(&result.stderr));
}

#[test]
#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
#[ignore = "the stand-in driver needs Linux on x86-64, so the CUDA back end is NOT tested here"]
fn stand_in_is_available() {
    panic!("the stand-in driver needs Linux on x86-64");
}
