//! A job's secret.

use std::fmt;
use std::io;
use std::str::FromStr;

use rankwire_core::Result;
use rankwire_network::Credentials;
use rustix::rand::{GetRandomFlags, getrandom};

/// Whoever completes a handshake with a process can test guesses of its token offline.
const MIN_LEN: usize = 16;

/// A job's secret: random text of at least 16 bytes. Only processes that have it can join. It is never printed or sent.
#[derive(Clone, PartialEq, Eq)]
pub struct Token(String);

impl Token {
    /// New text for a token, from the system's random numbers.
    pub fn generate() -> io::Result<String> {
        let mut bytes = [0u8; 16];
        // A request this short is never partial.
        rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
        Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
    }

    pub(super) fn derive_credentials(&self) -> Result<Credentials> {
        Credentials::from_secret(self.0.as_bytes())
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Token, Self::Err> {
        match text.trim() {
            text if text.len() < MIN_LEN => Err("a token needs at least 16 characters; try `openssl rand -hex 16`"),
            text => Ok(Token(text.into())),
        }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
