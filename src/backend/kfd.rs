//! The AMD GPUs that the kernel's driver lists. The build script reads this file too.

use std::path::Path;
use std::{env, fs};

/// The architecture of each, such as 0x90a, whether or not a runtime knows it.
pub(crate) fn architectures() -> impl Iterator<Item = u32> {
    // That variable gives AMD's runtime another list, so it does so here.
    let topology = env::var_os("HSA_MODEL_TOPOLOGY");
    let topology = topology.unwrap_or("/sys/class/kfd/kfd/topology".into());
    let nodes = fs::read_dir(Path::new(&topology).join("nodes")).into_iter().flatten().flatten();
    nodes.filter_map(|node| architecture(&fs::read_to_string(node.path().join("properties")).ok()?))
}

/// The driver writes gfx90a as 90010, and a CPU's node as 0.
fn architecture(properties: &str) -> Option<u32> {
    let version = properties.lines().find_map(|line| line.strip_prefix("gfx_target_version "))?;
    let version: u32 = version.parse().ok().filter(|&version| version > 0)?;
    let name = format!("{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100);
    u32::from_str_radix(&name, 16).ok()
}
