//! The first program of `docs/getting-started.md`.

include!(concat!(env!("OUT_DIR"), "/ring.rs"));
