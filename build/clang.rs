//! Compiles and links ck-shim.

use std::path::Path;

use crate::Result;
use crate::architectures::{AMD, Architectures};
use crate::hip_toolchain::Hip;
use crate::needs::Needs;
use crate::objects::{Built, EXPORTS, Sources, devices_flag, link};
use crate::sysroot::{LINK_FLAGS, Sysroot};

/// A file, so that `bench/disassembly.py` can build stock ck_tile in the same way.
const FLAGS: &str = include_str!("../ck-shim/flags.txt");

pub fn build_shim(
    toolchain: &Hip,
    architectures: &Architectures,
    sysroot: Option<&Sysroot>,
) -> Result<Built> {
    let clang = &toolchain.clang;
    let devices = architectures.iter().map(|&number| ((AMD.name)(number), [number, number, 0]));
    let flags: Vec<_> = (FLAGS.lines().filter(|line| !line.starts_with('#')))
        .flat_map(|line| line.split_whitespace().map(String::from))
        .chain(architectures.iter().map(|&number| format!("--offload-arch={}", (AMD.name)(number))))
        .chain([devices_flag(devices)])
        .collect();

    let identity = toolchain.identity.clone() + sysroot.map_or("", |given| &given.identity);
    let sources = Sources { folder: "ck-shim", identity: &identity };
    let start = || {
        let mut command = clang.command();
        command.args(sysroot.iter().flat_map(|given| &given.clang_flags));
        command
    };
    let compile = |source: &Path, needs: &Needs| {
        if *needs != (Needs { is_slow: needs.is_slow, ..Needs::default() }) {
            return Err(format!("{}: `// build:` takes only `slow` here", source.display()).into());
        }
        let mut command = start();
        // Otherwise OFFLOAD_BUNDLER_COMPRESS would override `--no-offload-compress`.
        command.env("OFFLOAD_BUNDLER_IGNORE_ENV_VAR", "1");
        // An installed ROCm has a ck_tile of its own, which must come later.
        command.arg("-isystem").arg(&toolchain.ck_tile);
        command.arg("-isystem").arg(clang.root.join("include"));
        command.arg(format!("--rocm-path={}", clang.root.display()));
        if let Some(fetched) = &clang.fetched {
            command.arg(format!("--rocm-device-lib-path={}/amdgcn/bitcode", fetched.display()));
        }
        sources.compile(source, command, &flags, |_| Ok(())).map(Some)
    };
    let objects = sources.compile_all(compile)?;
    let linker = format!("-Wl,--no-undefined,--strip-all,--version-script={EXPORTS}");
    let libraries = if sysroot.is_some() { &LINK_FLAGS[..] } else { &["-ldl"] };
    link(start(), &[&["-shared", &linker], libraries].concat(), &objects)
}
