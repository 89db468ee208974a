//! Record files, sample files and the dataset master.
#![cfg(feature = "cli")]

mod command;
#[cfg(feature = "etcd")]
mod etcd;
mod limits;
mod master;
mod recordio;
mod samples;
mod support;
mod tasks;
