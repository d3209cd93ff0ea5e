//! Tests of the network layer over TCP on loopback, with each "process" a few ports in this one.

mod bad_input;
mod membership;
mod relay;
mod support;
