//! Opening a path over verbs: each side makes a queue pair, and they exchange their addresses.

use std::fmt;
use std::sync::Arc;

use super::route::routes;
use super::{End, Ends, Nics, Poster, QpAddress, QueuePair, Role};
use crate::config::Transport;
use crate::error::Result;
use crate::transport::{Acceptance, AnyPath, Domain, Needs, Offer, Opaque, PathSettings, Proposal, Route};

/// How many of a peer's ends are looked at.
const MAX_ENDS: usize = 1024;

pub(crate) struct RdmaRoute {
    nics: Arc<Nics>,
    ends: Ends,
}

impl RdmaRoute {
    /// The routes to try between our ends and a peer's, the likeliest first.
    pub fn candidates(nics: &Arc<Nics>, near: &[End], far: &Opaque) -> Result<Vec<Self>> {
        let mut far: Vec<End> = far.decode()?;
        far.truncate(MAX_ENDS);
        Ok(routes(near, &far).into_iter().map(|ends| Self { nics: nics.clone(), ends }).collect())
    }

    pub fn adopt(nics: &Arc<Nics>, details: &Opaque) -> Result<Self> {
        Ok(Self { nics: nics.clone(), ends: details.decode()? })
    }
}

impl Route for RdmaRoute {
    fn proposal(&self) -> Proposal {
        Proposal { transport: Transport::Verbs, details: Opaque::new(&self.ends.clone().reversed()) }
    }

    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn offer(&self, _: PathSettings) -> Result<Offer> {
        let nic = self.nics.nic(self.ends.near.device)?;
        let pair = QueuePair::new(&nic, self.ends.clone(), Role::Operations)?;
        // The ends go too, since a route is probed before the peer has adopted it.
        let details = Opaque::new(&(self.ends.clone().reversed(), pair.address));
        Ok(Offer {
            proposal: Proposal { transport: Transport::Verbs, details },
            needs: Needs::Answer,
            connect: Box::new(|answer, _| {
                let mut poster = Poster::connect(pair, answer.decode()?)?;
                poster.prepare()?;
                Ok(AnyPath::Verbs(poster))
            }),
        })
    }

    fn has_device(&self) -> bool {
        true
    }

    fn domain(&self) -> Result<Option<Arc<dyn Domain>>> {
        Ok(Some(self.nics.nic(self.ends.near.device)?))
    }

    fn ports(&self) -> Option<(String, String)> {
        Some((self.ends.near.to_string(), self.ends.far.to_string()))
    }
}

impl fmt::Display for RdmaRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ends { near, far } = &self.ends;
        write!(f, "{near} GID {} to {far} GID {}", near.gid, far.gid)
    }
}

pub(crate) fn accept(nics: &Nics, details: &Opaque, is_channel: bool) -> Result<Acceptance> {
    let (ends, far): (Ends, QpAddress) = details.decode()?;
    let role = if is_channel { Role::Credits } else { Role::Nothing };
    let pair = QueuePair::new(&nics.nic(ends.near.device)?, ends, role)?;
    let answer = Opaque::new(&pair.address);
    Ok(Acceptance { endpoint: Some(Box::new(Poster::connect(pair, far)?)), answer })
}
