//! Reads what ptxas says of a source's kernels.

use std::path::Path;

const HOPPER: &str = "cutlass-shim/sm90";

/// All that three or four warpgroups can have, as `kShareTheFile` of cutlass-shim/sm90 assumes.
fn hopper_registers(source: &Path) -> String {
    let is_activated = source.starts_with(Path::new(HOPPER).join("activated"));
    format!("Used {} registers", if is_activated { 128 } else { 168 })
}

/// Gives a warning if a kernel is slower than it should be, as after a spill or with serialised
/// wgmma. A strict build fails for that. Any build fails for a kernel that would hang.
pub fn review(source: &Path, log: &str, is_strict: bool) -> Result<Option<String>, String> {
    let (name, registers) = (source.display(), hopper_registers(source));
    let hangs = |line: &&str| line.contains(" registers,") && !line.contains(&registers);
    if let Some(line) = log.lines().find(hangs).filter(|_| source.starts_with(HOPPER)) {
        return Err(format!("{name} has a register count that would hang it\n{line}"));
    }
    let signs = ["ptxas warning", "wgmma", "warpgroup."];
    match log.lines().find(|line| signs.iter().any(|sign| line.contains(sign))) {
        Some(line) if is_strict => Err(format!("{name} would be slow\n{line}")),
        line => Ok(line.map(|line| format!("{name} is right, but may be slow: {line}"))),
    }
}
