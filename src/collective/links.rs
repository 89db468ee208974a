//! A member's channels to its neighbours, and how the news of a failure spreads along them.
//!
//! A member that fails leaves each neighbour a note of who is to blame, and then closes their channels. That ends
//! the neighbour's wait, even one for another member, and it does likewise.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::note::{NOTE, Note};
use crate::job::waits::{GLANCE, await_message};
use crate::{Error, ErrorKind, Job, ReadGuard, Receiver, Result, Sender, Transport, within};

/// The most bytes that travel with the opening exchange.
pub(super) const SMALL: usize = 32 << 10;
/// The bytes in a piece of a large buffer. Over shm the pieces in flight should stay in a core's own cache, and
/// elsewhere each should be worth its system call or work request.
const SHM_PIECE: usize = 32 << 10;
const NETWORK_PIECE: usize = 256 << 10;
/// How long a neighbour has to take a note, in the background.
const TELLING: Duration = Duration::from_secs(30);
/// How long telling the neighbours may delay the error for a lost rank.
const COURTESY: Duration = Duration::from_secs(5);
/// The same for a time-out or an interruption, whose caller wants to be back at once.
const BRIEF_COURTESY: Duration = Duration::from_millis(200);
/// A neighbour that has died may have finished the call first. If so everyone has come, and our wait ends within this.
const GRACE: Duration = Duration::from_millis(500);

/// Who is in a group, and where this member stands.
pub(super) struct Roster {
    /// The job's ranks, in the group's order.
    pub ranks: Vec<usize>,
    pub me: usize,
    /// The tag of its channels. The next is that of its notes.
    pub tag: u64,
    /// In the opening exchange, a power of two of the members swap messages with one partner in each round.
    pub partners: Vec<usize>,
    /// Each of the others is a guest, and has one of those as its twin to act for it.
    pub twin: Option<usize>,
    pub is_guest: bool,
}

impl Roster {
    pub fn new(ranks: Vec<usize>, me: usize, tag: u64) -> Self {
        // By rank and not by place, so that ranks that list the group in different orders meet and find that out.
        let mut members: Vec<_> = (0..ranks.len()).collect();
        members.sort_unstable_by_key(|&member| ranks[member]);
        let (own, rounds) = (members.partition_point(|&member| ranks[member] < ranks[me]), ranks.len().ilog2());
        let is_guest = own >> rounds != 0;
        let partners = (0..rounds).filter(|_| !is_guest).map(|round| members[own ^ 1 << round]).collect();
        Self { ranks, me, tag, partners, twin: members.get(own ^ 1 << rounds).copied(), is_guest }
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
    notes: Receiver<u8>,
}

impl Link {
    /// Also returns the size of piece that suits it.
    fn open(job: &Job, member: usize, rank: usize, tag: u64) -> Result<(Self, usize)> {
        let peer = job.peer(rank)?;
        let piece = if peer.transport() == Transport::Shm { SHM_PIECE } else { NETWORK_PIECE };
        // A ring holds four times its capacity, so eight pieces: a window of them, the one being passed on, two whose
        // credit is not due yet and one lost to wrapping round.
        let tx = peer.connect_tx(tag, 2 * piece)?;
        Ok((Self { member, tx, rx: peer.connect_rx(tag, 2 * piece)?, notes: peer.connect_rx(tag + 1, NOTE)? }, piece))
    }
}

/// Why a call cannot go on.
pub(super) struct Broken {
    /// The neighbour whose channel gave the error, if one did.
    pub member: Option<usize>,
    pub error: Error,
}

impl From<Error> for Box<Broken> {
    #[cold]
    fn from(error: Error) -> Self {
        Self::new(Broken { member: None, error })
    }
}

pub(super) type Step<T = ()> = Result<T, Box<Broken>>;

/// Marks an error as coming from the channels of `member`.
#[inline]
pub(super) fn at(member: usize) -> impl Fn(Error) -> Box<Broken> {
    move |error| Box::new(Broken { member: Some(member), error })
}

#[cold]
pub(super) fn malformed(member: usize) -> Box<Broken> {
    at(member)(Error::Protocol(format!("member {member} of the group sent a message of the wrong length")))
}

#[derive(Default)]
pub(super) struct Links {
    links: Vec<Link>,
    /// The largest piece that all these links take. Zero until they are open.
    pub piece: usize,
    /// How many opening exchanges have finished.
    exchanges: u64,
}

impl Links {
    #[cold]
    pub fn open(&mut self, job: &Job, roster: &Roster) -> Step {
        let mut smallest = NETWORK_PIECE;
        for member in roster.neighbours() {
            let (link, piece) = Link::open(job, member, roster.ranks[member], roster.tag).map_err(at(member))?;
            self.links.push(link);
            smallest = smallest.min(piece);
        }
        self.piece = smallest;
        Ok(())
    }

