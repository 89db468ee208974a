//! Nodes on loopback, and child processes that play a part in the test that started them.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use farwrite::{Config, Deadline, Job, Node, Transport};

pub type Outcome = farwrite::Result<()>;

pub const SECRET: &str = "faults";
/// A wait that lasts this long is a hang, even in an emulator on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(180);
const DEPTH: &str = "FAULTS_DEPTH";

/// Settings under which no peer is lost for being slow.
pub fn config(transport: Transport) -> Config {
    let mut config = Config::default();
    (config.transport, config.secret) = (Some(transport), Some(SECRET.into()));
    (config.timeout, config.liveness) = (Some(PATIENCE), Some(10 * PATIENCE));
    config
}

pub fn node(transport: Transport) -> Node {
    Node::listen_with("127.0.0.1:0", &config(transport)).unwrap()
}

/// Checks that `client` can join `server`, and that a write and a message arrive. Returns the transport.
pub fn joins(client: &Node, server: &Node) -> farwrite::Result<Transport> {
    let name = format!("from {}", client.id());
    let (inbox, peer) = (server.pool().alloc::<u64>(&name, 1)?, client.connect(server.address())?);
    peer.queue()?.write_notify(&[client.id()], &peer.segment(&name)?, 0)?;
    inbox.wait(0, 1)?;
    assert_eq!(inbox.get(0)?, client.id());
    peer.connect_tx::<u8>(0, 1)?.write_remote(&[7])?;
    assert_eq!(*server.connect(client.address())?.connect_rx::<u8>(0, 1)?.peek()?, [7]);
    Ok(peer.transport())
}

#[track_caller]
pub fn assert_mentions(text: impl ToString, words: &[&str]) {
    let text = text.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{words:?} are not all in: {text}");
}

/// Polls for something that no call waits for, and says whether it came.
pub fn comes_true(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Deadline::after(PATIENCE);
    while !holds() {
        if deadline.pause(Duration::from_millis(1), String::new).is_err() {
            return false;
        }
    }
    true
}

/// All that comes before the other side hangs up, which it must.
#[track_caller]
pub fn read_until_dropped(socket: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let outcome = socket.read_to_end(&mut bytes).map_err(|cause| cause.kind());
    assert!(matches!(outcome, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "it was not dropped: {outcome:?}");
    bytes
}

/// A field of /proc/self/status, such as `VmSize`, in its own unit.
pub fn status(field: &str) -> u64 {
    let text = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')?.split_whitespace().next());
    value.unwrap().parse().unwrap()
}

/// Makes a panic on any thread fail this process.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
}

/// Runs `body` for each item on a thread of its own, and gives the results in order.
pub fn each<T: Send, R: Send>(items: impl IntoIterator<Item = T>, body: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| body(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Each node's view of a new job of them all.
pub fn jobs_of(nodes: &[Node]) -> Vec<Job> {
    let job = |(rank, node): (usize, &Node)| Job::from_addresses(node.clone(), rank, nodes.iter().map(Node::address));
    nodes.iter().enumerate().map(job).collect::<Result<_, _>>().unwrap()
}

/// Lines of text between a test and its child.
pub struct Line(BufReader<UnixStream>);

impl Line {
    /// In a child, the line to its parent.
    pub fn to_parent() -> Self {
        Self(BufReader::new(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()))
    }

    pub fn say(&mut self, text: impl ToString) {
        self.0.get_mut().write_all((text.to_string() + "\n").as_bytes()).expect("the other process has failed");
    }

    /// The next line, unless the other process has gone.
    pub fn try_hear(&mut self) -> Option<String> {
        let mut text = String::new();
        let outcome = self.0.read_line(&mut text).map_err(|cause| cause.kind());
        assert_ne!(outcome, Err(std::io::ErrorKind::WouldBlock), "the other process hangs");
        text.strip_suffix('\n').map(String::from)
    }

    #[track_caller]
    pub fn hear(&mut self) -> String {
        self.try_hear().expect("the other process has failed")
    }
}

/// How many of this test's processes lie above this one.
pub fn depth() -> usize {
    std::env::var(DEPTH).map_or(0, |depth| depth.parse().unwrap())
}

/// The running test once more, one [`depth`] down. It never outlives its parent's test.
pub struct Process {
    pub child: Child,
    pub line: Line,
}

impl Process {
    pub fn spawn(wrapper: &[&str]) -> Self {
        Self::spawn_with(wrapper, |_| {})
    }

    /// `wrapper` is a command that runs its arguments, such as `unshare --net`.
    pub fn spawn_with(wrapper: &[&str], adjust: impl FnOnce(&mut Command)) -> Self {
        let (near, far) = UnixStream::pair().unwrap();
        near.set_read_timeout(Some(2 * PATIENCE)).unwrap();
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL"]).args(wrapper).arg(std::env::current_exe().unwrap());
        // The harness names a test's thread after it.
        command.args(["--exact", std::thread::current().name().unwrap(), "--include-ignored", "--nocapture"]);
        command.env(DEPTH, (depth() + 1).to_string()).stdin(OwnedFd::from(far)).stdout(Stdio::null());
        adjust(&mut command);
        Self { child: command.spawn().unwrap(), line: Line(BufReader::new(near)) }
    }

    /// Waits until the child has said that it is done, and has passed.
    #[track_caller]
    pub fn passes(mut self) {
        assert_eq!(self.line.hear(), "done");
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs `body` in a process of its own, which it may measure or limit as a whole.
pub fn alone(wrapper: &[&str], body: impl FnOnce() -> Outcome) {
    if depth() == 0 {
        return Process::spawn(wrapper).passes();
    }
    body().unwrap_or_else(|error| panic!("{error}"));
    Line::to_parent().say("done");
}
