//! Which block of which publisher fills each part of a subscriber's shards.

use std::collections::HashSet;
use std::sync::Arc;

use super::format::Part;
use super::shard::Local;
use super::source::Catalogue;
use crate::{Error, Result, Tensor};

/// A block of a publisher's copy of this number, and where it goes.
pub(super) type Read<'a> = (usize, Tensor<'a>);

/// One version at every publisher.
pub(super) struct Offer<'s> {
    pub version: u64,
    pub catalogues: &'s [Arc<Catalogue>],
    pub addresses: Vec<&'s str>,
}

impl Offer<'_> {
    /// The reads from each publisher. Of several that have a block, the one with least to send so far gets it. Ties go
    /// to the first from `favourite` on, so that subscribers spread over replicas.
    pub fn plan<'a>(&self, locals: &[Local<'a>], favourite: usize) -> Result<Vec<Vec<Read<'a>>>> {
        let count = self.catalogues.len();
        let mut reads: Vec<Vec<Read<'a>>> = (0..count).map(|_| Vec::new()).collect();
        let (mut loads, mut planned) = (vec![0usize; count], HashSet::new());
        for local in locals {
            let mut parts = self.parts_for(local)?;
            parts.sort_by_key(|&(publisher, _)| (loads[publisher], (publisher + count - favourite % count) % count));
            let mut missing = Vec::from_iter(Some(local.block.clone()).filter(|block| !block.is_empty()));
            for (publisher, part) in parts {
                let Some(copy) = part.copy else { continue };
                for wanted in std::mem::take(&mut missing) {
                    let Some(found) = wanted.split(&part.block, &mut missing) else {
                        missing.push(wanted);
                        continue;
                    };
                    let (near, far, shape) = (found.start_in(&local.block), found.start_in(&part.block), found.shape());
                    // Weights that are tied here too are read once.
                    if planned.insert((local.view.identity(), near.clone(), shape.clone())) {
                        loads[publisher] += shape.iter().product::<usize>() * part.dtype.size();
                        reads[publisher].push((copy, local.view.block(&near, &shape).at(&far)));
                    }
                }
            }
            if let Some(gap) = missing.first() {
                let whole = &local.whole;
                return Err(self.refuse(local, format!("no publisher has the block {gap} of its shape {whole:?}")));
            }
        }
        Ok(reads)
    }

    /// The parts of that name, each with its publisher. All have its type and shape.
    fn parts_for(&self, local: &Local<'_>) -> Result<Vec<(usize, &Part)>> {
        let mut found = Vec::new();
        for (publisher, catalogue) in self.catalogues.iter().enumerate() {
            for part in catalogue.get(&local.name).into_iter().flatten() {
                let there = || format!("at the publisher at {}", self.addresses[publisher]);
                if !part.dtype.pairs_with(local.view.dtype) {
                    return Err(
                        self.refuse(local, format!("it is {} here, and {} {}", local.view.dtype, part.dtype, there()))
                    );
                }
                if part.whole != local.whole {
                    let (own, theirs) = (&local.whole, &part.whole);
                    return Err(
                        self.refuse(local, format!("its whole shape is {own:?} here, and {theirs:?} {}", there()))
                    );
                }
                found.push((publisher, part));
            }
        }
        if found.is_empty() {
            let names = self.catalogues.iter().flat_map(|catalogue| catalogue.keys());
            let is_alike = |name: &&String| name.ends_with(&local.name) || local.name.ends_with(*name);
            let hint =
                names.filter(is_alike).min().map(|name| format!(", though there is {name:?}")).unwrap_or_default();
            return Err(self.refuse(local, format!("no publisher has that name{hint}")));
        }
        Ok(found)
    }

    fn refuse(&self, local: &Local<'_>, reason: String) -> Error {
        Error::InvalidArgument(format!("cannot fetch {:?} of version {}: {reason}", local.name, self.version))
    }
}
