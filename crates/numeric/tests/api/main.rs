//! The vector types, and what misuse does.

mod misuse;
mod vectors;
