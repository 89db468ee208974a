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

mod agreement;
mod checkpoint;
mod client;
mod draft;
mod format;
pub(crate) mod handle;
mod init;
pub(crate) mod options;
mod protocol;
mod rows;
pub(crate) mod server;
mod shard;
mod solver;
mod typed;
mod value;
mod window;

pub use init::Init;
pub use options::{Mode, TableOptions};
pub use solver::{Solver, Step};
pub use typed::{ArrayTable, KvTable};
pub use value::{Key, Value};

use crate::{Error, Result};

fn random_id() -> Result<u64> {
    getrandom::u64().map_err(|cause| Error::System(format!("cannot get random bytes: {cause}")))
}
