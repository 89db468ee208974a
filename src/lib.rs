//! One-sided remote writes to named tensors, over RDMA verbs, shared memory and TCP.
//!
//! A [`Node`] publishes [`Segment`]s in its [`Pool`] of registered memory. Another node reaches it as a [`Peer`], and
//! writes, reads and notifies those segments through a [`Queue`], or sends it messages through a [`Sender`] and a
//! [`Receiver`]. A [`Job`] finds the other ranks under a launcher, and a [`Group`] of them has the collectives.
//!
//! Every wait has a deadline: the node's time-out, or that of the enclosing [`within`].
//!
//! Each call of the core that waits has a twin that ends in `_async`. Its future is `Send` and needs no runtime: the
//! node's own thread wakes it. Dropping one loses nothing and fails nothing, so `select!` and time-outs are safe.

mod address;
mod collective;
mod config;
mod control;
mod error;
#[cfg(feature = "etcd")]
mod etcd;
#[cfg(feature = "ffi")]
mod ffi;
mod job;
mod memory;
mod node;
mod protocol;
mod reactor;
mod registry;
mod sys;
mod tags;
#[cfg(feature = "train")]
pub mod train;
mod transport;

pub use collective::{Buffer, BufferMut, CompressedReceiver, CompressedSender, Group, Reduce, Reducible, Threshold};
pub use config::{Config, Device, GpuRoute, Rails, Transport};
pub use control::Rail;
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use job::{Job, Launcher};
pub use memory::cuda::{CudaStream, on_stream, on_stream_async};
pub use node::{
    BlockIndex, Destination, Duplex, Node, Notice, Options, Peer, Pool, Queue, RawSlice, ReadGuard, Receiver, Rejected,
    Release, RemoteSegment, RemoteSlice, Segment, Sender, Slice, Source, Tensor, Ticket, WriteGuard,
};
pub use protocol::Stats;
pub use registry::{
    Bool, Byte, C32, C64, C128, DType, Element, F4E2M1x2, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0,
};
pub use sys::{Deadline, interruptible, within};

/// For the `farwrite` command and the benchmarks. Not a stable interface.
#[doc(hidden)]
pub mod __private {
    pub use crate::job::Attendance;
    pub use crate::memory::Kernel;
    pub use crate::memory::cuda::{count_gpus, has_cuda_driver};
    pub use crate::node::survey_interfaces;
    pub use crate::sys::draft::Draft;
    pub use crate::sys::locked_memory_limit;
    pub use crate::sys::network::Interface;
    pub use crate::transport::{
        DeviceSurvey, GpuSurvey, PortChoice, PortSurvey, RailSurvey, Unusable, survey_devices, survey_gpus,
    };
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// Simulated devices and entry points for fuzzers. Not a stable interface.
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing {
    pub use crate::collective::fuzz::*;
    pub use crate::control::fuzz::*;
    pub use crate::protocol::channel::fuzz::*;
    #[cfg(feature = "train")]
    pub use crate::train::rpc::fuzz::*;
    pub use crate::transport::fuzz::*;
    pub use crate::transport::sim::*;
}
