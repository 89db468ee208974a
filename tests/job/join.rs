//! Joining by port and by file, and all that can go wrong with it.

use std::net::TcpListener;
use std::process::Command;

use crate::ranks::{
    Port, Process, assert_all_say, lines, placed, rank, ring_on_one_machine, role, start_until, together,
};

/// The ranks of a job that meets by file or etcd would otherwise listen on every interface.
pub fn on_lo(rank_number: usize, size: usize, rendezvous: &str) -> Command {
    let mut command = rank(rank_number, size, rendezvous);
    command.env("FARWRITE_INTERFACE", "lo");
    command
}

/// Runs `check` with a port and with a file as the place to meet.
fn at_each_place(check: impl Fn(&str)) {
    check(&Port::reserve().address);
    let directory = tempfile::tempdir().unwrap();
    check(&format!("file:{}/a folder/meet", directory.path().display()));
}

pub fn check_any_order(place: &str) {
    let early = start_until(on_lo(2, 3, place), "no meeting yet");
    let mut said = together([on_lo(0, 3, place), on_lo(1, 3, place)]);
    said.extend(early.finish());
    assert_eq!(said, ring_on_one_machine(3));
}

/// Kills rank 0 in the middle of a meeting, which leaves its port or its post behind, and starts again at once.
pub fn check_restart(place: &str) {
    let mut host = start_until(on_lo(0, 3, place), "the meeting is open");
    let guest = Process::start(&mut on_lo(1, 3, place));
    host.await_log("rank 1 has come");
    drop(host);
    assert_all_say(&guest.finish(), 1, &["PeerLost", "rank 0"]);
    check_any_order(place);
}

pub fn check_two_of_rank_0(place: &str) {
    let mut first = start_until(on_lo(0, 3, place), "the meeting is open");
    let guest = Process::start(&mut on_lo(1, 3, place));
    first.await_log("rank 1 has come");
    let mut said = lines(&mut on_lo(0, 3, place));
    said.extend([guest, first].into_iter().flat_map(Process::finish));
    assert_all_say(&said, 3, &["two processes claim rank 0"]);
}

#[test]
fn ranks_may_start_in_any_order() {
    at_each_place(check_any_order);
}

#[test]
fn a_killed_meeting_fails_its_guests_and_does_not_harm_the_next() {
    at_each_place(check_restart);
}

#[test]
fn names_and_ipv6_addresses_work_as_the_place() {
    for (host, address) in [("localhost", "127.0.0.1"), ("[::1]", "::1")] {
        let port = Port::reserve_on(address.parse().unwrap());
        let place = format!("{host}:{}", port.number);
        assert_eq!(together([rank(0, 2, &place), rank(1, 2, &place)]), ring_on_one_machine(2));
    }
}

#[test]
fn the_same_processes_can_join_a_second_job_at_once() {
    let port = Port::reserve();
    let said = together((0..4).map(|rank| placed(role(&[], "twice"), rank, 4, &port.address)));
    assert_all_say(&said, 8, &["shm loopback"]);
}

#[test]
fn a_finished_meeting_leaves_no_file() {
    let directory = tempfile::tempdir().unwrap();
    let place = format!("file:{}/meet", directory.path().display());
    assert_eq!(together([on_lo(0, 2, &place), on_lo(1, 2, &place)]), ring_on_one_machine(2));
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_taken_port_is_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = holder.local_addr().unwrap();
    let said = lines(&mut rank(0, 2, &address.to_string()));
    assert_all_say(&said, 1, &[&format!("port {}", address.port()), "FARWRITE_RENDEZVOUS"]);
}

#[test]
fn two_jobs_that_are_given_one_place_do_not_mix() {
    at_each_place(|place| {
        let member = |job, rank| {
            let mut command = on_lo(rank, 2, place);
            command.env("FARWRITE_JOB_ID", job).env("JOB_TEST_TOKEN", job);
            command
        };
        let host = start_until(member("a", 0), "the meeting is open");
        let stranger = start_until(member("b", 1), "is not starting this job");
        let mut said = lines(&mut member("a", 1));
        said.extend(host.finish());
        said.extend(lines(&mut member("b", 0)));
        said.extend(stranger.finish());
        assert_all_say(&said, 4, &["shm loopback"]);
    });
}

