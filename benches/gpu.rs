//! Writes to another process's GPU memory, each as a ratio to its limit in the same run. `ci/gpu` runs it.
//!
//! A round times the limit and then the write, with new bytes that the target checks. `--small` divides the sizes by
//! 64.

#[path = "../tests/cuda/driver.rs"]
mod cuda;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use farwrite::{Config, Device, Duplex, Node, Options, Peer, Queue, Result, Segment, Transport};

const ROUNDS: usize = 9;
const BLOCK: usize = 16 << 10;
const BLOCKS: usize = 4096;

/// What the target is asked: whether the segment of this number holds `noise` of this length and seed.
type Question = [u64; 3];
const NAMES: [&str; 2] = ["gpu", "host"];

fn noise(len: usize, seed: usize) -> Vec<u8> {
    let period: Vec<_> = (0..4099).map(|at| (at * at / 7 + at + 31 * seed) as u8 | 1).collect();
    let mut bytes = period.repeat(len.div_ceil(4099));
    bytes.truncate(len);
    bytes
}

/// A node with both segments. Both processes use the first GPU, as the limits do.
fn start(transport: Transport, len: usize) -> Result<(Node, [Segment<u8>; 2])> {
    let mut config = Config::default();
    (config.transport, config.secret) = (Some(transport), Some("gpu".into()));
    let node = Node::listen_with("127.0.0.1:0", &config)?;
    let gpu = node.pool().alloc_with(NAMES[0], len, Options::new().device(Device::Cuda(0)))?;
    let host = node.pool().alloc(NAMES[1], len)?;
    Ok((node, [gpu, host]))
}

fn be_target(transport: Transport, len: usize) -> Result<()> {
    let (node, segments) = start(transport, len)?;
    println!("{}", node.address());
    let peer = node.accept()?;
    let (mut line, mut question) = (Peer::connect_to::<u64>(&peer, &peer, 0, 3)?, Question::default());
    // It ends when the writer closes.
    while line.read_remote(&mut question).is_ok() {
        let [segment, len, seed] = question.map(|number| number as usize);
        let mut found = vec![0; len];
        segments[segment].copy_to(0, &mut found)?;
        line.write_remote(&[u64::from(found == noise(len, seed))])?;
    }
    Ok(())
}

struct Writer {
    peer: Peer,
    queue: Queue,
    line: Duplex<u64>,
    gpu: Segment<u8>,
    host: Segment<u8>,
    seed: usize,
    _node: Node,
}

impl Writer {
    /// Runs `body` against a target in a new process.
    fn with_target(transport: Transport, len: usize, body: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--target", transport.name(), &len.to_string()]).stdout(Stdio::piped());
        let mut target = command.spawn().unwrap();
        let address = BufReader::new(target.stdout.take().unwrap()).lines().next().expect("the target has failed");
        let outcome = start(transport, len).and_then(|(node, [gpu, host])| {
            let peer = node.connect(&address.unwrap())?;
            let (queue, line) = (peer.queue()?, Peer::connect_to(&peer, &peer, 0, 3)?);
            body(&mut Self { peer, queue, line, gpu, host, seed: 0, _node: node })
        });
        target.kill().and(target.wait()).unwrap();
        outcome
    }

    fn new_bytes(&mut self, len: usize) -> Vec<u8> {
        self.seed += 1;
        noise(len, self.seed)
    }

    /// The seconds until `post` is flushed, after which the target's segment of that number has the last new bytes.
    fn time(&mut self, (segment, len): (usize, usize), post: impl FnOnce(&mut Queue) -> Result<()>) -> Result<f64> {
        let began = Instant::now();
        post(&mut self.queue).and_then(|()| self.queue.flush())?;
        let (seconds, mut answer) = (began.elapsed().as_secs_f64(), [0]);
        self.line.write_remote(&[segment, len, self.seed].map(|number| number as u64))?;
        self.line.read_remote(&mut answer)?;
        assert!(answer == [1], "the wrong bytes have arrived");
        Ok(seconds)
    }

    fn write(&mut self, source: &Segment<u8>, segment: usize, len: usize) -> Result<f64> {
        source.copy_from(0, &self.new_bytes(len))?;
        let target = self.peer.segment::<u8>(NAMES[segment])?;
        self.time((segment, len), |queue| queue.write(source.slice(..len), target.slice(..len)).map(drop))
    }
}

