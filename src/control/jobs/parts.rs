//! The parts of one job at one rank, and the notes that say which of their calls can never finish.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::control::message::{Loss, Note, PartId};

/// One rank's share in some ranks that make calls together, until it ends here.
pub(super) struct Part {
    /// Sorted, or `None` for the whole job.
    members: Option<Box<[usize]>>,
    /// How many calls this rank has heard from everyone in.
    calls: Arc<AtomicU64>,
    /// The one that rules out the most calls.
    pub note: Option<Note>,
    /// When the first note came.
    pub noted_at: Option<Instant>,
}

impl Part {
    pub fn includes(&self, rank: usize) -> bool {
        self.members.as_ref().is_none_or(|members| members.binary_search(&rank).is_ok())
    }

    pub fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    /// Takes `note` if it says more than the one that is known, and says whether it did.
    pub fn learn(&mut self, note: &Note) -> bool {
        let weight = |note: &Note| (note.calls, !note.is_failure);
        let is_news = self.note.as_ref().is_none_or(|known| weight(note) < weight(known));
        if is_news {
            self.note = Some(note.clone());
            self.noted_at.get_or_insert_with(Instant::now);
        }
        is_news
    }
}

#[derive(Default)]
struct Family {
    made: u64,
    /// The note of the last one that ended here, for a member that comes late.
    ended: Option<Box<(u64, Note)>>,
    /// The note of one that failed before it was made here, whose other members may be gone when it is.
    foretold: Option<Box<(u64, Note)>>,
}

#[derive(Default)]
pub(super) struct Parts {
    families: HashMap<u64, Family>,
    pub live: BTreeMap<PartId, Part>,
}

impl Parts {
    pub fn add(&mut self, family: u64, members: Option<Box<[usize]>>, calls: Arc<AtomicU64>) -> PartId {
        let known = self.families.entry(family).or_default();
        let id = PartId { family, number: known.made };
        known.made += 1;
        let note = known.foretold.take_if(|foretold| foretold.0 == id.number).map(|foretold| foretold.1);
        self.live.insert(id, Part { members, calls, noted_at: note.as_ref().map(|_| Instant::now()), note });
        id
    }

    pub fn is_made(&self, id: PartId) -> bool {
        self.families.get(&id.family).is_some_and(|family| id.number < family.made)
    }

    pub fn foretell(&mut self, id: PartId, note: Note) {
        self.families.entry(id.family).or_default().foretold.get_or_insert(Box::new((id.number, note)));
    }

    /// Ends a part, and returns it with its last note. `loss` names this rank unless a call has failed.
    pub fn end(&mut self, id: PartId, loss: Loss, is_failure: bool) -> Option<(Part, Note)> {
        let mut part = self.live.remove(&id)?;
        part.learn(&Note { calls: part.calls(), is_failure, loss });
        let note = part.note.clone()?;
        self.families.get_mut(&id.family)?.ended = Some(Box::new((id.number, note.clone())));
        Some((part, note))
    }

    /// What a member that has only now come should know. `own` is for a part of which nothing is left here.
    pub fn note(&self, id: PartId, own: impl FnOnce() -> Loss) -> Option<Note> {
        if let Some(part) = self.live.get(&id) {
            return part.note.clone();
        }
        let family = self.families.get(&id.family).filter(|family| id.number < family.made)?;
        Some(match family.ended.as_deref() {
            Some((number, note)) if *number == id.number => note.clone(),
            _ => Note { calls: 0, is_failure: false, loss: own() },
        })
    }
}
