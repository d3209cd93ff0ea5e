//! UCX's settings: those that we change, and those that the user has set.

use std::ffi::CString;

use rankwire_ucx_sys::{self as sys, Ucx};

/// Which devices UCX may open, unless the user's `UCX_TLS` selects transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Devices {
    /// InfiniBand and RoCE devices, so that UCX listens on no TCP port.
    Rdma,
    /// Those, TCP and shared memory.
    All,
}

/// A setting that differs from UCX's default.
struct Tuning {
    /// The names under which it is applied. Early versions know a transport's settings only without its prefix.
    names: &'static [&'static str],
    value: &'static str,
    /// The other variables with which a user may have chosen a value.
    aliases: &'static [&'static str],
}

const TUNING: &[Tuning] = &[
    // How often an idle endpoint is probed on transports that, unlike TCP, are not told of a peer's death.
    Tuning { names: &["KEEPALIVE_INTERVAL"], value: "500ms", aliases: &[] },
    // Endpoints that report failures move all TCP data in segments, which by default cost a system call every 8 KiB.
    // A chunk and its headers fit in one.
    Tuning {
        names: &["TCP_TX_SEG_SIZE", "TCP_RX_SEG_SIZE", "TX_SEG_SIZE", "RX_SEG_SIZE"],
        value: "520K",
        aliases: &[],
    },
    // A blocking `connect` to a port whose packets are dropped takes over two minutes, and no timeout interrupts it.
    Tuning { names: &["TCP_CONN_NB", "CONN_NB"], value: "y", aliases: &[] },
];

/// Without this, endpoints that report failures do not send through UCX's shared memory queues.
const SHARED_MEMORY_TUNING: Tuning =
    Tuning { names: &["MM_ERROR_HANDLING"], value: "y", aliases: &["POSIX_ERROR_HANDLING", "SYSV_ERROR_HANDLING"] };

/// UCX's `TLS` is its list of transports, in which `ib` stands for all that run on InfiniBand or RoCE.
const RDMA_TUNING: Tuning = Tuning { names: &["TLS"], value: "ib", aliases: &[] };

/// Whether the user has set this UCX variable, which then wins over our choice.
pub(crate) fn is_set(name: &str) -> bool {
    std::env::var_os(format!("UCX_{name}")).is_some()
}

pub(crate) fn is_tuned_setting(name: &str) -> bool {
    TUNING.iter().chain([&SHARED_MEMORY_TUNING]).any(|tuning| tuning.names.contains(&name))
}

/// # Safety
///
/// `config` must come from `ucp_config_read`, and not have been released.
pub(crate) unsafe fn apply_tuning(
    ucx: &Ucx,
    config: *mut sys::ucp_config_t,
    machine_process_count: usize,
    devices: Devices,
) {
    // All senders share a receiver's queue. One that is killed between reserving a slot and filling it blocks the queue
    // for the others forever. So the queues are used only with one sender, or if the user has chosen the transports.
    let shared_memory = (machine_process_count <= 2 || is_set("TLS")).then_some(&SHARED_MEMORY_TUNING);
    let rdma = (devices == Devices::Rdma).then_some(&RDMA_TUNING);
    for Tuning { names, value, aliases } in TUNING.iter().chain(shared_memory).chain(rdma) {
        if !names.iter().chain(*aliases).any(|name| is_set(name)) {
            for name in *names {
                let [name, value] = [*name, *value].map(|text| CString::new(text).unwrap_or_default());
                // SAFETY: it copies both strings. A version that lacks a setting refuses it, and runs without.
                unsafe { ucx.ucp_config_modify(config, name.as_ptr(), value.as_ptr()) };
            }
        }
    }
}
