//! The server's side.

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::format::{Label, Names};
use super::plan::Offer;
use super::shard::{Local, Shard};
use super::source::{Source, may_pass};
use crate::address::Address;
use crate::memory::cuda::caller;
use crate::sys::thread::spawn_scoped;
use crate::sys::{cancellable, detached, lock};
use crate::train::threads::{FOR_EVER, SLICE};
use crate::{Deadline, Error, Node, Peer, Result, Tensor};

/// The pause between two looks for a version doubles from the first to the second.
const PAUSES: (Duration, Duration) = (Duration::from_micros(200), Duration::from_millis(10));
/// How many publishers are read from at once.
const READERS: usize = 16;
/// How many publishers an error describes.
const DESCRIBED: usize = 4;

/// Which version to fetch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Version {
    /// The highest that every publisher has.
    Newest,
    /// The same, once that is higher than this.
    NewerThan(u64),
    /// This one. If a publisher has gone past it and does not keep it, that is [`Error::Unavailable`].
    Exactly(u64),
}

impl Version {
    fn admits(self, version: u64) -> bool {
        match self {
            Self::Newest => true,
            Self::NewerThan(old) => version > old,
            Self::Exactly(wanted) => version == wanted,
        }
    }
}

/// Fetches whole versions of some named weights from their [`Publisher`](super::Publisher)s.
///
/// It connects when it is used, and again to a publisher that has restarted at the same address.
pub struct Subscriber {
    node: Node,
    name: String,
    names: Names,
    sources: Vec<Source>,
    held: Option<u64>,
}

impl Subscriber {
    /// Subscribes to the weights called `name`, given the address of each publisher's node.
    pub fn new<A: AsRef<str>>(node: &Node, name: &str, addresses: impl IntoIterator<Item = A>) -> Result<Self> {
        let sources: Vec<_> = addresses.into_iter().map(|address| Source::new(address.as_ref().trim())).collect();
        if sources.is_empty() {
            return Err(Error::InvalidArgument("a subscriber needs the address of at least one publisher".into()));
        }
        for (index, source) in sources.iter().enumerate() {
            Address::dialable_endpoints(&source.address)
                .map_err(|reason| Error::InvalidArgument(format!("publisher {index} has a bad address: {reason}")))?;
        }
        Ok(Self { node: node.clone(), name: name.into(), names: Names::new(name)?, sources, held: None })
    }

    /// The version that the last fetch gave. A fetch that fails after it has changed a byte makes it `None`.
    pub fn version(&self) -> Option<u64> {
        self.held
    }

    /// The highest version that every publisher has now. It asks each of them once, and does not wait for a version.
    pub fn newest(&mut self) -> Result<Option<u64>> {
        self.node.deadline().enter(|| self.look())?;
        Ok(self.common(Version::Newest))
    }

    /// Waits for a version, fills `shards` with their parts of it, and returns its number.
    ///
    /// Every name, type and shape is checked before a byte moves. If the version is overwritten meanwhile, or a
    /// publisher is lost, it starts again, until its deadline. After an error, [`version`](Self::version) tells whether
    /// the shards are as they were.
    pub fn fetch<'a, N: AsRef<str>, S: Into<Shard<'a>>>(
        &mut self,
        shards: impl IntoIterator<Item = (N, S)>,
        wanted: Version,
    ) -> Result<u64> {
        let locals = Local::all(shards)?;
        if let Some(Local { name, .. }) = locals.iter().find(|local| !local.view.is_writable()) {
            return Err(Error::InvalidArgument(format!("cannot fetch {name:?} into a tensor that is not writable")));
        }
        let (deadline, mut spoilt) = (self.node.deadline(), 0);
        let outcome = deadline.enter(|| self.fetch_until(deadline, &locals, wanted, &mut spoilt));
        outcome.map_err(|error| match error {
            Error::Timeout { what, after } if spoilt > 0 => {
                let what = format!(
                    "{what}. The values hold no whole version now. Reads that were cut short or overtaken: {spoilt}"
                );
                Error::Timeout { what, after }
            }
            error => error,
        })
    }

