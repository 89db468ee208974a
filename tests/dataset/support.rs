//! Files, masters and trainers for the tests.

use std::fmt::Debug;
use std::io::{BufRead, BufReader, Lines};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use farwrite::train::dataset::{Master, MasterClient, MasterOptions, RecordWriter, WriterOptions};
use farwrite::{Config, Deadline, Result};
use tempfile::TempDir;

const SECRET: &str = "tests";
/// The bytes of a chunk of [`numbers`]: a header, and five records of four bytes after their lengths.
pub const CHUNK: u64 = 60;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/dataset/fixtures").join(name)
}

/// Its name would upset a shell, a glob or an ASCII decoder.
pub fn scratch() -> TempDir {
    tempfile::Builder::new().prefix("données [数据] ").tempdir().unwrap()
}

/// Writes each number as a record, five to a chunk.
pub fn numbers(directory: &TempDir, name: &str, range: Range<u32>) -> PathBuf {
    let path = directory.path().join(name);
    let mut writer = RecordWriter::create(&path, WriterOptions::default().chunk_size(40)).unwrap();
    range.for_each(|number| writer.write(&number.to_le_bytes()).unwrap());
    writer.close().unwrap();
    path
}

pub fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = std::fs::read(path).unwrap();
    change(&mut bytes);
    std::fs::write(path, bytes).unwrap();
}

pub fn number(record: Result<Vec<u8>>) -> u32 {
    u32::from_le_bytes(record.unwrap().try_into().unwrap())
}

pub fn read(records: impl Iterator<Item = Result<Vec<u8>>>) -> Vec<u32> {
    records.map(number).collect()
}

pub fn sorted(numbers: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let mut numbers = Vec::from_iter(numbers);
    numbers.sort();
    numbers
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, words: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} are not all in: {message}");
}

pub fn config() -> Config {
    let mut config = Config::default();
    (config.secret, config.timeout) = (Some(SECRET.into()), Some(Duration::from_secs(120)));
    config
}

/// A master whose tasks are two chunks, and so ten [`numbers`].
pub fn master_with(change: impl FnOnce(&mut MasterOptions)) -> Result<Master> {
    let mut options = MasterOptions::default();
    (options.config, options.chunks_per_task) = (config(), 2);
    change(&mut options);
    Master::start("127.0.0.1:0", options)
}

pub fn client(address: &str) -> MasterClient {
    MasterClient::connect_with(address, &config()).unwrap()
}

/// A client that has made `0..count` the master's dataset.
pub fn client_of_numbers(address: &str, directory: &TempDir, count: u32) -> MasterClient {
    let mut client = client(address);
    assert!(client.set_dataset([numbers(directory, "numbers", 0..count)]).unwrap());
    client
}

/// Polls for a state of another process, which gives no event.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Deadline::after(Duration::from_secs(120));
    while !holds() {
        deadline.pause(Duration::from_millis(10), || what.into()).unwrap();
    }
}

/// A loopback address that nobody else is given while the socket lives, and that a server can still listen on.
pub fn reserve_address() -> (String, socket2::Socket) {
    let holder = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    holder.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    holder.set_reuse_address(true).unwrap();
    (holder.local_addr().unwrap().as_socket().unwrap().to_string(), holder)
}

/// A child that gets SIGKILL when this is dropped.
pub struct Process {
    pub child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.env("FARWRITE_SECRET", SECRET).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub fn line(&mut self) -> String {
        self.output.next().expect("the process has ended").unwrap()
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for a line of a piped standard error that holds `words`.
    pub fn await_log(&mut self, words: &str) {
        let mut lines = BufReader::with_capacity(1, self.child.stderr.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(words)), "it never logged {words:?}");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub fn master_command(listen: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farwrite"));
    command.args(["master", "--chunks-per-task", "2", "--listen", listen]).env("FARWRITE_SECRET", SECRET);
    command
}

/// Starts `farwrite master`, and returns it with its first line.
pub fn run_master(command: &mut Command) -> (Process, String) {
    let mut process = Process::start(command);
    let address = process.line();
    (process, address)
}

/// A trainer in a process of its own, which has taken `count` records and asks for no more. Returns those too.
pub fn stalled_trainer(address: &str, count: usize) -> (Process, Vec<u32>) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "master::a_killed_trainers_task_is_leased_again_at_once", "--nocapture"]);
    let mut process =
        Process::start(command.env("STALLED_TRAINER", format!("{count} {address}")).stdin(Stdio::piped()));
    let taken = std::iter::repeat_with(|| process.line()).find_map(|line| serde_json::from_str(&line).ok());
    (process, taken.unwrap())
}

/// Returns only in a process that `stalled_trainer` did not start.
pub fn stall_if_asked() {
    let Ok(order) = std::env::var("STALLED_TRAINER") else { return };
    let (count, address) = order.split_once(' ').unwrap();
    let mut client = client(address);
    println!("\n{:?}", read(client.next_pass().take(count.parse().unwrap())));
    std::io::stdin().lines().for_each(drop);
    std::process::exit(0);
}
