//! Parameter tables, sharded over a job's ranks: a dense [`ArrayTable`], and a [`KvTable`] of rows under keys.
//!
//! ```
//! use farwrite::train::table::{Mode, Solver, Step, TableOptions};
//!
//! let ranks = farwrite::Job::local(2, |job| {
//!     let options = TableOptions::new().solver(Solver::Sgd).mode(Mode::Sync);
//!     let mut embedding = job.kv_table::<u64, f32>("embedding", 1000, 2, options)?;
//!     embedding.add(&[7], &[1.0, 2.0], Step::new().lr(0.5))?;
//!     embedding.get(&[7, 8])
//! })?;
//! assert_eq!(ranks[0], Ok(vec![-1.0, -2.0, 0.0, 0.0]));
//! # Ok::<(), farwrite::Error>(())
//! ```

// What a job's tables have in common is in `shared`: one `connection` to each server, and one thread, the `host`. That
// thread serves this rank's shards, and has an `inbound` connection from each rank. A `client` and a `server` are the
// two ends of one table.
mod agreement;
pub(crate) mod attendance;
mod checkpoint;
mod choice;
mod client;
mod connection;
mod format;
pub(crate) mod handle;
mod host;
mod inbound;
mod init;
mod ledger;
pub(crate) mod options;
mod protocol;
mod rows;
mod server;
mod shard;
mod shared;
mod solver;
mod strand;
#[cfg(test)]
mod tests;
mod typed;
mod value;
mod window;

pub use init::Init;
pub use options::{Mode, TableOptions};
pub use solver::{Solver, Step};
pub use typed::{ArrayTable, KvTable};
pub use value::{Key, Value};

fn random_id() -> crate::Result<u64> {
    crate::sys::random().map(u64::from_ne_bytes)
}
