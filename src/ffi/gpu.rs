//! The caller's CUDA streams, and the routes to GPU memory.

use std::ffi::c_void;

use super::arguments::required;
use super::call::{call, fw_status};
use super::handle::{fw_handle, get};
use crate::memory::cuda::caller::set_stream;
use crate::{Byte, CudaStream, GpuRoute, RemoteSegment};

/// How bytes reach a peer's segment: `FW_ROUTE_NONE` for the host's memory, and else one of the others.
pub type fw_route = u32;
pub const FW_ROUTE_NONE: fw_route = 0;
pub const FW_ROUTE_IPC: fw_route = 1;
pub const FW_ROUTE_GPUDIRECT: fw_route = 2;
pub const FW_ROUTE_STAGED: fw_route = 3;

/// Makes `stream` this thread's stream on the GPU of that ordinal. NULL, the default, is the legacy default stream.
///
/// A call that uses memory of that GPU comes after the work that is queued on the stream. The stream must be of the
/// GPU's primary context. It must exist until it is replaced, and until the futures that were started under it are
/// done.
///
/// It starts the driver, and fails if this process cannot use that GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_set_cuda_stream(ordinal: u32, stream: *mut c_void) -> fw_status {
    // SAFETY: the caller vouches for the stream.
    call(|| set_stream(unsafe { CudaStream::from_raw(ordinal, stream) }))
}

/// Gives the route to a remote segment.
#[unsafe(no_mangle)]
pub extern "C" fn fw_remote_route(remote: fw_handle, route: Option<&mut fw_route>) -> fw_status {
    call(|| {
        *required(route, "the route")? = match get::<RemoteSegment<Byte>>(remote)?.route() {
            None | Some(GpuRoute::Auto) => FW_ROUTE_NONE,
            Some(GpuRoute::Ipc) => FW_ROUTE_IPC,
            Some(GpuRoute::GpuDirect) => FW_ROUTE_GPUDIRECT,
            Some(GpuRoute::Staged) => FW_ROUTE_STAGED,
        };
        Ok(())
    })
}
