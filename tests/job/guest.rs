//! Jobs over verbs in one soft-RoCE guest, where the test is root.

use farwrite::{Result, Transport};
use rustix::process::{Resource, Rlimit, Uid, setrlimit};

use crate::mixed::{check_atomics, node_using};
use crate::ranks::{assert_all_say, lines, role, say};

#[test]
#[ignore = "needs a guest: run ci/heavy verbs-jobs"]
fn atomics_over_all_three_transports_lose_no_update() {
    check_atomics(&[Transport::Verbs, Transport::Shm, Transport::Tcp], 100);
}

#[test]
#[ignore = "needs a guest: run ci/heavy verbs-jobs"]
fn a_node_serves_short_lived_verbs_clients_without_growing() {
    crate::long_lived::check_no_growth(&[Transport::Verbs], 30);
}

/// Writes 1 MiB over each transport as an ordinary user who may lock 64 KiB.
pub fn unprivileged() -> Result<()> {
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) }).unwrap();
    // Threads that this one starts are that user's too.
    rustix::thread::set_thread_uid(Uid::from_raw(65_534)).unwrap();
    let owner = node_using(Transport::Auto);
    let weights = owner.pool().alloc::<u8>("weights", 1 << 20)?;
    for (transport, value) in [Transport::Verbs, Transport::Shm, Transport::Tcp].into_iter().zip(1..) {
        let write = || {
            let peer = node_using(transport).connect(owner.address())?;
            let (target, mut queue) = (peer.segment::<u8>("weights")?, peer.queue()?);
            queue.write(&vec![value; 1 << 20][..], target.slice(..))?;
            queue.flush()
        };
        match write() {
            Ok(()) => say(format!("{transport} arrived: {}", weights.to_vec()? == vec![value; 1 << 20])),
            Err(error) => say(format!("{transport} failed: {error}")),
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest: run ci/heavy verbs-jobs"]
fn a_low_locked_memory_limit_is_explained_and_spares_shm_and_tcp() {
    let said = lines(&mut role(&[], "unprivileged"));
    assert_eq!(said[..2], ["shm arrived: true", "tcp arrived: true"], "{said:?}");
    assert_all_say(&said[2..], 1, &["verbs failed", "cannot register", "limit is 64 KiB", "ulimit -l"]);
}
