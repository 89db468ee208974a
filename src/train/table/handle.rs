//! A rank's handle on a table of any type. It checks arguments, and keeps calls in the order in which they were made.
//!
//! A blocking call runs on the caller's thread, with no copy of its arguments. The others run on the table's strand.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{Pod, cast_slice_mut};

use super::agreement::Agreement;
use super::attendance::Attendance;
use super::client::Client;
use super::host::Order;
use super::ledger::Ledger;
use super::options::{Kind, Spec};
use super::protocol::{IN_TURN, ShardRequest};
use super::server::Server;
use super::shard::Shard;
use super::shared::Shared;
use super::solver::Rule;
use super::strand::Strand;
use super::window::View;
use super::{Step, TableOptions};
use crate::control::obligations::Obligations;
use crate::memory::heap;
use crate::node::membership::Membership;
use crate::sys::{detached, finally};
use crate::train::Pending;
use crate::train::buffer::Buffer;
use crate::train::pending::Unseen;
use crate::train::threads::{FOR_EVER, Monitor, patiently};
use crate::{DType, Error, Job, Node, Result, within};

/// How many calls may be in flight. A further one waits for room.
const IN_FLIGHT: usize = 64;
/// How long a table that could not be made waits for its shard to be withdrawn.
const WITHDRAWAL: Duration = Duration::from_secs(5);

pub(crate) struct Handle {
    pub spec: Arc<Spec>,
    rank: usize,
    /// `None` once the table is closed.
    client: Option<Arc<Monitor<Client>>>,
    strand: Strand,
    in_flight: Arc<Monitor<usize>>,
    /// The job's adds in the background, which its end waits for.
    adds: Arc<Obligations>,
    unseen: Unseen,
    pub attendance: Attendance,
    what: Arc<str>,
    node: Node,
    /// `None` once the table is closed, after which it does not keep its job.
    membership: Option<Membership>,
}

/// Counts a call as in flight until it is dropped.
struct InFlight(Arc<Monitor<usize>>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.change(|calls| *calls -= 1);
    }
}

/// Agrees on the table with the other ranks, and starts this rank's shard if it has one.
fn make(job: &Job, shared: &Shared, spec: &Arc<Spec>, attendance: &Attendance) -> Result<Client> {
    let id = super::random_id()? & !IN_TURN;
    let number = spec.servers.binary_search(&job.rank()).ok();
    let shard = number.map(|number| Shard::new(job.pool(), spec, number, id)).transpose();
    // If the shard failed because the job has ended, that is the error. Any other failure is passed on to the other
    // ranks as a refusal.
    job.membership().check()?;
    let making = shared.host.begin_making(job, id)?;
    let readiness = match shard {
        Ok(Some(shard)) => {
            let server = Server::new(shard, shared.host.shards.clone(), attendance.enter());
            making.order(Order::Add(id, Box::new(server)));
            Ok(())
        }
        Ok(None) => Ok(()),
        Err(error) => Err(error),
    };
    let (ids, streams) = Agreement { job, shared, making: &making, spec, id }.reach(readiness)?;
    let ledger = match spec.kind {
        Kind::Kv { capacity, .. } if number.is_some() => {
            let first = spec.servers[0];
            Some(Ledger::open(job.node(), shared.queues(job, first)?, &spec.name, ids[first], capacity)?)
        }
        _ => None,
    };
    let view = |&rank: &usize| View::open(shared.queues(job, rank)?, &spec.name, ids[rank]);
    let views = spec.servers.iter().filter(|_| spec.is_array()).map(view).collect::<Result<_>>()?;
    making.order(Order::Start(id, ids, ledger));
    Ok(Client::new(job, spec, streams, views, attendance.enter()))
}

fn call_on<R>(client: &Monitor<Client>, call: impl FnOnce(&mut Client) -> Result<R>) -> Result<R> {
    let mut client = client.lock();
    call(&mut client).map_err(|error| client.membership.name_first_loss(error))
}

impl Handle {
    pub fn new(job: &Job, name: &str, kind: Kind, dtype: DType, options: TableOptions) -> Result<Self> {
        let spec = Arc::new(Spec::new(name, kind, dtype, options, job.size())?);
        job.membership().check()?;
        let (shared, attendance) = (Shared::of(job), Attendance::new(job, &spec));
        let client = finally(
            &mut (),
            |()| within(job.node().deadline().remaining(), || make(job, shared, &spec, &attendance)),
            |(), made| {
                if made.is_err() {
                    // Wait until the host has let go of the shard, with its names and its memory.
                    let _ = detached(WITHDRAWAL, || attendance.wait());
                }
                made
            },
        )
        .map_err(|error| job.membership().name_first_loss(error))?;
        Ok(Self {
            spec,
            rank: job.rank(),
            client: Some(Arc::new(Monitor::new(client))),
            strand: Strand::new(&shared.lingering),
            in_flight: Arc::default(),
            adds: shared.owed.clone(),
            unseen: Unseen::default(),
            attendance,
            what: format!("a call to table {name:?}").into(),
            node: job.node().clone(),
            membership: Some(job.membership().clone()),
        })
    }

    /// Waits until fewer than `limit` calls are in flight, and reports an add that failed with nobody waiting for it.
    fn turn(&self, limit: usize) -> Result<Arc<Monitor<Client>>> {
        self.membership.as_ref().map_or_else(|| self.node.check(), Membership::check)?;
        let client =
            self.client.clone().ok_or_else(|| Error::Closed(format!("table {:?} is closed", self.spec.name)))?;
        self.in_flight.wait(&self.node, &self.what, |calls| (*calls < limit).then_some(()))?;
        self.unseen.lock().take().map_or(Ok(client), Err)
    }

