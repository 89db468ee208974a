//! Futures under tokio: tasks that move between threads, `select!`, time-outs, aborts and the end of a runtime.

use std::time::Duration;

use farwrite::{Config, Node, Peer, Result, Transport};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

fn configs() -> Vec<Config> {
    let config = |transport, device: Option<&str>| {
        let mut config = Config::default();
        config.transport = Some(transport);
        config.device = device.map(Into::into);
        config.secret = Some("tokio".into());
        config.timeout = Some(Duration::from_secs(120));
        config
    };
    let mut configs = vec![config(Transport::Shm, None), config(Transport::Tcp, None)];
    if cfg!(feature = "testing") {
        configs.push(config(Transport::Verbs, Some("sim/mlx5-roce")));
    }
    configs
}

/// Runs `test` as a task, with each transport and each kind of runtime. A lost wake-up ends it before a node's timer.
fn everywhere<F: Future<Output = Result<()>> + Send + 'static>(test: impl Fn(Config) -> F) -> Result<()> {
    for config in configs() {
        for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
            let runtime = builder.worker_threads(3).enable_all().build().unwrap();
            let task = runtime.spawn(test(config.clone()));
            let limited = async { tokio::time::timeout(Duration::from_secs(100), task).await };
            runtime.block_on(limited).expect("a task was never woken").unwrap()?;
        }
    }
    Ok(())
}

async fn pair(config: &Config) -> Result<(Node, Node, Peer, Peer)> {
    let (near, far) = (Node::listen_with("127.0.0.1:0", config)?, Node::listen_with("127.0.0.1:0", config)?);
    let (to_far, to_near) = tokio::try_join!(near.connect_async(far.address()), far.accept_async())?;
    Ok((near, far, to_far, to_near))
}

#[test]
fn many_tasks_play_ping_pong_on_one_pair_of_nodes() -> Result<()> {
    everywhere(|config| async move {
        let (_near, _far, to_far, to_near) = pair(&config).await?;
        let mut tasks = JoinSet::<Result<()>>::new();
        for tag in 0..12 {
            for (peer, serves) in [(to_far.clone(), true), (to_near.clone(), false)] {
                tasks.spawn(async move {
                    let (mut channel, mut ball) = (Peer::connect_to_async::<u64>(&peer, &peer, tag, 1).await?, [0]);
                    for stroke in 0..100 {
                        if serves == (stroke % 2 == 0) {
                            channel.write_remote_async(&[tag + stroke]).await?;
                        } else {
                            channel.read_remote_async(&mut ball).await?;
                            assert_eq!(ball, [tag + stroke]);
                        }
                    }
                    Ok(())
                });
            }
        }
        tasks.join_all().await.into_iter().collect()
    })
}

#[test]
fn select_and_time_outs_lose_no_message_or_notice() -> Result<()> {
    const COUNT: u32 = 600;
    everywhere(|config| async move {
        let (_near, far, to_far, to_near) = pair(&config).await?;
        let (mut tx, mut queue) = (to_far.connect_tx_async::<u32>(1, 1).await?, to_far.queue_async().await?);
        let send = async {
            for number in 0..COUNT {
                while tokio::time::timeout(Duration::ZERO, tx.write_remote_async(&[number])).await.is_err() {}
                queue.send_notice_async(&number.to_le_bytes()).await?;
                if number % 50 == 0 {
                    tokio::time::sleep(Duration::from_millis(2)).await;
                }
            }
            Ok(())
        };
        let mut rx = to_near.connect_rx::<u32>(1, 1)?;
        let receive = tokio::spawn(async move {
            let (mut messages, mut notices, mut message) = (0, 0u32, [0]);
            while messages < COUNT || notices < COUNT {
                tokio::select! {
                    read = rx.read_remote_async(&mut message) => {
                        assert_eq!((read?, message), (1, [messages]));
                        messages += 1;
                    }
                    notice = far.read_notice_async() => {
                        assert_eq!(notice?.data.unwrap(), notices.to_le_bytes());
                        notices += 1;
                    }
                    () = tokio::time::sleep(Duration::from_micros(300)) => {}
                }
            }
            Ok(())
        });
        tokio::try_join!(send, async { receive.await.unwrap() }).map(drop)
    })
}

#[test]
fn several_readers_share_the_notices_and_an_aborted_one_strands_none() -> Result<()> {
    everywhere(|config| async move {
        let (_near, far, to_far, _) = pair(&config).await?;
        let mut queue = to_far.queue_async().await?;
        let read = || {
            let far = far.clone();
            tokio::spawn(async move { far.read_notice_async().await.map(|notice| notice.data.unwrap()[0]) })
        };
        for _ in 0..20 {
            let (doomed, readers) = (read(), [read(), read(), read()]);
            tokio::task::yield_now().await;
            queue.send_notice_async(&[0]).await?;
            doomed.abort();
            let mut seen = Vec::from_iter(doomed.await.ok().transpose()?);
            for number in 1..3 + seen.len() as u8 {
                queue.send_notice_async(&[number]).await?;
            }
            for reader in readers {
                seen.push(reader.await.unwrap()?);
            }
            seen.sort_unstable();
            assert!(seen.iter().copied().eq(0..seen.len() as u8), "{seen:?}");
        }
        Ok(())
    })
}

#[test]
fn a_runtime_ends_with_waits_outstanding_and_the_node_goes_on() -> Result<()> {
    for config in configs() {
        let runtime = Runtime::new().unwrap();
        let (_near, far, to_far, _) = runtime.block_on(pair(&config))?;
        let flag = far.pool().alloc::<u8>("flag", 0)?;
        for _ in 0..50 {
            let (far, flag) = (far.clone(), flag.clone());
            runtime.spawn(async move { tokio::join!(far.read_notice_async(), flag.wait_async(0, 1)) });
        }
        runtime.block_on(async { tokio::time::sleep(Duration::from_millis(20)).await });
        drop(runtime);
        let mut queue = to_far.queue()?;
        queue.notify(&to_far.segment::<u8>("flag")?, 0)?;
        queue.send_notice(b"later")?;
        assert_eq!((far.read_notice()?.data.unwrap(), flag.count(0)?), (b"later".to_vec(), 1));
    }
    Ok(())
}

#[cfg(feature = "train")]
#[test]
fn a_pending_call_can_be_awaited() -> Result<()> {
    use farwrite::train::service::{Client, Tensors, Worker};

    let (allow, allowed) = std::sync::mpsc::channel();
    let worker = Worker::start("127.0.0.1:0", move |inputs| Ok(allowed.recv().map(|()| inputs)?))?;
    let client = Client::connect([worker.address()])?;
    let mut pending = client.call_async(&Tensors::new().with("x", &[1], &[7u8])?)?;
    let outputs = Runtime::new().unwrap().block_on(async {
        assert!(tokio::time::timeout(Duration::from_millis(20), pending.wait_async()).await.is_err());
        let task = tokio::spawn(pending.into_future());
        tokio::time::sleep(Duration::from_millis(20)).await;
        allow.send(()).unwrap();
        tokio::time::timeout(Duration::from_secs(100), task).await.unwrap().unwrap()
    })?;
    assert_eq!(outputs.get::<u8>("x")?, [7]);
    Ok(())
}
