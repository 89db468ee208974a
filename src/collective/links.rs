//! A member's channels to its neighbours, and what it does when one of them fails.
//!
//! A member that fails says who is to blame, which the nodes pass on to every member, and closes its channels. That
//! ends each neighbour's wait, and it does likewise.

use crate::job::waits::await_message;
use crate::node::membership::{Loss, Part};
use crate::{Error, ErrorKind, Job, ReadGuard, Receiver, Result, Sender, Transport, tags};

/// The most bytes that travel with the opening exchange.
pub(super) const SMALL: usize = 32 << 10;
/// The bytes in a piece of a large buffer. Over shm the pieces in flight should stay in a core's own cache, and
/// elsewhere each should be worth its system call or work request.
const SHM_PIECE: usize = 32 << 10;
const NETWORK_PIECE: usize = 256 << 10;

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
        // By rank and not by place, so that ranks that list the group in different orders meet and find that out.
        let mut members: Vec<_> = (0..ranks.len()).collect();
        members.sort_unstable_by_key(|&member| ranks[member]);
        let (own, rounds) = (members.partition_point(|&member| ranks[member] < ranks[me]), ranks.len().ilog2());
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
pub(super) struct Link {
    member: usize,
    pub tx: Sender<u8>,
    pub rx: Receiver<u8>,
}

impl Link {
    /// Also returns the size of piece that suits it.
    fn open(job: &Job, member: usize, rank: usize, part: &Part) -> Result<(Self, usize)> {
        let peer = part.peer(&job.peer(rank)?)?;
        let piece = if peer.transport() == Transport::Shm { SHM_PIECE } else { NETWORK_PIECE };
        // A ring holds four times its capacity, so eight pieces: a window of them, the one being passed on, two whose
        // credit is not due yet and one lost to wrapping round.
        let tx = peer.connect_tx(tags::COLLECTIVES, 2 * piece)?;
        Ok((Self { member, tx, rx: peer.connect_rx(tags::COLLECTIVES, 2 * piece)? }, piece))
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

pub(super) struct Links {
    /// Declared first, so that its note precedes the closing of the channels.
    part: Part,
    links: Vec<Link>,
    /// The largest piece that all these links take. Zero until they are open.
    pub piece: usize,
}

impl Links {
    pub fn new(part: Part) -> Self {
        Self { part, links: Vec::new(), piece: 0 }
    }

    #[cold]
    pub fn open(&mut self, job: &Job, roster: &Roster) -> Step {
        let mut smallest = NETWORK_PIECE;
        for member in roster.neighbours() {
            let (link, piece) = Link::open(job, member, roster.ranks[member], &self.part).map_err(at(member))?;
            self.links.push(link);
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
            self.links.iter_mut().filter_map(|link| link.rx.try_peek().ok()?).for_each(ReadGuard::keep);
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
        if self.with(from).rx.try_peek().map_err(at(from))?.map(ReadGuard::keep).is_some() {
            return Ok(());
        }
        let deadline = job.node().deadline();
        while !await_message(&mut self.with(from).rx, &deadline).map_err(at(from))? {
            if let Some(loss) = self.part.obstacle() {
                return Err(Box::new(Broken::Heard(loss)));
            }
            for &member in owing {
                self.with(member).rx.try_peek().map_err(at(member))?.into_iter().for_each(ReadGuard::keep);
            }
        }
        Ok(())
    }

    #[inline]
    fn index(&self, member: usize) -> usize {
        self.links.iter().position(|link| link.member == member).expect("it is a neighbour")
    }

    #[inline]
    pub fn with(&mut self, member: usize) -> &mut Link {
        let index = self.index(member);
        &mut self.links[index]
    }

    /// The end that receives from one neighbour and the end that sends to another, or to the same.
    pub fn through(&mut self, from: usize, to: usize) -> (&mut Receiver<u8>, &mut Sender<u8>) {
        let (from, to) = (self.index(from), self.index(to));
        if from == to {
            let Link { rx, tx, .. } = &mut self.links[from];
            return (rx, tx);
        }
        let [from, to] = self.links.get_disjoint_mut([from, to]).expect("they differ");
        (&mut from.rx, &mut to.tx)
    }

    /// Works out who is to blame, tells the members, closes every link and returns the error for the caller.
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
        match &blamed {
            Ok(loss) => self.part.fail(loss.clone()),
            Err(error) => self.part.give_up(format!("it gave up on the group: {error}")),
        }
        self.close();
        blamed.map_or_else(|error| error, |loss| job.lost(loss))
    }

    /// It waits for no neighbour, since one may be silent.
    pub fn close(&mut self) {
        self.links.drain(..).for_each(|link| link.tx.close_in_background());
    }
}
