//! A local tensor's place in the whole one.

use super::block::Block;
use crate::node::View;
use crate::registry::check_name;
use crate::{Error, Result, Tensor};

/// A local tensor as a block of a larger one. A plain [`Tensor`] converts to a shard that is the whole.
#[derive(Debug)]
#[must_use]
pub struct Shard<'a> {
    tensor: Tensor<'a>,
    whole: Option<Vec<usize>>,
}

impl<'a> Shard<'a> {
    /// `tensor` as the block from index `start` on, of a whole tensor that has `shape`.
    pub fn new(tensor: Tensor<'a>, start: &[usize], shape: &[usize]) -> Self {
        Self { tensor: tensor.at(start), whole: Some(shape.into()) }
    }
}

impl<'a> From<Tensor<'a>> for Shard<'a> {
    fn from(tensor: Tensor<'a>) -> Self {
        Self { tensor, whole: None }
    }
}

/// A shard that has been checked, with its name.
pub(super) struct Local<'a> {
    pub name: String,
    pub view: View<'a>,
    pub block: Block,
    pub whole: Vec<usize>,
}

impl<'a> Local<'a> {
    pub fn all<N: AsRef<str>, S: Into<Shard<'a>>>(shards: impl IntoIterator<Item = (N, S)>) -> Result<Vec<Self>> {
        shards.into_iter().map(|(name, shard)| Self::new(name.as_ref(), shard.into())).collect()
    }

    fn new(name: &str, Shard { tensor, whole }: Shard<'a>) -> Result<Self> {
        check_name(name)?;
        let (view, start) = View::of(tensor, name)?;
        let start = start.unwrap_or_else(|| vec![0; view.shape.len()]);
        let whole = whole.unwrap_or_else(|| view.shape.clone());
        match Block::new(&start, &view.shape, &whole) {
            Some(block) => Ok(Self { name: name.into(), view, block, whole }),
            None => Err(Error::ShapeMismatch { name: name.into(), actual: whole, requested: view.shape, start }),
        }
    }
}
