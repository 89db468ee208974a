//! Prints the public items in a file of rustdoc's JSON, one a line.

use std::collections::HashSet;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args().nth(1).ok_or("usage: list-rust-items FILE.json")?;
    let listing = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?.to_string();
    let modules: HashSet<_> = listing.lines().filter_map(|line| line.strip_prefix("pub mod ")).collect();
    for piece in listing.split_inclusive(|character| !is_in_path(character)) {
        print!("{}", without_private_modules(piece, &modules));
    }
    Ok(())
}

fn is_in_path(character: char) -> bool {
    character.is_alphanumeric() || character == '_' || character == ':'
}

/// Shows a type or trait of a private module as `private::Name`, so that moving it does not change the listing.
fn without_private_modules(path: &str, public_modules: &HashSet<&str>) -> String {
    let Some(start) = path.find(char::is_uppercase) else { return path.into() };
    let (module, item) = path.split_at(start);
    let module = module.trim_end_matches("::");
    if module.starts_with("farwrite::") && !public_modules.contains(module) {
        return format!("private::{item}");
    }
    path.into()
}
