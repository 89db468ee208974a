//! A rank's handle on a table of any type. It checks arguments, and keeps calls in the order in which they were made.
//!
//! A blocking call runs on the caller's thread, with no copy of its arguments. The others run on a thread of the
//! table's own, which is started when first needed.

use std::path::Path;
use std::sync::{Arc, mpsc};

use bytemuck::{Pod, cast_slice_mut};

use super::client::Client;
use super::options::{Kind, Spec};
use super::protocol::{Request, request_tag};
use super::server::{self, Attendance};
use super::shard::Shard;
use super::solver::Rule;
use super::{Step, TableOptions, agreement};
use crate::train::Pending;
use crate::train::buffer::{Buffer, out_of_memory};
use crate::train::pending::Unseen;
use crate::train::threads::{Monitor, patiently, spawn};
use crate::{DType, Error, Job, Node, Result, within};

/// How many calls may be in flight. A further one waits for room.
const IN_FLIGHT: usize = 64;

type Task = Box<dyn FnOnce() + Send>;

pub(crate) struct Handle {
    pub spec: Arc<Spec>,
    node: Node,
    rank: usize,
    /// `None` once the table is closed.
    client: Option<Arc<Monitor<Client>>>,
    runner: Option<mpsc::Sender<Task>>,
    in_flight: Arc<Monitor<usize>>,
    unseen: Unseen,
    pub attendance: Attendance,
    what: Arc<str>,
}

pub(super) fn zeroed<T: Pod>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| out_of_memory(len.saturating_mul(size_of::<T>())))
}

impl Handle {
    pub fn new(job: &Job, name: &str, kind: Kind, dtype: DType, options: TableOptions) -> Result<Self> {
        let (spec, id) = (Arc::new(Spec::new(name, kind, dtype, options, job.size())?), super::random_id()?);
        let number = spec.servers.binary_search(&job.rank()).ok();
        let shard = number.map(|number| Shard::new(job.pool(), &spec, number, id)).transpose();
        // After the shard, whose failure is otherwise passed on to the other ranks as a refusal.
        job.node().check()?;
        let readiness = shard.as_ref().map(drop).map_err(Error::clone);
        let ids = within(job.node().deadline().remaining(), || agreement::agree(job, &spec, id, readiness))?;
        let (tag, attendance) = (request_tag(ids[0]), Attendance::new(job, &spec));
        let client = Client::connect(job, &spec, tag, &ids, attendance.enter())?;
        if let Some(mut shard) = shard? {
            shard.link(job, &ids)?;
            server::start(job, shard, tag, &attendance)?;
        }
        Ok(Self {
            spec,
            node: job.node().clone(),
            rank: job.rank(),
            client: Some(Arc::new(Monitor::new(client))),
            runner: None,
            in_flight: Arc::default(),
            unseen: Unseen::default(),
            attendance,
            what: format!("a call to table {name:?}").into(),
        })
    }

    /// Waits until fewer than `limit` calls are in flight, and reports an add that failed with nobody waiting for it.
    fn turn(&self, limit: usize) -> Result<&Arc<Monitor<Client>>> {
        self.node.check()?;
        let client =
            self.client.as_ref().ok_or_else(|| Error::Closed(format!("table {:?} is closed", self.spec.name)))?;
        self.in_flight.wait(&self.node, &self.what, |calls| (*calls < limit).then_some(()))?;
        self.unseen.lock().take().map_or(Ok(client), Err)
    }

    fn run<R>(&mut self, call: impl FnOnce(&mut Client) -> Result<R>) -> Result<R> {
        call(&mut self.turn(1)?.lock())
    }

    fn submit<R: Send + 'static>(
        &mut self,
        unseen: Option<Unseen>,
        call: impl FnOnce(&mut Client) -> Result<R> + Send + 'static,
    ) -> Result<Pending<R>> {
        let (client, in_flight) = (self.turn(IN_FLIGHT)?.clone(), self.in_flight.clone());
        let runner = match &self.runner {
            Some(runner) => runner,
            None => {
                let (runner, tasks) = mpsc::channel::<Task>();
                spawn("fw-table-calls", move || tasks.into_iter().for_each(|task| task()))?;
                self.runner.insert(runner)
            }
        };
        let (promise, pending) = Pending::new(&self.node, &self.what, unseen);
        *in_flight.lock() += 1;
        let task = move || {
            // The deadline is that of whoever waits for the result.
            let outcome = patiently(|| call(&mut client.lock()));
            drop(client);
            promise.keep(outcome);
            in_flight.change(|calls| *calls -= 1);
        };
        runner.send(Box::new(task)).map_err(|_| Error::Closed(format!("the thread for {} has ended", self.what)))?;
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
        let mut values = zeroed(self.bytes(&keys) / size_of::<T>())?;
        self.submit(None, move |client| client.get(&keys, cast_slice_mut(&mut values)).map(|()| values))
    }

    pub fn add(&mut self, keys: &[u64], gradients: &[u8], step: &Step) -> Result<()> {
        let rule = self.check_add(keys, gradients, step)?;
        self.run(|client| client.add(keys, gradients, rule))
    }

    pub fn add_async(&mut self, keys: Vec<u64>, gradients: &[u8], step: &Step) -> Result<Pending<()>> {
        let (rule, mut copy) = (self.check_add(&keys, gradients, step)?, Buffer::default());
        copy.append(gradients)?;
        self.submit(Some(self.unseen.clone()), move |client| client.add(&keys, &copy, rule))
    }

    pub fn rows(&mut self) -> Result<usize> {
        self.run(|client| client.ask(&client.all(), Request::Count).map(|()| client.total()))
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
            (self.client, self.runner) = (None, None);
        }
        self.unseen.lock().take().map_or(Ok(()), Err)
    }
}
