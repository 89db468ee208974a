//! Races that need a thread stopped at a point that the public interface cannot reach.

use std::sync::{Arc, Barrier};
use std::thread::sleep;
use std::time::Duration;

use super::TableOptions;
use super::shared::Shared;
use crate::reactor::Status;
use crate::{Config, ErrorKind, Job, Result, Transport};

#[test]
fn a_server_that_is_aborted_in_the_middle_of_a_call_is_lost_to_its_caller() -> Result<()> {
    let config = Config { transport: Some(Transport::Tcp), secret: Some("tables".into()), ..Config::default() };
    let both = Barrier::new(2);
    let outcomes = Job::local_with(2, &config, |job| {
        let mut table = job.kv_table::<u64, i64>("sparse", 64, 1, TableOptions::new())?;
        if job.rank() == 0 {
            both.wait();
            let error = table.get(&Vec::from_iter(0..64)).unwrap_err();
            assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(1)), "{error}");
            return Ok(());
        }
        // The host's thread stops where it counts the new keys at rank 0. If it is late, the test shows less.
        let shared = Shared::of(&job);
        let queues = shared.queues(&job, 0)?;
        let held = queues.hold();
        both.wait();
        sleep(Duration::from_millis(200));
        // An abort does this first, and ends the connections after it.
        job.node().context().reactor.advance(Status::Aborted);
        drop(held);
        while Arc::strong_count(&shared.host.shards) > 1 {
            sleep(Duration::from_millis(1));
        }
        job.abort();
        Ok(())
    })?;
    outcomes.into_iter().collect()
}
