//! `farwrite run`, with shell scripts as ranks.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

fn run(options: &[&str], script: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_farwrite"));
    command.arg("run").args(options).args(["--", "sh", "-c", script]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn sorted_lines(bytes: &[u8]) -> Vec<String> {
    let mut lines: Vec<_> = String::from_utf8_lossy(bytes).lines().map(str::to_owned).collect();
    lines.sort();
    lines
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Starts the command and waits for `count` lines of output.
fn start(command: &mut Command, count: usize) -> (Child, Vec<String>) {
    let mut child = command.spawn().unwrap();
    let reader = BufReader::with_capacity(1, child.stdout.as_mut().unwrap());
    let lines = reader.lines().take(count).map(Result::unwrap).collect();
    (child, lines)
}

#[test]
fn each_rank_learns_its_place_and_its_arguments_stay_text() {
    let script = r#"echo "$FARWRITE_RANK/$FARWRITE_SIZE $FARWRITE_LOCAL_RANK $FARWRITE_TRANSPORT $0 $1""#;
    let output = run(&["-n", "2", "--transport", "TCP"], script).args(["$HOME *", "-n"]).output().unwrap();
    assert_eq!(sorted_lines(&output.stdout), ["0/2 0 tcp $HOME * -n", "1/2 1 tcp $HOME * -n"]);
    assert!(output.status.success() && output.stderr.is_empty());
}

#[test]
fn each_job_has_a_fresh_secret_and_meets_on_loopback() {
    let job = || {
        let mut command = run(&["-n", "2"], "echo $FARWRITE_RENDEZVOUS $FARWRITE_SECRET");
        let lines = sorted_lines(&command.env("FARWRITE_SECRET", "old").output().unwrap().stdout);
        assert!(lines[0] == lines[1] && lines[0].starts_with("127.0.0.1:"), "{lines:?}");
        lines[0].split_once(' ').unwrap().1.to_owned()
    };
    assert_ne!(job(), job());
}

#[test]
fn only_rank_0_reads_standard_input() {
    let mut child = run(&["-n", "2"], r#"echo "$FARWRITE_RANK:$(cat)""#).spawn().unwrap();
    child.stdin.take().unwrap().write_all(b"hello").unwrap();
    assert_eq!(sorted_lines(&child.wait_with_output().unwrap().stdout), ["0:hello", "1:"]);
}

#[test]
fn a_failure_ends_the_others_and_is_reported() {
    for (failure, code, how) in [("exit 3", 3, "exited with status 3"), ("kill -9 $$", 137, "was killed by SIGKILL")] {
        let output = run(&["-n", "3"], &format!("[ $FARWRITE_RANK = 1 ] && {failure}; sleep 600")).output().unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert!(stderr(&output).contains(&format!("rank 1 failed first: it {how}")), "{output:?}");
    }
}

#[test]
fn a_job_that_keeps_going_reports_each_failure_and_leaves_the_others_alone() {
    let script = r#"case $FARWRITE_RANK in 0) read word; echo "$word"; exit 4;; 1) kill -9 $$;; esac"#;
    let mut child = run(&["-n", "3", "--keep-going"], script).spawn().unwrap();
    let mut errors = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(errors.next().unwrap().contains("rank 1 failed first: it was killed by SIGKILL"));
    assert!(errors.next().unwrap().contains("going on with"));
    child.stdin.take().unwrap().write_all(b"survived\n").unwrap();
    assert!(errors.next().unwrap().contains("rank 0 then exited with status 4"));
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(137), &b"survived\n"[..]));
}

/// Rank 1 leaves, and exits only after ranks 0 and 2, who fail for its loss in a barrier and in a wait.
pub fn slow_to_exit() -> farwrite::Result<()> {
    let job = farwrite::Job::from_env()?;
    job.connect_tx::<u32>(1, 0, 1)?.write_remote(&[std::process::id()])?;
    job.barrier()?;
    match job.rank() {
        0 => job.barrier(),
        2 => job.pool().alloc::<u8>("never", 0)?.wait_from(&job.peer(1)?, 0, 1).map(drop),
        _ => {
            let pids = [0, 2].map(|rank| job.connect_rx::<u32>(rank, 0, 1).unwrap().peek().unwrap()[0]);
            drop(job);
            let is_reaped = |pid: &u32| !std::fs::exists(format!("/proc/{pid}")).unwrap();
            crate::ranks::eventually("the others to exit", || pids.iter().all(is_reaped));
            std::process::exit(7)
        }
    }
}

#[test]
fn the_rank_that_left_first_is_blamed_even_if_it_exits_last() {
    let run = [env!("CARGO_BIN_EXE_farwrite"), "run", "-n", "3", "--grace", "120"];
    let output = crate::ranks::role(&run, "slow to exit").stderr(Stdio::piped()).output().unwrap();
    assert!(stderr(&output).contains("rank 1 failed first: it exited with status 7"), "{output:?}");
    assert_eq!(output.status.code(), Some(7));
}

#[test]
fn signals_reach_every_rank() {
    for (signal, name) in [(Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        let script = format!("trap 'echo got $FARWRITE_RANK; exit' {name}; echo up; while :; do sleep 0.1; done");
        let (child, _) = start(&mut run(&["-n", "2", "--grace", "600"], &script), 2);
        kill_process(Pid::from_child(&child), signal).unwrap();
        assert_eq!(sorted_lines(&child.wait_with_output().unwrap().stdout), ["got 0", "got 1"]);
    }
}

#[test]
fn a_rank_that_ignores_the_signal_is_killed_after_the_grace() {
    let (child, _) = start(&mut run(&["-n", "1", "--grace", "0.1"], "trap '' TERM; echo up; sleep 600"), 1);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(137));
    assert!(stderr(&output).contains("killing rank 0"), "{output:?}");
}

/// Each rank leaves a grandchild in a session of its own that ignores SIGTERM, and prints the supervisor's id.
const DAEMON: &str = r#"trap '' TERM; (setsid sh -c "echo $PPID; sleep 600; echo survived" &); "#;

#[test]
fn nothing_outlives_a_job_that_succeeds() {
    let (child, _) = start(&mut run(&["-n", "2", "--grace", "0.1"], &format!("{DAEMON} cat")), 2);
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout.is_empty(), "{output:?}");
}

#[test]
fn nothing_outlives_a_kill_of_the_command_its_group_or_its_supervisor() {
    for victim in ["command", "group", "supervisor"] {
        let mut command = run(&["-n", "2"], &format!("{DAEMON} sleep 600; echo survived"));
        let (mut child, lines) = start(command.process_group(0), 2);
        let supervisor = Pid::from_raw(lines[0].parse().unwrap()).unwrap();
        match victim {
            "command" => child.kill().unwrap(),
            "supervisor" => kill_process(supervisor, Signal::KILL).unwrap(),
            _ => {
                // The supervisor leaves the group once it has started the last rank.
                while rustix::process::getpgid(Some(supervisor)).unwrap() != supervisor {
                    std::thread::yield_now();
                }
                kill_process_group(Pid::from_child(&child), Signal::KILL).unwrap();
            }
        }
        // Every descendant holds the pipe, so its end shows that all are gone.
        let mut rest = String::new();
        child.stdout.take().unwrap().read_to_string(&mut rest).unwrap();
        assert_eq!(rest, "", "after killing the {victim}");
        assert!(!child.wait().unwrap().success());
    }
}

#[test]
fn bad_arguments_are_refused_by_name() {
    for (arguments, code, words) in [
        (&["-n", "0", "true"][..], 2, "--ranks"),
        (&["-n", "2", "--transport", "rdma", "true"], 2, "rdma"),
        (&["-n", "2"], 2, "COMMAND"),
        (&["-n", "2", "no-such-program"], 127, "\"no-such-program\" as rank 0"),
    ] {
        let output = Command::new(env!("CARGO_BIN_EXE_farwrite")).arg("run").args(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert!(stderr(&output).contains(words), "{output:?}");
    }
}

#[test]
fn a_child_that_the_shell_handed_over_is_spared() {
    // The reader is the command's own child, and says what it read only after the command has ended.
    let script = r#"exec "$0" run -n 1 -- echo whole > >(text=$(cat); echo "$text log")"#;
    let output = Command::new("bash").args(["-c", script, env!("CARGO_BIN_EXE_farwrite")]).output().unwrap();
    assert_eq!(sorted_lines(&output.stdout), ["whole log"]);
}
