//! Opening a path over verbs: each side makes a queue pair, and they exchange their addresses.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::nics::Offering;
use super::pairing::{Pair, Pairs};
use super::{End, Ends, Nics, Poster, QpAddress, QueuePair, Role};
use crate::config::{MAX_RAILS, Rails, Transport};
use crate::error::{Error, Result};
use crate::transport::{
    Acceptance, AnyPath, Domain, EndpointSettings, Needs, Offer, Opaque, PathSettings, Proposal, Purpose, RailEnds,
    Route,
};

/// How many of a peer's ends are looked at.
const MAX_ENDS: usize = 1024;

pub(crate) struct RdmaRoute {
    nics: Arc<Nics>,
    /// Each with whether it is a standby. There is at least one.
    rails: Vec<(Ends, bool)>,
}

/// The ways to a peer that are worth a try.
pub(crate) struct Candidates {
    nics: Arc<Nics>,
    pairs: Pairs,
    share: usize,
}

/// A route of one rail, to be tried.
pub(crate) struct Candidate {
    pub route: RdmaRoute,
    pair: Pair,
}

impl Candidates {
    pub fn new(nics: &Arc<Nics>, near: &Offering, far: &Opaque) -> Result<Self> {
        let mut far: Vec<End> = far.decode()?;
        far.truncate(MAX_ENDS);
        Ok(Self { nics: nics.clone(), pairs: Pairs::new(&near.ends, &far), share: near.share })
    }

    /// The likeliest first.
    pub fn tries(&self) -> impl Iterator<Item = Candidate> {
        let route = |pair: &Pair| RdmaRoute { nics: self.nics.clone(), rails: vec![(pair.ends.clone(), false)] };
        self.pairs.tries().into_iter().map(move |pair| Candidate { route: route(&pair), pair })
    }

    /// Why there is nothing to try.
    pub fn why_none(&self) -> &str {
        self.pairs.mismatch.as_deref().unwrap_or("the two hosts' RDMA ports share no link layer and address family")
    }

    /// The route whose first rail is one that has worked. The others have not been tried.
    pub fn widen(&self, first: Candidate, wanted: Rails) -> RdmaRoute {
        let wanted = first.pair.ends.limit_rails(wanted);
        RdmaRoute { nics: self.nics.clone(), rails: self.pairs.rails(first.pair, wanted, self.share) }
    }
}

/// What an offer carries. The ends go too, since a rail is tried before the peer has adopted the route.
#[derive(Serialize, Deserialize)]
struct Details {
    ends: Ends,
    address: QpAddress,
    patience: Duration,
    is_expendable: bool,
}

impl RdmaRoute {
    pub fn adopt(nics: &Arc<Nics>, details: &Opaque) -> Result<Self> {
        let rails: Vec<_> = details.decode()?;
        if !(1..=MAX_RAILS).contains(&rails.len()) {
            return Err(Error::Protocol(format!("a peer proposed {} rails", rails.len())));
        }
        Ok(Self { nics: nics.clone(), rails })
    }
}

impl Route for RdmaRoute {
    fn proposal(&self) -> Proposal {
        let rails: Vec<_> = self.rails.iter().map(|(ends, is_standby)| (ends.clone().reversed(), is_standby)).collect();
        Proposal { transport: Transport::Verbs, details: Opaque::new(&rails) }
    }

    fn transport(&self) -> Transport {
        Transport::Verbs
    }

    fn offer(&self, settings: PathSettings) -> Result<Offer> {
        let PathSettings { rail, patience, tally, .. } = settings;
        let Ends { near, far } = &self.rails[rail].0;
        let ends = Ends { near: self.nics.refresh(near)?, far: far.clone() };
        let mut pair = QueuePair::new(&self.nics.nic(near.device)?, ends.clone(), Role::Operations, tally)?;
        let is_expendable = self.rails.len() > 1;
        pair.is_expendable = is_expendable;
        let details = Opaque::new(&Details { ends: ends.reversed(), address: pair.address, patience, is_expendable });
        Ok(Offer {
            proposal: Proposal { transport: Transport::Verbs, details },
            needs: Needs::Answer,
            connect: Box::new(move |answer, _| {
                let (far, address) = answer.decode()?;
                pair.route.far = far;
                let mut poster = Poster::connect(pair, address, patience)?;
                poster.prepare(rail)?;
                Ok(AnyPath::Verbs(poster))
            }),
        })
    }

    fn has_device(&self) -> bool {
        true
    }

    fn domain(&self) -> Result<Option<Arc<dyn Domain>>> {
        self.nics.domain(self.rails.iter().map(|(ends, _)| &ends.near)).map(Some)
    }

    fn rails(&self) -> Vec<RailEnds> {
        let describe = |(Ends { near, far }, is_standby): &(Ends, bool)| RailEnds {
            local: near.to_string(),
            remote: far.to_string(),
            is_standby: *is_standby,
        };
        self.rails.iter().map(describe).collect()
    }

    fn is_port_up(&self, rail: usize) -> bool {
        self.nics.is_up(&self.rails[rail].0.near)
    }

    fn locked_limit(&self) -> Option<u64> {
        self.rails[0].0.locked_limit()
    }
}

impl fmt::Display for RdmaRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ends { near, far } = &self.rails[0].0;
        write!(f, "{near} GID {} to {far} GID {}", near.gid, far.gid)
    }
}

pub(crate) fn accept(nics: &Nics, details: &Opaque, settings: EndpointSettings) -> Result<Acceptance> {
    let Details { mut ends, address, patience, is_expendable } = details.decode()?;
    ends.near = nics.refresh(&ends.near)?;
    let role = if matches!(settings.purpose, Purpose::Channel) { Role::Credits } else { Role::Nothing };
    let mut pair = QueuePair::new(&nics.nic(ends.near.device)?, ends, role, settings.tally)?;
    pair.is_expendable = is_expendable;
    let answer = Opaque::new(&(&pair.route.near, pair.address));
    Ok(Acceptance { endpoint: Some(Box::new(Poster::connect(pair, address, patience)?)), answer })
}
