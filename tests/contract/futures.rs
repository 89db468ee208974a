//! The async form of each wait, under the barest executor.

use std::pin::{Pin, pin};
use std::time::Duration;

use farwrite::{Config, Error, ErrorKind, Node, Peer, Tensor, within};
use rustix::process::Signal;

use crate::executor::{Task, run};
use crate::harness::{Outcome, Rank, failure, pattern};
use crate::signals::{assert_lost, await_death, patient, signal};

crate::contracts![
    every_call_that_waits_has_a_future(|config: &mut Config| config.queue_depth = Some(8)),
    a_sleeping_task_is_woken_by_what_it_waits_for,
    a_sleeping_task_is_woken_by_each_way_that_its_wait_can_fail,
    a_future_has_a_deadline,
    a_forgotten_future_leaves_its_memory_and_its_queue_alone,
    @processes no_poll_waits_for_a_stopped_peer_and_its_death_wakes_them_all(patient),
    @processes idle_tasks_are_never_woken_and_cost_no_thread(pings_often),
    a_peer_that_has_left_takes_no_wake_up_from_a_task,
    @processes a_dropped_read_of_many_leaves_plain_memory_as_it_was(patient),
];

fn pings_often(config: &mut Config) {
    config.liveness = Some(Duration::from_secs(4));
}

type Wait<'a> = Pin<Box<dyn Future<Output = Outcome> + Send + 'a>>;

fn wait<'a, T>(future: impl Future<Output = farwrite::Result<T>> + Send + 'a) -> Wait<'a> {
    Box::pin(async { future.await.map(drop) })
}

fn every_call_that_waits_has_a_future(r: &mut Rank) -> Outcome {
    const LEN: usize = 150_000;
    let (server, client) = (r.extra_node()?, r.extra_node()?);
    let local = client.pool().alloc::<u8>("local", LEN)?;
    let words = server.pool().adopt("words", vec![0u64; 1])?;
    let targets = [server.pool().alloc::<u8>("mapped", LEN)?, server.pool().adopt("adopted", vec![0; LEN])?];
    run(async {
        let peer = client.connect_async(server.address()).await?;
        let back = server.accept_async().await?;
        assert_eq!(client.connect_known_async(server.address()).await?, peer);
        assert_eq!(peer.names_async().await?, ["words", "mapped", "adopted"]);
        assert!(peer.find_async::<u8>("none").await?.is_none());
        assert_eq!(peer.find_all_async::<u8>(&["mapped", "none"]).await?.iter().flatten().count(), 1);
        let mut queue = peer.queue_async().await?;
        for target in &targets {
            let (name, remote) = (target.name(), peer.segment_async::<u8>(target.name()).await?);
            let (data, mut seen) = (pattern(LEN, 1), vec![0; LEN]);
            queue.write_async(&data[..9], remote.slice(..9)).await?;
            queue.write_notify_async(&data[9..], remote.slice(9..), 0).await?;
            assert_eq!(target.wait_from_async(&back, 0, 1).await?, 1);
            queue.read_async(&remote, &mut seen).await?;
            assert!(seen == data && target.to_vec()? == data);

            let (forward, backward): (Vec<_>, Vec<_>) = (0..300).map(|block| (block, 299 - block)).unzip();
            let ticket = queue.read_blocks_async(&remote, &forward, &local, &backward, Some(500)).await?;
            queue.wait_async(ticket).await?;
            queue.write_blocks_async(&local, &forward, &remote, &forward, Some(500), None).await?;
            queue.notify_async(&remote, 2).await?;
            assert_eq!(target.wait_any_async(1..3, &[1, 1]).await?, 2);
            assert!(target.to_vec()? == data.rchunks(500).collect::<Vec<_>>().concat());
            queue.read_many_async([(remote.slice(..3), &mut seen[..3])]).await?;
            assert_eq!(seen[..3], data[LEN - 500..][..3]);

            peer.push_async([(name, Tensor::new(&pattern(LEN, 2)))], Some((name, 3))).await?;
            target.wait_async(3, 1).await?;
            peer.pull_async([(name, Tensor::new_mut(&mut seen))]).await?;
            assert!(seen == pattern(LEN, 2));
            server.pool().release(name)?.wait_async().await?;
        }
        let remote = peer.segment_async::<u64>("words").await?;
        assert_eq!(queue.fetch_add_async(&remote, 0, 5).await?, 0);
        assert_eq!(queue.compare_swap_async(&remote, 0, 5, 7).await?, 5);
        queue.send_notice_async(b"hello").await?;
        queue.flush_async().await?;
        assert_eq!((server.read_notice_async().await?.data, words.get(0)?), (Some(b"hello".to_vec()), 7));

        let mut near = Peer::connect_to_async::<u8>(&peer, &peer, 1, 5000).await?;
        let mut far = Peer::connect_to_async::<u8>(&back, &back, 1, 5000).await?;
        let mut buffer = [0; 5000];
        for len in [0, 56, 57, 5000] {
            near.write_remote_async(&pattern(len, len)).await?;
            assert_eq!(far.read_remote_async(&mut buffer).await?, len);
            let mut message = far.tx.reserve_async(len).await?;
            message.copy_from_slice(&buffer[..len]);
            message.commit()?;
            assert!(*near.rx.peek_async().await? == pattern(len, len));
        }
        near.tx.close_async().await?;
        assert_eq!(far.rx.peek_async().await.unwrap_err().kind(), ErrorKind::Closed);
        peer.close_async().await?;
        client.close_async().await;
        assert!(client.check().is_err() && server.read_notice_async().await?.data.is_none());
        Ok(())
    })
}

