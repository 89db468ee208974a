//! How one shard answers the ranks. It lives until every rank has closed the table.

use std::collections::VecDeque;
use std::mem::take;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Mode;
use super::attendance::Presence;
use super::ledger::Ledger;
use super::options::Spec;
use super::protocol::{AGAIN, Answer, Asker, ShardRequest, VALUES};
use super::rows::{Add, Rows};
use super::shard::Shard;
use super::solver::Rule;
use crate::control::jobs::JobState;
use crate::train::buffer::Buffer;
use crate::{Error, Result};

/// How many of a worker's adds may wait for their steps. Its next add waits for room.
const AHEAD: u64 = 4;
/// How often parked requests are looked at when nothing has happened, since turns run out and ranks go.
const REVIEW: Duration = Duration::from_millis(20);

pub(super) struct Call {
    pub asker: Asker,
    pub request: ShardRequest,
    /// An error if there was no memory for it.
    pub body: Result<Buffer>,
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

/// One rank's dealings with the shard.
#[derive(Default)]
struct Session {
    /// The table's id at that rank, while it is open there.
    client: Option<u64>,
    /// Its place among the workers.
    worker: Option<usize>,
    /// How many adds it has made in sync mode.
    adds: u64,
    held: Held,
    /// The shard's clock after its last request, and how many rows the shard had before.
    made: Option<(u64, usize)>,
}

struct Turn {
    rank: usize,
    patience: Duration,
    last_heard: Instant,
    /// The bytes of a gradient that have come.
    received: usize,
}

/// One shard of a table, with each rank's unfinished business there. The host's thread owns it.
///
/// It never waits. A call that cannot be answered yet is parked, and a rank's newer call replaces its parked one.
pub(super) struct Server {
    spec: Arc<Spec>,
    shard: Shard,
    /// By rank. There are none until the ranks have agreed on the table.
    sessions: Vec<Session>,
    present: usize,
    /// The calls that cannot be answered yet, oldest first.
    parked: VecDeque<Call>,
    /// When they were last looked at, unless something has happened since that may let one go on.
    reviewed: Option<Instant>,
    turn: Option<Turn>,
    /// The loss of a shard of this table, without which no worker can add any more.
    lost_server: Option<Error>,
    _counted: Arc<()>,
    /// Last, so that a close returns once all else has been let go of.
    presence: Presence,
}

fn unexpected(request: &ShardRequest) -> Error {
    Error::Protocol(format!("a table's server did not expect {request:?}"))
}

impl Server {
    pub fn new(shard: Shard, counted: Arc<()>, presence: Presence) -> Self {
        let (sessions, present, parked, reviewed, turn, lost_server) = Default::default();
        let spec = shard.spec.clone();
        Self { spec, shard, sessions, present, parked, reviewed, turn, lost_server, _counted: counted, presence }
    }

    pub fn has_started(&self) -> bool {
        !self.sessions.is_empty()
    }

    /// `ids` are the table's at each rank. One that has closed it already is not present.
    pub fn start(
        &mut self,
        ids: Vec<u64>,
        ledger: Option<Ledger>,
        job: &JobState,
        is_present: impl Fn(usize, u64) -> bool,
    ) {
        let worker = |rank| self.spec.workers.binary_search(&rank).ok();
        let session = |(rank, &id)| Session { client: Some(id), worker: worker(rank), ..Session::default() };
        self.sessions = ids.iter().enumerate().map(session).collect();
        (self.shard.ledger, self.present, self.reviewed) = (ledger, ids.len(), None);
        for (rank, id) in ids.into_iter().enumerate().filter(|&(rank, id)| !is_present(rank, id)) {
            self.see_off(rank, id, &job.error(job.loss(rank, "it has closed the table, or gone")), false);
        }
    }

    pub fn into_askers(self) -> impl Iterator<Item = Asker> {
        self.parked.into_iter().map(|call| call.asker)
    }

    pub fn note_abort(&self) {
        self.presence.note_abort();
    }

    /// A rank's table has ended, which may be this one.
    pub fn see_off(&mut self, rank: usize, client: u64, error: &Error, is_lost: bool) {
        self.parked.retain(|call| (call.asker.rank, call.asker.client) != (rank, client));
        let Some(session) = self.sessions.get_mut(rank).filter(|session| session.client == Some(client)) else {
            return;
        };
        if let Some(worker) = take(session).worker {
            self.shard.lose(worker, error.clone());
        }
        if is_lost && self.spec.servers.contains(&rank) {
            self.lost_server.get_or_insert_with(|| error.clone());
        }
        self.turn.take_if(|turn| turn.rank == rank);
        (self.present, self.reviewed) = (self.present - 1, None);
    }

