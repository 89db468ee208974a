//! Single connections that go dead or slow while both nodes live.

use std::time::Duration;

use farwrite::{Config, ErrorKind, Node, Rails, Reduce, Transport, within};

use crate::relay::Relay;
use crate::support::{Outcome, assert_mentions, comes_true, config, each, jobs_of};

const LIVENESS: Duration = Duration::from_secs(3);

fn watchful() -> Config {
    let mut config = config(Transport::Tcp);
    config.liveness = Some(LIVENESS);
    config
}

fn pair(relay: &Relay) -> [Node; 2] {
    [Node::listen_with("127.0.0.1:0", &watchful()).unwrap(), relay.node(&watchful())]
}

#[test]
fn an_idle_data_connection_that_goes_silent_loses_the_peer_at_both_ends() -> Outcome {
    let relay = Relay::new(Duration::ZERO);
    let [near, far] = pair(&relay);
    let (peer, back) = (near.connect(far.address())?, far.accept()?);
    let (mut tx, mut rx) = (peer.connect_tx::<u8>(0, 1)?, back.connect_rx::<u8>(0, 1)?);
    tx.write_remote(&[1]).and(rx.peek())?;
    relay.flows()[1].silence();
    let error = rx.peek().unwrap_err();
    assert_eq!(error.peer_id(), Some(near.id()));
    assert_mentions(error, &["data connection has been silent"]);
    assert!(comes_true(|| !peer.is_alive()));
    Ok(())
}

#[test]
fn a_slow_path_and_a_reader_that_pauses_are_not_dead() -> Outcome {
    // The write alone takes longer than the liveness limit.
    const LEN: usize = 4 << 20;
    let relay = Relay::new(LIVENESS / 12);
    let [near, far] = pair(&relay);
    let (inbox, peer) = (far.pool().alloc::<u8>("inbox", LEN)?, near.connect(far.address())?);
    let (mut queue, mut tx) = (peer.queue()?, peer.connect_tx::<u8>(0, 1)?);
    let unread = std::iter::from_fn(|| tx.try_write_remote(&[1]).unwrap().then_some(())).count();
    queue.write(&vec![7u8; LEN], &peer.segment("inbox")?)?;
    drop(queue);
    assert!(inbox.to_vec()? == vec![7; LEN]);
    let mut rx = far.accept()?.connect_rx::<u8>(0, 1)?;
    (0..unread).try_for_each(|_| rx.peek().map(drop))?;
    assert!(peer.is_alive());
    Ok(())
}

#[test]
fn a_new_queue_outlasts_rails_that_pass_their_probes_and_then_do_not_answer() -> Outcome {
    let mut config = config(Transport::Tcp);
    config.rails = Some(Rails::Count(2));
    let relay = Relay::new(Duration::ZERO);
    let (near, far) = (Node::listen_with("127.0.0.1:0", &config)?, relay.node(&config));
    let (dialler, dialled) = (near.connect(far.address())?, far.accept()?);
    for (peer, owner) in [(dialler, &far), (dialled, &near)] {
        let inbox = owner.pool().alloc::<u8>("inbox", 1)?;
        relay.refuse_in_bursts(16);
        peer.queue()?.write(&[7u8], &peer.segment("inbox")?)?;
        assert_eq!(inbox.to_vec()?, [7]);
    }
    Ok(())
}

#[test]
fn a_channel_delivers_the_writes_that_succeeded_and_not_the_one_that_timed_out() -> Outcome {
    let relay = Relay::new(Duration::from_millis(2));
    let (near, far) = (crate::support::node(Transport::Tcp), relay.node(&config(Transport::Tcp)));
    let (peer, back) = (near.connect(far.address())?, far.accept()?);
    for (tag, len) in [40, 9000, 300_000, 12 << 20].into_iter().enumerate() {
        let mut tx = peer.connect_tx::<u8>(tag as u64, 12 << 20)?;
        let mut write = |number: usize| {
            let message = vec![number as u8; if number < 3 { 9000 } else { len }];
            within(Duration::ZERO, || tx.write_remote(&message))
        };
        let (written, error) = (0..).find_map(|number| Some((number, write(number).err()?))).unwrap();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        drop(tx);
        let mut rx = back.connect_rx::<u8>(tag as u64, 12 << 20)?;
        let read: Vec<_> = std::iter::from_fn(|| rx.peek().ok().map(|message| message[message.len() - 1])).collect();
        assert_eq!(read, (0..written).map(|number| number as u8).collect::<Vec<_>>(), "of {len} bytes");
    }
    Ok(())
}

#[test]
fn a_read_that_a_dying_path_cut_off_is_never_done() -> Outcome {
    const LEN: usize = 32 << 20;
    let relay = Relay::new(Duration::from_millis(50));
    let (near, far) = (crate::support::node(Transport::Tcp), relay.node(&config(Transport::Tcp)));
    let (_, into) = (far.pool().adopt("source", vec![7u8; LEN])?, near.pool().alloc::<u8>("into", LEN)?);
    let peer = near.connect(far.address())?;
    let (mut queue, source) = (peer.queue()?, peer.segment::<u8>("source")?);
    let ticket = queue.read(&source, &into)?;
    let data = relay.flows().swap_remove(1);
    assert!(within(Duration::from_millis(200), || queue.read(source.slice(..1), &mut [0])).is_err());
    data.sever();
    assert!(queue.wait(ticket).is_err());
    Ok(())
}

#[test]
fn a_new_job_connects_again_after_the_path_has_come_back() {
    let relay = Relay::new(Duration::ZERO);
    let nodes = [crate::support::node(Transport::Tcp), relay.node(&config(Transport::Tcp))];
    let first = jobs_of(&nodes);
    first[0].peer(1).unwrap();
    each(&first, |job| job.barrier().unwrap());
    let peers = [first[0].peer(1).unwrap(), first[1].peer(0).unwrap()];
    relay.flows()[0].sever();
    // Until the nodes have noticed, a barrier could still pass over the data connections.
    assert!(crate::support::comes_true(|| !peers.iter().any(farwrite::Peer::is_alive)));
    drop(peers);
    each(&first, |job| assert_eq!(job.barrier().unwrap_err().rank(), Some(1 - job.rank())));
    let second = jobs_of(&nodes);
    // The rank that was called still has the old session, for its unread messages.
    assert!(second[1].peer(0).unwrap().is_alive());
    let sums = each(&second, |job| {
        let mut sum = [1];
        job.allreduce(&mut sum, Reduce::Sum).map(|()| sum)
    });
    assert_eq!(sums, [Ok([2]), Ok([2])]);
}
