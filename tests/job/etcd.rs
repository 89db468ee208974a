//! Rendezvous through a real etcd.

use std::process::{Command, Stdio};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use crate::join::{check_any_order, check_restart, check_two_of_rank_0, on_lo};
use crate::ranks::{Port, Process, assert_all_say, lines};

fn with_etcd(check: impl FnOnce(&str)) {
    let (clients, peers, directory) = (Port::reserve(), Port::reserve(), tempfile::tempdir().unwrap());
    let (clients_url, peers_url) = (format!("http://{}", clients.address), format!("http://{}", peers.address));
    let mut etcd = Command::new("etcd");
    etcd.arg("--data-dir").arg(directory.path().join("data")).stderr(Stdio::null());
    etcd.args(["--listen-client-urls", &clients_url, "--advertise-client-urls", &clients_url]);
    etcd.args(["--listen-peer-urls", &peers_url, "--initial-advertise-peer-urls", &peers_url]);
    // Nobody waits for it to be up: ranks must.
    let _etcd = Process::start(etcd.arg(format!("--initial-cluster=default={peers_url}")));
    check(&clients.address);
}

#[test]
#[ignore = "needs etcd: run ci/heavy cluster"]
fn ranks_meet_in_any_order_past_a_dead_server() {
    let dead = Port::reserve();
    with_etcd(|server| check_any_order(&format!("etcd://{},{server}/jobs/7", dead.address)));
}

#[test]
#[ignore = "needs etcd: run ci/heavy cluster"]
fn a_stale_key_does_no_harm() {
    with_etcd(|server| check_restart(&format!("etcd://{server}")));
}

#[test]
#[ignore = "needs etcd: run ci/heavy cluster"]
fn every_rank_hears_of_a_second_rank_0() {
    with_etcd(|server| check_two_of_rank_0(&format!("etcd://{server}/job")));
}

#[test]
fn an_unreachable_server_is_named_with_its_variable() {
    let dead = Port::reserve();
    for rank in [0, 1] {
        let said = lines(on_lo(rank, 2, &format!("etcd://{}", dead.address)).env("FARWRITE_TIMEOUT", "0.5"));
        assert_all_say(&said, 1, &["Timeout", &dead.address, "FARWRITE_RENDEZVOUS"]);
    }
}

#[test]
fn an_interruption_ends_the_wait_for_a_silent_server() {
    static ASKED: AtomicUsize = AtomicUsize::new(0);
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut config = farwrite::Config::default();
    (config.rank, config.size, config.interface) = (Some(1), Some(2), Some("lo".into()));
    config.rendezvous = Some(format!("etcd://{}", silent.local_addr().unwrap()));
    std::thread::scope(|scope| {
        let is_asked = || ASKED.load(SeqCst) == 1 && ASKED.swap(2, SeqCst) == 1;
        let rank = scope.spawn(move || farwrite::interruptible(is_asked, || farwrite::Job::from_env_with(&config)));
        let _call = silent.accept().unwrap();
        // It is asked once only, so the interruption must come back from the request itself.
        ASKED.store(1, SeqCst);
        assert_eq!(rank.join().unwrap().unwrap_err(), farwrite::Error::Interrupted);
    });
}