    /// Answers a call, or parks it.
    pub fn take(&mut self, call: Call, answers: &mut Vec<Answer>) {
        let rank = call.asker.rank;
        self.parked.retain(|parked| parked.asker.rank != rank);
        if !matches!(call.request, ShardRequest::Apply { .. }) && self.turn.take_if(|turn| turn.rank == rank).is_some()
        {
            self.reviewed = None;
        }
        // Those that have waited come first.
        if self.reviewed.is_none() {
            self.review(answers);
        }
        self.attempt(call, answers);
    }

    /// Answers the parked calls that can go on now, and says whether any rank still has the table open.
    pub fn resume(&mut self, job: &JobState, answers: &mut Vec<Answer>) -> bool {
        if !self.parked.is_empty() && self.reviewed.is_none_or(|reviewed| reviewed.elapsed() >= REVIEW) {
            if self.lost_server.is_none() {
                let Spec { servers, workers, .. } = &*self.spec;
                let departed = job.departed(|rank| servers.contains(&rank), |rank| workers.contains(&rank));
                self.lost_server = departed.map(|loss| job.error(loss));
            }
            self.review(answers);
        }
        self.present > 0 || !self.has_started()
    }

    fn review(&mut self, answers: &mut Vec<Answer>) {
        if !self.parked.is_empty() {
            self.reviewed = Some(Instant::now());
            for call in take(&mut self.parked) {
                self.attempt(call, answers);
            }
        }
    }

    fn attempt(&mut self, call: Call, answers: &mut Vec<Answer>) {
        let Some(readiness) = self.readiness(&call) else { return self.parked.push_back(call) };
        let Call { asker, request, body } = call;
        let outcome = readiness.and(body).and_then(|body| self.answer(asker.rank, request, body));
        answers.push(Answer::new(asker, outcome.map_err(|error| self.explain(error))));
    }

    fn explain(&self, error: Error) -> Error {
        match error {
            Error::Exhausted(reason) if reason.contains("out of memory") => {
                let (name, rank) = (&self.spec.name, self.spec.servers[self.shard.number]);
                let error = Error::Exhausted(format!("at rank {rank}, a server of table {name:?}: {reason}"));
                tracing::warn!(%error, "refused a call to a table");
                error
            }
            other => other,
        }
    }

    /// Whether a call can be answered, or never will be. `None` means not yet.
    fn readiness(&self, call: &Call) -> Option<Result<()>> {
        let session = self.sessions.get(call.asker.rank)?;
        if session.client != Some(call.asker.client) {
            return Some(Err(unexpected(&call.request)));
        }
        let step = match call.request {
            // The caller's earlier adds belong before each of these.
            ShardRequest::Settle | ShardRequest::Get | ShardRequest::Snapshot | ShardRequest::Prepare { .. } => {
                session.adds
            }
            ShardRequest::Stage { .. } => (session.adds + 1).saturating_sub(AHEAD),
            ShardRequest::Turn { .. } => {
                let is_taken = self.turn.as_ref().is_some_and(|turn| turn.last_heard.elapsed() < turn.patience);
                return (!is_taken).then_some(Ok(()));
            }
            _ => 0,
        };
        if self.shard.steps >= step { Some(Ok(())) } else { self.check_reachable(step).err().map(Err) }
    }

    fn check_reachable(&self, step: u64) -> Result<()> {
        let holds_add = |worker: usize| matches!(self.sessions[self.spec.workers[worker]].held, Held::Add(_));
        self.shard.check_reachable(step, self.lost_server.as_ref(), holds_add)
    }

    /// A part of the gradient that a rank sends in its turn. One whose turn has run out is asked for it again.
    pub fn take_gradient(&mut self, rank: usize, start: usize, bytes: &[u8]) -> Result<()> {
        let Some(turn) = self.turn.as_mut().filter(|turn| (turn.rank, turn.received) == (rank, start)) else {
            return Ok(());
        };
        (turn.received, turn.last_heard) = (start + bytes.len(), Instant::now());
        self.shard.stage_gradient(start, bytes)
    }

