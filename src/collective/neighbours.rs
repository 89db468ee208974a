//! A member's channels to its neighbours, and what it does when one of them fails.
//!
//! A member that fails says who is to blame, which the nodes pass on to every member, and closes its channels. That
//! ends each neighbour's wait, and it does likewise.

use crate::job::waits::await_message;
use crate::node::membership::{Loss, Part};
use crate::{Error, ErrorKind, Job, Peer, Queue, Receiver, Result, Sender, Transport, tags};

/// The most bytes that travel with the opening exchange.
pub(super) const SMALL: usize = 32 << 10;
/// The bytes in a piece of a large buffer. Over shm the pieces in flight should stay in a core's own cache, and
/// elsewhere each should be worth its system call or work request.
const SHM_PIECE: usize = 32 << 10;
const NETWORK_PIECE: usize = 256 << 10;
/// A neighbour takes 16 pieces of locked memory, and a member of a group of 16 has up to six. The rest is the
/// program's.
const PIECES_IN_LIMIT: u64 = 256;

/// Who is in a group, and where this member stands.
pub(super) struct Roster {
    /// The job's ranks, in the group's order.
    pub ranks: Vec<usize>,
    pub me: usize,
    /// In the opening exchange, a power of two of the members swap messages with one partner in each round.
    pub partners: Vec<usize>,
    /// Each of the others is a guest, and has one of those as its twin to act for it.
    pub twin: Option<usize>,
    pub is_guest: bool,
}

impl Roster {
    pub fn new(ranks: Vec<usize>, me: usize) -> Self {
        // Partners are chosen by rank and not by place in the list. Ranks that list the group in different orders then
        // still meet, and find out that they differ.
        let mut members: Vec<_> = (0..ranks.len()).collect();
        members.sort_unstable_by_key(|&member| ranks[member]);
        let own = members.partition_point(|&member| ranks[member] < ranks[me]);
        let rounds = ranks.len().ilog2();
        let is_guest = own >> rounds != 0;
        let partners = (0..rounds).filter(|_| !is_guest).map(|round| members[own ^ 1 << round]).collect();
        Self { ranks, me, partners, twin: members.get(own ^ 1 << rounds).copied(), is_guest }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    pub fn next(&self) -> usize {
        (self.me + 1) % self.size()
    }

    pub fn previous(&self) -> usize {
        (self.me + self.size() - 1) % self.size()
    }

    fn neighbours(&self) -> Vec<usize> {
        let mut all = self.partners.clone();
        all.extend(self.twin.into_iter().chain([self.next(), self.previous()]).filter(|&other| other != self.me));
        all.sort_unstable();
        all.dedup();
        all
    }
}

/// The channels to and from one neighbour.
pub(super) struct Neighbour {
    member: usize,
    pub tx: Sender<u8>,
    pub rx: Receiver<u8>,
    pub peer: Peer,
    /// For direct reads, once one has needed it.
    pub queue: Option<Queue>,
}

impl Neighbour {
    /// Also returns the size of piece that suits the transport to that neighbour.
    fn open(job: &Job, member: usize, rank: usize, part: &Part) -> Result<(Self, usize)> {
        let peer = part.peer(&job.peer(rank)?)?;
        let piece = match (peer.transport(), peer.locked_limit()) {
            (Transport::Shm, _) => SHM_PIECE,
            (_, Some(limit)) => 1 << (limit / PIECES_IN_LIMIT).clamp(SMALL as u64, NETWORK_PIECE as u64).ilog2(),
            (_, None) => NETWORK_PIECE,
        };
        // A channel's ring holds four times its capacity, which makes eight pieces. Four are a window, one is being
        // passed on, two have been read and their credit is not due yet, and one is lost where the ring wraps round.
        let tx = peer.connect_tx(tags::COLLECTIVES, 2 * piece)?;
        let rx = peer.connect_rx(tags::COLLECTIVES, 2 * piece)?;
        Ok((Self { member, tx, rx, peer, queue: None }, piece))
    }

    pub fn queue(&mut self) -> Result<&mut Queue> {
        let queue = self.queue.take().map_or_else(|| self.peer.queue(), Ok)?;
        Ok(self.queue.insert(queue))
    }

    /// Whether a message has come, which stays in the channel. It fails if the neighbour has gone.
    #[inline]
    fn has_message(&mut self) -> Result<bool> {
        let Some(message) = self.rx.try_peek()? else { return Ok(false) };
        message.keep();
        Ok(true)
    }
}

/// Why a call cannot go on.
pub(super) enum Broken {
    Own(Error),
    /// The channel of this neighbour gave the error.
    At(usize, Error),
    /// Word has come of a member that cannot take part.
    Heard(Loss),
}

impl From<Error> for Box<Broken> {
    #[cold]
    fn from(error: Error) -> Self {
        Self::new(Broken::Own(error))
    }
}

pub(super) type Step<T = ()> = Result<T, Box<Broken>>;

/// Marks an error as coming from the channels of `member`.
#[inline]
pub(super) fn at(member: usize) -> impl Fn(Error) -> Box<Broken> {
    move |error| Box::new(Broken::At(member, error))
}

#[cold]
pub(super) fn malformed(member: usize) -> Box<Broken> {
    at(member)(Error::Protocol(format!("member {member} of the group sent a message of the wrong length")))
}

/// A member's channels to all its neighbours: its partners and its twin in the opening exchange, and the members before
/// and after it in the group's order.
///
/// The `Member` owns it. The channels are opened once, and after a failure they are closed for good.
pub(super) struct Neighbours {
    /// Declared first, and so dropped first: the others must hear that this member has left before its channels close.
    part: Part,
    all: Vec<Neighbour>,
    /// The largest piece that all these channels take. Zero until they are open.
    pub piece: usize,
}

impl Neighbours {
    pub fn new(part: Part) -> Self {
        Self { part, all: Vec::new(), piece: 0 }
    }

