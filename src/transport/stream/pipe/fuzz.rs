//! An entry point that scribbles on a pipe's shared words, and panics if a promise breaks.

use super::{HALF, LINE, Pipe, RECORD, Relaxed, word_at};
use crate::registry::fuzz::{pair, settings_and_rest};

/// Each step has the far end send or overwrite a word, or the near end receive or send.
pub fn fuzz_pipe(bytes: &[u8]) {
    let (near, far) = pair();
    let mut far = Pipe::create(far).expect("a pipe starts");
    let mut near = Pipe::join(near).expect("it has been made");
    for step in settings_and_rest(bytes).1.chunks_exact(10) {
        let value = u64::from_le_bytes(step[2..].try_into().expect("it is that long"));
        let len = 1 + value as usize % RECORD;
        match step[0] % 6 {
            0 => drop(far.send(len, |_, _| ())),
            1 => drop(near.send(len, |into, _| assert_eq!(into.len(), len))),
            2 => _ = near.arm(true, true),
            // Every position and every length starts a line.
            3 => word_at(&far.memory, usize::from(step[1]) * LINE + HALF * usize::from(step[0] >> 7))
                .store(value, Relaxed),
            _ => {
                let Ok(arrived) = near.arrived() else { return };
                let mut record = Vec::new();
                arrived.append_to(&mut record);
                assert!(record.len() <= RECORD);
                near.consume(record.len().min(len));
            }
        }
    }
}
