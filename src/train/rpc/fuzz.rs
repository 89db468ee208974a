//! An entry point that hands arbitrary chunks to the reader of tables' and services' messages.

use super::{Assembly, Chunk, WireError};
use crate::registry::fuzz::settings_and_rest;

/// Chunks of one stream, each after a byte that gives its length.
pub fn fuzz_framing(bytes: &[u8]) {
    let (mut rest, mut assembly) = (settings_and_rest(bytes).1, Assembly::default());
    while let Some((&len, tail)) = rest.split_first() {
        let chunk;
        (chunk, rest) = tail.split_at(tail.len().min(len.into()));
        let Ok(chunk) = Chunk::parse(chunk) else { return };
        match assembly.push::<WireError>(&chunk) {
            Ok(Some(_)) => drop(assembly.take_body(Default::default())),
            Ok(None) => {}
            Err(_) => return,
        }
    }
}
