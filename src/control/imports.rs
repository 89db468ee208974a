//! What we know of a peer's names, and forgetting one when the peer revokes it.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use super::Session;
use super::message::{Description, MAX_NAMES, Message, Placement, Reply, Request};
use crate::error::{Error, Result};
use crate::memory::{Access, Extent, Mapping, Region};
use crate::registry::{MAX_COUNTERS, check_name};
use crate::sys::{Deadline, finally, lock};
use crate::transport::{Keys, Target};

#[derive(Default)]
pub(super) struct Imports {
    by_name: HashMap<Arc<str>, Arc<Target>>,
    by_id: HashMap<u64, Arc<Target>>,
    /// A mapping lasts as long as some target lies in it.
    regions: HashMap<u64, Weak<Region>>,
    /// A revocation can be handled before the thread that looked the name up has its answer.
    revoked_meanwhile: HashSet<u64>,
    lookups: usize,
    pub publications: u64,
    closed: bool,
}

impl Imports {
    pub fn revoke_all(&mut self) {
        self.by_id.values().for_each(|target| target.revoke());
        let regions = std::mem::take(&mut self.regions);
        *self = Self { closed: true, lookups: self.lookups, regions, ..Self::default() };
    }

    /// Once no queue can use them, so that a handle that is kept does not keep the peer's memory.
    pub fn detach_mappings(&mut self) {
        for region in std::mem::take(&mut self.regions).values().filter_map(Weak::upgrade) {
            region.mapping.iter().for_each(Mapping::detach);
        }
    }
}

impl Session {
    /// Asks the peer for `name`, and waits until it is published.
    pub fn wait_for_name(&self, name: &str) -> Result<Arc<Target>> {
        self.check()?;
        Deadline::after(self.core.settings.timeout).enter(|| {
            loop {
                let seen = lock(&self.imports).publications;
                if let Some(target) = self.look_up(&[name], true)?.pop().flatten() {
                    return Ok(target);
                }
                let news = || self.unless_ended(|| (lock(&self.imports).publications != seen).then_some(()));
                self.core.wait(|| format!("{} to publish {name:?}", self.name()), news)?;
            }
        })
    }

    /// The targets of `names`. Only those not known yet are sent, but one round trip is always made: its answer
    /// follows every revocation that the peer sent before this call.
    pub fn resolve(&self, names: &[&str]) -> Result<Vec<Option<Arc<Target>>>> {
        self.look_up(&[], false)?;
        let imports = lock(&self.imports);
        let mut targets: Vec<_> = names.iter().map(|&name| imports.by_name.get(name).cloned()).collect();
        drop(imports);
        let unknown: Vec<_> = (0..names.len()).filter(|&index| targets[index].is_none()).collect();
        for page in unknown.chunks(MAX_NAMES) {
            let found = self.look_up(&page.iter().map(|&index| names[index]).collect::<Vec<_>>(), false)?;
            page.iter().zip(found).for_each(|(&index, target)| targets[index] = target);
        }
        Ok(targets)
    }

    pub fn look_up(&self, names: &[&str], watch: bool) -> Result<Vec<Option<Arc<Target>>>> {
        names.iter().try_for_each(|name| check_name(name))?;
        self.check()?;
        lock(&self.imports).lookups += 1;
        let finish = |_: &mut (), targets| {
            let mut imports = lock(&self.imports);
            imports.lookups -= 1;
            if imports.lookups == 0 {
                imports.revoked_meanwhile = HashSet::new();
            }
            targets
        };
        finally(&mut (), |()| self.ask_for(names, watch), finish)
    }

    fn ask_for(&self, names: &[&str], watch: bool) -> Result<Vec<Option<Arc<Target>>>> {
        let request = Request::Lookup { names: names.iter().map(|&name| name.into()).collect(), watch };
        let what = || names.first().map_or("an answer".into(), |name| format!("the place of {name:?}"));
        match self.call(&what, request, None)? {
            (Reply::Found(found), _) if found.len() == names.len() => {
                let install =
                    |(name, found): (&&str, Option<_>)| found.map_or(Ok(None), |found| self.install(name, found));
                names.iter().zip(found).map(install).collect()
            }
            _ => Err(self.violated("it answered a look-up with something else")),
        }
    }

