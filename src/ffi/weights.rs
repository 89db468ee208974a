//! Versioned weights.

use super::arguments::{array, fw_string, give, required, strings};
use super::call::{FW_DEFAULT_TIMEOUT, blocking, call, fw_status};
use super::handle::{Exclusive, Object, create, fw_handle, get};
use super::named::{Batch, fw_tensor};
use crate::train::weights::{Publisher, PublisherOptions, Shard, Subscriber, Version};
use crate::{Error, Node, Result};

/// Which version to fetch: `FW_NEWEST`, `FW_NEWER_THAN` or `FW_EXACTLY`.
pub type fw_wanted = u32;
/// The highest that every publisher has.
pub const FW_NEWEST: fw_wanted = 0;
/// The same, once that is higher than the one given.
pub const FW_NEWER_THAN: fw_wanted = 1;
/// The one given. If a publisher has gone past it and does not keep it, that is `FW_UNAVAILABLE`.
pub const FW_EXACTLY: fw_wanted = 2;

impl Object for Exclusive<Publisher> {
    const KIND: &'static str = "publisher";
}

impl Object for Exclusive<Subscriber> {
    const KIND: &'static str = "subscriber";
}

/// # Safety
/// `shapes` is as `fw_publisher_publish` says.
unsafe fn shards<'a>(
    batch: &'a Batch<'_>,
    shapes: *const *const usize,
    fills: bool,
) -> Result<Vec<(&'a str, Shard<'a>)>> {
    let mut shards = Vec::new();
    for (index, (name, tensor)) in batch.named(fills)?.into_iter().enumerate() {
        let given = &batch.tensors[index];
        let shard = match given.start()? {
            None => tensor.into(),
            // SAFETY: the caller vouches for the arrays.
            Some(start) => unsafe {
                let whole = array(shapes, batch.tensors.len(), "shapes")?[index];
                Shard::new(tensor, start, array(whole, start.len(), "a shard's whole shape")?)
            },
        };
        shards.push((name, shard));
    }
    Ok(shards)
}

/// Offers the weights called `name` on `node`. Freeing the handle withdraws them.
///
/// It keeps the last `keep` versions, from 1 to 16, each as a copy. The copy of a GPU's tensor is on that GPU, unless
/// `on_host` is true.
#[unsafe(no_mangle)]
pub extern "C" fn fw_publisher_new(
    node: fw_handle,
    name: fw_string,
    keep: usize,
    on_host: bool,
    publisher: Option<&mut fw_handle>,
) -> fw_status {
    let options = PublisherOptions::new().keep(keep).on_host(on_host);
    let make = || Publisher::new_with(&*get::<Node>(node)?, name.get("the name")?, options).map(Exclusive::new);
    call(|| create(publisher, make))
}

/// Copies `count` tensors as this rank's part of `version`, which must be higher than its last.
///
/// A tensor that has a `start` is a shard, and its entry of `shapes` points to the `ndim` extents of the whole. If none
/// has, `shapes` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_publisher_publish(
    publisher: fw_handle,
    version: u64,
    names: *const fw_string,
    tensors: *const fw_tensor,
    shapes: *const *const usize,
    count: usize,
    timeout: f64,
) -> fw_status {
    blocking(timeout, || {
        let publisher = get::<Exclusive<Publisher>>(publisher)?;
        // SAFETY: the caller vouches for the arrays.
        let batch = unsafe { Batch::new(names, tensors, count) }?;
        // SAFETY: as above.
        let shards = unsafe { shards(&batch, shapes, false) }?;
        publisher.with(|publisher| publisher.publish(version, shards))
    })
}

/// Subscribes to the weights called `name`, given the addresses of the `count` publishers' nodes. It does not wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_subscriber_new(
    node: fw_handle,
    name: fw_string,
    addresses: *const fw_string,
    count: usize,
    subscriber: Option<&mut fw_handle>,
) -> fw_status {
    call(|| {
        create(subscriber, || {
            // SAFETY: the caller vouches for the array.
            let addresses = unsafe { strings(addresses, count, "an address") }?;
            Subscriber::new(&*get::<Node>(node)?, name.get("the name")?, addresses).map(Exclusive::new)
        })
    })
}

/// Waits for the version that `wanted` and `version` describe, and fills `count` tensors with their parts of it.
///
/// The tensors are as for `fw_publisher_publish`. `fetched` gets the version's number, and may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_subscriber_fetch(
    subscriber: fw_handle,
    wanted: fw_wanted,
    version: u64,
    names: *const fw_string,
    tensors: *const fw_tensor,
    shapes: *const *const usize,
    count: usize,
    timeout: f64,
    fetched: Option<&mut u64>,
) -> fw_status {
    blocking(timeout, || {
        let subscriber = get::<Exclusive<Subscriber>>(subscriber)?;
        let wanted = match wanted {
            FW_NEWEST => Version::Newest,
            FW_NEWER_THAN => Version::NewerThan(version),
            FW_EXACTLY => Version::Exactly(version),
            _ => return Err(Error::InvalidArgument(format!("{wanted} is not a way to ask for a version"))),
        };
        // SAFETY: the caller vouches for the arrays.
        let batch = unsafe { Batch::new(names, tensors, count) }?;
        // SAFETY: as above.
        let shards = unsafe { shards(&batch, shapes, true) }?;
        give(fetched, subscriber.with(|subscriber| subscriber.fetch(shards, wanted))?);
        Ok(())
    })
}

fn give_version(found: Option<u64>, exists: Option<&mut bool>, version: Option<&mut u64>) -> Result<()> {
    *required(exists, "exists")? = found.is_some();
    give(version, found.unwrap_or(0));
    Ok(())
}

/// Gives the highest version that every publisher has now, if one `exists`. It does not wait for a version.
#[unsafe(no_mangle)]
pub extern "C" fn fw_subscriber_newest(
    subscriber: fw_handle,
    timeout: f64,
    exists: Option<&mut bool>,
    version: Option<&mut u64>,
) -> fw_status {
    blocking(timeout, || {
        give_version(get::<Exclusive<Subscriber>>(subscriber)?.with(Subscriber::newest)?, exists, version)
    })
}

/// Gives the version of the last fetch. None `exists` after a fetch that failed when it had changed a byte.
#[unsafe(no_mangle)]
pub extern "C" fn fw_subscriber_version(
    subscriber: fw_handle,
    exists: Option<&mut bool>,
    version: Option<&mut u64>,
) -> fw_status {
    blocking(FW_DEFAULT_TIMEOUT, || {
        let held = get::<Exclusive<Subscriber>>(subscriber)?.with(|subscriber| Ok(subscriber.version()))?;
        give_version(held, exists, version)
    })
}