/// Puts `future` to sleep, and only then lets `cause` end its wait.
#[track_caller]
fn after<T>(
    future: impl Future<Output = farwrite::Result<T>> + Send,
    cause: impl FnOnce() -> Outcome,
) -> farwrite::Result<T> {
    let (task, mut future) = (Task::new(), pin!(future));
    task.put_to_sleep(future.as_mut());
    cause().unwrap();
    task.finish(future)
}

fn pair(r: &Rank) -> farwrite::Result<(Node, Node, Peer, Peer)> {
    let (near, far) = (r.extra_node()?, r.extra_node()?);
    let mut to_far = None;
    let to_near = after(far.accept_async(), || near.connect(far.address()).map(|peer| to_far = Some(peer)))?;
    Ok((near, far, to_far.unwrap(), to_near))
}

fn a_sleeping_task_is_woken_by_what_it_waits_for(r: &mut Rank) -> Outcome {
    let (near, far, to_far, to_near) = pair(r)?;
    let remote = after(to_far.segment_async::<u8>("w"), || far.pool().alloc::<u8>("w", 1).map(drop))?;
    let (flag, mut queue) = (far.pool().alloc::<u8>("w", 1)?, to_far.queue()?);
    for count in [1, 3, 5] {
        after(flag.wait_async(0, count), || queue.notify(&remote, 0).map(drop))?;
        after(flag.wait_async(0, count + 1), || flag.notify(0))?;
    }
    after(far.read_notice_async(), || queue.send_notice(b"1"))?;
    (0..16).try_for_each(|_| queue.send_notice(&[0; 64 << 10]))?;
    after(queue.send_notice_async(b"2"), || far.read_notice().map(drop))?;

    let (mut rx, mut tx) = (to_near.connect_rx::<u8>(1, 8)?, None);
    after(rx.read_remote_async(&mut [0; 8]), || tx.insert(to_far.connect_tx::<u8>(1, 8)?).write_remote(&[1]))?;
    let mut tx = tx.unwrap();
    after(rx.read_remote_async(&mut [0; 8]), || tx.write_remote(&[2]))?;
    while within(Duration::from_millis(50), || tx.write_remote(&[3])).is_ok() {}
    after(tx.write_remote_async(&[4]), || (0..128).try_for_each(|_| rx.peek().map(drop)))?;

    let (address, mut reborn) = (far.address().to_owned(), None);
    far.close();
    let peer =
        after(near.connect_async(&address), || Node::listen_with(&address, &r.config).map(|node| reborn = Some(node)))?;
    assert_eq!(peer.id(), reborn.unwrap().id());
    Ok(())
}

