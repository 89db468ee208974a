//! Cutting one of this process's TCP connections, which fails its rail.
#![allow(unsafe_code)]

use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd};

/// No control connection has had a segment this long. To cut one of those would be to say that the node has died.
const BULK: u32 = 8 << 10;

/// Cuts the `choice`th of those that have received bulk data, and says whether there was any.
pub fn cut_a_data_connection(choice: usize) -> bool {
    let names = std::fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().file_name());
    let numbers: Vec<_> = names.map(|name| name.to_str().unwrap().parse().unwrap()).collect();
    let connections: Vec<_> = numbers.into_iter().filter_map(copy).filter(carries_data).collect();
    connections.get(choice % connections.len().max(1)).is_some_and(|cut| cut.shutdown(Shutdown::Both).is_ok())
}

/// Another thread may close the descriptor at any time, so only a copy can be looked at.
fn copy(number: i32) -> Option<TcpStream> {
    // SAFETY: the call fails if the number is not open.
    let copy = unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) };
    // SAFETY: the descriptor is new, and has no other owner.
    (copy >= 0).then(|| unsafe { TcpStream::from_raw_fd(copy) })
}

fn carries_data(socket: &TcpStream) -> bool {
    let mut len = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: zeros are a `tcp_info`, and the kernel writes at most `len` bytes of it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &raw mut len);
        info.tcpi_rcv_mss >= BULK
    }
}
