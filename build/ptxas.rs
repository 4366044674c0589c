//! Reads what ptxas says of a source's kernels.

use std::path::Path;

/// Gives a warning if a kernel is slower than it should be, as after a spill or with serialised
/// wgmma. A strict build fails for that. Any build fails for a kernel without the `registers` that
/// its source asks for, since its `setmaxnreg` would then wait for ever.
pub fn review(
    source: &Path,
    registers: Option<u32>,
    log: &str,
    is_strict: bool,
) -> Result<Option<String>, String> {
    let name = source.display();
    let hangs = |line: &&str| {
        let lacks = |count| !line.contains(&format!("Used {count} registers"));
        line.contains(" registers,") && registers.is_some_and(lacks)
    };
    if let Some(line) = log.lines().find(hangs) {
        return Err(format!("{name} has a register count that would hang it\n{line}"));
    }
    let signs = ["ptxas warning", "wgmma", "warpgroup."];
    match log.lines().find(|line| signs.iter().any(|sign| line.contains(sign))) {
        Some(line) if is_strict => Err(format!("{name} would be slow\n{line}")),
        line => Ok(line.map(|line| format!("{name} is right, but may be slow: {line}"))),
    }
}