    pub(super) fn install(&self, name: &str, description: Description) -> Result<Option<Arc<Target>>> {
        let id = description.id;
        if let Some(known) = lock(&self.imports).by_id.get(&id) {
            return Ok(Some(known.clone()));
        }
        let shared = description.placement.map(|placement| self.map(id, placement, description.meta.bytes)).transpose();
        let target = shared.and_then(|shared| self.target(name, description, shared));
        let mut imports = lock(&self.imports);
        if imports.revoked_meanwhile.contains(&id) {
            return Ok(None);
        }
        if imports.closed {
            return Err(self.error());
        }
        let target = imports.by_id.entry(id).or_insert(target?).clone();
        imports.by_name.insert(target.name.clone(), target.clone());
        Ok(Some(target))
    }

    pub(super) fn target(&self, name: &str, description: Description, mapping: Option<Extent>) -> Result<Arc<Target>> {
        let Description { id, meta, keys, .. } = description;
        match Keys::import(&keys) {
            Some(keys) if meta.is_consistent() && meta.counters <= MAX_COUNTERS => {
                Ok(Target::new(id, self.token, name, meta, keys, mapping))
            }
            _ => Err(self.violated("it described a segment that cannot exist")),
        }
    }

    fn map(&self, segment: u64, placement: Placement, len: usize) -> Result<Extent> {
        let known = lock(&self.imports).regions.get(&placement.region).and_then(Weak::upgrade);
        if let Some(region) = known {
            return self.place(&region, placement, len);
        }
        let (_, file) = self.call(&|| "shared memory".into(), Request::Map { segment }, None)?;
        let extent = self.map_file(file, placement, len)?;
        let mut imports = lock(&self.imports);
        // Another thread may have mapped it meanwhile, and only a listed mapping is let go of with the peer.
        if let Some(region) = imports.regions.get(&placement.region).and_then(Weak::upgrade) {
            drop(imports);
            return self.place(&region, placement, len);
        }
        if imports.regions.len() == imports.regions.capacity() {
            imports.regions.retain(|_, region| region.strong_count() > 0);
        }
        imports.regions.insert(placement.region, Arc::downgrade(&extent.region));
        Ok(extent)
    }

    pub(super) fn map_file(&self, file: Option<OwnedFd>, placement: Placement, len: usize) -> Result<Extent> {
        let file = file.ok_or_else(|| Error::os("receive a peer's memory", "recvmsg", rustix::io::Errno::MFILE))?;
        let access = if placement.writable { Access::Everyone } else { Access::Nobody };
        self.place(&Region::mapped(Mapping::of_peer(&file, placement.writable)?, access), placement, len)
    }

    fn place(&self, region: &Arc<Region>, placement: Placement, len: usize) -> Result<Extent> {
        region.extent(placement.offset, len, None).ok_or_else(|| self.violated("it placed a segment outside its file"))
    }

    pub fn names(&self) -> Result<Vec<String>> {
        let (mut names, mut after) = (Vec::new(), 0);
        loop {
            let (Reply::Names(page), _) = self.call(&|| "its names".into(), Request::Names { after }, None)? else {
                return Err(self.violated("it answered a listing with something else"));
            };
            let last = page.last().map(|(id, _)| *id).filter(|&id| id > after && page.len() == MAX_NAMES);
            names.extend(page.into_iter().map(|(_, name)| name));
            match last {
                Some(id) => after = id,
                None => return Ok(names),
            }
        }
    }

    pub(super) fn on_revoke(&self, segment: u64) {
        let mut imports = lock(&self.imports);
        if imports.lookups > 0 {
            imports.revoked_meanwhile.insert(segment);
        }
        let Some(target) = imports.by_id.remove(&segment) else {
            return self.send(&Message::Revoked { segment });
        };
        target.revoke();
        if imports.by_name.get(&target.name).is_some_and(|named| named.id == segment) {
            imports.by_name.remove(&target.name);
        }
        drop(imports);
        let session = self.arc();
        self.after_drain(Box::new(move || {
            drop(target);
            session.send(&Message::Revoked { segment });
        }));
    }
}