/// The seconds that the driver alone takes for these copies.
fn time_copies(stream: cuda::Stream, copies: &[(usize, usize, usize)]) -> f64 {
    let began = Instant::now();
    stream.copy(copies.iter().copied());
    stream.finish();
    began.elapsed().as_secs_f64()
}

/// Prints the medians of `round`, which gives the limit's seconds and ours. The first round is left out.
fn report(work: &str, len: usize, target: f64, mut round: impl FnMut() -> Result<(f64, f64)>) -> Result<()> {
    let rounds = (0..=ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    let median = |figure: &dyn Fn(f64, f64) -> f64| {
        let mut figures: Vec<_> = rounds[1..].iter().map(|&(limit, ours)| figure(limit, ours)).collect();
        figures.sort_by(f64::total_cmp);
        figures[ROUNDS / 2]
    };
    let gigabytes = len as f64 / 1e9;
    let (ours, limit) = (median(&|_, ours| gigabytes / ours), median(&|limit, _| gigabytes / limit));
    println!("{work:62}{ours:10.2}{limit:10.2}{:8.2}{target:8.2}", median(&|limit, ours| limit / ours));
    Ok(())
}

fn on_one_host(writer: &mut Writer, scale: usize) -> Result<()> {
    let (gpu, host, stream) = (writer.gpu.clone(), writer.host.clone(), cuda::Stream::new(0));
    let (len, own) = (gpu.len(), cuda::Memory::new(0, gpu.len()));
    assert_eq!(writer.peer.segment::<u8>(NAMES[0])?.route(), Some(farwrite::GpuRoute::Ipc));
    report("1 GiB by ipc, to a copy within one process", len, 0.9, || {
        Ok((time_copies(stream, &[(own.address, gpu.as_ptr().addr(), len)]), writer.write(&gpu, 0, len)?))
    })?;

    // No two blocks are neighbours at either end.
    let count = BLOCKS / scale;
    let far: Vec<_> = (0..count).map(|index| index * 1021 % count).collect();
    let near: Vec<_> = (0..count).map(|index| 2 * index).collect();
    let copy = |(far, near): (&usize, &usize)| (own.address + far * BLOCK, gpu.as_ptr().addr() + near * BLOCK, BLOCK);
    let (copies, target): (Vec<_>, _) = (far.iter().zip(&near).map(copy).collect(), writer.peer.segment(NAMES[0])?);
    report("4,096 blocks of 16 KiB by ipc, to a loop of cuMemcpyAsync", count * BLOCK, 10.0, || {
        let bytes = writer.new_bytes(count * BLOCK);
        for (far, near) in far.iter().zip(&near) {
            gpu.copy_from(near * BLOCK, &bytes[far * BLOCK..][..BLOCK])?;
        }
        let post = |queue: &mut Queue| queue.write_blocks(&gpu, &near, &target, &far, Some(BLOCK), None).map(drop);
        Ok((time_copies(stream, &copies), writer.time((0, count * BLOCK), post)?))
    })?;

    let pinned = cuda::pinned(len / 4);
    pinned.copy_from_slice(&noise(len / 4, 0));
    report("256 MiB from the host by ipc, to a pinned copy", len / 4, 0.8, || {
        Ok((time_copies(stream, &[(own.address, pinned.as_ptr().addr(), len / 4)]), writer.write(&host, 0, len / 4)?))
    })
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().collect();
    if let [_, flag, transport, len] = &arguments[..]
        && flag == "--target"
    {
        return be_target(transport.parse()?, len.parse().unwrap());
    }
    let scale = if arguments.iter().any(|argument| argument == "--small") { 64 } else { 1 };
    if cuda::is_stand_in() {
        println!("This is the stand-in for the driver. The bytes are checked, but the figures say nothing of a GPU.");
    }
    println!("{:62}{:>10}{:>10}{:>8}{:>8}", format!("Sizes over {scale}"), "GB/s", "limit", "ratio", "target");
    Writer::with_target(Transport::Shm, (1 << 30) / scale, |writer| on_one_host(writer, scale))?;
    Writer::with_target(Transport::Tcp, (256 << 20) / scale, |writer| {
        let (gpu, host) = (writer.gpu.clone(), writer.host.clone());
        report("256 MiB staged over TCP, to the same write of host memory", gpu.len(), 0.85, || {
            Ok((writer.write(&host, 1, host.len())?, writer.write(&gpu, 0, gpu.len())?))
        })
    })
}
