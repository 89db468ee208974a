//! Opening a stream. The control plane supplies its socket, so an offer has no details.

use std::sync::Arc;

use super::Poster;
use super::conduit::Conduit;
use super::pipe::Pipe;
use super::responder::Responder;
use super::tcp::Tcp;
use crate::config::Transport;
use crate::error::Result;
use crate::reactor::Reactor;
use crate::registry::Registry;
use crate::sys::Socket;
use crate::transport::{
    Acceptance, AnyPath, EndpointSettings, LockedPath, Needs, Offer, Opaque, PathSettings, Proposal, Route,
};

pub(crate) struct TcpRoute {
    pub fallback_reason: Option<String>,
}

impl TcpRoute {
    pub fn adopt(details: &Opaque) -> Result<Self> {
        let fallback_reason = if details.is_empty() { None } else { Some(details.decode()?) };
        Ok(Self { fallback_reason })
    }
}

impl Route for TcpRoute {
    fn proposal(&self) -> Proposal {
        Proposal {
            transport: Transport::Tcp,
            details: self.fallback_reason.as_ref().map(Opaque::new).unwrap_or_default(),
        }
    }

    fn transport(&self) -> Transport {
        Transport::Tcp
    }

    fn offer(&self, settings: PathSettings) -> Result<Offer> {
        Ok(offer(settings))
    }

    fn fallback_reason(&self) -> Option<&str> {
        self.fallback_reason.as_deref()
    }
}

pub(crate) fn offer(settings: PathSettings) -> Offer {
    Offer {
        proposal: Proposal::plain(Transport::Tcp),
        needs: Needs::Socket,
        connect: Box::new(|_, socket| {
            let socket = socket.expect("the offer asked for a socket");
            Ok(AnyPath::Locked(LockedPath::Stream(Poster::new(conduit(socket, Pipe::join)?, settings)?)))
        }),
    }
}

pub(crate) fn accept(
    socket: Socket,
    reactor: &Arc<Reactor>,
    registry: &Arc<Registry>,
    settings: EndpointSettings,
) -> Result<Acceptance> {
    let responder = Responder::new(conduit(socket, Pipe::create)?, reactor, registry.clone(), settings)?;
    Ok(Acceptance { endpoint: Some(Box::new(responder)), answer: Opaque::default() })
}

/// Peers on one host are given a Unix socket, and put a pipe beside it.
fn conduit(socket: Socket, pipe: fn(Socket) -> Result<Pipe>) -> Result<Conduit> {
    if socket.is_unix() { pipe(socket).map(Conduit::Pipe) } else { Ok(Conduit::Tcp(Tcp::new(socket))) }
}
