//! The master as a library, with its clients.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use farwrite::train::dataset::{Master, MasterClient, MasterOptions, Sample, Storage};
use farwrite::{ErrorKind, Result, within};
use tempfile::TempDir;

use crate::support::*;

fn stored_in(directory: &TempDir) -> impl Fn(&mut MasterOptions) {
    |options| options.storage = Storage::Directory(directory.path().into())
}

#[test]
fn every_record_is_delivered_exactly_once_in_each_pass() {
    let (directory, master) = (scratch(), master_with(|_| ()).unwrap());
    for (name, range) in [("a.rec", 0..203), ("b.rec", 0..0), ("c.rec", 203..500), (".hidden.rec", 0..9)] {
        numbers(&directory, name, range);
    }
    let train = || {
        let mut client = client(master.address());
        assert!(client.set_dataset([directory.path().join("*.rec"), directory.path().join("./a.rec")]).unwrap());
        [0, 1, 2].map(|pass| read(client.pass(pass)))
    };
    let shares =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(train)).map(|trainer| trainer.join().unwrap()));
    for pass in 0..3 {
        assert_eq!(sorted(shares.iter().flat_map(|share| share[pass].clone())), sorted(0..500));
    }
    let status = client(master.address()).status().unwrap();
    assert_eq!((status.pass_number, status.files, status.records, status.tasks, status.waiting), (3, 3, 500, 51, 51));
}

#[test]
fn a_task_is_done_only_after_its_last_record_is_handed_over() {
    let (directory, master) = (scratch(), master_with(|_| ()).unwrap());
    let mut trainer = client_of_numbers(master.address(), &directory, 30);
    for (count, done) in [(9, 0), (1, 0), (1, 1), (9, 1)] {
        assert_eq!(trainer.next_pass().take(count).count(), count);
        assert_eq!(trainer.status().map(|status| (status.done, status.leased)), Ok((done, 1)));
    }
    drop(trainer);
    assert_eq!(read(client(master.address()).next_pass()), sorted(20..30));
}

#[test]
fn trainers_that_leave_in_order_repeat_nothing_and_count_as_no_failure() {
    let (directory, master) = (scratch(), master_with(|options| options.max_failures = 0).unwrap());
    client_of_numbers(master.address(), &directory, 20);
    let taken = (0..8).flat_map(|_| read(client(master.address()).pass(0).take(3)));
    assert_eq!(taken.collect::<Vec<_>>(), sorted(0..20));
}

#[test]
fn a_trainer_that_leaves_after_a_restart_reports_to_the_new_master() {
    let (directory, mut options) = (scratch(), MasterOptions::default());
    (options.config, options.chunks_per_task) = (config(), 2);
    stored_in(&directory)(&mut options);
    // A host of this test's own, so that no other is given the port while it is free.
    let [.., high, low] = rustix::thread::gettid().as_raw_pid().to_be_bytes();
    let first = Master::start(&format!("127.80.{high}.{low}:0"), options.clone()).unwrap();
    let (address, mut trainer) = (first.address().to_owned(), client_of_numbers(first.address(), &directory, 10));
    assert_eq!(read(trainer.pass(0).take(3)), [0, 1, 2]);
    drop(first);
    let _second = Master::start(&address, options).unwrap();
    drop(trainer);
    assert_eq!(read(client(&address).pass(0)), sorted(3..10));
}

#[test]
fn a_killed_trainers_task_is_leased_again_at_once() {
    stall_if_asked();
    let (directory, master) = (scratch(), master_with(|_| ()).unwrap());
    let mut survivor = client_of_numbers(master.address(), &directory, 40);
    let (victim, taken) = stalled_trainer(master.address(), 13);
    assert_eq!((taken, read(survivor.next_pass().take(20))), (sorted(0..13), sorted(20..40)));
    let waited = within(Duration::from_millis(20), || survivor.next_pass().next().unwrap());
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::Timeout);
    drop(victim);
    // Its lease has twenty minutes to run, and this waits two.
    assert_eq!(read(survivor.next_pass()), sorted(10..20));
    assert_eq!(read(survivor.next_pass()), sorted(0..40));
}

