//! Names the shared library, so that programs find it by name and not by the path that they were linked with.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The ABI only grows, so the name carries no version.
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        // rustc would also export the C functions of our dependencies, which reach the linker as archives.
        Ok("linux") => println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libengine.so,--exclude-libs,ALL"),
        Ok("macos") => println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/libengine.dylib"),
        _ => {}
    }
}
