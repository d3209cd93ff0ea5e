//! `rankwire bloom`, run as users run it.

mod accuracy;
mod build;
mod formats;
mod launched;
mod manual;
mod memory;
mod parallel;
mod pipes;
mod safety;
mod screen;
mod support;