fn a_sleeping_task_is_woken_by_each_way_that_its_wait_can_fail(r: &mut Rank) -> Outcome {
    let (near, far, to_far, to_near) = pair(r)?;
    let flag = near.pool().alloc::<u8>("w", 1)?;
    failure(after(flag.wait_async(0, 1), || near.pool().release("w").map(drop)), &["released"]);

    let (mut tx, mut rx) = (to_far.connect_tx::<u8>(1, 8)?, to_near.connect_rx::<u8>(1, 8)?);
    failure(after(rx.peek_async(), || tx.close()), &["closed channel 1"]);
    let (mut tx, rx) = (to_far.connect_tx::<u8>(2, 8)?, to_near.connect_rx::<u8>(2, 8)?);
    while within(Duration::from_millis(50), || tx.write_remote(&[3])).is_ok() {}
    let drop_reader = || {
        drop(rx);
        Ok(())
    };
    failure(after(tx.write_remote_async(&[4]), drop_reader), &["receiver of channel 2"]);

    let flag = near.pool().alloc::<u8>("w", 1)?;
    assert_eq!(after(flag.wait_from_async(&to_far, 0, 1), || to_near.close()).unwrap_err().kind(), ErrorKind::PeerLost);
    let close = || {
        near.close();
        Ok(())
    };
    failure(after(flag.wait_async(0, 1), close), &["node is closed"]);
    let abort = || {
        far.abort();
        Ok(())
    };
    assert_eq!(after(far.accept_async(), abort).unwrap_err(), Error::Aborted);
    assert_eq!(run(far.accept_async()).unwrap_err(), Error::Aborted);
    Ok(())
}

fn a_future_has_a_deadline(r: &mut Rank) -> Outcome {
    let (flag, limit) = (r.node.pool().alloc::<u8>("flag", 0)?, Duration::from_millis(30));
    failure(within(limit, || run(flag.wait_async(0, 1))), &["timed out", "counter 0"]);
    failure(within(limit, || run(r.peer.segment_async::<u8>("never"))), &["timed out", "never"]);
    let mut config = r.config.clone();
    config.timeout = Some(limit);
    let node = Node::listen_with("127.0.0.1:0", &config)?;
    failure(run(node.read_notice_async()), &["timed out after 30", "a notice"]);
    // It takes connections and says nothing.
    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("localhost:{}", mute.local_addr().unwrap().port());
    failure(run(node.connect_async(&address)), &["timed out"]);
    Ok(())
}

fn a_forgotten_future_leaves_its_memory_and_its_queue_alone(r: &mut Rank) -> Outcome {
    const LEN: usize = 600_000;
    let (ours, theirs) = r.both_adopted::<u8>("w", LEN)?;
    ours.copy_from(0, &pattern(LEN, 1))?;
    let (mut queue, mut buffer) = (r.peer.queue()?, vec![0; LEN]);
    queue.read(&theirs, &mut buffer)?;
    r.sync();
    let mut read = Box::pin(queue.read_async(&theirs, &mut buffer));
    let _ = Task::new().poll(read.as_mut());
    std::mem::forget(read);
    buffer.fill(0);
    queue.flush()?;
    assert!(buffer == [0; LEN]);
    r.sync();
    run(queue.write_async(&buffer, &theirs))?;
    buffer.fill(7);
    queue.read(&theirs, &mut buffer)?;
    assert!(buffer == [0; LEN], "a write takes its bytes before it returns");
    Ok(())
}

fn no_poll_waits_for_a_stopped_peer_and_its_death_wakes_them_all(r: &mut Rank) -> Outcome {
    let (ours, theirs) = r.both_adopted::<u64>("w", 1)?;
    let (peer, node) = (r.peer.clone(), r.node.clone());
    let mut both = Peer::connect_to::<u8>(&peer, &peer, 0, 8)?;
    let [mut atomics, mut unopened] = [peer.queue()?, peer.queue()?];
    let mut unbound = peer.connect_rx::<u8>(1, 8)?;
    atomics.fetch_add(&theirs, 0, 1)?;
    while within(Duration::from_millis(50), || both.tx.write_remote(&[3])).is_ok() {}
    r.sync();
    if r.rank == 1 {
        return await_death(r);
    }
    signal(r, Signal::STOP);
    while both.rx.try_peek()?.is_some() {}
    let waits = [
        wait(ours.wait_from_async(&peer, 0, 1)),
        wait(both.rx.peek_async()),
        wait(unbound.peek_async()),
        wait(both.tx.write_remote_async(&[1])),
        wait(peer.connect_tx_async::<u8>(2, 8)),
        wait(peer.segment_async::<u8>("never")),
        wait(atomics.fetch_add_async(&theirs, 0, 1)),
        wait(unopened.fetch_add_async(&theirs, 0, 1)),
        wait(peer.push_async([("w", Tensor::new(&[1u64]))], None)),
    ];
    let mut tasks = waits.map(|wait| (Task::new(), wait));
    for (task, wait) in &mut tasks {
        // A dial looks again by itself.
        assert!(task.poll(wait.as_mut()).is_pending());
    }
    for (task, wait) in &mut tasks[..4] {
        task.put_to_sleep(wait.as_mut());
    }
    let kill = || {
        signal(r, Signal::KILL);
        Ok(())
    };
    assert!(after(node.read_notice_async(), kill)?.data.is_none());
    for (task, wait) in &mut tasks {
        assert_lost(task.finish(wait.as_mut()));
    }
    Ok(())
}