    #[inline]
    pub fn count_exchange(&mut self) {
        self.exchanges += 1;
        // Every neighbour has now opened its ends. A receiver takes its ring at its first read, and the ring of one
        // that never read would outlast the group.
        if self.exchanges == 1 {
            self.links.iter_mut().filter_map(|link| link.rx.try_peek().ok()?).for_each(ReadGuard::keep);
        }
    }

    /// Waits until `from` has sent a message, and fails sooner if another neighbour shows that the call is lost.
    /// `owing` are those that must still send one.
    pub fn watch_while_waiting(&mut self, job: &Job, from: usize, owing: &[usize]) -> Step {
        if self.with(from).rx.try_peek().map_err(at(from))?.map(ReadGuard::keep).is_some() {
            return Ok(());
        }
        let (deadline, mut mourned) = (job.node().deadline(), Duration::ZERO);
        while !await_message(&mut self.with(from).rx, &deadline).map_err(at(from))? {
            let mut dead = None;
            for link in self.links.iter_mut().filter(|link| link.member != from) {
                let error = link.rx.try_peek().map(|message| message.map(ReadGuard::keep)).err();
                if Note::peek(&mut link.notes).is_some_and(|note| note.exchanges <= self.exchanges) {
                    return Err(at(link.member)(Error::Closed("a member has left the group".into())));
                }
                match error {
                    Some(error) if owing.contains(&link.member) => return Err(at(link.member)(error)),
                    Some(error @ Error::PeerLost { .. }) => dead = Some(at(link.member)(error)),
                    _ => {}
                }
            }
            if let Some(broken) = dead {
                mourned += GLANCE;
                if mourned >= GRACE {
                    return Err(broken);
                }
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

    /// Works out who is to blame, tells the neighbours, closes every link and returns the error for the caller.
    #[cold]
    pub fn fail(&mut self, job: &Job, roster: &Roster, broken: Broken) -> Error {
        let is_gone = broken.error.kind() == ErrorKind::PeerLost || matches!(broken.error, Error::Closed(_));
        let neighbour = broken.member.map(|member| roster.ranks[member]);
        let Some(neighbour) = neighbour.filter(|_| is_gone && job.is_open()) else {
            let reason = format!("it gave up on the group: {}", broken.error);
            self.take_leave(job, roster, job.rank(), &reason, BRIEF_COURTESY);
            return match (broken.error, neighbour) {
                (Error::Timeout { after, .. }, Some(rank)) => {
                    Error::Timeout { what: format!("rank {rank}, or a rank that it waits for, in a collective"), after }
                }
                (error, _) => error,
            };
        };
        let note = match self.links.iter_mut().find(|link| Some(link.member) == broken.member) {
            Some(link) => Note::peek(&mut link.notes),
            None => job.connect_rx(neighbour, roster.tag + 1, NOTE).ok().and_then(|mut notes| Note::peek(&mut notes)),
        };
        let (lost, reason) = match (note, broken.error) {
            (Some(Note { lost, reason, .. }), _) => (lost, reason),
            (None, Error::PeerLost { reason, .. }) => (neighbour, reason),
            (None, _) => (neighbour, "it left the group without finishing the collective".into()),
        };
        job.report_lost(lost);
        self.take_leave(job, roster, lost, &reason, COURTESY);
        Error::PeerLost { peer: job.describe(lost), reason }
    }

    /// Each neighbour gets a thread, so that a silent one holds up no other and the caller's deadline cuts none short.
    fn take_leave(&mut self, job: &Job, roster: &Roster, lost: usize, reason: &str, patience: Duration) {
        let note = Note { lost, exchanges: self.exchanges, reason: reason.into() }.encode();
        let (running, all_ended) = mpsc::channel::<()>();
        for member in roster.neighbours() {
            let index = self.links.iter().position(|link| link.member == member);
            let link = index.map(|index| self.links.swap_remove(index));
            let (job, note, rank, tag) = (job.clone(), note.clone(), roster.ranks[member], roster.tag);
            let running = (rank != lost).then(|| running.clone());
            let tell = move || {
                if rank != lost {
                    let _ = within(TELLING, || {
                        let mut notes = job.connect_tx(rank, tag + 1, NOTE)?;
                        notes.write_remote(&note)?;
                        notes.close()?;
                        // It can only see a channel close that was opened.
                        link.as_ref().map_or_else(|| Link::open(&job, member, rank, tag).map(drop), |_| Ok(()))
                    });
                }
                drop((job, link, running));
            };
            // Without a thread the link is dropped here, and that neighbour blames this rank.
            let _ = thread::Builder::new().name("farwrite-group".into()).spawn(tell);
        }
        drop(running);
        let _ = all_ended.recv_timeout(patience);
    }
}
