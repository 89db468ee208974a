//! Tables, weights and the tensor service. A test is named `area::transport::promise`.
#![cfg(feature = "train")]

mod checkpoints;
mod harness;
mod losses;
mod service;
mod tables;
mod weights;
