//! Gives the library its soname.

fn main() {
    // Every release keeps earlier programs working, so the number never changes.
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libgroupmm.so.0");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
