//! The dataset master and its clients.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use serde_json::json;

use super::arguments::{fw_string, give, required};
use super::call::{FW_DEFAULT_TIMEOUT, blocking, call, fw_status};
use super::dataset::{path_of, paths};
use super::handle::{Blob, Exclusive, Object, create, fw_handle, get};
use super::settings::config;
use crate::train::dataset::{Master, MasterClient, MasterOptions, MasterStatus, Storage};
use crate::{Error, Result};

impl Object for Master {
    const KIND: &'static str = "master";
}

/// A master's client. Consuming takes no turn at it, so a call that waits for the master holds up no close.
struct Trainer {
    client: Exclusive<MasterClient>,
    consumed: AtomicU64,
}

impl Trainer {
    fn with<R>(&self, body: impl FnOnce(&mut MasterClient) -> Result<R>) -> Result<R> {
        self.client.with(|client| {
            client.consume(self.consumed.swap(0, SeqCst));
            body(client)
        })
    }
}

impl Drop for Trainer {
    fn drop(&mut self) {
        let _ = self.with(|_| Ok(()));
    }
}

impl Object for Trainer {
    const KIND: &'static str = "master client";
}

fn as_trainer(handle: fw_handle, timeout: f64, body: impl FnOnce(&mut MasterClient) -> Result<()>) -> fw_status {
    blocking(timeout, || get::<Trainer>(handle)?.with(body))
}

/// Starts a dataset master on `host:port`, which runs until it is freed.
///
/// At most one of `state`, a directory, and `etcd`, a list of servers, is not NULL. `farwrite master` has the defaults
/// 10 for `chunks_per_task`, 1200 seconds for `task_timeout`, 3 for `max_failures` and 10 seconds for `takeover`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_master_start(
    address: fw_string,
    state: fw_string,
    etcd: fw_string,
    chunks_per_task: usize,
    task_timeout: f64,
    max_failures: u32,
    takeover: u32,
    settings: *const fw_string,
    count: usize,
    master: Option<&mut fw_handle>,
) -> fw_status {
    blocking(FW_DEFAULT_TIMEOUT, || {
        let storage = match (path_of(&state).ok(), etcd.optional("etcd")?) {
            (None, None) => Storage::Memory,
            (Some(directory), None) => Storage::Directory(directory.into()),
            (None, Some(servers)) => Storage::Etcd(servers.into()),
            _ => return Err(Error::InvalidArgument("the state goes in a directory or in etcd, not in both".into())),
        };
        let task_timeout = Duration::try_from_secs_f64(task_timeout).map_err(|_| {
            Error::InvalidArgument(format!("a task time-out of {task_timeout} seconds is out of range"))
        })?;
        // SAFETY: the caller vouches for the array.
        let (config, takeover) = (unsafe { config(settings, count) }?, Duration::from_secs(takeover.into()));
        let options = MasterOptions { storage, chunks_per_task, task_timeout, max_failures, takeover, config };
        create(master, || Master::start(address.get("the address")?, options))
    })
}

/// Gives a blob with the address that clients connect to.
#[unsafe(no_mangle)]
pub extern "C" fn fw_master_address(master: fw_handle, blob: Option<&mut fw_handle>) -> fw_status {
    call(|| create(blob, || Ok(Blob::new(get::<Master>(master)?.address()))))
}

/// Fails if the master has stopped, because it could not read or save its state.
#[unsafe(no_mangle)]
pub extern "C" fn fw_master_check(master: fw_handle) -> fw_status {
    call(|| get::<Master>(master)?.check())
}

/// Connects to the master at `host:port`, or to whichever leads in `etcd://host:port,host:port/prefix`.
///
/// Freeing the client gives back the rest of its task.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_master_client_connect(
    address: fw_string,
    settings: *const fw_string,
    count: usize,
    timeout: f64,
    client: Option<&mut fw_handle>,
) -> fw_status {
    blocking(timeout, || {
        // SAFETY: the caller vouches for the array.
        let config = unsafe { config(settings, count) }?;
        let connect = || MasterClient::connect_with(address.get("the address")?, &config).map(Exclusive::new);
        create(client, || Ok(Trainer { client: connect()?, consumed: AtomicU64::new(0) }))
    })
}

/// Gives the master `count` paths or globs. It keeps the first dataset that it gets, and `is_same`, which may be NULL,
/// tells whether that is these files.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_master_client_set_dataset(
    client: fw_handle,
    files: *const fw_string,
    count: usize,
    timeout: f64,
    is_same: Option<&mut bool>,
) -> fw_status {
    as_trainer(client, timeout, |client| {
        // SAFETY: the caller vouches for the array.
        client.set_dataset(unsafe { paths(files, count) }?).map(|same| give(is_same, same))
    })
}

/// Gives the number of the first pass that this client has not read to the end.
#[unsafe(no_mangle)]
pub extern "C" fn fw_master_client_pass_number(client: fw_handle, pass: Option<&mut u64>) -> fw_status {
    as_trainer(client, FW_DEFAULT_TIMEOUT, |client| required(pass, "pass").map(|pass| *pass = client.pass_number()))
}

/// Gives a blob of this trainer's next records of `pass`, laid out as by `fw_record_reader_read`. It shows them again
/// until they are consumed.
///
/// When the pass is over the blob is empty, or the status is `FW_EXHAUSTED` if the pass dropped tasks.
#[unsafe(no_mangle)]
pub extern "C" fn fw_master_client_peek(
    client: fw_handle,
    pass: u64,
    timeout: f64,
    blob: Option<&mut fw_handle>,
) -> fw_status {
    as_trainer(client, timeout, |client| create(blob, || client.peek_run(pass).and_then(Blob::copy_of)))
}

/// Says that the first `count` of those records have been handed to the trainer. It does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn fw_master_client_consume(client: fw_handle, count: u64) -> fw_status {
    let add = |consumed: u64| Some(consumed.saturating_add(count));
    call(|| get::<Trainer>(client).map(|trainer| _ = trainer.consumed.fetch_update(SeqCst, SeqCst, add)))
}

/// Gives a blob of JSON: the numbers `pass_number`, `files`, `records`, `tasks`, `waiting`, `leased` and `done`, and
/// `dropped`, a list of tasks with `pass_number`, `path`, `offset`, `records` and `reason`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_master_client_status(client: fw_handle, timeout: f64, blob: Option<&mut fw_handle>) -> fw_status {
    as_trainer(client, timeout, |client| {
        let MasterStatus { pass_number, files, records, tasks, waiting, leased, done, dropped } = client.status()?;
        let dropped = Vec::from_iter(dropped.iter().map(|task| {
            let (path, reason) = (task.path.to_string_lossy(), &task.reason);
            json!({
                "pass_number": task.pass_number, "path": path, "offset": task.offset, "records": task.records,
                "reason": reason,
            })
        }));
        let status = json!({
            "pass_number": pass_number, "files": files, "records": records, "tasks": tasks,
            "waiting": waiting, "leased": leased, "done": done, "dropped": dropped,
        });
        create(blob, || Ok(Blob::new(status.to_string())))
    })
}
