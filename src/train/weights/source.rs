//! One publisher, as a subscriber sees it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use bytemuck::Zeroable;

use super::format::{FORMAT, Header, LARGEST_CATALOGUE, Label, Names, Part};
use crate::memory::heap;
use crate::{Byte, Error, Node, Peer, Result, Tensor};

/// The parts of one version at one publisher, by name.
pub(super) type Catalogue = HashMap<String, Vec<Part>>;

pub(super) struct Source {
    pub address: String,
    pub peer: Option<Peer>,
    /// The whole labels at the last look, or why that failed.
    seen: Result<Vec<Label>>,
    /// By the id of their slot.
    catalogues: HashMap<u64, Arc<Catalogue>>,
}

/// Whether an error may only mean that a publisher has not started, has ended, or has replaced a slot.
pub(super) fn may_pass(node: &Node, error: &Error) -> bool {
    use Error::{Closed, PeerLost, Released, UnknownName};
    matches!(error, PeerLost { .. } | Closed(_) | Released { .. } | UnknownName { .. }) && node.check().is_ok()
}

impl Source {
    pub fn new(address: &str) -> Self {
        Self { address: address.into(), peer: None, seen: Ok(Vec::new()), catalogues: HashMap::new() }
    }

    /// Reads the labels, after all reads before and before all reads after. A publisher that is away has none.
    pub fn look(&mut self, node: &Node, names: &Names) -> Result<()> {
        fence(SeqCst);
        let seen = self.read_labels(node, names);
        fence(SeqCst);
        match seen {
            Err(error) if !may_pass(node, &error) => return Err(error),
            seen => self.seen = seen,
        }
        Ok(())
    }

    fn read_labels(&mut self, node: &Node, names: &Names) -> Result<Vec<Label>> {
        let peer = match self.peer.take().filter(Peer::is_alive) {
            Some(peer) => peer,
            None => node.connect_known(&self.address)?,
        };
        let mut header = [Header::zeroed()];
        let place = Tensor::new_mut(bytemuck::cast_slice_mut::<Header, Byte>(&mut header));
        self.peer.insert(peer).pull([(names.header(), place)])?;
        match header[0].format {
            // A header is zero for a moment after it is published.
            0 | FORMAT => Ok(header[0].labels.into_iter().filter(|label| label.is_whole()).collect()),
            format => Err(self.broken(format_args!("has format {format}, and this subscriber reads {FORMAT}"))),
        }
    }

    fn broken(&self, how: fmt::Arguments<'_>) -> Error {
        Error::Protocol(format!("the publisher at {} {how}", self.address))
    }

    pub fn labels(&self) -> &[Label] {
        self.seen.as_deref().unwrap_or_default()
    }

    pub fn label(&self, version: u64) -> Option<Label> {
        self.labels().iter().copied().find(|label| label.version == version)
    }

    pub fn catalogue(&mut self, names: &Names, label: Label) -> Result<Arc<Catalogue>> {
        if let Some(known) = self.catalogues.get(&label.slot) {
            return Ok(known.clone());
        }
        let len = usize::try_from(label.len).ok().filter(|&len| len <= LARGEST_CATALOGUE);
        let mut listed = heap::zeroed::<Byte>(len.ok_or_else(|| self.broken(format_args!("lists too much")))?)?;
        let peer = self.peer.as_ref().expect("it gave the label");
        peer.pull([(names.catalogue(label.slot), Tensor::new_mut(&mut listed))])?;
        let parts = postcard::from_bytes::<Vec<Part>>(bytemuck::cast_slice(&listed)).ok();
        let parts = parts.filter(|parts| parts.iter().all(|part| part.copy.is_none() || part.block.fits(&part.whole)));
        let mut catalogue = Catalogue::new();
        for part in parts.ok_or_else(|| self.broken(format_args!("has a malformed list of shards")))? {
            catalogue.entry(part.name.clone()).or_default().push(part);
        }
        let live: Vec<_> = self.labels().iter().map(|label| label.slot).collect();
        self.catalogues.retain(|slot, _| live.contains(slot));
        Ok(self.catalogues.entry(label.slot).or_insert(Arc::new(catalogue)).clone())
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut versions: Vec<_> = self.labels().iter().map(|label| label.version).collect();
        versions.sort_unstable();
        write!(f, "the publisher at {} ", self.address)?;
        match &self.seen {
            Err(Error::UnknownName { .. } | Error::Released { .. }) => write!(f, "has no weights of that name"),
            Err(error) => write!(f, "is away ({error})"),
            Ok(_) if versions.is_empty() => write!(f, "has no version yet"),
            Ok(_) => write!(f, "has versions {versions:?}"),
        }
    }
}
