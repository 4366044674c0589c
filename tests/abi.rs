//! The committed bindings are what bindgen makes of the shim's header, so users need no libclang.

use std::{env, fs};

const BINDINGS: &str = "src/backend/abi.rs";

#[test]
#[ignore = "it needs libclang, which ci/test.sh provides"]
fn bindings_match_the_header() {
    let generated = bindgen::builder()
        .header("include/groupmm_shim.h")
        .raw_line("//! Made by bindgen from `include/groupmm_shim.h`; see `tests/abi.rs`.")
        .raw_line("#![allow(non_camel_case_types, dead_code, unsafe_code)]")
        .raw_line("#![allow(clippy::undocumented_unsafe_blocks)]")
        .disable_header_comment()
        .allowlist_type("gmm_.*")
        .allowlist_var("GMM_.*")
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate()
        .expect("bindgen reads the header")
        .to_string();
    if env::var_os("UPDATE_BINDINGS").is_some() {
        fs::write(BINDINGS, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(BINDINGS).unwrap() == generated,
        "{BINDINGS} is stale; rerun this test with UPDATE_BINDINGS=1"
    );
}
