//! Several jobs on the same nodes, in turn or at once.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use farwrite::{ErrorKind, Job, Node, Reduce, Result, within};

fn nodes(count: usize) -> Vec<Node> {
    // A host of their own, so that no other test is given the port of a node that is replaced.
    static HOSTS: AtomicU8 = AtomicU8::new(1);
    let address = format!("127.80.{}.{}:0", std::process::id() as u8, HOSTS.fetch_add(1, Relaxed));
    (0..count).map(|_| Node::listen(&address).unwrap()).collect()
}

fn job(nodes: &[Node], rank: usize) -> Job {
    Job::from_addresses(nodes[rank].clone(), rank, nodes.iter().map(Node::address)).unwrap()
}

fn all(nodes: &[Node]) -> Vec<Job> {
    (0..nodes.len()).map(|rank| job(nodes, rank)).collect()
}

fn together<R: Send>(jobs: &[Job], call: impl Fn(&Job) -> Result<R> + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let ranks: Vec<_> = jobs.iter().map(|job| scope.spawn(|| call(job).unwrap())).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn sum(job: &Job, value: i64) -> Result<i64> {
    let mut total = [value];
    job.allreduce(&mut total, Reduce::Sum).map(|()| total[0])
}

#[track_caller]
fn times_out<T: std::fmt::Debug>(call: impl FnOnce() -> Result<T>) {
    assert_eq!(within(Duration::from_millis(100), call).unwrap_err().kind(), ErrorKind::Timeout);
}

#[test]
fn a_rank_that_leaves_a_barrier_behind_the_others_is_the_one_to_blame() {
    let jobs = all(&nodes(4));
    together(&jobs, Job::barrier);
    // Rank 2 sends all its signals and never finishes, so the others are one barrier ahead of it.
    [1, 2, 3].into_iter().for_each(|rank| times_out(|| jobs[rank].barrier()));
    [0, 1, 3].into_iter().for_each(|rank| jobs[rank].barrier().unwrap());
    jobs[2].leave();
    // Rank 1 waits for rank 3, which has given up by then.
    assert_eq!([3, 0, 1].map(|rank| jobs[rank].barrier().unwrap_err().rank()), [Some(2); 3]);
}

#[test]
fn a_job_reads_nothing_of_one_that_was_given_up() {
    for (is_left, was_made_by_both) in [(false, false), (false, true), (true, false), (true, true)] {
        let nodes = nodes(2);
        let old: Vec<_> = (0..1 + usize::from(was_made_by_both)).map(|rank| job(&nodes, rank)).collect();
        times_out(|| sum(&old[0], 1000));
        times_out(|| old[0].barrier());
        old.iter().filter(|_| is_left).for_each(Job::leave);
        drop(old);
        let new = all(&nodes);
        times_out(|| new[1].barrier());
        assert_eq!(together(&new, |job| job.barrier().and_then(|()| sum(job, 1))), [2, 2]);
    }
}

#[test]
fn jobs_at_once_keep_their_channels_apart() -> Result<()> {
    let nodes = nodes(2);
    let (first, second) = (all(&nodes), all(&nodes));
    second[0].connect_tx::<u8>(1, 0, 1)?.write_remote(&[2])?;
    first[0].connect_tx::<u8>(1, 0, 1)?.write_remote(&[1])?;
    assert_eq!(*first[1].connect_rx::<u8>(0, 0, 1)?.peek()?, [1]);
    assert_eq!(*second[1].connect_rx::<u8>(0, 0, 1)?.peek()?, [2]);
    Ok(())
}

#[test]
fn a_job_that_is_left_fails_everywhere_and_its_node_goes_on() -> Result<()> {
    let nodes = nodes(2);
    let (jobs, kept) = (all(&nodes), nodes[0].pool().alloc::<u8>("kept", 1)?);
    jobs[0].clone().leave();
    assert_eq!(jobs[0].barrier().unwrap_err().kind(), ErrorKind::Closed);
    let error = jobs[1].barrier().unwrap_err();
    assert_eq!((error.kind(), error.rank(), error.peer_id()), (ErrorKind::PeerLost, Some(0), Some(nodes[0].id())));
    let peer = nodes[1].connect(nodes[0].address())?;
    assert!(peer == jobs[1].peer(0)? && peer != jobs[1].peer(1)?);
    peer.queue()?.write_notify(&[9u8], &peer.segment("kept")?, 0)?;
    kept.wait(0, 1).map(|_| assert_eq!(kept.get(0), Ok(9)))
}

/// The barrier of six has no link between ranks 0 and 3.
fn six_past_a_barrier() -> (Vec<Node>, Vec<Job>) {
    let nodes = nodes(6);
    let jobs = all(&nodes);
    together(&jobs, Job::barrier);
    assert!(nodes[0].peers().iter().all(|peer| peer.id() != nodes[3].id()));
    (nodes, jobs)
}

#[test]
fn ranks_that_first_meet_while_in_different_jobs_do_not_mix_them() -> Result<()> {
    let (nodes, old) = six_past_a_barrier();
    old[0].leave();
    let early = job(&nodes, 0);
    early.connect_tx::<u8>(3, 0, 1)?.write_remote(&[2])?;
    assert!(old[3].connect_rx::<u8>(0, 0, 1)?.try_peek().is_ok_and(|message| message.is_none()));
    old[3].leave();
    assert_eq!(*job(&nodes, 3).connect_rx::<u8>(0, 0, 1)?.peek()?, [2]);
    Ok(())
}

#[test]
fn a_replacement_at_the_same_address_starts_with_the_next_job() -> Result<()> {
    let (mut nodes, old) = six_past_a_barrier();
    old[3].abort();
    old.iter().for_each(Job::leave);
    nodes[3].close();
    // A new process takes a while to start.
    std::thread::sleep(Duration::from_millis(500));
    nodes[3] = Node::listen(nodes[3].address())?;
    let sums = together(&all(&nodes), |job| {
        if job.rank().is_multiple_of(3) {
            job.group(&[0, 3], 0)?.barrier()?;
        }
        sum(job, 1)
    });
    assert_eq!(sums, [6; 6]);
    Ok(())
}
