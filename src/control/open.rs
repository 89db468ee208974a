//! Asking a peer for the far end of a path.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::message::{DataSocket, Description, Reply, Request, RingSpec};
use super::{Session, dial};
use crate::error::{Error, Result};
use crate::registry::Entry;
use crate::sys::Socket;
use crate::transport::{AnyPath, Needs, Offer, Opaque, PathSettings};

/// The ring, if one was asked for, and over shm its memory file.
pub(super) type Opened = (Option<Description>, Option<OwnedFd>);

impl Session {
    pub(super) fn path_settings(&self, credit: Option<Arc<Entry>>) -> PathSettings {
        PathSettings { reactor: self.core.reactor.clone(), heartbeat: self.heartbeat(), credit }
    }

    pub(super) fn open_path(&self, queue: u64, offer: Offer, ring: Option<RingSpec>) -> Result<(AnyPath, Opened)> {
        let (mut near, mut socket, mut passed) = (None, None, None);
        match offer.needs {
            Needs::Nothing if ring.is_none() => return Ok((offer.connect(&Opaque::default(), None)?, (None, None))),
            Needs::Nothing | Needs::Answer => {}
            Needs::Socket => {
                let (own, place, descriptor) = self.data_socket()?;
                (near, socket, passed) = (Some(own), Some(place), descriptor);
            }
        }
        let request = Request::Open { queue, offer: offer.proposal.clone(), socket, ring };
        match self.call(&|| "the far end of a queue".into(), request, passed)? {
            (Reply::Opened { answer, ring }, file) => Ok((offer.connect(&answer, near)?, (ring, file))),
            _ => Err(self.violated("it answered an open with something else")),
        }
    }

    fn data_socket(&self) -> Result<(Socket, DataSocket, Option<OwnedFd>)> {
        let id = self.next_id();
        if self.is_local {
            let pair = Socket::pair().and_then(|(near, far)| Ok((near, far.try_clone()?.into())));
            let (near, far) = pair.map_err(|cause| Error::os("make a data connection", "socketpair", cause))?;
            Ok((near, DataSocket::Passed, Some(far)))
        } else if let Some(to) = self.dialled {
            Ok((dial::attach(self, to, id)?, DataSocket::Parked(id), None))
        } else {
            self.call(&|| "a data connection".into(), Request::DialBack { socket: id }, None)?;
            let socket = self.unpark(id).ok_or_else(|| self.violated("it made no data connection"))?;
            Ok((socket, DataSocket::Parked(id), None))
        }
    }
}
