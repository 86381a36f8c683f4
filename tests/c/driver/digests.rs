//! The recorded digests, through the C interface.

use std::fs;
use std::process::Command;

use testkit::same_bits::{RECORDED, write_cases};

use crate::programs::{SHARED, build, start};

#[test]
fn c_gets_the_recorded_digests() {
    let folder = build("tests/c/digests.c", SHARED);
    write_cases(folder.path());
    fs::write(folder.path().join("digests.txt"), RECORDED).unwrap();
    assert_eq!(start(&folder, &[]), RECORDED);
}

#[test]
#[ignore = "needs the DLL and Wine; `.ci/run windows` runs it"]
fn the_windows_dll_gives_the_recorded_digests() {
    let program = std::env::var_os("LIBENGINE_WINDOWS_DIGESTS").expect("scripts/test-windows names the program");
    let folder = tempfile::tempdir().unwrap();
    write_cases(folder.path());
    fs::write(folder.path().join("digests.txt"), RECORDED).unwrap();
    let output = Command::new("wine").arg(program).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8(output.stdout).unwrap().replace('\r', ""), RECORDED);
}
