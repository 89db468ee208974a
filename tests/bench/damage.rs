//! A link that flips bits which its checksums miss.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Run, bench, listening};

const BIT: u8 = 0x10;

/// Headers and tables have runs of zeros, orders are text, and a handshake is shorter than this.
fn payload_in(bytes: &mut [u8]) -> Option<&mut [u8]> {
    let is_payload = |part: &[u8]| !part.is_ascii() && part.windows(4).all(|four| four != [0; 4]);
    bytes.chunks_exact_mut(512).find(|part| is_payload(part))
}

/// Flips `BIT` in four neighbouring bytes of as many pieces of payload as are `left`.
fn carry(mut from: TcpStream, mut to: TcpStream, left: &AtomicUsize) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        if let Some(payload) = payload_in(&mut buffer[..count])
            && left.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok()
        {
            payload[256..260].iter_mut().for_each(|byte| *byte ^= BIT);
        }
        if to.write_all(&buffer[..count]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

fn through_relay(harms: usize, arguments: &str) -> Run {
    through_relay_with(harms, arguments, |_, _| {})
}

/// Measures through a relay that does harm so many times. Both ends must come to the same verdict.
///
/// `meanwhile` gets the caller, and the harm that is left to do.
fn through_relay_with(harms: usize, arguments: &str, meanwhile: impl FnOnce(&Child, &AtomicUsize)) -> Run {
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = relay.local_addr().unwrap().to_string();
    // The relay holds this port on 127.0.0.1, so nothing has it on all addresses or on this one.
    let behind = address.replace("127.0.0.1", "127.79.0.1");
    let (listener, _) = listening(bench(&format!("--listen {behind}")).env("FARWRITE_ADVERTISE", &address));
    let left = Arc::new(AtomicUsize::new(harms));
    let watched = left.clone();
    std::thread::spawn(move || {
        for caller in relay.incoming().map(Result::unwrap) {
            let Ok(callee) = TcpStream::connect(&behind) else { continue };
            for (from, to) in [(&caller, &callee), (&callee, &caller)] {
                let (from, to, left) = (from.try_clone().unwrap(), to.try_clone().unwrap(), left.clone());
                to.set_nodelay(true).unwrap();
                std::thread::spawn(move || carry(from, to, &left));
            }
        }
    });
    let caller = bench(&format!("{arguments} --size 64K --transport tcp --connect {address}")).spawn().unwrap();
    meanwhile(&caller, &watched);
    let caller = Run::from(caller.wait_with_output().unwrap());
    Run::from(listener.wait_with_output().unwrap()).exits(caller.status.unwrap());
    caller
}

#[test]
fn verifying_all_finds_one_damaged_message_of_any_operation_and_says_where() {
    let ops = "write write-notify read channel blocks allreduce allgather reduce-scatter broadcast all-to-all reduce \
               gather scatter";
    for op in ops.split(' ') {
        let failed = through_relay(1, &format!("{op} --json --verify all")).exits(1);
        let row = &failed.rows()[0];
        assert!(row["verified"] == false && row["checked"] == "all", "{row}");
        let [offset, message, expected, found] =
            ["offset", "message", "expected", "found"].map(|key| row["wrong"][key].as_u64().unwrap());
        if !op.contains("reduce") {
            assert!(expected ^ found == u64::from(BIT) && row["wrong_messages"] == 1, "{row}");
        }
        failed.says(&["FAILED:", op, "wrong data", &format!("offset {offset} of message {message}")]);
    }
}

#[test]
fn sampling_finds_a_link_that_damages_every_message() {
    for op in ["write", "write-notify", "read", "channel", "blocks", "allreduce", "broadcast"] {
        through_relay(usize::MAX, op).exits(1).says(&[op, "WRONG"]).says(&["Verdict: FAILED"]);
    }
}

#[test]
fn wrong_data_in_a_row_that_is_interrupted_is_still_told() {
    let interrupt = |caller: &Child, left: &AtomicUsize| {
        // Many rounds have been checked by then.
        while left.load(SeqCst) > 0 {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        kill_process(Pid::from_child(caller), Signal::INT).unwrap();
    };
    through_relay_with(3000, "read --verify all --duration 200", interrupt).exits(130).says(&["FAILED:", "wrong data"]);
}

#[test]
fn a_relay_that_does_no_harm_passes() {
    through_relay(0, "write read allreduce --verify all").exits(0).says(&["3 measurements", "every byte checked"]);
}