    fn run<R>(&mut self, call: impl FnOnce(&mut Client) -> Result<R>) -> Result<R> {
        let client = self.turn(1)?;
        finally(self, |_| call_on(&client, call), |handle, outcome| handle.after_call(&client).and(outcome))
    }

    /// Hands a change that its caller stopped waiting for to the strand.
    fn after_call(&mut self, client: &Arc<Monitor<Client>>) -> Result<()> {
        let mut idle = client.lock();
        idle.trim();
        if !idle.has_unfinished_change() {
            return Ok(());
        }
        drop(idle);
        let started = self.start(client.clone(), true, Client::finish_change);
        started.map(drop).or_else(|_| detached(FOR_EVER, || client.lock().finish_change()))
    }

    /// Runs a call on the strand. One that is a change is finished before the job ends, and its error is never lost.
    fn start<R: Send + 'static>(
        &mut self,
        client: Arc<Monitor<Client>>,
        is_change: bool,
        call: impl FnOnce(&mut Client) -> Result<R> + Send + 'static,
    ) -> Result<Pending<R>> {
        let (promise, pending) = Pending::new(&self.node, &self.what, is_change.then(|| self.unseen.clone()));
        *self.in_flight.lock() += 1;
        let counted = (InFlight(self.in_flight.clone()), is_change.then(|| self.adds.take()));
        self.strand.run(move || {
            // The deadline is that of whoever waits for the result.
            let outcome = patiently(|| call_on(&client, call));
            client.lock().trim();
            drop(client);
            promise.keep(outcome);
            drop(counted);
        })?;
        Ok(pending)
    }

    /// The bytes of the rows of `keys`, or of a whole array.
    pub fn bytes(&self, keys: &[u64]) -> usize {
        self.spec.row_bytes().saturating_mul(if self.spec.is_array() { 1 } else { keys.len() })
    }

    fn check_len(&self, keys: &[u64], what: &str, bytes: usize) -> Result<()> {
        if bytes == self.bytes(keys) {
            return Ok(());
        }
        let (name, size) = (&self.spec.name, self.spec.dtype.size());
        let (given, needed) = (bytes / size, self.bytes(keys) / size);
        let why = match self.spec.kind {
            Kind::Array { .. } => String::new(),
            Kind::Kv { value_len, .. } => format!(" ({} keys with a value_len of {value_len})", keys.len()),
        };
        Err(Error::InvalidArgument(format!(
            "wrong length: the {what} has {given} values, and table {name:?} needs {needed}{why}"
        )))
    }

    fn check_add(&self, keys: &[u64], gradients: &[u8], step: &Step) -> Result<Rule> {
        let Spec { name, workers, solver, .. } = &*self.spec;
        if workers.binary_search(&self.rank).is_err() {
            return Err(Error::InvalidArgument(format!(
                "rank {} is not among the workers of table {name:?}",
                self.rank
            )));
        }
        self.check_len(keys, "gradient", gradients.len())?;
        solver.rule(step, workers.len())
    }

    pub fn get(&mut self, keys: &[u64], values: &mut [u8]) -> Result<()> {
        self.check_len(keys, "destination", values.len())?;
        self.run(|client| client.get(keys, values))
    }

    pub fn get_async<T: Pod + Send>(&mut self, keys: Vec<u64>) -> Result<Pending<Vec<T>>> {
        let mut values = heap::zeroed(self.bytes(&keys) / size_of::<T>())?;
        self.start(self.turn(IN_FLIGHT)?, false, move |client| {
            client.get(&keys, cast_slice_mut(&mut values)).map(|()| values)
        })
    }

    pub fn add(&mut self, keys: &[u64], gradients: &[u8], step: &Step) -> Result<()> {
        let rule = self.check_add(keys, gradients, step)?;
        self.run(|client| client.add(keys, gradients, rule))
    }

    pub fn add_async(&mut self, keys: Vec<u64>, gradients: &[u8], step: &Step) -> Result<Pending<()>> {
        let (rule, client) = (self.check_add(&keys, gradients, step)?, self.turn(IN_FLIGHT)?);
        let copy = Buffer::copy_of(gradients)?;
        self.start(client, true, move |client| client.add(&keys, &copy, rule))
    }

    pub fn rows(&mut self) -> Result<usize> {
        self.run(|client| client.ask(&client.all(), ShardRequest::Count).map(|()| client.total()))
    }

    pub fn store(&mut self, path: &Path) -> Result<()> {
        self.run(|client| client.store(path))
    }

    pub fn load(&mut self, path: &Path) -> Result<()> {
        self.run(|client| client.load(path))
    }

    /// Completes this rank's calls and tells the shards that there will be no more.
    pub fn finish(&mut self) -> Result<()> {
        if self.client.is_some() {
            self.node.check()?;
            self.in_flight.wait(&self.node, &self.what, |calls| (*calls == 0).then_some(()))?;
            (self.client, self.strand) = (None, Strand::default());
            self.membership = None;
            // What was to tell the shards may have been cut off.
            self.node.check().or_else(|error| if error == Error::Aborted { Err(error) } else { Ok(()) })?;
        }
        self.unseen.lock().take().map_or(Ok(()), Err)
    }
}
