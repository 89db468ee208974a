//! The threads that serve a shard, one for each rank. The shard lives until every rank has closed the table.

use std::convert::Infallible;
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use super::Mode;
use super::options::Spec;
use super::protocol::{Fault, Reply, Request, VALUES};
use super::rows::{Add, Rows};
use super::shard::Shard;
use super::solver::Rule;
use crate::train::buffer::Buffer;
use crate::train::message::{Inbox, Outbox};
use crate::train::threads::{FOR_EVER, Monitor, patiently, spawn};
use crate::{Config, Deadline, Error, Job, Node, Peer, Result};

/// How many of a worker's adds may wait for their steps. Its next add waits for room.
const AHEAD: u64 = 4;

/// How many ranks this rank's shard still serves, and one more while this rank may still make calls.
#[derive(Clone)]
pub(crate) struct Attendance {
    ranks: Arc<Monitor<usize>>,
    table: String,
    /// `None` at a rank that only serves, which waits for as long as training takes.
    timeout: Option<Duration>,
}

impl Attendance {
    pub(super) fn new(job: &Job, spec: &Spec) -> Self {
        let timeout = job.node().config().timeout.unwrap_or(Config::DEFAULT_TIMEOUT);
        Self {
            ranks: Arc::default(),
            table: spec.name.clone(),
            timeout: spec.workers.contains(&job.rank()).then_some(timeout),
        }
    }

    pub(super) fn enter(&self) -> Presence {
        *self.ranks.lock() += 1;
        Presence(self.ranks.clone())
    }

    /// Closing the node ends its threads, and so this.
    pub fn wait(&self) -> Result<()> {
        let what = format!("every rank to close table {:?}", self.table);
        let deadline = Deadline::after(self.timeout.unwrap_or(FOR_EVER));
        self.ranks.wait_past_close(deadline, &what, |ranks| (*ranks == 0).then_some(()))
    }
}

/// Counts in an [`Attendance`] until it is dropped.
pub(super) struct Presence(Arc<Monitor<usize>>);

impl Drop for Presence {
    fn drop(&mut self) {
        self.0.change(|ranks| *ranks -= 1);
    }
}

pub(super) fn start(job: &Job, shard: Shard, tag: u64, attendance: &Attendance) -> Result<()> {
    let (spec, shard) = (shard.spec.clone(), Arc::new(Monitor::new(shard)));
    for rank in 0..job.size() {
        let peer = job.peer(rank)?;
        let (inbox, presence) = (Inbox::open(&peer, tag)?, attendance.enter());
        let session = Session {
            node: job.node().clone(),
            worker: spec.workers.binary_search(&rank).ok(),
            spec: spec.clone(),
            shard: shard.clone(),
            inbox,
            reply: Buffer::default(),
            places: Vec::new(),
            adds: 0,
            held: Held::Nothing,
            made: None,
        };
        spawn("fw-table", move || {
            session.run(&peer, tag);
            drop(presence);
        })?;
    }
    Ok(())
}

/// What a rank's earlier request left for a later one.
#[derive(Default)]
enum Held {
    #[default]
    Nothing,
    Add(Add),
    Snapshot(Vec<Buffer>),
    Offered(Vec<Buffer>),
    Prepared(Rows),
}

struct Session {
    node: Node,
    spec: Arc<Spec>,
    shard: Arc<Monitor<Shard>>,
    /// This rank's place among the workers.
    worker: Option<usize>,
    inbox: Inbox,
    reply: Buffer,
    places: Vec<usize>,
    /// How many adds it has made in sync mode.
    adds: u64,
    held: Held,
    /// The shard's clock after the last request, and how many rows it had before.
    made: Option<(u64, usize)>,
}

fn out_of_turn(request: Request) -> Error {
    Error::Protocol(format!("a table's server did not expect {request:?}"))
}

impl Session {
    fn run(mut self, peer: &Peer, tag: u64) {
        let Err(error) = patiently(|| self.serve(peer, tag));
        let reason = match error {
            Error::PeerLost { reason, .. } => reason,
            Error::Closed(_) => "it has closed the table".into(),
            other => other.to_string(),
        };
        // No worker is to blame for this node's own end.
        if let Some(worker) = self.worker.filter(|_| self.node.check().is_ok()) {
            self.shard.change(|shard| shard.lose(worker, peer.to_string(), reason));
        }
    }

    fn serve(&mut self, peer: &Peer, tag: u64) -> Result<Infallible> {
        let mut outbox = Outbox::open(peer, tag + 1)?;
        loop {
            let request = self.inbox.receive()?;
            self.reply.truncate(0);
            let reply: Reply = match self.answer(request) {
                // The rank learns more from the loss of this node than from these.
                Err(error @ (Error::Aborted | Error::Closed(_))) => return Err(error),
                outcome => outcome.map_err(Fault::from),
            };
            outbox.send(&reply, &[&self.reply])?;
            if matches!(request, Request::Fetch { .. }) {
                self.reply = Buffer::default();
            }
        }
    }