#[test]
fn a_stuck_trainers_task_times_out_and_is_reported_when_dropped() {
    let hasty =
        |options: &mut MasterOptions| (options.task_timeout, options.max_failures) = (Duration::from_millis(1), 1);
    let (directory, master) = (scratch(), master_with(hasty).unwrap());
    let mut first = client_of_numbers(master.address(), &directory, 10);
    let mut second = client(master.address());
    assert_eq!([&mut first, &mut second].map(|trainer| read(trainer.pass(0).take(1))), [[0], [0]]);
    until("the drop", || first.status().unwrap().pass_number == 1);
    for trainer in [&mut first, &mut second] {
        assert_fails(trainer.pass(0).last().unwrap(), &["1 of its 1 tasks", "numbers", "time-out of 1ms"]);
    }
}

#[test]
fn a_damaged_chunk_costs_only_the_rest_of_its_task_and_everyone_is_told() {
    let (directory, state) = (scratch(), scratch());
    let master = master_with(stored_in(&state)).unwrap();
    let (mut trainer, path) = (client_of_numbers(master.address(), &directory, 40), directory.path().join("numbers"));
    edit(&path, |bytes| bytes[3 * CHUNK as usize + 25] ^= 1);
    let mut records: Vec<_> = trainer.next_pass().collect();
    let words = ["pass 0 dropped 5 records", path.to_str().unwrap(), "byte 180", "checksum"];
    assert_fails(records.pop().unwrap(), &words);
    assert_eq!(read(records.into_iter()), sorted((0..15).chain(20..40)));
    edit(&path, |bytes| bytes[3 * CHUNK as usize + 25] ^= 1);
    assert_eq!(read(trainer.next_pass()), sorted(0..40));

    drop((trainer, master));
    let master = master_with(stored_in(&state)).unwrap();
    let mut latecomer = client(master.address());
    assert_fails(latecomer.pass(0).next_record(), &words);
    let dropped = latecomer.status().unwrap().dropped;
    assert_eq!(
        dropped.iter().map(|task| (task.pass_number, &task.path, task.offset)).collect::<Vec<_>>(),
        [(0, &path, 120)]
    );
}

#[test]
fn a_file_that_vanishes_or_shrinks_is_never_passed_over_in_silence() {
    let (directory, master) = (scratch(), master_with(|_| ()).unwrap());
    let (mut trainer, path) = (client_of_numbers(master.address(), &directory, 20), directory.path().join("numbers"));
    std::fs::remove_file(&path).unwrap();
    assert_fails(trainer.next_pass().next_record(), &["cannot open", path.to_str().unwrap()]);
    assert_eq!(trainer.status().unwrap().waiting, 2);
    numbers(&directory, "numbers", 0..15);
    assert_fails(trainer.next_pass().nth(15).unwrap(), &["dropped 5 records", "has changed"]);
}

#[test]
fn the_first_good_dataset_wins_and_bad_ones_are_named() {
    let (directory, master) = (scratch(), master_with(|_| ()).unwrap());
    let (mut trainer, inside) = (client(master.address()), |name: &str| directory.path().join(name));
    assert_fails(trainer.set_dataset([inside("*.rec")]), &["no file matches", "[数据]", "*.rec"]);
    assert_fails(trainer.set_dataset([inside("[")]), &["not a valid glob"]);
    assert_fails(trainer.set_dataset([inside("absent")]), &["no file", "absent"]);
    assert_fails(trainer.set_dataset([""; 0]), &["empty"]);
    assert_fails(trainer.set_dataset([numbers(&directory, "void", 0..0)]), &["void", "no record"]);
    edit(&numbers(&directory, "cut", 0..10), |bytes| bytes.truncate(100));
    assert_fails(trainer.set_dataset([inside("cut")]), &["cut: at byte 60", "cut off"]);

    let not_utf8 = directory.path().join(OsStr::from_bytes(b"caf\xe9 [1]"));
    std::fs::rename(numbers(&directory, "first", 0..5), &not_utf8).unwrap();
    assert_eq!(trainer.set_dataset([&not_utf8]), Ok(true));
    assert_eq!(trainer.set_dataset([numbers(&directory, "second", 5..9)]), Ok(false));
    assert_fails(trainer.pass(1).next_record(), &["pass 1 has not begun", "pass 0"]);
    assert_eq!(read(trainer.next_pass()), sorted(0..5));
}

