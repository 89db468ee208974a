//! Rails over soft-RoCE, between two guests that have two wires. Both run these tests, and each is one rank.

use std::time::Duration;

use farwrite::{Transport, within};

use crate::guest_pair::join;
use crate::ordeal;
use crate::ranks::shell;

#[test]
#[ignore = "needs two guests: run ci/heavy rails"]
fn each_wire_goes_down_falls_silent_and_returns() {
    let job = join(7000, None);
    let peer = job.peer(1 - job.rank()).unwrap();
    let faults = |ordeal: &ordeal::Ordeal<'_>| {
        let ends: Vec<_> = peer.rails().unwrap().into_iter().map(|rail| [rail.local, rail.remote]).collect();
        assert!(peer.transport() == Transport::Verbs && ends == [["rxe0:1"; 2], ["rxe1:1"; 2]], "{ends:?}");
        ordeal.in_turn(|| {
            // Each wire goes down at one guest, and loses all that the other sends.
            let run = |script: String| move || shell(&[], &script);
            let (own, other) = (job.rank(), 1 - job.rank());
            let set = |state| run(format!("ip link set eth{own} {state}"));
            ordeal.fail_and_mend(&format!("rxe{own}:1"), set("down"), set("up"));
            let lose = |verb| run(format!("tc qdisc {verb} dev eth{other} root netem loss 100%"));
            ordeal.fail_and_mend(&format!("rxe{other}:1"), lose("add"), lose("delete"));
        });
    };
    within(Duration::from_secs(400), || ordeal::run(&job, 256 << 10, faults)).unwrap();
}
