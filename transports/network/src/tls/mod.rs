//! TLS 1.3 from rustls, with raw public keys (RFC 7250) on both sides in place of certificates.

mod credentials;
mod session;
#[cfg(test)]
mod tests;
mod verifier;

pub use credentials::{Credentials, KeyPair};
pub use session::{Session, TlsError};
