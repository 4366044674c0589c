//! The committed bindings are what bindgen makes of the headers, so users need no libclang.

use std::{env, fs};

use rstest::rstest;

#[rstest]
#[case::shim("include/groupmm_shim.h", "gmm", "src/backend/abi.rs")]
#[case::c_api("include/groupmm.h", "groupmm", "capi/src/types.rs")]
#[ignore = "it needs libclang, which ci/test.sh provides"]
fn bindings_match_the_header(#[case] header: &str, #[case] prefix: &str, #[case] bindings: &str) {
    let generated = bindgen::builder()
        .header(header)
        .raw_line(format!("//! Made by bindgen from `{header}`; see `tests/abi.rs`."))
        .raw_line("#![allow(non_camel_case_types, dead_code, unsafe_code)]")
        .raw_line("#![allow(clippy::undocumented_unsafe_blocks)]")
        .disable_header_comment()
        .allowlist_type(format!("{prefix}_.*"))
        .allowlist_var(format!("{}_.*", prefix.to_uppercase()))
        .prepend_enum_name(false)
        .derive_default(true)
        .layout_tests(false)
        .generate()
        .expect("bindgen reads the header")
        .to_string();
    if env::var_os("UPDATE_BINDINGS").is_some() {
        fs::write(bindings, &generated).unwrap();
    }
    assert!(
        fs::read_to_string(bindings).unwrap() == generated,
        "{bindings} is stale; rerun this test with UPDATE_BINDINGS=1"
    );
}
