//! Stands in for the `tls` module in a build without that feature. No value of these types can be made.

use std::fmt;

use rankwire_core::{Error, Result};

use crate::PublicKey;
use crate::send_buffer::SendBuffer;

fn create_error() -> Error {
    Error::transport("this build has no TLS, which a job on a network needs; enable rankwire's `tls` feature")
}

/// An Ed25519 key pair.
pub struct KeyPair(!);

impl KeyPair {
    /// Fails in this build.
    pub fn generate() -> Result<KeyPair> {
        Err(create_error())
    }

    /// The half that the other processes need.
    pub fn get_public_key(&self) -> PublicKey {
        self.0
    }
}

/// What a process needs for both sides of a TLS handshake.
#[derive(Clone)]
pub struct Credentials(!);

impl Credentials {
    /// Fails in this build.
    pub fn from_secret(_secret: &[u8]) -> Result<Credentials> {
        Err(create_error())
    }

    /// For a process that holds `key_pair`, and accepts the holders of `trusted_keys`.
    pub fn new(key_pair: &KeyPair, _trusted_keys: &[PublicKey]) -> Result<Credentials> {
        key_pair.0
    }
}

/// Why a [`Session`] is of no more use.
#[derive(Debug)]
pub struct TlsError(!);

impl TlsError {
    /// Whether the peer does not hold a key of this job.
    pub fn is_untrusted_key(&self) -> bool {
        self.0
    }
}

impl fmt::Display for TlsError {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
    }
}

impl std::error::Error for TlsError {}

/// One side of a TLS connection.
pub struct Session(!);

impl Session {
    /// The side that opens the connection.
    pub fn connect(credentials: &Credentials, _output: &mut SendBuffer) -> Result<Session, TlsError> {
        credentials.0
    }

    /// The side that accepts it.
    pub fn accept(credentials: &Credentials) -> Result<Session, TlsError> {
        credentials.0
    }

    /// Whether the peer is authenticated.
    pub fn is_established(&self) -> bool {
        self.0
    }

    /// Takes the next bytes from the peer.
    pub fn decrypt(&mut self, _: &mut [u8], _: &mut SendBuffer, _: &mut dyn FnMut(&[u8])) -> Result<(), TlsError> {
        self.0
    }

    /// Appends the records for `plaintext` to `output`.
    pub fn encrypt(&mut self, _plaintext: &[u8], _output: &mut SendBuffer) -> Result<(), TlsError> {
        self.0
    }
}
