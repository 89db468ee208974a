//! The loop of a server that has a thread for each client.

use std::time::Duration;

use crate::train::threads::spawn;
use crate::{Error, Node, Peer, Result, within};

/// Accepts clients, and runs `attend` for each on a new thread named `thread_name`.
///
/// `housekeeping` runs after each new client, and whenever none has come for `tick`. The loop ends when that fails, or
/// when the node is closed or aborted, and returns the error.
pub(crate) fn accept_clients(
    node: &Node,
    thread_name: &str,
    attend: impl FnOnce(&Peer) + Clone + Send + 'static,
    tick: Duration,
    mut housekeeping: impl FnMut() -> Result<()>,
) -> Error {
    loop {
        match within(tick, || node.accept()) {
            Ok(peer) => {
                let (attend, client) = (attend.clone(), peer.clone());
                if let Err(error) = spawn(thread_name, move || attend(&client)) {
                    tracing::error!("cannot serve {peer}: {error}");
                    hang_up(&peer);
                }
            }
            Err(Error::Timeout { .. }) => {}
            Err(error) => return error,
        }
        if let Err(error) = housekeeping() {
            return error;
        }
    }
}

/// Closes the connection to a client without waiting for it, since it may be silent.
pub(crate) fn hang_up(client: &Peer) {
    let _ = within(Duration::ZERO, || client.close());
}