    fn await_step(&self, step: u64) -> Result<()> {
        if step == 0 { Ok(()) } else { self.shard.wait(&self.node, "a step", |shard| shard.poll_step(step))? }
    }

    fn answer(&mut self, request: Request) -> Result<u64> {
        let made = self.made.take();
        match (request, take(&mut self.held)) {
            (Request::Settle, _) => self.await_step(self.adds)?,
            (Request::Get, _) => self.get()?,
            (Request::Stage { keys, rule }, _) => self.held = Held::Add(self.stage(keys, rule)?),
            (Request::Commit, Held::Add(add)) => self.commit(add)?,
            (Request::Forget, _) => {}
            (Request::Cancel, _) => {
                let mut shard = self.shard.lock();
                if let Some((_, len)) = made.filter(|&(clock, len)| clock == shard.clock && len < shard.rows.len()) {
                    shard.truncate(len);
                }
            }
            (Request::Count, _) => return Ok(self.shard.lock().rows.len() as u64),
            (Request::Snapshot, _) => return self.snapshot(),
            (Request::Fetch { column }, Held::Snapshot(mut columns)) if column < columns.len() => {
                self.reply = take(&mut columns[column]);
                self.held = Held::Snapshot(columns);
            }
            (Request::Offer { column }, held) if column <= VALUES + self.spec.solver.state().len() => {
                let mut columns = if let Held::Offered(columns) = held { columns } else { Vec::new() };
                columns.resize_with(columns.len().max(column + 1), Buffer::default);
                columns[column].append(&self.inbox.body)?;
                self.held = Held::Offered(columns);
            }
            (Request::Prepare { init, seed }, held) => {
                let columns = if let Held::Offered(columns) = held { columns } else { Vec::new() };
                // The caller's earlier adds belong before the load.
                self.await_step(self.adds)?;
                let number = self.shard.lock().number;
                self.held = Held::Prepared(Rows::restore(&self.spec, number, columns, init, seed)?);
            }
            (Request::Install, Held::Prepared(rows)) => self.shard.lock().install(rows)?,
            _ => return Err(out_of_turn(request)),
        }
        Ok(0)
    }

    fn get(&mut self) -> Result<()> {
        self.await_step(self.adds)?;
        let mut shard = self.shard.lock();
        if self.spec.is_array() {
            return self.reply.append(&shard.rows.columns[VALUES]);
        }
        let keys = bytemuck::try_cast_slice(&self.inbox.body).map_err(|_| out_of_turn(Request::Get))?;
        let before = shard.rows.len();
        shard.find(keys, &mut self.places)?;
        self.made = Some((shard.clock, before));
        shard.rows.gather(&self.places, &mut self.reply)
    }

    fn stage(&mut self, key_count: usize, rule: Rule) -> Result<Add> {
        self.await_step((self.adds + 1).saturating_sub(AHEAD))?;
        let mut shard = self.shard.lock();
        if self.spec.mode == Mode::Sync {
            shard.check_reachable(self.adds + 1)?;
        }
        let bytes = shard.rows.row_bytes;
        let expected =
            if self.spec.is_array() { (key_count == 0).then_some(bytes) } else { key_count.checked_mul(8 + bytes) };
        if self.worker.is_none() || expected != Some(self.inbox.body.len()) {
            return Err(out_of_turn(Request::Stage { keys: key_count, rule }));
        }
        let mut add = Add { body: take(&mut self.inbox.body), key_count, places: Vec::new(), loads: shard.loads, rule };
        let (before, mut places) = (shard.rows.len(), take(&mut self.places));
        shard.find(add.split().0, &mut places)?;
        (add.places, self.made) = (places, Some((shard.clock, before)));
        Ok(add)
    }

    fn commit(&mut self, add: Add) -> Result<()> {
        if let (Mode::Sync, Some(worker)) = (self.spec.mode, self.worker) {
            self.adds += 1;
            return self.shard.change(|shard| shard.contribute(worker, add));
        }
        let mut adds = [add];
        let outcome = self.shard.lock().apply(&mut adds);
        let [add] = adds;
        (self.inbox.body, self.places) = (add.body, add.places);
        outcome
    }

    /// The reply's body is the shard's count of sync steps and its initialiser, which a load may have changed.
    fn snapshot(&mut self) -> Result<u64> {
        self.await_step(self.adds)?;
        let shard = self.shard.lock();
        let copy = |column: &Buffer| {
            let mut copy = Buffer::default();
            copy.append(column).map(|()| copy)
        };
        self.held = Held::Snapshot(shard.rows.columns.iter().map(copy).collect::<Result<_>>()?);
        self.reply.append(
            &postcard::to_stdvec(&(shard.steps, shard.rows.init, shard.rows.seed)).expect("it is plain data"),
        )?;
        Ok(shard.rows.len() as u64)
    }
}
