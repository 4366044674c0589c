//! Prints the public items in a rustdoc JSON file, one on each line, as `cargo public-api` does.
//! That command has over ten times as many dependencies to compile as the library behind it.

use std::collections::BTreeSet;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args().nth(1).ok_or("name a rustdoc JSON file")?;
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let items = Vec::from_iter(api.items().map(|item| (item, item.to_string())));
    let is_trait_impl = |line: &str| line.starts_with("impl") && line.contains(" for ");
    for (item, line) in &items {
        let parent = items.iter().find(|(parent, _)| Some(parent.id()) == item.parent_id());
        // A trait fixes the signatures of its methods, and inherent blocks may be regrouped.
        let is_implied = match parent {
            Some((_, parent)) if is_trait_impl(parent) => !line.starts_with("pub type"),
            _ => line.starts_with("impl") && !is_trait_impl(line) && !line.contains(": "),
        };
        if !is_implied {
            println!("{line}");
        }
        // A new variant or field breaks a program that matches all of them, so it must alter a line.
        let members = items.iter().filter(|(member, text)| {
            member.parent_id() == Some(item.id()) && text.starts_with("pub groupmm::")
        });
        let members = BTreeSet::from_iter(members.map(|(_, text)| text));
        if !members.is_empty() && !line.contains("#[non_exhaustive]") {
            println!("{line} has {} members", members.len());
        }
    }
    Ok(())
}
