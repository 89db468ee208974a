//! Our mappings of the GPU memory of a peer on this host.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use super::Session;
use super::gpu_route::{asked_route, note_staged, refuse};
use super::message::{Description, GpuPlacement, Request, shortened};
use crate::config::GpuRoute;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::cuda::{PATIENCE, UNMAPPING};
use crate::memory::on_gpu::Export;
use crate::memory::{Extent, Region};
use crate::sys::{lock, try_lock};
use crate::transport::{GpuReach, Route};

/// Each of the peer's allocations is mapped once, and for as long as some segment of it has not been revoked.
///
/// Its owner may free an allocation once we have acknowledged, and CUDA forbids that while it is open here. So only
/// this table and the copies in flight hold a mapping, never a handle of the program's, and one is opened only under
/// the lock that an acknowledgement takes first.
pub(super) struct GpuImports {
    session: Arc<Session>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// By the peer's id for a region, and for a segment.
    regions: HashMap<u64, Weak<Region>>,
    segments: HashMap<u64, Arc<Extent>>,
}

/// Where a segment lies in one of the peer's allocations.
struct Place<'a> {
    segment: u64,
    /// The segment that it is an alias of. That holds the mapping too, so that the next alias finds it.
    parent: Option<u64>,
    export: &'a Export,
    region: u64,
    offset: usize,
    len: usize,
}

impl GpuImports {
    pub fn new(session: &Arc<Session>) -> Self {
        Self { session: session.clone(), table: Mutex::default() }
    }

    /// Takes the route that the owner offers, or else stages. `is_gone` says whether a segment has been revoked.
    pub async fn reach(
        &self,
        (name, description): (&str, &Description),
        offer: &GpuPlacement,
        is_gone: impl Fn(u64) -> bool,
    ) -> Result<GpuReach> {
        let (segment, len) = (description.id, description.meta.bytes);
        let reason = match *offer {
            GpuPlacement::Direct { nearest_rails } if self.session.route().is_some_and(Route::has_device) => {
                return Ok(GpuReach::Direct { nearest_rails });
            }
            GpuPlacement::Ipc { ref export, region, offset, parent } if self.session.is_local => {
                match self.map(Place { segment, parent, export, region, offset, len }, &is_gone).await? {
                    Ok(extent) => return Ok(GpuReach::Ipc(extent)),
                    Err(error) if asked_route(&self.session)? == GpuRoute::Ipc => {
                        return Err(refuse(GpuRoute::Ipc, name, &error.to_string()));
                    }
                    Err(error) => Some(error.to_string()),
                }
            }
            GpuPlacement::Staged { ref reason } => reason.clone(),
            _ => return Err(self.session.violated("it offered a route that this transport does not have")),
        };
        if let Some(reason) = reason.filter(|_| !is_gone(segment)) {
            note_staged(&self.session, name, shortened(&reason));
        }
        Ok(GpuReach::Staged)
    }

    /// The inner error is a reason to stage.
    async fn map(&self, place: Place<'_>, is_gone: &impl Fn(u64) -> bool) -> Result<Result<Weak<Extent>>> {
        if let Some(held) = self.hold(&place, is_gone, None).transpose() {
            return Ok(held);
        }
        let mut import = match place.export.import(place.region, &self.session.context.registry.gpus) {
            Ok(import) => import,
            Err(error) => return Ok(Err(error)),
        };
        while let Some(part) = import.missing_part() {
            let request = Request::MapOnGpu { segment: place.segment, part };
            let file = match self.session.call(|| "its GPU memory".into(), request).await {
                Ok((_, file)) => file.ok_or_else(|| Error::os("receive it", "recvmsg", rustix::io::Errno::MFILE)),
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Exhausted) => Err(error),
                Err(error) => return Err(error),
            };
            if let Err(error) = file.and_then(|file| import.add_part(&file)) {
                return Ok(Err(error));
            }
        }
        let held = self.hold(&place, is_gone, Some(Box::new(|| import.finish())));
        Ok(held.map(|held| held.expect("it was given a way to open the region")))
    }

    /// Lists a segment whose region is mapped, or else can be by `open`.
    fn hold(
        &self,
        place: &Place<'_>,
        is_gone: &impl Fn(u64) -> bool,
        open: Option<Box<dyn FnOnce() -> Result<Arc<Region>> + '_>>,
    ) -> Result<Option<Weak<Extent>>> {
        let mut table = lock(&self.table);
        if is_gone(place.segment) {
            return Err(Error::Unavailable("it has been released".into()));
        }
        let region = match (table.regions.get(&place.region).and_then(Weak::upgrade), open) {
            (Some(region), _) => region,
            (None, Some(open)) => open()?,
            (None, None) => return Ok(None),
        };
        let outside = || Error::Protocol("it lies outside its allocation".into());
        let extent = Arc::new(region.extent(place.offset, place.len, None).ok_or_else(outside)?);
        if table.regions.len() == table.regions.capacity() {
            table.regions.retain(|_, region| region.strong_count() > 0);
        }
        table.regions.insert(place.region, Arc::downgrade(&region));
        if let Some(parent) = place.parent.filter(|&parent| !is_gone(parent)) {
            table.segments.entry(parent).or_insert_with(|| Arc::new(region.extent(0, 0, None).expect("it is empty")));
        }
        let listed = table.segments.entry(place.segment).or_insert_with(|| extent.clone());
        // It has been listed only as a parent.
        if listed.len() != place.len {
            *listed = extent;
        }
        Ok(Some(Arc::downgrade(listed)))
    }

    /// Whether [`let_go`](Self::let_go) must precede the acknowledgement of this revocation. It does not block.
    pub fn may_hold(&self, segment: u64) -> bool {
        try_lock(&self.table).is_none_or(|table| table.segments.contains_key(&segment))
    }

    /// Runs `then` once that segment holds no mapping. No copy may be using it.
    ///
    /// Another segment of the allocation may be acknowledged meanwhile. Its owner keeps the memory for this one.
    pub fn let_go(&self, segment: u64, then: impl FnOnce() + Send + 'static) {
        let held = lock(&self.table).segments.remove(&segment).map(|extent| extent.region.clone());
        match held.and_then(Arc::into_inner) {
            Some(region) => UNMAPPING.run(move || {
                drop(region);
                then();
            }),
            None => then(),
        }
    }

    /// Lets go of all, once the queues have stopped. The peer must hear of the end, so no kernel holds this up for
    /// long.
    pub fn detach(&self) {
        let mut table = lock(&self.table);
        // The last region stays listed, since what has left `segments` may not be unmapped yet.
        if !table.regions.is_empty() {
            let segments = std::mem::take(&mut table.segments);
            // Under the lock, so that a second caller waits behind it too.
            UNMAPPING.run(move || drop(segments));
            drop(table);
            UNMAPPING.catch_up(PATIENCE);
        }
    }
}
