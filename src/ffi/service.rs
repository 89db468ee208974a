//! The tensor service. A worker's caller fetches each request and answers it, so no foreign code runs on our threads.

use std::convert::identity;
use std::ffi::c_void;
use std::sync::Arc;

use super::arguments::{array, fw_string, give, required, strings};
use super::buffer::{self, fw_dtype};
use super::call::{FW_DEFAULT_TIMEOUT, blocking, call, fw_status};
use super::handle::{Blob, Exclusive, Object, Remains, create, create_if_any, fw_handle, get, insert, share};
use super::outcome::{InFlight, Outcome};
use super::settings::config;
use crate::train::service::request_queue::{ReplyHandle, RequestQueue};
use crate::train::service::{Client, ClientOptions, Tensors, Verb};
use crate::{Error, Result};

/// As a worker's number: whichever is least busy.
pub const FW_ANY_WORKER: isize = -1;

type Bundle = Exclusive<Tensors>;

impl Object for Bundle {
    const KIND: &'static str = "set of tensors";
    const MAY_BLOCK_IN_DROP: bool = false;
}

struct Worker(RequestQueue);

impl Drop for Worker {
    fn drop(&mut self) {
        // The last reference may go inside a call that freeing the worker has interrupted.
        crate::sys::detached(std::time::Duration::MAX, || self.0.close());
    }
}

impl Object for Worker {
    const KIND: &'static str = "worker";
}

impl Object for Exclusive<ReplyHandle> {
    const KIND: &'static str = "request";
    const MAY_BLOCK_IN_DROP: bool = false;
}

impl Object for Client {
    const KIND: &'static str = "client";
}

pub(super) type PendingCall = InFlight<Outcome<Tensors, Arc<Bundle>>>;

impl Object for PendingCall {
    const KIND: &'static str = "client's call";

    fn dispose(self: Arc<Self>, _delivers: bool) -> Option<Remains> {
        self.free()
    }
}

/// Makes an empty set of named tensors.
#[unsafe(no_mangle)]
pub extern "C" fn fw_tensors_new(tensors: Option<&mut fw_handle>) -> fw_status {
    call(|| create(tensors, || Ok(Bundle::new(Tensors::new()))))
}

/// Adds a copy of the `size` bytes at `data`, as a tensor with `ndim` extents.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_tensors_insert(
    tensors: fw_handle,
    name: fw_string,
    dtype: fw_dtype,
    shape: *const usize,
    ndim: usize,
    data: *const c_void,
    size: usize,
) -> fw_status {
    call(|| {
        // SAFETY: the caller vouches for the arrays.
        let (shape, data) = unsafe { (array(shape, ndim, "the shape")?, array(data.cast(), size, "the data")?) };
        get::<Bundle>(tensors)?
            .with(|tensors| tensors.insert_bytes(name.get("the name")?, buffer::dtype(dtype)?, shape, data))
    })
}

/// Gives a blob that lists the names.
#[unsafe(no_mangle)]
pub extern "C" fn fw_tensors_names(tensors: fw_handle, blob: Option<&mut fw_handle>) -> fw_status {
    call(|| create(blob, || get::<Bundle>(tensors)?.with(|tensors| Ok(Blob::list(tensors.names())))))
}

/// Shows one tensor. The pointers are valid until the set is changed or freed. Any of the four places may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_tensors_view(
    tensors: fw_handle,
    name: fw_string,
    dtype: Option<&mut fw_dtype>,
    shape: Option<&mut *const usize>,
    ndim: Option<&mut usize>,
    data: Option<&mut *const c_void>,
) -> fw_status {
    let show = |tensors: &mut Tensors| {
        let name = name.get("the name")?;
        give(dtype, tensors.dtype(name)? as fw_dtype);
        give(shape, tensors.shape(name)?.as_ptr());
        give(ndim, tensors.shape(name)?.len());
        give(data, tensors.bytes(name)?.as_ptr().cast());
        Ok(())
    };
    call(|| get::<Bundle>(tensors)?.with(show))
}

/// Starts a worker on `host:port`. The settings are as for `fw_node_listen`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_worker_start(
    address: fw_string,
    settings: *const fw_string,
    count: usize,
    worker: Option<&mut fw_handle>,
) -> fw_status {
    // SAFETY: the caller vouches for the array.
    let open = || RequestQueue::open(address.get("the address")?, &unsafe { config(settings, count) }?);
    blocking(FW_DEFAULT_TIMEOUT, || create(worker, || open().map(Worker)))
}

/// Gives a blob with the text that clients connect to.
#[unsafe(no_mangle)]
pub extern "C" fn fw_worker_address(worker: fw_handle, blob: Option<&mut fw_handle>) -> fw_status {
    call(|| create(blob, || Ok(Blob::new(get::<Worker>(worker)?.0.node.address()))))
}