    #[cold]
    pub fn open(&mut self, job: &Job, roster: &Roster) -> Step {
        let mut smallest = NETWORK_PIECE;
        for member in roster.neighbours() {
            let (neighbour, piece) =
                Neighbour::open(job, member, roster.ranks[member], &self.part).map_err(at(member))?;
            self.all.push(neighbour);
            smallest = smallest.min(piece);
        }
        self.piece = smallest;
        Ok(())
    }

    #[inline]
    pub fn count_exchange(&mut self) {
        self.part.count_call();
        // Every neighbour has now opened its ends. A receiver takes its ring at its first read, and only one
        // that has can tell a waiting sender that it has gone.
        if self.part.calls() == 1 {
            for neighbour in &mut self.all {
                let _ = neighbour.has_message();
            }
        }
    }

    /// Waits until `from` has sent a message, and fails sooner if the call is lost. `owing` are the other neighbours
    /// that must still send one.
    #[inline]
    pub fn watch_while_waiting(&mut self, job: &Job, roster: &Roster, from: usize, owing: &[usize]) -> Step {
        // Between two members whose channels are open, the read itself sees all that can go wrong.
        if roster.size() == 2 && self.part.calls() > 0 { Ok(()) } else { self.watch(job, from, owing) }
    }

    fn watch(&mut self, job: &Job, from: usize, owing: &[usize]) -> Step {
        if self.with(from).has_message().map_err(at(from))? {
            return Ok(());
        }
        let deadline = job.node().deadline();
        while !await_message(&mut self.with(from).rx, &deadline).map_err(at(from))? {
            self.check_members()?;
            for &member in owing {
                self.with(member).has_message().map_err(at(member))?;
            }
        }
        Ok(())
    }

    /// Fails if word has come of a member that keeps the next opening exchange from ending.
    pub fn check_members(&self) -> Step {
        self.part.obstacle().map_or(Ok(()), |loss| Err(Box::new(Broken::Heard(loss))))
    }

    #[inline]
    fn index(&self, member: usize) -> usize {
        self.all.iter().position(|neighbour| neighbour.member == member).expect("it is a neighbour")
    }

    #[inline]
    pub fn with(&mut self, member: usize) -> &mut Neighbour {
        let index = self.index(member);
        &mut self.all[index]
    }

    /// What receives from one neighbour, and the end that sends to another or to the same.
    pub fn through(&mut self, from: usize, to: usize) -> (&mut Receiver<u8>, Option<&mut Queue>, &mut Sender<u8>) {
        let (from, to) = (self.index(from), self.index(to));
        if from == to {
            let Neighbour { rx, queue, tx, .. } = &mut self.all[from];
            return (rx, queue.as_mut(), tx);
        }
        let [from, to] = self.all.get_disjoint_mut([from, to]).expect("they differ");
        (&mut from.rx, from.queue.as_mut(), &mut to.tx)
    }

    /// Works out who is to blame, tells the members, closes every channel and returns the error for the caller.
    #[cold]
    pub fn fail(&mut self, job: &Job, roster: &Roster, broken: Broken) -> Error {
        let is_gone =
            |error: &Error| job.is_open() && (error.kind() == ErrorKind::PeerLost || matches!(error, Error::Closed(_)));
        let blamed = match broken {
            Broken::Heard(loss) => Ok(loss),
            Broken::At(member, error) if is_gone(&error) => {
                let reason = match error {
                    Error::PeerLost { reason, .. } => reason,
                    _ => "it left the group without finishing the collective".into(),
                };
                Ok(self.part.blame(roster.ranks[member], reason))
            }
            Broken::At(member, Error::Timeout { after, .. }) => {
                let what = format!("rank {}, or a rank that it waits for, in a collective", roster.ranks[member]);
                Err(Error::Timeout { what, after })
            }
            Broken::At(_, error) | Broken::Own(error) => Err(error),
        };
        match blamed {
            Ok(loss) => {
                self.part.fail(loss.clone());
                self.close();
                job.lost(loss)
            }
            Err(error) => {
                self.part.give_up(format!("it gave up on the group: {error}"));
                self.close();
                error
            }
        }
    }

    /// Closes the channels without waiting for any neighbour, since one may be silent.
    pub fn close(&mut self) {
        for neighbour in self.all.drain(..) {
            neighbour.tx.close_in_background();
            if let Some(queue) = neighbour.queue {
                queue.stop();
            }
        }
    }
}
