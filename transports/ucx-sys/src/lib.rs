//! Bindings to the part of [UCX](https://openucx.org) that rankwire uses.
//!
//! They are generated from the headers of UCX 1.13 and work with every later 1.x. Nothing is linked: [`Ucx`] looks the
//! functions up in a library that is loaded at run time. To compare the committed bindings with a fresh run of bindgen:
//!
//! ```text
//! cargo test -p rankwire-ucx-sys --features regenerate
//! ```
//!
//! With `UPDATE_BINDINGS=1`, that command rewrites them.

#[allow(missing_docs, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod bindings;

pub use bindings::*;

/// A `va_list` as an argument, which is a pointer on both x86-64 and AArch64. bindgen would describe only one of them.
#[allow(nonstandard_style)]
pub type va_list = *mut std::ffi::c_void;
