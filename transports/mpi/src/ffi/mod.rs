//! Safe forms of the MPI calls that the transport makes. Section numbers are those of MPI 4.1.

mod collective;
mod lifetime;
mod receive;
mod transfer;

use std::ffi::{CStr, c_int};

use mpi_sys as sys;
use rankwire_core::{Error, Result};

pub use collective::MpiComm;
pub(crate) use collective::{Channel, Collective};
pub use lifetime::version;
pub(crate) use lifetime::{Level, Stage};
pub(crate) use receive::{MESSAGE_CAPACITY, Message, MessageBuffer, Receive};
pub(crate) use transfer::{Direction, Step, Transfer};

/// The right to call MPI. The only one is behind the registry's lock, so no two of our calls overlap (section 11.6.2).
pub(crate) struct Calls(());

impl Calls {
    pub const ONLY: Calls = Calls(());
}

/// A request that MPI has not completed.
struct Request(sys::MPI_Request);

// SAFETY: at the levels that we accept, any thread may complete a request, as long as only one tries at a time.
unsafe impl Send for Request {}

impl Request {
    /// Makes a nonblocking `call`, which is given the place for its request.
    #[inline(always)]
    fn start(name: &str, call: impl FnOnce(*mut sys::MPI_Request) -> c_int) -> Result<Request> {
        // SAFETY: a constant.
        let mut request = unsafe { sys::RSMPI_REQUEST_NULL };
        check(name, call(&mut request)).map(|()| Request(request))
    }

    /// The status, if it is complete. MPI has then freed it, and let go of its buffer (section 3.7.3).
    #[inline(always)]
    fn test(&mut self, _: &mut Calls) -> Result<Option<sys::MPI_Status>> {
        // SAFETY: a status is plain integers.
        let (mut done, mut status) = (0, unsafe { std::mem::zeroed() });
        // SAFETY: the request is live, or the null request that MPI left in its place.
        check("MPI_Test", unsafe { sys::MPI_Test(&mut self.0, &mut done, &mut status) })?;
        Ok((done != 0).then_some(status))
    }
}

#[inline(always)]
fn check(call: &str, code: c_int) -> Result<()> {
    if code == sys::MPI_SUCCESS as c_int { Ok(()) } else { Err(failure(call, code)) }
}

#[cold]
fn failure(call: &str, code: c_int) -> Error {
    let (mut text, mut len) = (vec![0u8; sys::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer has the size that MPI asks for.
    unsafe { sys::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    Error::transport(format_args!("{call} failed: {}", words(&text)))
}

/// A C string on one line.
fn words(text: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(text).unwrap_or_default().to_string_lossy();
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
