//! The servers of one etcd cluster, and which of them is in use.

use std::sync::Mutex;
use std::time::Duration;

use etcd_client::Client;
use tokio::time::timeout;

use crate::address::Endpoint;
use crate::sys::lock;

/// What a server answered, or why it did not.
pub(crate) type Answer<T> = Result<T, etcd_client::Error>;

/// The servers of a cluster. All the tasks of one [`Etcd`](super::Etcd) share it.
///
/// Requests go to one server, over one connection, until a request fails. The next server in the list then takes over.
pub(super) struct Servers {
    addresses: Vec<String>,
    current: Mutex<Current>,
}

#[derive(Clone, Default)]
struct Current {
    /// How often the server has been changed. Modulo the number of servers, it is the index of the one in use.
    turn: usize,
    /// The connection to that server, once it has answered a request.
    client: Option<Client>,
}

impl Servers {
    /// There must be at least one endpoint.
    pub fn new(endpoints: &[Endpoint]) -> Self {
        Self { addresses: endpoints.iter().map(Endpoint::to_string).collect(), current: Mutex::default() }
    }

    pub fn addresses(&self) -> &[String] {
        &self.addresses
    }

    /// Gives the current server `limit` to answer `request`. A failure is described as `address: reason`.
    pub async fn ask<T, F>(&self, limit: Duration, request: impl FnOnce(Client) -> F) -> Result<T, String>
    where
        F: Future<Output = Answer<T>>,
    {
        let Current { turn, client } = lock(&self.current).clone();
        let address = &self.addresses[turn % self.addresses.len()];
        let exchange = async {
            let client = match client {
                Some(client) => client,
                None => Client::connect([address], None).await?,
            };
            let value = request(client.clone()).await?;
            Answer::Ok((value, client))
        };
        let reason = match timeout(limit, exchange).await {
            Ok(Ok((value, client))) => {
                self.update(turn, Current { turn, client: Some(client) });
                return Ok(value);
            }
            Ok(Err(etcd_client::Error::GRpcStatus(status))) => status.message().to_owned(),
            Ok(Err(cause)) => cause.to_string(),
            Err(_) => "no answer".into(),
        };
        self.update(turn, Current { turn: turn + 1, client: None });
        Err(format!("{address}: {reason}"))
    }

    /// Records what a request learnt in `turn`, unless another request has changed the server since.
    fn update(&self, turn: usize, next: Current) {
        let mut current = lock(&self.current);
        if current.turn == turn {
            *current = next;
        }
    }
}
