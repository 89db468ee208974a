//! Looking up a peer's names, and forgetting one when the peer revokes it.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use super::Session;
use super::gpu_imports::GpuImports;
use super::mappings::Mappings;
use super::message::{Description, MAX_NAMES, Reply, Request};
use crate::error::Result;
use crate::memory::Extent;
use crate::registry::{MAX_COUNTERS, check_name};
use crate::sys::task::OnDrop;
use crate::sys::{Deadline, lock};
use crate::transport::{GpuReach, Keys, Target};

/// The segments of one peer that this node has looked up, and our mappings of its memory.
///
/// There is one [`Target`] for each segment, whichever thread looked it up. So a revocation reaches every handle.
pub(crate) struct Imports {
    session: Arc<Session>,
    known: Mutex<Known>,
    pub(super) mappings: Mappings,
    pub(super) on_gpus: Arc<GpuImports>,
}

#[derive(Default)]
struct Known {
    by_name: HashMap<Arc<str>, Arc<Target>>,
    by_id: HashMap<u64, Arc<Target>>,
    lookups: Lookups,
    /// How often the peer has said that it has published something.
    publications: u64,
    closed: bool,
}

/// The look-ups that are under way, and the revocations that have come during them. A revocation can be handled before
/// the thread that looked the name up has its answer.
#[derive(Default)]
struct Lookups {
    begun: u64,
    under_way: BTreeSet<u64>,
    /// Each segment's id, and the number of the last look-up that had begun.
    revoked: HashMap<u64, u64>,
}

impl Lookups {
    fn begin(&mut self) -> u64 {
        self.begun += 1;
        self.under_way.insert(self.begun);
        self.begun
    }

    fn note_revoked(&mut self, segment: u64) {
        if !self.under_way.is_empty() {
            self.revoked.insert(segment, self.begun);
        }
    }

    fn end(&mut self, number: u64) {
        self.under_way.remove(&number);
        match self.under_way.first() {
            None => self.revoked = HashMap::new(),
            Some(&oldest) if oldest > number => self.revoked.retain(|_, last| *last >= oldest),
            Some(_) => {}
        }
    }
}

/// What a look-up learns of one name.
enum Found {
    Target(Arc<Target>),
    /// The peer described a segment, and has revoked it since.
    Revoked,
    Nothing,
}

impl Imports {
    pub(super) fn new(session: &Arc<Session>) -> Self {
        let (mappings, on_gpus) = (Mappings::new(session), Arc::new(GpuImports::new(session)));
        Self { session: session.clone(), known: Mutex::default(), mappings, on_gpus }
    }

    /// Asks the peer for `name`, and waits until it is published.
    pub async fn wait_for_name(&self, name: &str) -> Result<Arc<Target>> {
        let session = &self.session;
        session.check()?;
        let search = async {
            loop {
                let seen = lock(&self.known).publications;
                match self.ask(&[name], true).await?.pop() {
                    Some(Found::Target(target)) => return Ok(target),
                    // The peer had it, and so will not announce its successor.
                    Some(Found::Revoked) => continue,
                    Some(Found::Nothing) | None => {}
                }
                let news = || session.unless_ended(|| (lock(&self.known).publications != seen).then_some(()));
                session.context.until(|| format!("{} to publish {name:?}", session.name()), news).await?;
            }
        };
        Deadline::after(session.context.settings.timeout).apply_to(search).await
    }

    /// The targets of `names`. Only those not known yet are sent, but one round trip is always made: its answer
    /// follows every revocation that the peer sent before this call.
    pub async fn resolve(&self, names: &[&str]) -> Result<Vec<Option<Arc<Target>>>> {
        self.look_up(&[]).await?;
        let mut targets = self.known_targets(names);
        let unknown: Vec<_> = (0..names.len()).filter(|&index| targets[index].is_none()).collect();
        for page in unknown.chunks(MAX_NAMES) {
            let page_names: Vec<_> = page.iter().map(|&index| names[index]).collect();
            for (&index, target) in page.iter().zip(self.look_up(&page_names).await?) {
                targets[index] = target;
            }
        }
        Ok(targets)
    }

    /// A segment that has been looked up, unless word of its release has come.
    pub fn known(&self, id: u64) -> Option<Arc<Target>> {
        lock(&self.known).by_id.get(&id).cloned()
    }

    fn known_targets(&self, names: &[&str]) -> Vec<Option<Arc<Target>>> {
        let known = lock(&self.known);
        names.iter().map(|&name| known.by_name.get(name).cloned()).collect()
    }

    /// One round trip.
    pub async fn look_up(&self, names: &[&str]) -> Result<Vec<Option<Arc<Target>>>> {
        let target = |found| match found {
            Found::Target(target) => Some(target),
            Found::Revoked | Found::Nothing => None,
        };
        Ok(self.ask(names, false).await?.into_iter().map(target).collect())
    }

