//! Each layer of the core imports only those below it, as docs/architecture.md lists them.

use std::fs;

/// From the bottom. What is not here may import anything, and no layer may import it.
const LAYERS: [&[&str]; 10] = [
    &["error", "ir"],
    &["host", "options", "settings"],
    &["profile"],
    &["backend", "select"],
    &["selftest"],
    &["device"],
    &["stream", "view"],
    &["tensor"],
    &["plan"],
    &["ops"],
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
    let root = fs::read_to_string("src/lib.rs").unwrap();
    let declared = root.lines().filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';'));
    let (modules, mut checked) = (Vec::from_iter(declared.map(String::from)), Vec::new());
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
            // `ops` is the public API, so it may use any name that the crate's root exports.
            let is_export = *module == "ops" && !modules.iter().any(|name| name == import);
            let is_below = level(import).is_some_and(|theirs| theirs < own);
            assert!(
                is_own || is_export || is_below,
                "{} imports `crate::{import}`",
                path.display()
            );
        }
        checked.push(module.to_string());
    }
    assert!(LAYERS.concat().iter().all(|module| checked.iter().any(|it| it == module)));
}
