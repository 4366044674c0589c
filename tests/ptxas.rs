//! What the build makes of ptxas's remarks.

#[path = "../build/ptxas.rs"]
mod ptxas;

use std::path::Path;

use rstest::rstest;

const SOURCE: &str = "family/gemm.cu";

const CLEAN: &str = "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 168 registers, used 1 barriers";
const SPILL: &str = "ptxas warning : Registers are spilled to local memory in function '_Z1kPf', \
                     1580 bytes spill stores, 1596 bytes spill loads";
const SERIALISED: &str = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async \
                          instructions are serialized";

#[rstest]
fn a_slow_kernel_fails_only_a_strict_build(
    #[values(None, Some(168))] registers: Option<u32>,
    #[values(SPILL, SERIALISED)] remark: &str,
) {
    let (source, log) = (Path::new(SOURCE), format!("{CLEAN}\n{remark}"));
    assert_eq!(ptxas::review(source, registers, CLEAN, true), Ok(None));
    assert!(ptxas::review(source, registers, &log, false).unwrap().unwrap().contains(remark));
    assert!(ptxas::review(source, registers, &log, true).unwrap_err().contains(remark));
}

#[test]
fn a_kernel_that_would_hang_fails_every_build() {
    let log = CLEAN.replace("168", "160");
    assert!(ptxas::review(Path::new(SOURCE), Some(168), &log, false).unwrap_err().contains("hang"));
    assert_eq!(ptxas::review(Path::new(SOURCE), None, &log, false), Ok(None));
}
