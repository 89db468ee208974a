//! `farwrite master`.

use std::process::Stdio;

use rustix::process::Signal;

use crate::support::*;

#[test]
fn state_in_a_directory_survives_kill_9_of_the_master_and_a_trainer() {
    let (directory, (listen, _holder)) = (scratch(), reserve_address());
    let start = || run_master(master_command(&listen).arg("--state").arg(directory.path().join("new/state")));
    let (master, address) = start();
    assert_eq!(address, listen);
    let mut survivor = client_of_numbers(&address, &directory, 100);
    assert_eq!(read(survivor.pass(0)), sorted(0..100));
    let (victim, taken) = stalled_trainer(&address, 13);
    assert_eq!((taken, read(survivor.pass(1).take(25))), (sorted(0..13), sorted(20..45)));
    drop((master, victim));

    let _master = start();
    // Only the dead trainer's unfinished task comes again.
    assert_eq!(sorted(read(survivor.pass(1))), sorted((10..20).chain(45..100)));
    assert_eq!(read(survivor.next_pass()), sorted(0..100));
}

#[test]
fn a_master_killed_at_any_moment_loses_no_record() {
    let (directory, (listen, _holder)) = (scratch(), reserve_address());
    let start = || run_master(master_command(&listen).arg("--state").arg(directory.path()));
    let mut master = start();
    let mut trainer = client_of_numbers(&listen, &directory, 1000);
    let (tell, told) = std::sync::mpsc::sync_channel(100);
    let reading = std::thread::spawn(move || trainer.pass(0).for_each(|record| tell.send(number(record)).unwrap()));
    let mut delivered = Vec::new();
    for _ in 0..5 {
        delivered.extend(told.iter().take(150));
        drop(master);
        master = start();
    }
    delivered.extend(told);
    reading.join().unwrap();
    assert_eq!(sorted(delivered), sorted(0..1000));
}

#[test]
fn a_client_is_told_if_the_master_comes_back_without_its_state() {
    let (directory, (listen, _holder)) = (scratch(), reserve_address());
    let master = run_master(&mut master_command(&listen));
    let mut trainer = client_of_numbers(&listen, &directory, 10);
    drop(master);
    let _master = run_master(&mut master_command(&listen));
    assert_fails(trainer.next_pass().next_record(), &[&listen, "without its state"]);
}

#[test]
fn a_dropped_task_is_logged_and_sigterm_is_an_orderly_end() {
    let directory = scratch();
    let (mut master, address) =
        run_master(master_command("127.0.0.1:0").args(["--max-failures", "0"]).stderr(Stdio::piped()));
    client_of_numbers(&address, &directory, 20);
    stalled_trainer(&address, 1);
    master.await_log("pass 0 dropped 10 records of the task at byte 0 of");
    master.signal(Signal::TERM);
    assert_eq!(master.child.wait().unwrap().code(), Some(0));
}

#[test]
fn a_master_that_cannot_start_says_why_and_exits_2() {
    let directory = scratch();
    let file = numbers(&directory, "a file", 0..1);
    for (arguments, words) in [
        (&["--state", file.to_str().unwrap()][..], "a file"),
        (&["--state", "a", "--etcd", "127.0.0.1:1"], "cannot be used with"),
        (&["--etcd", "no port"], "etcd"),
        (&["--task-timeout", "0"], "time-out"),
        (&["--task-timeout", "nan"], "--task-timeout"),
    ] {
        let output = master_command("127.0.0.1:0").args(arguments).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && output.stdout.is_empty() && said.contains(words), "{said}");
    }
}
