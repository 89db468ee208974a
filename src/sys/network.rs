//! This network namespace's interfaces, and what the kernel knows of a link or a connection.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use if_addrs::IfAddr;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::Socket;

/// One address of an interface.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    /// As in `eth0`.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
    /// The bits of the address that name its subnet.
    pub prefix: u8,
    /// Whether it has a carrier.
    pub is_up: bool,
}

impl Interface {
    /// Every address of this namespace.
    pub fn all() -> io::Result<Vec<Self>> {
        let convert = |interface: if_addrs::Interface| {
            let prefix = match &interface.addr {
                IfAddr::V4(address) => address.prefixlen,
                IfAddr::V6(address) => address.prefixlen,
            };
            Self { ip: interface.ip(), prefix, is_up: interface.is_oper_up(), name: interface.name }
        };
        Ok(if_addrs::get_if_addrs()?.into_iter().map(convert).collect())
    }

    /// In Mb/s, if its driver tells.
    pub fn speed(&self) -> Option<u32> {
        std::fs::read_to_string(format!("/sys/class/net/{}/speed", self.name)).ok()?.trim().parse().ok()
    }

    pub(crate) fn shares_subnet_with(&self, other: IpAddr) -> bool {
        let shared_bits = match (self.ip, other) {
            (IpAddr::V4(ours), IpAddr::V4(theirs)) => (ours.to_bits() ^ theirs.to_bits()).leading_zeros(),
            (IpAddr::V6(ours), IpAddr::V6(theirs)) => (ours.to_bits() ^ theirs.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix.into()
    }
}

/// A descriptor that becomes readable when a link or an address of this namespace changes.
pub(crate) struct LinkWatch(OwnedFd);

impl LinkWatch {
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    /// Throws the news away unread. Its reader lists the interfaces anew.
    pub fn clear(&self) {
        while let Ok(_) | Err(rustix::io::Errno::NOBUFS) = rustix::net::recv(&self.0, &mut [0; 1], RecvFlags::empty()) {
        }
    }
}

impl AsFd for LinkWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Socket {
    /// How often in a row TCP has sent something again with no answer. A peer that is only stopped still answers.
    pub fn unanswered_tries(&self) -> u8 {
        // `struct tcp_info` starts with a byte each for two states, the retransmissions and the probes.
        let mut info = [0u8; 4];
        let mut len = info.len() as libc::socklen_t;
        // SAFETY: the call writes at most `len` bytes to `info`, and none if it fails.
        unsafe {
            libc::getsockopt(self.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len)
        };
        info[2].max(info[3])
    }
}