    fn fetch_until(
        &mut self,
        deadline: Deadline,
        locals: &[Local<'_>],
        wanted: Version,
        spoilt: &mut u32,
    ) -> Result<u64> {
        // Other threads do the copies, and they have no stream of the caller's to come after.
        let mut gpus: Vec<_> = locals.iter().filter_map(|local| local.view.gpu()).collect();
        gpus.sort_unstable_by_key(|gpu| gpu.ordinal);
        gpus.dedup_by_key(|gpu| gpu.ordinal);
        for mark in caller::marks(gpus.into_iter())? {
            caller::wait_for(mark, deadline, || self.node.check())?;
        }
        let mut pause = PAUSES.0;
        loop {
            self.look()?;
            match self.common(wanted).map(|version| self.read(version, locals, spoilt)) {
                Some(Ok(Some(version))) => return Ok(*self.held.insert(version)),
                Some(Err(error)) if !may_pass(&self.node, &error) => return Err(error),
                Some(_) => {}
                None => self.check_still_kept(wanted)?,
            }
            deadline.pause(pause, || self.describe_wait(wanted))?;
            // A look that starts after the deadline would fail with less to say.
            deadline.check(|| self.describe_wait(wanted))?;
            pause = PAUSES.1.min(2 * pause);
        }
    }

    fn look(&mut self) -> Result<()> {
        self.node.check()?;
        for index in 0..self.sources.len() {
            self.sources[index].look(&self.node, &self.names).map_err(|error| match error {
                Error::Timeout { after, .. } => {
                    let (address, seen) = (&self.sources[index].address, self.describe_sources(Version::Newest));
                    let what = format!("the publisher of {:?} at {address} to answer. Before that, {seen}", self.name);
                    Error::Timeout { what, after }
                }
                error => error,
            })?;
        }
        Ok(())
    }

    fn common(&self, wanted: Version) -> Option<u64> {
        let versions = self.sources[0].labels().iter().map(|label| label.version);
        let is_everywhere = |&version: &u64| self.sources.iter().all(|source| source.label(version).is_some());
        versions.filter(|&version| wanted.admits(version)).filter(is_everywhere).max()
    }

    fn check_still_kept(&mut self, wanted: Version) -> Result<()> {
        let Version::Exactly(version) = wanted else { return Ok(()) };
        let is_past = |source: &Source| {
            source.label(version).is_none() && source.labels().iter().any(|label| label.version > version)
        };
        for source in self.sources.iter_mut().filter(|source| is_past(source)) {
            // Labels are not read at one instant, so only a look that began after the newer one was there tells.
            source.look(&self.node, &self.names)?;
            if is_past(source) {
                return Err(Error::Unavailable(format!("version {version} of {:?} is not kept: {source}", self.name)));
            }
        }
        Ok(())
    }

    /// Gives `None` if some publisher had begun to overwrite the version by the end.
    fn read(&mut self, version: u64, locals: &[Local<'_>], spoilt: &mut u32) -> Result<Option<u64>> {
        let labels: Vec<Label> = self.sources.iter().filter_map(|source| source.label(version)).collect();
        let sources = self.sources.iter_mut().zip(&labels);
        let catalogues =
            sources.map(|(source, &label)| source.catalogue(&self.names, label)).collect::<Result<Vec<_>>>()?;
        let addresses = self.sources.iter().map(|source| &*source.address).collect();
        let plan = Offer { version, catalogues: &catalogues, addresses }.plan(locals, self.node.id() as usize)?;
        let mut pulls = Vec::new();
        for ((source, label), reads) in self.sources.iter().zip(&labels).zip(plan) {
            let named = reads.into_iter().map(|(copy, tensor)| (self.names.inside(label.slot, copy), tensor));
            pulls.push((source.peer.clone().expect("it gave the label"), named.collect::<Vec<_>>()));
        }
        pulls.retain(|(_, tensors)| !tensors.is_empty());

        self.held = None;
        *spoilt += 1;
        pull_together(pulls, self.node.deadline())?;
        self.look()?;
        let is_intact = self.sources.iter().zip(&labels).all(|(source, label)| source.labels().contains(label));
        Ok(is_intact.then_some(version))
    }

    fn describe_wait(&self, wanted: Version) -> String {
        let version = match wanted {
            Version::Newest => "a version".into(),
            Version::NewerThan(old) => format!("a version newer than {old}"),
            Version::Exactly(version) => format!("version {version}"),
        };
        format!("{version} of {:?} at every publisher: {}", self.name, self.describe_sources(wanted))
    }

    /// Those that are furthest behind come first.
    fn describe_sources(&self, wanted: Version) -> String {
        let mut sources: Vec<_> = self.sources.iter().collect();
        sources.sort_by_key(|source| {
            source.labels().iter().map(|label| (wanted.admits(label.version), label.version)).max()
        });
        let mut described: Vec<_> = sources.iter().take(DESCRIBED).map(ToString::to_string).collect();
        if sources.len() > DESCRIBED {
            described.push(format!("and there are {} more", sources.len() - DESCRIBED));
        }
        described.join("; ")
    }
}

/// Pulls from several peers at once. The first error ends the others, and none is still writing when this returns.
fn pull_together(mut pulls: Vec<(Peer, Vec<(String, Tensor<'_>)>)>, deadline: Deadline) -> Result<()> {
    if pulls.len() <= 1 {
        return pulls.pop().map_or(Ok(()), |(peer, tensors)| peer.pull(tensors));
    }
    let (readers, pulls, is_cancelled) = (pulls.len().min(READERS), Mutex::new(pulls), Arc::<AtomicBool>::default());
    let next = || lock(&pulls).pop().filter(|_| !is_cancelled.load(Relaxed));
    let pull_all = || std::iter::from_fn(next).try_for_each(|(peer, tensors)| peer.pull(tensors));
    let read = || cancellable(&is_cancelled, || deadline.enter(pull_all));
    // This thread looks only for an interruption. A reader's own time-out names its publisher.
    let patient = detached(FOR_EVER, || Deadline::after(FOR_EVER));
    std::thread::scope(|scope| {
        let (report, reports) = mpsc::channel();
        let spawn =
            |report: mpsc::Sender<_>| spawn_scoped(scope, "farwrite-fetch", move || report.send(read())).map(drop);
        let outcome = std::iter::repeat_n(report, readers).try_for_each(spawn).and_then(|()| {
            loop {
                match reports.recv_timeout(SLICE) {
                    Ok(outcome) => outcome?,
                    Err(RecvTimeoutError::Timeout) => patient.check(String::new)?,
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            }
        });
        is_cancelled.store(true, Relaxed);
        outcome
    })
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscriber").field("name", &self.name).field("version", &self.held).finish_non_exhaustive()
    }
}
