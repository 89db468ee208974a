//! One job whose ranks reach rank 0 over different transports.

use std::sync::atomic::{AtomicUsize, Ordering};

use farwrite::{Config, Job, Node, Transport};

pub fn node_using(transport: Transport) -> Node {
    let mut config = Config::default();
    config.transport = Some(transport);
    Node::listen_with("127.0.0.1:0", &config).unwrap()
}

/// Each rank adds to one word of rank 0's, by `fetch_add` and `compare_swap` in turn. No value may be seen twice.
pub fn check_atomics(transports: &[Transport], turns: u64) {
    let nodes: Vec<_> = [Transport::Auto].iter().chain(transports).copied().map(node_using).collect();
    let word = nodes[0].pool().alloc::<u64>("word", 1).unwrap();
    let unfinished = AtomicUsize::new(nodes.len());
    let add = |rank: usize| {
        let job = Job::from_addresses(nodes[rank].clone(), rank, nodes.iter().map(Node::address)).unwrap();
        let owner = job.peer(0).unwrap();
        assert_eq!(owner.transport(), rank.checked_sub(1).map_or(Transport::Shm, |index| transports[index]));
        let (remote, mut queue) = (owner.segment::<u64>("word").unwrap(), owner.queue().unwrap());
        let mut seen = Vec::new();
        // The fast ranks go on until the slowest has done its share, so that their operations interleave.
        for turn in (1..turns * 1000).take_while(|_| unfinished.load(Ordering::SeqCst) > 0) {
            unfinished.fetch_sub((turn == turns).into(), Ordering::SeqCst);
            let old = queue.fetch_add(&remote, 0, 1).unwrap();
            seen.push(old);
            if queue.compare_swap(&remote, 0, old + 1, old + 2).unwrap() == old + 1 {
                seen.push(old + 1);
            }
            std::thread::sleep(std::time::Duration::from_micros(20));
        }
        seen
    };
    let mut seen: Vec<_> = std::thread::scope(|scope| {
        let ranks: Vec<_> = (0..nodes.len()).map(|rank| scope.spawn(move || add(rank))).collect();
        ranks.into_iter().flat_map(|rank| rank.join().unwrap()).collect()
    });
    seen.sort_unstable();
    assert!(seen.iter().copied().eq(0..seen.len() as u64));
    assert_eq!(word.to_vec().unwrap(), [seen.len() as u64]);
}

#[test]
fn atomics_over_shm_and_tcp_lose_no_update() {
    check_atomics(&[Transport::Shm, Transport::Tcp, Transport::Tcp], 500);
}