    /// Gives the number and the body of the reply.
    fn answer(&mut self, rank: usize, request: ShardRequest, body: Buffer) -> Result<(u64, Buffer)> {
        let session = &mut self.sessions[rank];
        let (made, worker, mut number) = (session.made.take(), session.worker, 0);
        match (request, take(&mut session.held)) {
            (ShardRequest::Settle | ShardRequest::Forget, _) => {}
            (ShardRequest::Get, _) => return self.get(rank, &body).map(|rows| (0, rows)),
            (ShardRequest::Stage { keys, rule }, _) => {
                self.sessions[rank].held = Held::Add(self.stage(rank, keys, rule, body)?)
            }
            (ShardRequest::Commit, Held::Add(add)) => self.commit(rank, add)?,
            (ShardRequest::Turn { patience }, _) => {
                self.turn = Some(Turn { rank, patience, last_heard: Instant::now(), received: 0 });
            }
            (ShardRequest::Apply { rule }, _) if worker.is_some() => {
                self.reviewed = None;
                match self.turn.take_if(|turn| turn.rank == rank) {
                    Some(turn) if turn.received == self.shard.rows.row_bytes => self.shard.apply_staged(&rule)?,
                    _ => number = AGAIN,
                }
            }
            (ShardRequest::Resign(error), _) => {
                if let Some(worker) = worker {
                    self.shard.lose(worker, error.into());
                }
                self.reviewed = None;
            }
            (ShardRequest::Cancel, _) => {
                let shard = &mut self.shard;
                if let Some((_, len)) = made.filter(|&(clock, len)| clock == shard.clock && len < shard.rows.len()) {
                    shard.truncate(len);
                }
            }
            (ShardRequest::Count, _) => number = self.shard.rows.len() as u64,
            (ShardRequest::Snapshot, _) => return self.snapshot(rank),
            (ShardRequest::Fetch { column }, Held::Snapshot(mut columns)) if column < columns.len() => {
                let reply = take(&mut columns[column]);
                session.held = Held::Snapshot(columns);
                return Ok((0, reply));
            }
            (ShardRequest::Offer { column }, held) if column <= VALUES + self.spec.solver.state().len() => {
                let mut columns = if let Held::Offered(columns) = held { columns } else { Vec::new() };
                columns.resize_with(columns.len().max(column + 1), Buffer::default);
                columns[column].append(&body)?;
                session.held = Held::Offered(columns);
            }
            (ShardRequest::Prepare { init, seed }, held) => {
                let columns = if let Held::Offered(columns) = held { columns } else { Vec::new() };
                session.held = Held::Prepared(Rows::restore(&self.spec, self.shard.number, columns, init, seed)?);
            }
            (ShardRequest::Install, Held::Prepared(rows)) => {
                // It writes over the gradient of whoever has the turn.
                (self.turn, self.reviewed) = (None, None);
                self.shard.install(rows)?;
            }
            (request, _) => return Err(unexpected(&request)),
        }
        Ok((number, Buffer::default()))
    }

    fn get(&mut self, rank: usize, keys: &[u8]) -> Result<Buffer> {
        let shard = &mut self.shard;
        if self.spec.is_array() {
            return Buffer::copy_of(&shard.rows.columns[VALUES]);
        }
        let keys = bytemuck::try_cast_slice(keys).map_err(|_| unexpected(&ShardRequest::Get))?;
        let (before, places) = (shard.rows.len(), shard.find(keys)?);
        self.sessions[rank].made = Some((shard.clock, before));
        shard.rows.gather(&places)
    }

    /// Takes all the memory that the add will need, so that making it cannot fail.
    fn stage(&mut self, rank: usize, key_count: usize, rule: Rule, body: Buffer) -> Result<Add> {
        if self.spec.mode == Mode::Sync {
            self.check_reachable(self.sessions[rank].adds + 1)?;
        }
        let (shard, session) = (&mut self.shard, &mut self.sessions[rank]);
        let bytes = shard.rows.row_bytes;
        let expected =
            if self.spec.is_array() { (key_count == 0).then_some(bytes) } else { key_count.checked_mul(8 + bytes) };
        if session.worker.is_none() || expected != Some(body.len()) {
            return Err(unexpected(&ShardRequest::Stage { keys: key_count, rule }));
        }
        let (before, claim) = (shard.rows.len(), shard.make_room(key_count)?);
        let mut add = Add { body, key_count, places: Vec::new(), loads: shard.loads, rule, _claim: claim };
        add.places = shard.find(add.split().0)?;
        session.made = Some((shard.clock, before));
        Ok(add)
    }

    fn commit(&mut self, rank: usize, add: Add) -> Result<()> {
        let session = &mut self.sessions[rank];
        let (Mode::Sync, Some(worker)) = (self.spec.mode, session.worker) else { return self.shard.apply(vec![add]) };
        session.adds += 1;
        let steps = self.shard.steps;
        let outcome = self.shard.contribute(worker, add);
        if outcome.is_err() || self.shard.steps > steps {
            self.reviewed = None;
        }
        outcome
    }

    /// The reply's body is the shard's count of sync steps and its initialiser, which a load may have changed.
    fn snapshot(&mut self, rank: usize) -> Result<(u64, Buffer)> {
        let Shard { rows, steps, .. } = &self.shard;
        let columns = rows.columns.iter().map(|column| Buffer::copy_of(column)).collect::<Result<_>>()?;
        self.sessions[rank].held = Held::Snapshot(columns);
        let state = postcard::to_stdvec(&(steps, rows.init, rows.seed)).expect("it is plain data");
        Ok((rows.len() as u64, Buffer::copy_of(&state)?))
    }
}