#[test]
fn every_rank_hears_of_a_rank_that_is_claimed_twice_even_one_that_comes_later() {
    let port = Port::reserve();
    let host = Process::start(&mut rank(0, 3, &port.address));
    let mut said = together([rank(1, 3, &port.address), rank(1, 3, &port.address)]);
    said.extend(lines(&mut rank(2, 3, &port.address)));
    said.extend(host.finish());
    assert_all_say(&said, 4, &["two processes claim rank 1"]);
}

#[test]
fn every_rank_hears_of_a_second_rank_0_at_a_port() {
    check_two_of_rank_0(&Port::reserve().address);
}

#[test]
fn every_rank_hears_of_a_second_rank_0_at_a_file() {
    let directory = tempfile::tempdir().unwrap();
    check_two_of_rank_0(&format!("file:{}/meet", directory.path().display()));
}

#[test]
fn every_rank_hears_that_the_sizes_disagree() {
    let port = Port::reserve();
    let said = together([(0, 3), (1, 3), (2, 4)].map(|(number, size)| rank(number, size, &port.address)));
    assert_all_say(&said, 3, &["rank 2", "the size is 4", "it is 3"]);
}

#[test]
fn every_rank_hears_which_rank_never_came_whoever_gives_up_first() {
    let port = Port::reserve();
    let mut host = start_until(rank(0, 4, &port.address), "the meeting is open");
    let patient = Process::start(&mut rank(1, 4, &port.address));
    host.await_log("rank 1 has come");
    let mut said = lines(rank(3, 4, &port.address).env("FARWRITE_TIMEOUT", "5"));
    said.extend([patient, host].into_iter().flat_map(Process::finish));
    assert_all_say(&said, 3, &["Timeout", "waiting for rank 2 to join"]);
}

#[test]
fn every_rank_hears_of_a_rank_that_is_killed_while_it_waits() {
    let port = Port::reserve();
    let mut host = start_until(rank(0, 4, &port.address), "the meeting is open");
    let [survivor, victim] = [1, 2].map(|number| {
        let guest = Process::start(&mut rank(number, 4, &port.address));
        host.await_log(&format!("rank {number} has come"));
        guest
    });
    drop(victim);
    assert_all_say(&[host.finish(), survivor.finish()].concat(), 2, &["PeerLost", "lost rank 2"]);
}

#[test]
fn a_rank_with_the_wrong_secret_is_told_and_the_right_one_still_joins() {
    let port = Port::reserve();
    let host = Process::start(&mut rank(0, 2, &port.address));
    let refused = lines(rank(1, 2, &port.address).env("FARWRITE_SECRET", "another"));
    assert_all_say(&refused, 1, &["AccessDenied", "FARWRITE_SECRET"]);
    let guest = lines(&mut rank(1, 2, &port.address));
    assert_eq!([host.finish(), guest].concat(), ring_on_one_machine(2));
}

#[test]
fn an_unreachable_place_is_named_with_its_variable() {
    at_each_place(|place| {
        let said = lines(on_lo(1, 2, place).env("FARWRITE_TIMEOUT", "0.3"));
        assert_all_say(&said, 1, &["Timeout", "rank 0", place, "FARWRITE_RENDEZVOUS"]);
    });
}

#[test]
fn bad_variables_are_refused_by_name() {
    for (mut command, variable) in [
        (rank(2, 2, "127.0.0.1:1"), "FARWRITE_RANK"),
        (rank(0, 2, "127.0.0.1"), "FARWRITE_RENDEZVOUS"),
        (rank(0, 2, ""), "FARWRITE_RENDEZVOUS"),
        (on_lo(0, 2, "file:/proc/none/meet"), "FARWRITE_RENDEZVOUS"),
        (on_lo(1, 2, "file:/"), "FARWRITE_RENDEZVOUS"),
    ] {
        assert_all_say(&lines(&mut command), 1, &["InvalidArgument", variable]);
    }
}
