//! Non-blocking sockets that a forked child does not inherit.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use socket2::{Domain, Type};

use super::fork::{self, Epoch};

#[derive(Debug)]
pub(crate) struct Socket {
    inner: ManuallyDrop<socket2::Socket>,
    epoch: Epoch,
}

impl Socket {
    pub fn new(domain: Domain) -> io::Result<Self> {
        fork::without_forks(|| socket2::Socket::new(domain, Type::STREAM.nonblocking(), None).map(Self::listed))
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        fork::without_forks(|| {
            let (near, far) = socket2::Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            Ok((Self::listed(near), Self::listed(far)))
        })
    }

    pub fn accept(&self) -> io::Result<Self> {
        fork::without_forks(|| Ok(Self::listed(self.inner.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?.0)))
    }

    /// A socket that a peer has passed to us.
    pub fn received(descriptor: OwnedFd) -> io::Result<Self> {
        let socket = fork::without_forks(|| Self::listed(descriptor.into()));
        socket.set_nonblocking(true)?;
        Ok(socket)
    }

    pub fn is_unix(&self) -> bool {
        self.local_addr().is_ok_and(|address| address.is_unix())
    }

    /// Sends what fits of `bytes`, and `descriptor` with the first of them.
    pub fn send_passing(&self, bytes: &[u8], descriptor: Option<BorrowedFd<'_>>) -> Result<usize, Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        let rights = descriptor.map(|descriptor| [descriptor]);
        if let Some(rights) = &rights {
            ancillary.push(SendAncillaryMessage::ScmRights(rights));
        }
        rustix::net::sendmsg(self, &[IoSlice::new(bytes)], &mut ancillary, SendFlags::NOSIGNAL)
    }

    /// Reads once, and takes a descriptor that came too. The kernel drops one for which this process has no room.
    pub fn receive_passed(&self, into: &mut [u8]) -> Result<(RecvMsg, Option<OwnedFd>), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let received =
            rustix::net::recvmsg(self, &mut [IoSliceMut::new(into)], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
        let descriptor = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((received, descriptor))
    }

    fn listed(inner: socket2::Socket) -> Self {
        fork::list(inner.as_raw_fd(), true);
        Self { inner: ManuallyDrop::new(inner), epoch: Epoch::now() }
    }
}

impl Deref for Socket {
    type Target = socket2::Socket;

    fn deref(&self) -> &socket2::Socket {
        &self.inner
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // In a child the descriptor was closed at the fork, and its number may be someone else's by now.
        if self.epoch.is_current() {
            fork::without_forks(|| {
                fork::list(self.inner.as_raw_fd(), false);
                // SAFETY: `inner` is not used again.
                unsafe { ManuallyDrop::drop(&mut self.inner) }
            });
        }
    }
}
