//! Checks that the interpreter knows every instruction in some code objects (plain ELF files).

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs};

use groupmm_emulator::code::CodeObject;

fn main() -> ExitCode {
    let paths: Vec<_> = env::args().skip(1).collect();
    if paths.is_empty() {
        eprintln!("usage: decode CODE_OBJECT...");
        return ExitCode::from(2);
    }
    let mut status = ExitCode::SUCCESS;
    for path in paths {
        if let Err(error) = check(&path) {
            eprintln!("{path}: {error}");
            status = ExitCode::FAILURE;
        }
    }
    status
}

fn check(path: &str) -> Result<(), Box<dyn Error>> {
    let object = CodeObject::parse(&fs::read(path)?)?;
    let (mut instructions, mut failures) = (0, 0);
    for kernel in object.kernels() {
        match kernel.check() {
            Ok(count) => instructions += count,
            Err(reason) => {
                eprintln!("{path}: {:.100}: {reason}", kernel.name());
                failures += 1;
            }
        }
    }
    let kernels = object.kernels().len();
    if failures > 0 {
        return Err(format!("{failures} of {kernels} kernels do not decode").into());
    }
    println!("{path}: {kernels} kernels, {instructions} instructions");
    Ok(())
}
