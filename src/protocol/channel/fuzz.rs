//! An entry point that hands arbitrary headers to a receiver, and panics if a promise breaks.

use super::ReceiveWindow;
use super::ring::{HEADER, LINE, Layout, SLOTS};
use crate::memory::{Access, Extent, Span};
use crate::registry::fuzz::settings_and_rest;

/// A ring's headers, 8 bytes for each slot in turn.
pub fn fuzz_ring(bytes: &[u8]) {
    let (settings, bytes) = settings_and_rest(bytes);
    let capacity = [0, 8, 56, 57, 1000, 70_000][usize::from(settings % 6)];
    let layout = Layout::new(capacity).expect("it is small");
    let memory = Extent::adopt(vec![0u64; layout.bytes() / 8], Access::Everyone);
    let mut reader = ReceiveWindow::new(layout, memory.clone(), 1);
    let slots = memory.span_mut().expect("it is writable");
    for (number, header) in bytes.chunks_exact(HEADER).enumerate() {
        slots.after(number % SLOTS as usize * LINE).copy_from(Span::new(header));
        let Ok(Some(place)) = reader.look(1) else { return };
        assert!(reader.view(&place).len() <= capacity);
        reader.consume(&place);
        if reader.credit_is_due() {
            reader.credit_sent();
        }
    }
}
