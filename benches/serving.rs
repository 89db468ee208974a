//! What serving costs, between two processes: round trips under tokio, a fence for each request, lists and idle waits.
//!
//! `cargo bench --bench serving [-- WORD]` runs the parts whose name has that word. Each figure is the median of rounds
//! that alternate with those of its peer, and every byte that moves is checked.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use farwrite::{Config, Node, Options, Peer, Release, Transport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROLE: &str = "SERVING_BENCH_ROLE";
const ROUNDS: usize = 9;
const TRIPS: u64 = 5000;
const PEERS: usize = 64;
const BLOCKS: usize = 4096;

fn node(transport: Transport) -> Result<Node> {
    let mut config = Config::default();
    config.transport = Some(transport);
    config.secret = Some("serving".into());
    Ok(Node::listen_with("127.0.0.1:0", &config)?)
}

/// The other process, and the line that it prints when it is ready.
struct Partner(Child, String);

impl Partner {
    fn start(role: &str) -> Result<Self> {
        let mut child = Command::new(std::env::current_exe()?).env(ROLE, role).stdout(Stdio::piped()).spawn()?;
        let line = BufReader::new(child.stdout.take().expect("it is piped")).lines().next();
        Ok(Self(child, line.ok_or("the other process has failed")??))
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Runs `future` as a task of tokio's default runtime, or of its single-threaded one.
fn on_tokio<T: Send + 'static>(flavour: &str, future: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let mut builder =
        if flavour == "multi-thread" { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    builder.enable_all().build()?.block_on(async { tokio::spawn(future).await? })
}

async fn echo() -> Result {
    let (node, listener) = (node(Transport::Tcp)?, TcpListener::bind("127.0.0.1:0").await?);
    println!("{} {}", node.address(), listener.local_addr()?);
    let (peer, (mut stream, _)) = (node.accept_async().await?, listener.accept().await?);
    stream.set_nodelay(true)?;
    let mut channel = Peer::connect_to_async::<u64>(&peer, &peer, 0, 1).await?;
    let mut queue = peer.queue_async().await?;
    let mut word = [0];
    loop {
        for _ in 0..TRIPS {
            let word = stream.read_u64().await?;
            stream.write_u64(word).await?;
        }
        for _ in 0..TRIPS {
            channel.read_remote_async(&mut word).await?;
            channel.write_remote_async(&word).await?;
        }
        for _ in 0..TRIPS {
            queue.send_notice_async(&node.read_notice_async().await?.data.ok_or("it has gone")?).await?;
        }
    }
}

async fn time_trips(addresses: String) -> Result<[f64; 3]> {
    let (address, plain) = addresses.split_once(' ').ok_or("two addresses")?;
    let node = node(Transport::Tcp)?;
    let (peer, mut stream) = (node.connect_async(address).await?, TcpStream::connect(plain).await?);
    stream.set_nodelay(true)?;
    let mut channel = Peer::connect_to_async::<u64>(&peer, &peer, 0, 1).await?;
    let mut queue = peer.queue_async().await?;
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for (way, times) in times.iter_mut().enumerate() {
            let began = Instant::now();
            for trip in 0..TRIPS {
                let mut word = [0];
                if way == 0 {
                    stream.write_u64(trip).await?;
                    word[0] = stream.read_u64().await?;
                } else if way == 1 {
                    channel.write_remote_async(&[trip]).await?;
                    channel.read_remote_async(&mut word).await?;
                } else {
                    queue.send_notice_async(&trip.to_le_bytes()).await?;
                    let data = node.read_notice_async().await?.data.ok_or("it has gone")?;
                    word[0] = u64::from_le_bytes(data[..].try_into()?);
                }
                assert_eq!(word, [trip]);
            }
            times.push(began.elapsed().as_secs_f64() * 1e6 / TRIPS as f64);
        }
    }
    node.close_async().await;
    Ok(times.map(median))
}

fn round_trips() -> Result {
    for flavour in ["current-thread", "multi-thread"] {
        let partner = Partner::start(&format!("echo {flavour}"))?;
        let [plain, channel, notice] = on_tokio(flavour, time_trips(partner.1.clone()))?;
        let (by_channel, by_notice) = (channel / plain, notice / plain);
        println!(
            "8-byte round trip over TCP, {flavour}: TcpStream {plain:.1} µs, channel {channel:.1} µs \
             ({by_channel:.2}×), notice {notice:.1} µs ({by_notice:.2}×)"
        );
    }
    Ok(())
}

/// Looks up the name in each notice, and writes that name there.
fn write_requests(address: &str) -> Result {
    let node = node(Transport::Shm)?;
    let peer = node.connect(address)?;
    let mut queue = peer.queue()?;
    println!();
    while let Some(name) = node.read_notice()?.data {
        queue.write_notify(&name, &peer.segment::<u8>(str::from_utf8(&name)?)?, 0)?;
    }
    Ok(())
}

/// Gives the requests that end in a second, where `ask` has the peer write a request's name through that name.
fn request_rate(node: &Node, at_once: usize, mut ask: impl FnMut(&str) -> Result) -> Result<f64> {
    const REQUESTS: usize = 4000;
    const NAME: usize = 16;
    let (pool, mut rates) = (node.pool(), Vec::new());
    let cache = pool.alloc::<u8>("cache", 64 << 20)?;
    for round in 0..ROUNDS {
        let began = Instant::now();
        for first in (round * REQUESTS..(round + 1) * REQUESTS).step_by(at_once) {
            let (mut requests, mut releases) = (Vec::new(), Vec::new());
            for place in 0..at_once {
                let name = format!("request {:08}", first + place);
                let alias = pool.alias(&name, cache.slice(place * NAME..(place + 1) * NAME), Options::new())?;
                ask(&name)?;
                requests.push((name, alias));
            }
            for (name, alias) in requests {
                alias.wait(0, 1)?;
                assert_eq!(alias.to_vec()?, name.as_bytes());
                releases.push(pool.release(&name)?);
            }
            releases.iter().try_for_each(Release::wait)?;
        }
        rates.push(REQUESTS as f64 / began.elapsed().as_secs_f64());
    }
    Ok(median(rates))
}

fn aliases() -> Result {
    let owner = node(Transport::Shm)?;
    let peer = node(Transport::Shm)?.connect(owner.address())?;
    let mut queue = peer.queue()?;
    let write = |name: &str| Ok(queue.write_notify(name.as_bytes(), &peer.segment::<u8>(name)?, 0).map(drop)?);
    let rate = request_rate(&owner, 1, write)?;
    println!("alias, look-up, write and release over shm, two nodes on one thread: {rate:.0} a second");
    for at_once in [1, 16] {
        let owner = node(Transport::Shm)?;
        let _partner = Partner::start(&format!("requests {}", owner.address()))?;
        let mut queue = owner.accept()?.queue()?;
        let rate = request_rate(&owner, at_once, |name| Ok(queue.send_notice(name.as_bytes())?))?;
        println!("the same with a notice to another process, {at_once} at a time: {rate:.0} a second");
    }
    Ok(())
}

fn publish_cache(transport: &str) -> Result {
    let node = node(transport.parse()?)?;
    node.pool().alloc_with::<u64>("cache", 2 * BLOCKS * 64, Options::new().shape(&[2 * BLOCKS, 64]))?;
    println!("{}", node.address());
    while node.read_notice()?.data.is_some() {}
    Ok(())
}

fn lists() -> Result {
    for transport in [Transport::Shm, Transport::Tcp] {
        let (partner, node) = (Partner::start(&format!("cache {transport}"))?, node(transport)?);
        let peer = node.connect(&partner.1)?;
        let (remote, mut queue) = (peer.segment::<u64>("cache")?, peer.queue()?);
        let source = node.pool().alloc::<u64>("source", BLOCKS * 64)?;
        let near: Vec<_> = (0..BLOCKS).collect();
        let far: Vec<_> = (0..BLOCKS).map(|block| block * 37 % (2 * BLOCKS)).collect();
        let block = |index: usize| index * 64..(index + 1) * 64;
        let mut times = [const { Vec::new() }; 4];
        for round in 0..2 * ROUNDS {
            let data: Vec<_> = (0..BLOCKS * 64).map(|word| (word * 100 + round) as u64).collect();
            source.copy_from(0, &data)?;
            let mut back = vec![1; data.len()];
            let as_list = round % 2 == 0;
            let began = Instant::now();
            if as_list {
                queue.write_blocks(&source, &near, &remote, &far, Some(64), None)?;
            } else {
                queue.batch(|queue| {
                    (0..BLOCKS)
                        .try_for_each(|at| queue.write(source.slice(block(at)), remote.slice(block(far[at]))).map(drop))
                })?;
            }
            queue.flush()?;
            times[round % 2].push(began.elapsed().as_secs_f64() * 1e3);
            let mut reads = far.iter().map(|&index| remote.slice(block(index))).zip(back.chunks_mut(64));
            let began = Instant::now();
            if as_list {
                queue.read_many(reads)?;
            } else {
                queue.batch(|queue| reads.try_for_each(|(from, into)| queue.read(from, into).map(drop)))?;
            }
            times[2 + round % 2].push(began.elapsed().as_secs_f64() * 1e3);
            assert!(back == data);
        }
        let [list, writes, many, reads] = times.map(median);
        println!(
            "4,096 blocks of 512 B over {transport}: write_blocks {list:.2} ms, a batch of writes {writes:.2} ms; \
             into a Vec, read_many {many:.2} ms, a batch of reads {reads:.2} ms"
        );
        node.close();
    }
    Ok(())
}

/// Connects many nodes, and has each write its id to its own segment when it is told to.
fn be_many_peers(transport: &str, address: &str) -> Result {
    let nodes = (0..PEERS).map(|_| node(transport.parse()?)).collect::<Result<Vec<_>>>()?;
    let peers = nodes.iter().map(|node| node.connect(address)).collect::<farwrite::Result<Vec<_>>>()?;
    let mut queues = peers.iter().map(Peer::queue).collect::<farwrite::Result<Vec<_>>>()?;
    println!();
    for ((node, peer), queue) in nodes.iter().zip(&peers).zip(&mut queues) {
        node.read_notice()?;
        queue.write_notify(&[node.id()], &peer.segment::<u64>(&node.id().to_string())?, 0)?;
    }
    nodes[0].read_notice()?;
    Ok(())
}

fn cpu_time() -> Duration {
    let threads = std::fs::read_dir("/proc/self/task").expect("this is Linux").flatten();
    let stats = threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(stats.filter_map(|line| line.split(' ').next()?.parse::<u64>().ok()).sum())
}

async fn share_of_a_core(node: Node) -> Result<f64> {
    const IDLE: Duration = Duration::from_secs(9);
    let peers = node.peers();
    let mut waits = tokio::task::JoinSet::new();
    for peer in peers.clone().into_iter().cycle().take(1000) {
        let segment = node.pool().alloc::<u64>(&peer.id().to_string(), 1)?;
        waits.spawn(async move {
            segment.wait_from_async(&peer, 0, 1).await?;
            segment.get(0).map(|id| assert_eq!(id, peer.id()))
        });
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    let before = cpu_time();
    tokio::time::sleep(IDLE).await;
    let share = (cpu_time() - before).as_secs_f64() / IDLE.as_secs_f64();
    assert_eq!(peers.len(), PEERS);
    for peer in peers {
        peer.queue_async().await?.send_notice_async(b"").await?;
    }
    waits.join_all().await.into_iter().collect::<farwrite::Result<()>>()?;
    node.close_async().await;
    Ok(share)
}

fn idle_waits() -> Result {
    for transport in [Transport::Shm, Transport::Tcp] {
        let node = node(transport)?;
        let _partner = Partner::start(&format!("peers {transport} {}", node.address()))?;
        (0..PEERS).try_for_each(|_| node.accept().map(drop))?;
        let share = on_tokio("multi-thread", share_of_a_core(node))?;
        println!("1,000 idle waits on {PEERS} peers over {transport}: {:.2}% of a core", 100.0 * share);
    }
    Ok(())
}

fn main() -> Result {
    if let Ok(role) = std::env::var(ROLE) {
        // Each ends when the process that measures has left.
        let _ = match role.split(' ').collect::<Vec<_>>()[..] {
            ["echo", flavour] => on_tokio(flavour, echo()),
            ["requests", address] => write_requests(address),
            ["cache", transport] => publish_cache(transport),
            ["peers", transport, address] => be_many_peers(transport, address),
            _ => unreachable!("no other role is started"),
        };
        return Ok(());
    }
    let word = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let parts =
        [("trips", round_trips as fn() -> Result), ("aliases", aliases), ("lists", lists), ("idle", idle_waits)];
    parts.iter().filter(|(name, _)| name.contains(&word)).try_for_each(|(_, part)| part())
}
