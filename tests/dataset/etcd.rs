//! Masters that share a real etcd.

use std::process::{Command, Stdio};
use std::time::Duration;

use etcd_client::{Client, GetOptions};
use farwrite::train::dataset::{MasterClient, MasterOptions, RecordWriter, Storage, WriterOptions};
use farwrite::{ErrorKind, within};
use rustix::process::Signal;

use crate::support::*;

struct Etcd {
    address: String,
    _process: Process,
    _holds: (tempfile::TempDir, [socket2::Socket; 2]),
}

impl Etcd {
    fn start() -> Self {
        let ([(address, first), (peers, second)], data) = ([(); 2].map(|()| reserve_address()), scratch());
        let mut command = Command::new("etcd");
        command.arg("--data-dir").arg(data.path().join("etcd")).stderr(Stdio::null());
        for (flag, address) in [
            ("listen-client-urls=", &address),
            ("advertise-client-urls=", &address),
            ("listen-peer-urls=", &peers),
            ("initial-advertise-peer-urls=", &peers),
            ("initial-cluster=default=", &peers),
        ] {
            command.arg(format!("--{flag}http://{address}"));
        }
        let etcd = Self { address, _process: Process::start(&mut command), _holds: (data, [first, second]) };
        until("etcd to start", || etcd.ask(async |mut client| client.get("/", None).await).is_ok());
        etcd
    }

    fn ask<T>(&self, ask: impl AsyncFnOnce(Client) -> T) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { ask(Client::connect([&self.address], None).await.unwrap()).await })
    }

    /// The values of the keys that start with `prefix`.
    fn values(&self, prefix: &str) -> Vec<Vec<u8>> {
        let found = self.ask(async |mut client| client.get(prefix, Some(GetOptions::new().with_prefix())).await);
        found.unwrap().kvs().iter().map(|pair| pair.value().into()).collect()
    }

    fn put(&self, key: &str, value: &str) {
        self.ask(async |mut client| client.put(key, value, None).await).unwrap();
    }

    fn url(&self) -> String {
        format!("etcd://{}", self.address)
    }

    fn master(&self) -> (Process, String) {
        run_master(
            master_command("127.0.0.1:0").args(["--takeover", "3", "--etcd", &self.address]).stderr(Stdio::piped()),
        )
    }

    /// A master in this process, which only an orderly end can make give way.
    fn storage(&self, suffix: &str) -> impl Fn(&mut MasterOptions) + use<> {
        let servers = format!("{}{suffix}", self.address);
        move |options| (options.storage, options.takeover) = (Storage::Etcd(servers.clone()), Duration::from_secs(3600))
    }

    fn await_leader(&self, address: &str) {
        until("a master to lead", || self.values("/master/addr") == [address.as_bytes()]);
    }
}

#[test]
#[ignore = "needs etcd: run ci/heavy dataset"]
fn a_standby_takes_over_when_the_master_and_a_trainer_are_killed_in_a_pass() {
    let (etcd, directory) = (Etcd::start(), scratch());
    let (leader, _) = etcd.master();
    let mut survivor = client_of_numbers(&etcd.url(), &directory, 100);
    assert_eq!(sorted(read(survivor.pass(0))), sorted(0..100));
    let (victim, taken) = stalled_trainer(&etcd.url(), 13);
    let before = read(survivor.pass(1).take(25));
    let (_standby, address) = etcd.master();
    drop((leader, victim));

    // All that comes twice is the start of the dead trainer's second task.
    assert_eq!(sorted([&taken[..10], &before, &read(survivor.pass(1))].concat()), sorted(0..100));
    assert_eq!(sorted(read(survivor.next_pass())), sorted(0..100));
    etcd.await_leader(&address);
}

#[test]
#[ignore = "needs etcd: run ci/heavy dataset"]
fn clients_leave_a_frozen_master_which_stands_by_when_it_wakes() {
    let (etcd, directory) = (Etcd::start(), scratch());
    let (mut frozen, first) = etcd.master();
    let mut config = config();
    // So only the watch can tell it to move.
    config.liveness = Some(Duration::from_secs(3600));
    let mut trainer = MasterClient::connect_with(&etcd.url(), &config).unwrap();
    trainer.set_dataset([numbers(&directory, "numbers", 0..50)]).unwrap();
    let before = read(trainer.pass(0).take(15));
    frozen.signal(Signal::STOP);
    let (standby, _) = etcd.master();
    assert_eq!(sorted([before, read(trainer.pass(0))].concat()), sorted(0..50));

    frozen.signal(Signal::CONT);
    frozen.await_log("stands by");
    drop(standby);
    etcd.await_leader(&first);
    assert_eq!(sorted(read(trainer.pass(1))), sorted(0..50));
}

#[test]
#[ignore = "needs etcd: run ci/heavy dataset"]
fn a_master_that_has_lost_the_lock_unawares_can_neither_write_nor_lease() {
    let (etcd, directory) = (Etcd::start(), scratch());
    let (mut master, address) = run_master(
        master_command("127.0.0.1:0").args(["--takeover", "3600", "--etcd", &etcd.address]).stderr(Stdio::piped()),
    );
    let mut trainer = client_of_numbers(&address, &directory, 50);
    assert_eq!(read(trainer.pass(0).take(10)), sorted(0..10));
    let before = etcd.values("/master/state");
    etcd.put("/master/lock", "a successor");
    let asked = within(Duration::from_secs(1), || trainer.pass(0).next().unwrap());
    assert_eq!(asked.unwrap_err().kind(), ErrorKind::Timeout);
    master.await_log("no longer holds /master/lock");
    assert_eq!(etcd.values("/master/state"), before);
}

#[test]
#[ignore = "needs etcd: run ci/heavy dataset"]
fn a_state_too_large_for_one_key_is_handed_over_under_a_prefix_past_a_dead_server() {
    let (etcd, directory, (dead, _holder)) = (Etcd::start(), scratch(), reserve_address());
    let path = directory.path().join("many");
    let mut writer = RecordWriter::create(&path, WriterOptions::default().chunk_size(1)).unwrap();
    (0..340_000u32).for_each(|number| writer.write(&number.to_le_bytes()).unwrap());
    writer.close().unwrap();
    let leader = master_with(etcd.storage("/job/7")).unwrap();
    let mut trainer = client(&format!("etcd://{dead},http://{}/job/7", etcd.address));
    trainer.set_dataset([path]).unwrap();
    assert_eq!(read(trainer.pass(0).take(5)), sorted(0..5));
    let _standby = master_with(etcd.storage("/job/7/")).unwrap();
    drop(leader);
    assert_eq!(read(trainer.pass(0).take(5)), sorted(5..10));
    let stored = etcd.values("/job/7/master/state").concat().len();
    assert!((3 << 19..3 << 20).contains(&stored), "{stored} bytes are not one generation of a large state");
    assert!(etcd.values("/master").is_empty());
}

#[test]
#[ignore = "needs etcd: run ci/heavy dataset"]
fn another_programs_state_is_left_alone() {
    let etcd = Etcd::start();
    etcd.put("/master/state", "Paddle's");
    let (mut master, _) = etcd.master();
    master.await_log("/master/state in etcd");
    assert_eq!(master.child.wait().unwrap().code(), Some(1));
    assert_eq!(etcd.values("/master/state"), [b"Paddle's"]);
}

#[test]
fn an_etcd_that_is_out_of_reach_is_named() {
    let (dead, _holder) = reserve_address();
    let start = || master_with(|options| options.storage = Storage::Etcd(dead.clone()));
    assert_fails(within(Duration::from_millis(300), start), &["etcd", &dead]);
}
