//! Handles UCX's log messages, which it would print on standard output.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use rankwire_ucx_sys::{self as sys, Ucx};

use crate::config::{is_set, is_tuned_setting};

/// The most messages in [`ERRORS`]. The first one usually has the cause, and the later ones its consequences.
const MAX_ERROR_COUNT: usize = 3;

/// The first errors that UCX logged since [`take_errors`]. They say far more than a status code.
static ERRORS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Neither the user nor the host program has asked for UCX's messages.
static QUIET: AtomicBool = AtomicBool::new(false);

/// `loaded_by_host` says that the program had loaded UCX before, and so has chosen its logging.
pub(crate) fn install_handler(ucx: &Ucx, loaded_by_host: bool) {
    QUIET.store(!loaded_by_host && !["LOG_LEVEL", "LOG_LEVEL_TRIGGER", "LOG_FILE"].into_iter().any(is_set), Relaxed);
    // SAFETY: it appends to a fixed table, and the handler may be called from any thread.
    unsafe { ucx.ucs_log_push_handler(Some(handle_message)) };
}

pub(crate) fn take_errors() -> Vec<String> {
    std::mem::take(&mut *ERRORS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Whether `text` is UCX 1.13's warning about our own settings, for transports that are not in use.
fn is_unused_tuning_warning(text: &str) -> bool {
    text.starts_with("invalid configuration") && text.split([' ', ',', '=']).any(is_tuned_setting)
}

unsafe extern "C" fn handle_message(
    _file: *const c_char,
    _line: c_uint,
    _function: *const c_char,
    level: sys::ucs_log_level_t,
    _component: *const sys::ucs_log_component_config_t,
    format: *const c_char,
    arguments: sys::va_list,
) -> sys::ucs_log_func_rc_t {
    unsafe extern "C" {
        fn vsnprintf(text: *mut c_char, len: usize, format: *const c_char, arguments: sys::va_list) -> c_int;
    }
    let mut text = [0u8; 512];
    // SAFETY: UCX passes a format with its arguments, and the length is the buffer's.
    unsafe { vsnprintf(text.as_mut_ptr().cast(), text.len(), format, arguments) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    if level == sys::UCS_LOG_LEVEL_FATAL {
        tracing::error!("UCX: {text}");
        // UCX's default handler prints it on standard error and aborts. The code that logged it relies on that.
        return sys::UCS_LOG_FUNC_RC_CONTINUE;
    }
    tracing::debug!(level, "UCX: {text}");
    let is_suppressed = QUIET.load(Relaxed) || is_unused_tuning_warning(&text);
    if level == sys::UCS_LOG_LEVEL_ERROR {
        let mut errors = ERRORS.lock().unwrap_or_else(PoisonError::into_inner);
        if errors.len() < MAX_ERROR_COUNT && !errors.iter().any(|error| *error == text) {
            errors.push(text.into_owned());
        }
    }
    if is_suppressed { sys::UCS_LOG_FUNC_RC_STOP } else { sys::UCS_LOG_FUNC_RC_CONTINUE }
}