#[test]
fn a_list_of_files_longer_than_any_message_arrives() {
    let (directory, master) = (scratch(), master_with(|_| ()).unwrap());
    let files: Vec<_> = (0..600).map(|i| numbers(&directory, &format!("{i:0200}"), i..i + 1)).collect();
    let mut trainer = client(master.address());
    assert!(trainer.set_dataset(files).unwrap());
    assert_eq!(read(trainer.next_pass()), sorted(0..600));
}

#[test]
fn a_client_with_another_secret_is_refused() {
    let (master, mut config) = (master_with(|_| ()).unwrap(), config());
    config.secret = Some("another".into());
    assert_eq!(MasterClient::connect_with(master.address(), &config).unwrap_err().kind(), ErrorKind::AccessDenied);
}

#[test]
fn the_stored_state_stays_small_and_right_over_many_passes() {
    let (directory, state) = (scratch(), scratch());
    let master = master_with(stored_in(&state)).unwrap();
    let (mut trainer, path) = (client(master.address()), numbers(&directory, &"long".repeat(60), 0..10));
    trainer.set_dataset([&path]).unwrap();
    // Long reasons fill the journal with few writes.
    std::fs::remove_file(&path).unwrap();
    let size = || std::fs::metadata(state.path().join("state")).unwrap().len();
    let mut largest = 0;
    while size() >= largest {
        largest = size();
        assert!(trainer.next_pass().next_record().is_err() && largest < 100_000);
    }
    let before = trainer.status().unwrap();
    drop((trainer, master));
    assert_eq!(client(master_with(stored_in(&state)).unwrap().address()).status(), Ok(before));
}

/// The fixture names its dataset through `/proc/self/cwd`. It has four tasks of two samples. In pass 1 the first is
/// done, the second leased, and the third given back after one sample.
fn resume_fixture(change: impl FnOnce(&mut Vec<u8>)) -> Result<Vec<i64>> {
    let state = scratch();
    std::fs::copy(fixture("master-v1.state"), state.path().join("state")).unwrap();
    edit(&state.path().join("state"), change);
    let before = std::fs::read(state.path().join("state")).unwrap();
    let master = master_with(stored_in(&state))
        .inspect_err(|_| assert_eq!(std::fs::read(state.path().join("state")).unwrap(), before))?;
    let label = |record: Vec<u8>| Ok(Sample::parse(&record)?.get_tensor("label")?.to_vec()?[0]);
    client(master.address()).pass(1).map(|record| record.and_then(label)).collect()
}

#[test]
fn state_of_version_1_is_resumed() {
    assert_eq!(resume_fixture(|_| ()), Ok(vec![5, 6, 7, 2, 3]));
}

#[test]
fn a_last_change_that_is_cut_off_is_forgotten() {
    assert_eq!(resume_fixture(|bytes| _ = bytes.pop()), Ok(vec![6, 7, 2, 3, 4, 5]));
}

#[test]
fn damaged_or_newer_state_is_refused_and_left_alone() {
    assert_fails(resume_fixture(|bytes| *bytes.last_mut().unwrap() ^= 1), &["state: at byte", "checksum"]);
    assert_fails(resume_fixture(|bytes| bytes.truncate(50)), &["state: at byte 0", "cut off"]);
    let state = std::fs::read(fixture("master-v1.state")).unwrap();
    let changes: Vec<_> = (1..state.len()).filter(|&at| state[at..].starts_with(&state[..4])).collect();
    assert!(changes.len() > 1);
    for start in changes {
        assert_fails(resume_fixture(|bytes| bytes[start + 14] ^= 1), &[&format!("at byte {start}")]);
    }
    assert_fails(resume_fixture(Vec::clear), &["not a dataset master's state"]);
    let newer = |bytes: &mut Vec<u8>| {
        bytes.clear();
        let mut writer = farwrite::train::dataset::RecordWriter::new(bytes, "", Default::default()).unwrap();
        writer.write(b"farwrite-master 2").unwrap();
    };
    assert_fails(resume_fixture(newer), &["version 2", "reads version 1"]);
}

#[test]
fn two_masters_cannot_share_a_directory() {
    let state = scratch();
    let _first = master_with(stored_in(&state)).unwrap();
    assert_fails(master_with(stored_in(&state)), &["another master", state.path().to_str().unwrap()]);
}
