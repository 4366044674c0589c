//! Each layer of the core imports only those below it, as docs/architecture.md lists them.

use std::fs;

/// From the bottom. What is not here may import anything, and no layer may import it.
const LAYERS: [&[&str]; 8] = [
    &["error", "ir"],
    &["host", "options", "settings", "select"],
    &["backend"],
    &["selftest"],
    &["device"],
    &["stream", "view"],
    &["tensor"],
    &["plan"],
];

/// What a source file names at the crate's root, outside its comments and its unit tests.
fn imports(source: &str) -> Vec<&str> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let paths = lines.flat_map(|line| line.split("crate::").skip(1));
    paths.map(|path| path.split(|c: char| !c.is_alphanumeric()).next().unwrap()).collect()
}

#[test]
fn no_layer_imports_one_beside_or_above_it() {
    let level = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    let mut checked = Vec::new();
    for entry in walkdir::WalkDir::new("src") {
        let path = entry.unwrap().into_path();
        let parts =
            Vec::from_iter(path.iter().map(|part| part.to_str().unwrap().trim_end_matches(".rs")));
        let (true, Some(module)) = (path.is_file() && !parts.contains(&"tests"), parts.get(1))
        else {
            continue;
        };
        let Some(own) = level(module) else { continue };
        for import in imports(&fs::read_to_string(&path).unwrap()) {
            // The error's macros name it by its public path.
            let is_own = import == *module || (*module, import) == ("error", "Error");
            let is_below = level(import).is_some_and(|theirs| theirs < own);
            assert!(is_own || is_below, "{} imports `crate::{import}`", path.display());
        }
        checked.push(module.to_string());
    }
    assert!(LAYERS.concat().iter().all(|module| checked.iter().any(|it| it == module)));
}