fn idle_tasks_are_never_woken_and_cost_no_thread(r: &mut Rank) -> Outcome {
    let threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
    let (flag, _) = r.both::<u8>("flag", 0)?;
    let (peer, node) = (r.peer.clone(), r.node.clone());
    let mut both = Peer::connect_to::<u8>(&peer, &peer, 0, 8)?;
    r.sync();
    let before = threads();
    let mut waits = vec![wait(node.read_notice_async()), wait(node.accept_async()), wait(both.rx.peek_async())];
    waits.extend((0..100).map(|_| wait(flag.wait_from_async(&peer, 0, 1))));
    let task = Task::new();
    task.put_to_sleep(pin!(std::future::poll_fn(|context| {
        waits.iter_mut().for_each(|wait| assert!(wait.as_mut().poll(context).is_pending()));
        std::task::Poll::<()>::Pending
    })));
    // Time for pings each way, and for twenty of a blocking wait's slices.
    assert!(!task.sleep(Duration::from_millis(1200)));
    // Only rank 1 has a process to itself.
    assert!(r.rank == 0 || threads() <= before);
    drop(waits);
    r.sync();
    Ok(())
}

/// Over shm a reader's credit wakes an event count at the sender, which unrelated segments share.
fn a_peer_that_has_left_takes_no_wake_up_from_a_task(r: &mut Rank) -> Outcome {
    if r.rank == 1 {
        return Ok(());
    }
    let (server, reader, other) = (r.extra_node()?, r.extra_node()?, r.extra_node()?);
    let alloc = |name: u32| server.pool().alloc::<u8>(&name.to_string(), 1);
    let segments = (0..256).map(alloc).collect::<farwrite::Result<Vec<_>>>()?;
    let (peer, accepted) = (reader.connect(server.address())?, server.accept()?);
    let (mut tx, mut rx) = (accepted.connect_tx::<u8>(1, 1)?, peer.connect_rx::<u8>(1, 1)?);
    (0..2).try_for_each(|_| tx.write_remote(&[1]))?;
    rx.read_remote(&mut [0])?;
    peer.close().and(accepted.close())?;
    let (bystander, task) = (other.connect(server.address())?, Task::new());
    let mut waits: Vec<_> = segments.iter().map(|segment| Box::pin(segment.wait_async(0, 1))).collect();
    waits.iter_mut().for_each(|wait| task.put_to_sleep(wait.as_mut()));
    rx.read_remote(&mut [0])?;
    rx.read_remote(&mut [0]).unwrap_err();
    // By its second answer, the server has looked at its event counts again.
    bystander.names().and(bystander.names())?;
    assert!(!task.sleep(Duration::ZERO));
    Ok(())
}

fn a_dropped_read_of_many_leaves_plain_memory_as_it_was(r: &mut Rank) -> Outcome {
    let ((_, allocated), (_, adopted)) = (r.both::<u8>("allocated", 8)?, r.both_adopted::<u8>("adopted", 8)?);
    let mut queue = r.peer.queue()?;
    queue.read(&adopted, &mut [0; 8])?;
    r.sync();
    if r.rank == 1 {
        return await_death(r);
    }
    signal(r, Signal::STOP);
    let mut plain = [7; 16];
    let reads = queue.read_many_async([&allocated, &adopted].into_iter().zip(plain.chunks_mut(8)));
    let is_pending = Task::new().poll(Box::pin(reads).as_mut()).is_pending();
    // A device answers for a stopped process.
    assert_eq!(plain, [if is_pending { 7 } else { 0 }; 16]);
    signal(r, Signal::KILL);
    Ok(())
}
