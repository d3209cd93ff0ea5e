//! A UCP context with its one worker, and the handles that come from it.
//!
//! What this relies on, from `ucp.h` and `ucp_def.h`:
//!
//! - A worker in the serialised mode may be used by any thread, one at a time. Every call here takes `&mut Worker`.
//! - An active message's header and data belong to UCX until its request completes, and a request must be freed.
//! - A send that is forced to complete at once either does, or fails for lack of resources having sent nothing.
//! - Eager data is valid only during the callback. A rendezvous descriptor lasts, if the callback returns "in
//!   progress", until it is received or released.
//! - Callbacks must not drive the worker. Ours only note what happened.
//! - With the peer error mode, sends complete even if the peer fails, and an endpoint may be closed by force.
//! - The descriptor wakes only for events after a successful arming, and only once the worker has been drained.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null, null_mut};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicI8};
use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};
use rankwire_core::{Buffer, Result};
use rankwire_ucx_sys::{self as sys, Ucx};

use crate::address::PeerAddress;
use crate::config::{Devices, apply_tuning, is_set};
use crate::library::{attempt, describe, get_version, prepare_transports};

/// Up to this length a message is eager, and past the next it is not. In between, UCX chooses. It would go on with
/// eager messages on TCP, not knowing that we would have to copy them twice more.
const ALWAYS_EAGER: usize = 8 << 10;
const NEVER_EAGER: usize = 255 << 10;

/// The one active message id that we use.
const ID: u32 = 0;

/// The start of every active message's header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    /// The length of the buffer of which the data is a fragment. Zero ends the stream.
    pub len: u64,
    /// The alignment to allocate that buffer with.
    pub align: u64,
    /// The index of the sending process.
    pub source: u32,
    /// The active message's index in its stream. UCX does not promise to keep them in order.
    pub sequence: u32,
}

/// An active message that has come in.
pub(crate) struct Arrival {
    pub envelope: Envelope,
    /// The rest of its header: the bytes of the stream that precede the data.
    pub prefix: Vec<u8>,
    pub data: Data,
}

pub(crate) enum Data {
    Eager(Buffer),
    /// Still with its sender.
    Rendezvous(Descriptor, usize),
    /// It could not be copied.
    OutOfMemory,
}

pub(crate) struct Descriptor(*mut c_void);
/// An operation that UCX has yet to complete.
pub(crate) struct Request(NonNull<c_void>);

pub(crate) struct Endpoint {
    handle: sys::ucp_ep_h,
    fault: Arc<Fault>,
}

// SAFETY: these handles are used only through their worker's `&mut` methods.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Send for Request {}
// SAFETY: as above.
unsafe impl Send for Endpoint {}

/// Where UCX reports an endpoint's failure, possibly from its own thread.
struct Fault {
    status: AtomicI8,
    callback_state: Arc<CallbackState>,
}

/// What the callbacks write.
#[derive(Default)]
struct CallbackState {
    arrivals: Mutex<VecDeque<Arrival>>,
    arrived: AtomicBool,
    faulted: AtomicBool,
}

/// The size of a job, by which UCX chooses transports: above 256 endpoints it prefers InfiniBand's DC or UD to RC.
#[derive(Clone, Copy, Debug)]
pub struct JobSize {
    /// The number of processes in the job. Unlike the number of endpoints, it is equal in all, so all choose alike.
    pub process_count: usize,
    /// How many of them are on this machine, and share its devices' bandwidth.
    pub machine_process_count: usize,
}

/// A process's UCX worker, before it is [connected](crate::Ucx::new).
pub struct Worker {
    ucx: &'static Ucx,
    context: sys::ucp_context_h,
    handle: sys::ucp_worker_h,
    callback_state: Arc<CallbackState>,
    /// Kept for as long as a callback could come.
    faults: Vec<Arc<Fault>>,
    /// The user has said where rendezvous begins.
    users_threshold: bool,
}

// SAFETY: the worker is in the serialised mode, and the context has no other.
unsafe impl Send for Worker {}

/// An operation's start: complete, under way, or failed for this reason.
pub(crate) type Started = Result<Option<Request>, String>;

