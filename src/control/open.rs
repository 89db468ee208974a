//! Asking a peer for the far end of a queue.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::message::{Description, OpenPath, Reply, Request as Call, RingSpec};
use super::{Session, dial};
use crate::error::{Error, Result};
use crate::registry::Entry;
use crate::sys::Socket;
use crate::transport::stream;
use crate::transport::verbs::{self, QueuePair, Role, Route};

/// The ring, if one was asked for, and over shm its memory file.
pub(super) type Opened = (Option<Description>, Option<OwnedFd>);

impl Session {
    pub(super) fn call_open(
        &self,
        queue: u64,
        path: OpenPath,
        ring: Option<RingSpec>,
        socket: Option<OwnedFd>,
    ) -> Result<(Option<verbs::QpAddress>, Opened)> {
        match self.call(&|| "the far end of a queue".into(), Call::Open { queue, path, ring }, socket)? {
            (Reply::Opened { qp, ring }, file) => Ok((qp, (ring, file))),
            _ => Err(self.violated("it answered an open with something else")),
        }
    }

    pub(super) fn open_verbs(
        &self,
        queue: u64,
        route: &Route,
        ring: Option<RingSpec>,
    ) -> Result<(verbs::Poster, Opened)> {
        let pair = QueuePair::new(&self.core.nics.nic(route.near.device)?, route.clone(), Role::Operations)?;
        let path = OpenPath::Verbs { route: route.clone().reversed(), qp: pair.address };
        let (far, opened) = self.call_open(queue, path, ring, None)?;
        let mut poster = pair.connect(far.ok_or_else(|| self.violated("it opened no queue pair"))?)?;
        poster.prepare()?;
        Ok((poster, opened))
    }

    pub(super) fn open_stream(
        &self,
        queue: u64,
        ring: Option<(RingSpec, &Arc<Entry>)>,
    ) -> Result<(stream::Poster, Opened)> {
        let id = self.next_id();
        let (socket, path, passed) = if self.is_local {
            let pair = Socket::pair().and_then(|(near, far)| Ok((near, far.try_clone()?.into())));
            let (near, far) = pair.map_err(|cause| Error::os("make a data connection", "socketpair", cause))?;
            (near, OpenPath::Passed, Some(far))
        } else if let Some(to) = self.dialled {
            (dial::attach(self, to, id)?, OpenPath::Parked { socket: id }, None)
        } else {
            self.call(&|| "a data connection".into(), Call::DialBack { socket: id }, None)?;
            let socket = self.unpark(id).ok_or_else(|| self.violated("it made no data connection"))?;
            (socket, OpenPath::Parked { socket: id }, None)
        };
        let (spec, credit) = ring.unzip();
        let (_, opened) = self.call_open(queue, path, spec, passed)?;
        Ok((stream::Poster::new(socket, &self.core.reactor, credit.cloned(), self.liveness())?, opened))
    }
}
