//! Runs each promise over every transport, with ranks as threads, or as processes where one must be killed.

use std::fmt::Debug;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use farwrite::{Config, Error, Job, Node, Result, Transport};

/// Long enough for an emulated guest on a busy machine.
const PATIENCE: Duration = Duration::from_secs(120);
const CHILD: &str = "TRAIN_TEST_CHILD";
const MARK: &str = "child says: ";

/// Makes a test of each `fn(&Fabric) -> Result<()>` for each transport.
#[macro_export]
macro_rules! over_every_transport {
    ($($name:ident),* $(,)?) => {
        $crate::over_every_transport!(@ shm Shm #[cfg(test)] $($name)*);
        $crate::over_every_transport!(@ tcp Tcp #[cfg(test)] $($name)*);
        $crate::over_every_transport!(@ verbs Verbs #[ignore = "needs an RDMA device"] $($name)*);
    };
    (@ $module:ident $transport:ident #[$attribute:meta] $($name:ident)*) => {
        mod $module {$(
            #[test]
            #[$attribute]
            fn $name() {
                let test = concat!(module_path!(), "::", stringify!($name));
                let fabric = $crate::harness::Fabric::new(farwrite::Transport::$transport, test);
                super::$name(&fabric).unwrap_or_else(|error| panic!("{error}"));
            }
        )*}
    };
}

pub struct Fabric {
    pub config: Config,
    test: &'static str,
}

impl Fabric {
    pub fn new(transport: Transport, test: &'static str) -> Self {
        let mut config = Config::default();
        (config.transport, config.secret, config.timeout) = (Some(transport), Some("train".into()), Some(PATIENCE));
        Self { config, test: test.trim_start_matches("train::") }
    }

    /// Runs ranks as threads. None leaves before all have finished.
    pub fn job<R: Send>(&self, size: usize, rank: impl Fn(&Job) -> Result<R> + Sync) -> Result<Vec<R>> {
        Job::local_with(size, &self.config, |job| {
            let outcome = rank(&job).and_then(|outcome| job.barrier().map(|()| outcome));
            outcome.unwrap_or_else(|error| panic!("rank {}: {error}", job.rank()))
        })
    }

    /// Runs this test again in another process, up to here, where it runs `body` with `argument` and then idles.
    pub fn child<R>(&self, argument: &str, body: impl FnOnce(&str) -> Result<R>) -> Process {
        if let Ok(argument) = std::env::var(CHILD) {
            // It ends with its parent, whatever it is doing.
            std::thread::spawn(|| {
                let _ = std::io::stdin().read(&mut [0]);
                std::process::exit(0)
            });
            let _kept = body(&argument).unwrap_or_else(|error| panic!("child: {error}"));
            loop {
                std::thread::park();
            }
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([self.test, "--exact", "--include-ignored", "--nocapture"]).env(CHILD, argument);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Process { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    /// A job of two, whose rank 1 is a process that runs `body` with `argument`.
    pub fn pair<R>(&self, argument: &str, body: impl FnOnce(Job, &str) -> Result<R>) -> Result<(Job, Process)> {
        let node = Node::listen_with("127.0.0.1:0", &self.config)?;
        let mut child = self.child(&format!("{} {argument}", node.address()), |arguments| {
            let (first, argument) = arguments.split_once(' ').unwrap();
            say(node.address());
            let job = Job::from_addresses(node.clone(), 1, [first, node.address()])?;
            body(job.clone(), argument).map(|kept| (kept, job))
        });
        let addresses = [node.address().to_string(), child.hear()];
        Ok((Job::from_addresses(node, 0, addresses)?, child))
    }
}

/// In a child, sends its parent a line.
pub fn say(text: &str) {
    println!("{MARK}{text}");
}

/// A child, which is killed when this is dropped.
pub struct Process {
    pub child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    pub fn hear(&mut self) -> String {
        let mut lines = self.output.by_ref().lines().map(|line| line.unwrap());
        lines.find_map(|line| Some(line.split_once(MARK)?.1.to_string())).expect("the child has failed")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The error of a call that must fail, whose message must have all of `words`.
#[track_caller]
pub fn refused<T: Debug>(outcome: Result<T>, words: &[&str]) -> Error {
    let Err(error) = outcome else { panic!("expected an error about {words:?}, and got {outcome:?}") };
    words.iter().for_each(|word| assert!(error.to_string().contains(word), "{word:?} is not in: {error}"));
    error
}

/// Runs a wait that nothing will end.
pub fn briefly<R>(wait: impl FnOnce() -> R) -> R {
    farwrite::within(Duration::from_millis(30), wait)
}