impl Worker {
    /// Loads UCX if need be, and opens the devices that it chooses.
    pub fn new(job_size: JobSize, devices: Devices) -> Result<Worker> {
        let ucx = prepare_transports()?;
        let (callback_state, faults, users_threshold) = (Arc::default(), Vec::new(), is_set("RNDV_THRESH"));
        let mut worker =
            Worker { ucx, context: null_mut(), handle: null_mut(), callback_state, faults, users_threshold };
        worker.open_context(job_size, devices)?;
        let params = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        // SAFETY: the context is open, and the mask names the fields that are set.
        attempt(ucx, "make a worker", || unsafe {
            ucx.ucp_worker_create(worker.context, &params, &mut worker.handle)
        })?;
        let params = sys::ucp_am_handler_param_t {
            field_mask: (sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                | sys::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG)
                .into(),
            id: ID,
            flags: sys::UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message),
            arg: Arc::as_ptr(&worker.callback_state).cast_mut().cast(),
        };
        // SAFETY: the callback state outlives the worker.
        attempt(ucx, "take active messages", || unsafe { ucx.ucp_worker_set_am_recv_handler(worker.handle, &params) })?;
        Ok(worker)
    }

    fn open_context(&mut self, job_size: JobSize, devices: Devices) -> Result<()> {
        let (ucx, mut config) = (self.ucx, null_mut());
        // SAFETY: with no prefix and no file, it reads the `UCX_*` variables.
        attempt(ucx, "read its settings", || unsafe { ucx.ucp_config_read(null(), null(), &mut config) })?;
        // SAFETY: the settings were just read.
        unsafe { apply_tuning(ucx, config, job_size.machine_process_count, devices) };
        let params = sys::ucp_params_t {
            field_mask: (sys::UCP_PARAM_FIELD_FEATURES
                | sys::UCP_PARAM_FIELD_ESTIMATED_NUM_EPS
                | sys::UCP_PARAM_FIELD_ESTIMATED_NUM_PPN)
                .into(),
            estimated_num_eps: job_size.process_count,
            estimated_num_ppn: job_size.machine_process_count,
            features: (sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP).into(),
            ..Default::default()
        };
        // SAFETY: the version is that of the bindings, and the settings are not needed after this call.
        let opened = attempt(ucx, "start", || unsafe {
            ucx.ucp_init_version(sys::UCP_API_MAJOR, sys::UCP_API_MINOR, &params, config, &mut self.context)
        });
        // SAFETY: they were read above.
        unsafe { ucx.ucp_config_release(config) };
        opened
    }

    /// What another process needs in order to reach this worker.
    pub fn get_address(&mut self) -> Result<Vec<u8>> {
        self.get_peer_address()?.encode()
    }

    pub(crate) fn get_peer_address(&mut self) -> Result<PeerAddress> {
        let (ucx, mut address, mut len) = (self.ucx, null_mut(), 0);
        // SAFETY: the worker is live.
        attempt(ucx, "give its address", || unsafe {
            ucx.ucp_worker_get_address(self.handle, &mut address, &mut len)
        })?;
        // SAFETY: the address is `len` bytes long until it is released.
        unsafe {
            let bytes = std::slice::from_raw_parts(address.cast::<u8>(), len).to_vec();
            ucx.ucp_worker_release_address(self.handle, address);
            Ok(PeerAddress::new(get_version(ucx), bytes))
        }
    }

    /// A descriptor that is readable when an [armed](Worker::arm) worker has something to do.
    pub(crate) fn open_event_descriptor(&mut self) -> Result<OwnedFd> {
        let (ucx, mut fd) = (self.ucx, -1);
        // SAFETY: the worker is live, and was made with the wake-up feature.
        attempt(ucx, "give its event descriptor", || unsafe { ucx.ucp_worker_get_efd(self.handle, &mut fd) })?;
        // SAFETY: it is open for as long as the worker.
        Ok(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?)
    }

    pub(crate) fn connect(&mut self, rank: usize, address: &PeerAddress) -> Result<Endpoint> {
        let fault = Arc::new(Fault { status: AtomicI8::new(sys::UCS_OK), callback_state: self.callback_state.clone() });
        self.faults.push(fault.clone());
        let params = sys::ucp_ep_params_t {
            field_mask: (sys::UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER)
                .into(),
            address: address.worker_address.as_ptr().cast(),
            err_mode: sys::UCP_ERR_HANDLING_MODE_PEER,
            err_handler: sys::ucp_err_handler_t { cb: Some(on_fault), arg: Arc::as_ptr(&fault).cast_mut().cast() },
            ..Default::default()
        };
        let (ucx, mut handle) = (self.ucx, null_mut());
        // SAFETY: the address is a worker's, and is read only during the call. The fault outlives the worker.
        attempt(ucx, &format!("reach rank {rank}"), || unsafe {
            ucx.ucp_ep_create(self.handle, &params, &mut handle)
        })?;
        Ok(Endpoint { handle, fault })
    }

    /// Returns whether anything happened.
    #[inline]
    pub(crate) fn progress(&mut self) -> bool {
        // SAFETY: the worker is live, and this is not inside a callback.
        unsafe { self.ucx.ucp_worker_progress(self.handle) != 0 }
    }

    /// Returns whether it is now safe to sleep on [`Worker::open_event_descriptor`].
    pub(crate) fn arm(&mut self) -> bool {
        // SAFETY: the worker is live.
        unsafe { self.ucx.ucp_worker_arm(self.handle) == sys::UCS_OK && !self.callback_state.arrived.load(Acquire) }
    }

    /// Swaps what has come in with the empty `arrivals`.
    #[inline]
    pub(crate) fn take_arrivals(&mut self, arrivals: &mut VecDeque<Arrival>) {
        if self.callback_state.arrived.load(Acquire) {
            let mut noted = self.callback_state.arrivals.lock().unwrap_or_else(PoisonError::into_inner);
            self.callback_state.arrived.store(false, Release);
            std::mem::swap(&mut *noted, arrivals);
        }
    }

    /// Whether any endpoint has failed since the last call.
    #[inline]
    pub(crate) fn take_faulted(&mut self) -> bool {
        self.callback_state.faulted.load(Acquire) && self.callback_state.faulted.swap(false, Acquire)
    }

    pub(crate) fn get_fault(&self, endpoint: &Endpoint) -> Option<String> {
        let status = endpoint.fault.status.load(Acquire);
        (status != sys::UCS_OK).then(|| describe(self.ucx, status))
    }

    /// Sends a message if UCX can have done with it before the call returns. Returns whether it could.
    #[inline]
    pub(crate) fn try_send(&mut self, to: &Endpoint, envelope: &Envelope, data: &[u8]) -> Result<bool, String> {
        let params = host_memory(sys::UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL);
        // SAFETY: with that flag there is never a request.
        let outcome = unsafe { self.start_send(to, bytemuck::bytes_of(envelope), data, &params) };
        if outcome.addr() as isize == sys::UCS_ERR_NO_RESOURCE.into() {
            Ok(false)
        } else {
            self.decode_status(outcome).map(|_| true)
        }
    }

    /// # Safety
    ///
    /// `header` and `data` must stay in place and unchanged until the request completes or the worker is dropped.
    pub(crate) unsafe fn send(&mut self, to: &Endpoint, header: &[u8], data: &[u8]) -> Started {
        let (flags, hint) = match data.len() {
            len if len > 0 && self.users_threshold => (0, 0),
            ..=ALWAYS_EAGER => (sys::UCP_AM_SEND_FLAG_EAGER, sys::UCP_OP_ATTR_FLAG_FAST_CMPL),
            NEVER_EAGER.. => (sys::UCP_AM_SEND_FLAG_RNDV, 0),
            _ => (0, 0),
        };
        let params = sys::ucp_request_param_t { flags, ..host_memory(sys::UCP_OP_ATTR_FIELD_FLAGS | hint) };
        // SAFETY: the caller answers for the memory.
        let outcome = unsafe { self.start_send(to, header, data, &params) };
        self.decode_status(outcome)
    }

    /// # Safety
    ///
    /// As for [`Worker::send`].
    #[inline]
    unsafe fn start_send(
        &mut self,
        to: &Endpoint,
        header: &[u8],
        data: &[u8],
        params: &sys::ucp_request_param_t,
    ) -> sys::ucs_status_ptr_t {
        let (header_start, data_start) = (header.as_ptr().cast(), data.as_ptr().cast());
        // SAFETY: the endpoint is open, and the caller answers for the memory.
        unsafe { self.ucx.ucp_am_send_nbx(to.handle, ID, header_start, header.len(), data_start, data.len(), params) }
    }

    /// # Safety
    ///
    /// `target` must be as long as the data. It must be left alone until the request succeeds, or else until the worker
    /// is dropped: a peer that we have given up on may still write to it.
    pub(crate) unsafe fn fetch(&mut self, data: Descriptor, target: *mut u8, len: usize) -> Started {
        // SAFETY: the descriptor is used once, and the caller answers for the memory.
        self.decode_status(unsafe {
            self.ucx.ucp_am_recv_data_nbx(self.handle, data.0, target.cast(), len, &host_memory(0))
        })
    }

    pub(crate) fn discard(&mut self, data: Data) {
        if let Data::Rendezvous(descriptor, _) = data {
            // SAFETY: the descriptor is used once.
            unsafe { self.ucx.ucp_am_data_release(self.handle, descriptor.0) };
        }
    }

    /// Starts to wait until the peer has all that was sent.
    pub(crate) fn flush(&mut self, endpoint: &Endpoint) -> Started {
        // SAFETY: the endpoint is open.
        self.decode_status(unsafe { self.ucx.ucp_ep_flush_nbx(endpoint.handle, &Default::default()) })
    }

    /// Closes an endpoint without waiting for its peer, and cancels its operations.
    pub(crate) fn force_close(&mut self, endpoint: Endpoint) {
        let (op_attr_mask, flags) = (sys::UCP_OP_ATTR_FIELD_FLAGS, sys::UCP_EP_CLOSE_FLAG_FORCE);
        let params = sys::ucp_request_param_t { op_attr_mask, flags, ..Default::default() };
        // SAFETY: the endpoint is closed once, and is in the peer error mode.
        let closing = self.decode_status(unsafe { self.ucx.ucp_ep_close_nbx(endpoint.handle, &params) });
        self.free_request(closing.ok().flatten());
    }

    /// Empties `request` once it has completed.
    pub(crate) fn poll_request(&mut self, request: &mut Option<Request>) -> Result<(), String> {
        let Some(Request(handle)) = request else { return Ok(()) };
        // SAFETY: the request has not been freed.
        let status = unsafe { self.ucx.ucp_request_check_status(handle.as_ptr()) };
        if status != sys::UCS_INPROGRESS {
            self.free_request(request.take());
        }
        if status < sys::UCS_OK { Err(describe(self.ucx, status)) } else { Ok(()) }
    }

    /// Gives up a request. Its operation goes on.
    pub(crate) fn free_request(&mut self, request: Option<Request>) {
        if let Some(Request(handle)) = request {
            // SAFETY: it is freed once, which is allowed in any state.
            unsafe { self.ucx.ucp_request_free(handle.as_ptr()) };
        }
    }

    /// UCX returns null, a request, or a small negative status.
    fn decode_status(&self, pointer: sys::ucs_status_ptr_t) -> Started {
        match sys::ucs_status_t::try_from(pointer.addr() as isize) {
            Ok(status @ sys::UCS_ERR_LAST..0) => Err(describe(self.ucx, status)),
            _ => Ok(NonNull::new(pointer).map(Request)),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: each is destroyed once, the worker before its context. That ends all of UCX's access to our memory.
        unsafe {
            if !self.handle.is_null() {
                self.ucx.ucp_worker_destroy(self.handle);
            }
            if !self.context.is_null() {
                self.ucx.ucp_cleanup(self.context);
            }
        }
    }
}