/// Waits for the next request, which is 0 once the worker is to stop. `inputs` is 0 if it asks for the end of a pass.
#[unsafe(no_mangle)]
pub extern "C" fn fw_worker_next(
    worker: fw_handle,
    timeout: f64,
    inputs: Option<&mut fw_handle>,
    request: Option<&mut fw_handle>,
) -> fw_status {
    let next = || {
        let (worker, inputs) = (get::<Worker>(worker)?, required(inputs, "inputs")?);
        *inputs = 0;
        Ok(worker.0.next()?.map(|request| {
            if request.verb == Verb::Call {
                *inputs = insert(Bundle::new(request.inputs));
            }
            Exclusive::new(request.reply)
        }))
    };
    blocking(timeout, || create_if_any(request, next))
}

/// Answers a request with `outputs`, which is left empty, or with `error` if that is not NULL.
#[unsafe(no_mangle)]
pub extern "C" fn fw_request_reply(request: fw_handle, outputs: fw_handle, error: fw_string) -> fw_status {
    let answer = |reply: &mut ReplyHandle| {
        reply.send(match error.optional("the error")? {
            Some(error) => Err(error.into()),
            None => Ok(get::<Bundle>(outputs)?.with(|outputs| Ok(std::mem::take(outputs)))?),
        });
        Ok(())
    };
    call(|| get::<Exclusive<ReplyHandle>>(request)?.with(answer))
}

/// Has `fw_worker_next` give no more requests. `fw_free` then delivers the replies and frees the port.
#[unsafe(no_mangle)]
pub extern "C" fn fw_worker_stop(worker: fw_handle) -> fw_status {
    call(|| get::<Worker>(worker).map(|worker| worker.0.stop()))
}

/// Connects to `worker_count` workers, each of which may have `in_flight` calls unanswered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fw_client_connect(
    workers: *const fw_string,
    worker_count: usize,
    in_flight: usize,
    settings: *const fw_string,
    count: usize,
    timeout: f64,
    client: Option<&mut fw_handle>,
) -> fw_status {
    blocking(timeout, || {
        // SAFETY: the caller vouches for the arrays.
        let (workers, config) = unsafe { (strings(workers, worker_count, "an address")?, config(settings, count)?) };
        create(client, || Client::connect_with(workers, ClientOptions::new().in_flight(in_flight).config(config)))
    })
}

fn chosen(worker: isize) -> Result<Option<usize>> {
    let number = || usize::try_from(worker).map_err(|_| Error::InvalidArgument(format!("there is no worker {worker}")));
    (worker != FW_ANY_WORKER).then(number).transpose()
}

/// Sends a call to a worker, or to `FW_ANY_WORKER`, and gives a handle for `fw_client_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_client_call_async(
    client: fw_handle,
    worker: isize,
    inputs: fw_handle,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    let send = |client: &Client| get::<Bundle>(inputs)?.with(|inputs| client.send(chosen(worker)?, Verb::Call, inputs));
    blocking(timeout, || create(pending, || send(&*get(client)?).map(|call| PendingCall::new(call, identity))))
}

/// Asks a worker to return and zero what it accumulated, and gives a handle for `fw_client_wait`.
#[unsafe(no_mangle)]
pub extern "C" fn fw_client_end_pass_async(
    client: fw_handle,
    worker: usize,
    timeout: f64,
    pending: Option<&mut fw_handle>,
) -> fw_status {
    let send = || get::<Client>(client)?.send(Some(worker), Verb::EndPass, &Tensors::new());
    blocking(timeout, || create(pending, || send().map(|call| PendingCall::new(call, identity))))
}

/// Waits for a call's outputs. A handler's failure is `FW_HANDLER`. Each wait gives a new handle of the same outputs.
#[unsafe(no_mangle)]
pub extern "C" fn fw_client_wait(pending: fw_handle, timeout: f64, outputs: Option<&mut fw_handle>) -> fw_status {
    blocking(timeout, || {
        let outputs = required(outputs, "the place for the new handle")?;
        *outputs = 0;
        let pending = get::<PendingCall>(pending)?;
        *outputs = share(pending.call.with(|call| call.wait(|given| Arc::new(Bundle::new(given))).cloned())?);
        Ok(())
    })
}

/// Stops a worker after this client's earlier calls to it.
#[unsafe(no_mangle)]
pub extern "C" fn fw_client_stop(client: fw_handle, worker: usize, timeout: f64) -> fw_status {
    blocking(timeout, || get::<Client>(client)?.stop(worker))
}

/// Stops all the workers that are left.
#[unsafe(no_mangle)]
pub extern "C" fn fw_client_stop_all(client: fw_handle, timeout: f64) -> fw_status {
    blocking(timeout, || get::<Client>(client)?.stop_all())
}

/// Gives a blob that holds a `size_t` for each worker that takes calls.
#[unsafe(no_mangle)]
pub extern "C" fn fw_client_live_workers(client: fw_handle, blob: Option<&mut fw_handle>) -> fw_status {
    call(|| create(blob, || Ok(Blob::new(bytemuck::cast_slice::<_, u8>(&get::<Client>(client)?.live_workers())))))
}
