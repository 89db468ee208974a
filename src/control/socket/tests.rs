use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::*;
use crate::reactor::new_token;

fn pair() -> [Socket; 2] {
    <[UnixStream; 2]>::from(UnixStream::pair().unwrap()).map(|end| Socket::received(end.into()).unwrap())
}

fn control(socket: Socket, is_dialler: Option<bool>) -> ControlSocket {
    let reactor = Reactor::new(Duration::MAX, crate::registry::CounterAllocator::new().unwrap()).unwrap();
    ControlSocket::new(socket, None, is_dialler, reactor, new_token())
}

fn say(socket: &mut ControlSocket, numbers: std::ops::Range<u64>) {
    numbers.for_each(|number| socket.send(&Message::NoticeCredit(number), None));
}

fn hear(socket: &mut ControlSocket) -> Vec<u64> {
    let mut messages = Vec::new();
    while socket.receive(&mut messages).unwrap() {}
    let number = |(message, _)| if let Message::NoticeCredit(number) = message { Some(number) } else { None };
    messages.into_iter().filter_map(number).collect()
}

fn join(dialler: &mut ControlSocket, listener: &mut ControlSocket, slot: usize, generation: u64) {
    let ([near, far], rejoin) = (pair(), Rejoin { slot, generation, link: 0 });
    listener.add_strand(far, rejoin).unwrap();
    dialler.add_strand(near, rejoin).unwrap();
}

#[test]
fn a_peer_that_leaves_512_descriptors_unread_is_clogged() {
    let [near, _far] = pair();
    let mut socket = control(near, None);
    while socket.strands().all(|strand| strand.unsent_bytes() == 0) {
        socket.send(&Message::Ping, None);
    }
    for _ in 0..512 {
        assert!(!socket.is_clogged());
        socket.send(&Message::Ping, Some(std::fs::File::open("/dev/null").unwrap().into()));
    }
    assert!(socket.is_clogged());
}

#[test]
fn what_a_dead_strand_swallowed_comes_once_and_in_order_on_the_next() {
    let ([near, _lost_there], [far, _lost_here]) = (pair(), pair());
    let (mut dialler, mut listener) = (control(near, Some(true)), control(far, Some(false)));
    say(&mut dialler, 0..3);
    say(&mut listener, 10..12);
    join(&mut dialler, &mut listener, 0, 1);
    say(&mut dialler, 3..4);
    assert_eq!((hear(&mut listener), hear(&mut dialler)), (vec![0, 1, 2, 3], vec![10, 11]));
    // Two replacements in a row, of which the listener sees both at once.
    join(&mut dialler, &mut listener, 0, 2);
    say(&mut listener, 12..13);
    join(&mut dialler, &mut listener, 0, 3);
    say(&mut dialler, 4..5);
    assert_eq!((hear(&mut listener), hear(&mut dialler)), (vec![4], vec![12]));
}

#[test]
fn two_strands_give_each_message_once_and_the_log_empties() {
    let [near, far] = pair();
    let (mut dialler, mut listener) = (control(near, Some(true)), control(far, Some(false)));
    say(&mut dialler, 0..2);
    join(&mut dialler, &mut listener, 1, 1);
    say(&mut dialler, 2..5);
    assert_eq!(hear(&mut listener), [0, 1, 2, 3, 4]);
    listener.send(&Message::Ping, None);
    assert_eq!((hear(&mut dialler), dialler.log.as_ref().unwrap().bytes), (vec![], 0));
}

#[test]
fn a_strand_that_its_dialler_gave_up_ends_nothing_and_a_real_end_is_seen() {
    let [near, far] = pair();
    let (mut dialler, mut listener) = (control(near, Some(true)), control(far, Some(false)));
    let [given_up, far] = pair();
    listener.add_strand(far, Rejoin { slot: 0, generation: 1, link: 0 }).unwrap();
    drop(given_up);
    say(&mut dialler, 0..1);
    assert_eq!(hear(&mut listener), [0]);
    drop(dialler);
    assert_eq!(listener.receive(&mut Vec::new()).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
}

#[test]
fn the_reset_of_one_strand_of_two_ends_nothing() {
    let ([near, firewall], [far, _lost]) = (pair(), pair());
    let (mut dialler, mut listener) = (control(near, Some(true)), control(far, Some(false)));
    join(&mut dialler, &mut listener, 1, 1);
    say(&mut dialler, 0..1);
    // Closing a socket that has unread bytes resets it.
    drop(firewall);
    say(&mut listener, 10..11);
    assert_eq!((hear(&mut listener), hear(&mut dialler)), (vec![0], vec![10]));
    assert_eq!(dialler.health().map(|strand| strand.is_some()), [false, true]);
    drop(listener);
    dialler.receive(&mut Vec::new()).unwrap_err();
}
