//! Has LLVM decode a kernel's machine code.

use std::io::Write;
use std::ops::Range;
use std::process::Stdio;

use super::Unusable;
use crate::llvm;

/// The address and the text of each instruction in a range of a code object.
pub fn disassemble(elf: &[u8], code: &Range<u64>) -> Result<(Vec<u64>, Vec<String>), Unusable> {
    let failed = |error| Unusable(format!("cannot run llvm-objdump: {error}"));
    let mut child = llvm::command("llvm-objdump")?
        .args(["--disassemble", "--disassemble-zeroes", "-"])
        .arg(format!("--start-address={}", code.start))
        .arg(format!("--stop-address={}", code.end))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(failed)?;
    // It reads all of its input before it writes, so the pipes cannot deadlock.
    let sent = child.stdin.take().expect("stdin is piped").write_all(elf);
    let output = child.wait_with_output().map_err(failed)?;
    if !output.status.success() {
        let reason = String::from_utf8_lossy(&output.stderr);
        return Err(format!("llvm-objdump failed: {}", reason.trim()).into());
    }
    sent.map_err(failed)?;

    let text = String::from_utf8_lossy(&output.stdout);
    let lines = text.lines().filter(|line| line.starts_with('\t'));
    let parse = |line| parse_line(line).ok_or_else(|| format!("unreadable disassembly: {line}"));
    let (addresses, listing): (Vec<_>, _) = lines.map(parse).collect::<Result<_, _>>()?;
    if addresses.first() != Some(&code.start) {
        return Err("llvm-objdump gave no code for the kernel's entry".into());
    }
    Ok((addresses, listing))
}

/// A line has the form `s_nop 0 // 000000001600: BF800000`.
fn parse_line(line: &str) -> Option<(u64, String)> {
    let (instruction, comment) = line.split_once("//")?;
    let address = u64::from_str_radix(comment.split_once(':')?.0.trim(), 16).ok()?;
    Some((address, instruction.trim().to_owned()))
}