/// Parameters that spare UCX from finding out whether the memory is a GPU's.
fn host_memory(fields: u32) -> sys::ucp_request_param_t {
    let op_attr_mask = fields | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE;
    sys::ucp_request_param_t { op_attr_mask, memory_type: sys::UCS_MEMORY_TYPE_HOST, ..Default::default() }
}

unsafe extern "C" fn on_message(
    callback_state: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    params: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    if header_len < size_of::<Envelope>() {
        return sys::UCS_OK;
    }
    // SAFETY: the argument is the worker's callback state, the header has the length given, and UCX passes the parameters.
    let (callback_state, header, attributes) = unsafe {
        (
            &*callback_state.cast::<CallbackState>(),
            std::slice::from_raw_parts(header.cast(), header_len),
            (*params).recv_attr,
        )
    };
    let (envelope, prefix) = header.split_at(size_of::<Envelope>());
    let envelope: Envelope = bytemuck::pod_read_unaligned(envelope);
    let (data, status) = if attributes & u64::from(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) != 0 {
        (Data::Rendezvous(Descriptor(data), len), sys::UCS_INPROGRESS)
    } else {
        // SAFETY: eager data has the length given, and is valid during the call.
        let bytes = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(data.cast::<u8>(), len) } };
        (copy_aligned(bytes, envelope.align as usize).map_or(Data::OutOfMemory, Data::Eager), sys::UCS_OK)
    };
    let mut arrivals = callback_state.arrivals.lock().unwrap_or_else(PoisonError::into_inner);
    arrivals.push_back(Arrival { envelope, prefix: prefix.to_vec(), data });
    callback_state.arrived.store(true, Release);
    status
}

/// A long payload may become the user's vector, so it is aligned for its elements.
#[inline]
fn copy_aligned(bytes: &[u8], align: usize) -> Result<Buffer> {
    if align == 1 {
        return Ok(Buffer::from_vec(bytes.to_vec()));
    }
    let mut buffer = Buffer::zeroed(bytes.len(), align)?;
    buffer.copy_from_slice(bytes);
    Ok(buffer)
}

unsafe extern "C" fn on_fault(fault: *mut c_void, _: sys::ucp_ep_h, status: sys::ucs_status_t) {
    // SAFETY: the argument is the endpoint's fault, which the worker keeps.
    let fault = unsafe { &*fault.cast::<Fault>() };
    fault.status.store(status, Release);
    fault.callback_state.faulted.store(true, Release);
}