    /// If it is to `watch` and the peer lacks a name, the peer tells us of its next publication.
    async fn ask(&self, names: &[&str], watch: bool) -> Result<Vec<Found>> {
        names.iter().try_for_each(|name| check_name(name))?;
        self.session.check()?;
        let number = lock(&self.known).lookups.begin();
        let _under_way = OnDrop::new(|| {
            if self.session.context.reactor.epoch.is_current() {
                lock(&self.known).lookups.end(number);
            }
        });
        let request = Request::Lookup { names: names.iter().map(|&name| name.into()).collect(), watch };
        let what = || names.first().map_or("an answer".into(), |name| format!("the place of {name:?}"));
        let found = match self.session.call(what, request).await? {
            (Reply::Found(found), _) if found.len() == names.len() => found,
            _ => return Err(self.session.violated("it answered a look-up with something else")),
        };
        let mut targets = Vec::with_capacity(names.len());
        for (name, found) in names.iter().zip(found) {
            targets.push(match found {
                Some(description) => self.install(name, description).await?.map_or(Found::Revoked, Found::Target),
                None => Found::Nothing,
            });
        }
        Ok(targets)
    }

    /// Lists a segment that the peer has described. It gives `None` if that has been revoked since.
    pub(super) async fn install(&self, name: &str, description: Description) -> Result<Option<Arc<Target>>> {
        let id = description.id;
        if let Some(target) = lock(&self.known).by_id.get(&id) {
            return Ok(Some(target.clone()));
        }
        // A segment that has been revoked may fail to map, which is no error. So this is looked at last.
        let reach = match (description.placement, &description.gpu) {
            (_, Some(gpu)) => {
                let is_gone = |id| {
                    let known = lock(&self.known);
                    known.closed || known.lookups.revoked.contains_key(&id)
                };
                let reach = Box::pin(self.on_gpus.reach((name, &description), gpu, is_gone));
                reach.await.map(|reach| (None, Some(reach)))
            }
            (Some(placement), _) => {
                self.mappings.map(id, placement, description.meta.bytes).await.map(|mapping| (Some(mapping), None))
            }
            _ => Ok((None, None)),
        };
        let target = reach.and_then(|reach| self.target(name, description, reach));
        let mut known = lock(&self.known);
        if known.lookups.revoked.contains_key(&id) {
            return Ok(None);
        }
        if known.closed {
            return Err(self.session.error());
        }
        let target = known.by_id.entry(id).or_insert(target?).clone();
        known.by_name.insert(target.name.clone(), target.clone());
        Ok(Some(target))
    }

    /// The target of a channel's ring, which has no name and is never revoked. `file` is its memory, if we may map
    /// that.
    pub(super) fn ring(&self, name: &str, description: Description, file: Option<OwnedFd>) -> Result<Arc<Target>> {
        let mapping = match description.placement {
            Some(_) => Some(self.mappings.map_ring(file, description.meta.bytes)?),
            None => None,
        };
        self.target(name, description, (mapping, None))
    }

    fn target(
        &self,
        name: &str,
        description: Description,
        reach: (Option<Extent>, Option<GpuReach>),
    ) -> Result<Arc<Target>> {
        let Description { id, meta, keys, .. } = description;
        match Keys::import(&keys) {
            Some(keys) if meta.is_consistent() && meta.counters <= MAX_COUNTERS => {
                Ok(Target::reached_by((id, self.session.token), name, meta, keys, reach))
            }
            _ => Err(self.session.violated("it described a segment that cannot exist")),
        }
    }

    /// All the names that the peer has published, a page at a time.
    pub async fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        let mut after = 0;
        loop {
            let (Reply::Names(page), _) = self.session.call(|| "its names".into(), Request::Names { after }).await?
            else {
                return Err(self.session.violated("it answered a listing with something else"));
            };
            let is_full = page.len() == MAX_NAMES;
            let last = page.last().map_or(after, |(id, _)| *id);
            names.extend(page.into_iter().map(|(_, name)| name));
            if !is_full || last <= after {
                return Ok(names);
            }
            after = last;
        }
    }

    pub(super) fn on_published(&self) {
        lock(&self.known).publications += 1;
    }

    /// Makes every handle to a segment stale. It returns the target, if there was one, which queues may still be using.
    pub(super) fn revoke(&self, segment: u64) -> Option<Arc<Target>> {
        let mut known = lock(&self.known);
        known.lookups.note_revoked(segment);
        let target = known.by_id.remove(&segment)?;
        target.revoke();
        if known.by_name.get(&target.name).is_some_and(|named| named.id == segment) {
            known.by_name.remove(&target.name);
        }
        Some(target)
    }

    pub(super) fn revoke_all(&self) {
        let mut known = lock(&self.known);
        for target in known.by_id.values() {
            target.revoke();
        }
        *known = Known { closed: true, ..Known::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revocation_is_kept_only_for_the_look_ups_that_it_could_concern() {
        let mut lookups = Lookups::default();
        let mut older = lookups.begin();
        for segment in 0..100 {
            let newer = lookups.begin();
            lookups.note_revoked(segment);
            lookups.end(std::mem::replace(&mut older, newer));
            assert_eq!(lookups.revoked.keys().collect::<Vec<_>>(), [&segment]);
        }
    }
}
