//! The shared library that Cargo builds beside this test, as a host links it.

use std::path::PathBuf;
use std::process::Command;

use testkit::{stand_in, tiny};

fn library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("libengine.so")
}

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, String::from_utf8_lossy(&output.stderr));
}

#[test]
fn the_c_options_reach_the_driver_and_not_a_toolkits_stub() {
    let folder = tempfile::tempdir().unwrap();
    let project = env!("CARGO_MANIFEST_DIR");
    let model = folder.path().join("gemma3");
    let program = folder.path().join("host");
    tiny::write("gemma3", &model);
    let mut compile = Command::new("g++");
    compile.args(["-Wall", "-Werror", "-Iinclude", "tests/cuda/host_context.cpp"]).current_dir(project);
    succeed(compile.arg(library()).arg(stand_in::folder().join("libcuda.so.1")).arg("-o").arg(&program));
    // An empty library, first on the path, has the name of a toolkit's stub.
    let stub = folder.path().join("libcuda.so");
    succeed(Command::new("g++").args(["-shared", "-x", "c++", "/dev/null", "-o"]).arg(stub));
    let search_path = std::env::join_paths([folder.path(), library().parent().unwrap(), stand_in::folder()]).unwrap();
    succeed(Command::new(program).arg(model).env("LD_LIBRARY_PATH", search_path));
}

/// A test build is larger than a release, so it bounds both.
#[test]
fn the_library_with_all_kernels_is_under_thirty_megabytes() {
    let stripped = tempfile::NamedTempFile::new().unwrap();
    succeed(Command::new("strip").arg(library()).arg("-o").arg(stripped.path()));
    let bytes = std::fs::metadata(&stripped).unwrap().len();
    assert!(bytes < 30_000_000, "{bytes} bytes");
}
