//! Ranks as processes. Each is this test binary again, told by a variable which role to play.

use std::io::{BufRead, BufReader, Read};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};

use farwrite::{Job, Result};
use socket2::{Domain, Socket, Type};

pub const SECRET: &str = "tests";
const ROLE: &str = "JOB_TEST_ROLE";
/// Marks a role's lines among those of the test harness and the launcher.
const MARK: &str = "role says: ";

/// Also the way in for every role.
#[test]
fn with_no_launcher_a_process_is_a_job_of_one() {
    let outcome = match std::env::var(ROLE).as_deref() {
        Ok("ring") => ring(),
        Ok("twice") => ring().and_then(|()| ring()),
        Ok("desert") => crate::barrier::desert(),
        Ok("slow to exit") => crate::run::slow_to_exit(),
        Ok("scale") => crate::scale::rank(),
        Ok("fail each link") => crate::two_links::fail_each_link(),
        Ok("flap") => crate::two_links::flap(),
        Ok("dial from loopback") => crate::two_links::dial_from_loopback(),
        Ok("doze") => crate::two_links::doze(),
        Ok("use links") => crate::two_links::use_links(),
        Ok("server") => crate::long_lived::server(),
        #[cfg(feature = "verbs")]
        Ok("unprivileged") => crate::guest::unprivileged(),
        _ => return assert_eq!(lines(&mut role(&[], "ring")), ["0/1 local 0 shm loopback"]),
    };
    if let Err(error) = &outcome {
        say(format!("{:?}: {error}", error.kind()));
    }
    std::process::exit(outcome.is_err().into());
}

/// Passes a token round the job, and tells this rank's place, its transport to the next and where it listens.
fn ring() -> Result<()> {
    let job = Job::from_env()?;
    let (rank, size) = (job.rank(), job.size());
    let (before, after) = ((rank + size - 1) % size, (rank + 1) % size);
    let token = |rank| format!("{} {rank}", std::env::var("JOB_TEST_TOKEN").unwrap_or_default());
    job.connect_tx::<u8>(after, 1, 64)?.write_remote(token(rank).as_bytes())?;
    assert_eq!(*job.connect_rx::<u8>(before, 1, 64)?.peek()?, *token(before).as_bytes());
    let transport = job.peer(after)?.transport();
    job.barrier()?;
    let loopback = job.node().address().split(',').all(|one| one.parse::<SocketAddr>().unwrap().ip().is_loopback());
    say(format!("{rank}/{size} local {} {transport} {}", job.local_rank(), if loopback { "loopback" } else { "open" }));
    Ok(())
}

/// What the ranks of a ring say when all are on this machine.
pub fn ring_on_one_machine(size: usize) -> Vec<String> {
    (0..size).map(|rank| format!("{rank}/{size} local {rank} shm loopback")).collect()
}

pub fn say(line: String) {
    // One write, since ranks share the pipe.
    std::io::Write::write_all(&mut std::io::stdout(), format!("\n{MARK}{line}\n").as_bytes()).unwrap();
}

/// A command that plays `name` under `launcher`, with none of our own launcher's variables.
pub fn role(launcher: &[&str], name: &str) -> Command {
    let program = std::env::current_exe().unwrap();
    let test = "ranks::with_no_launcher_a_process_is_a_job_of_one";
    let words = [launcher, &[program.to_str().unwrap(), "--exact", test, "--nocapture"]].concat();
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .env_clear()
        .envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
    command.env(ROLE, name).env("FARWRITE_SECRET", SECRET).env("FARWRITE_TIMEOUT", "120");
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

/// Sets our own launcher's variables.
pub fn placed(mut command: Command, rank: usize, size: usize, rendezvous: &str) -> Command {
    command.env("FARWRITE_RANK", rank.to_string()).env("FARWRITE_SIZE", size.to_string());
    command.env("FARWRITE_RENDEZVOUS", rendezvous);
    command
}

pub fn rank(rank: usize, size: usize, rendezvous: &str) -> Command {
    placed(role(&[], "ring"), rank, size, rendezvous)
}

/// Runs the command to its end, and returns what its roles said, sorted.
pub fn lines(command: &mut Command) -> Vec<String> {
    Process::start(command).finish()
}

/// Runs the commands side by side, and returns what they said, in their order.
pub fn together(commands: impl IntoIterator<Item = Command>) -> Vec<String> {
    let processes: Vec<_> = commands.into_iter().map(|mut command| Process::start(&mut command)).collect();
    processes.into_iter().flat_map(Process::finish).collect()
}

#[track_caller]
pub fn assert_all_say(lines: &[String], count: usize, words: &[&str]) {
    let fits = |line: &String| words.iter().all(|word| line.contains(word));
    assert!(lines.len() == count && lines.iter().all(fits), "expected {count} lines with {words:?}: {lines:#?}");
}

/// A child that is killed when dropped.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|cause| panic!("cannot start {command:?}: {cause}")))
    }

    pub fn next_line(&mut self) -> String {
        said(self.0.stdout.as_mut().unwrap()).next().expect("the process ended without a word")
    }

    /// Waits for a line of a piped standard error that holds `words`.
    pub fn await_log(&mut self, words: &str) {
        let mut log = BufReader::with_capacity(1, self.0.stderr.as_mut().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains(words)), "the process ended without logging {words:?}");
    }

    pub fn finish(mut self) -> Vec<String> {
        drop(self.0.stdin.take());
        if let Some(mut log) = self.0.stderr.take() {
            std::thread::spawn(move || std::io::copy(&mut log, &mut std::io::sink()));
        }
        let mut lines: Vec<_> = said(self.0.stdout.as_mut().unwrap()).collect();
        self.0.wait().unwrap();
        lines.sort();
        lines
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Starts a rank, and waits until its log shows that it has come as far as `words`.
pub fn start_until(mut command: Command, words: &str) -> Process {
    let mut process = Process::start(command.env("FARWRITE_LOG", "debug").stderr(Stdio::piped()));
    process.await_log(words);
    process
}

fn said(output: impl Read) -> impl Iterator<Item = String> {
    BufReader::with_capacity(1, output).lines().filter_map(|line| Some(line.unwrap().split_once(MARK)?.1.to_owned()))
}

/// A loopback port that is given to nobody else while this lives, and that a server can still listen on.
pub struct Port {
    pub number: u16,
    pub address: String,
    _holder: Socket,
}

impl Port {
    pub fn reserve() -> Self {
        Self::reserve_on(Ipv4Addr::LOCALHOST.into())
    }

    pub fn reserve_on(host: IpAddr) -> Self {
        let address = SocketAddr::new(host, 0);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
        socket.bind(&address.into()).unwrap();
        socket.set_reuse_address(true).unwrap();
        let address = socket.local_addr().unwrap().as_socket().unwrap();
        Self { number: address.port(), address: address.to_string(), _holder: socket }
    }
}

/// Runs a shell script that sets a test's scene.
#[track_caller]
pub fn shell(prefix: &[&str], script: &str) {
    let words = [prefix, &["sh", "-ec", script]].concat();
    assert!(Command::new(words[0]).args(&words[1..]).status().unwrap().success(), "{script}");
}

/// Polls for a state of another process that gives no event.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = farwrite::Deadline::after(std::time::Duration::from_secs(120));
    while !holds() {
        deadline.pause(std::time::Duration::from_millis(20), || what.into()).unwrap();
    }
}

/// A field of `/proc/PID/status` that counts KiB.
pub fn status_kib(pid: u32, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().find_map(|word| word.parse().ok()).unwrap()
}

pub fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}
