//! Versioned weights: trainer ranks publish their shards, and subscribers of any sharding fetch their parts.
//!
//! A [`Publisher`] copies each version into its node's pool, over the oldest that it keeps. A [`Subscriber`] reads from
//! there one-sidedly, and then looks whether any publisher has begun to overwrite that version. So a publisher never
//! waits for a subscriber, and does not know of any.
//!
//! ```
//! use farwrite::train::weights::{Publisher, Shard, Subscriber, Version};
//! use farwrite::{Node, Tensor};
//!
//! // Two trainer ranks have a row each.
//! let nodes = [Node::listen("127.0.0.1:0")?, Node::listen("127.0.0.1:0")?];
//! let mut publishers = Vec::new();
//! for (rank, row) in [[1.0f32, 2.0], [3.0, 4.0]].iter().enumerate() {
//!     publishers.push(Publisher::new(&nodes[rank], "policy")?);
//!     publishers[rank].publish(7, [("w", Shard::new(Tensor::new(row).shape(&[1, 2]), &[rank, 0], &[2, 2]))])?;
//! }
//!
//! // A server wants the second column.
//! let server = Node::listen("127.0.0.1:0")?;
//! let mut subscriber = Subscriber::new(&server, "policy", nodes.iter().map(Node::address))?;
//! let mut column = [0.0f32; 2];
//! let shard = Shard::new(Tensor::new_mut(&mut column).shape(&[2, 1]), &[0, 1], &[2, 2]);
//! assert_eq!(subscriber.fetch([("w", shard)], Version::Newest)?, 7);
//! assert_eq!(column, [2.0, 4.0]);
//! # Ok::<(), farwrite::Error>(())
//! ```

mod block;
mod format;
mod plan;
mod publisher;
mod shard;
mod source;
mod subscriber;

pub use publisher::{Publisher, PublisherOptions};
pub use shard::Shard;
pub use subscriber::{Subscriber, Version};
