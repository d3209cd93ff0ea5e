//! A process's key, and the keys that it trusts.

use std::sync::Arc;

use rankwire_core::{Error, Result};
use ring::rand::SystemRandom;
use ring::signature::{Ed25519KeyPair, KeyPair as _};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{cipher_suite, kx_group, sign};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ServerConfig};

use super::verifier::{KeyVerifier, encode_public_key};
use crate::PublicKey;

/// The DER of a PKCS #8 Ed25519 private key (RFC 8410), up to its 32-byte seed.
const PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];
/// Separates keys from any other use of the same secret.
const HKDF_SALT: &[u8] = b"rankwire TLS key 1";

/// An Ed25519 key pair.
pub struct KeyPair {
    public_key: PublicKey,
    certified_key: Arc<CertifiedKey>,
}

fn describe_failure(error: impl std::fmt::Display) -> Error {
    Error::transport(format_args!("cannot set up TLS: {error}"))
}

impl KeyPair {
    /// A random one, for a job whose processes exchange their public keys.
    pub fn generate() -> Result<KeyPair> {
        KeyPair::from_seed(ring::rand::generate(&SystemRandom::new()).map_err(describe_failure)?.expose())
    }

    fn derive(secret: &[u8]) -> Result<KeyPair> {
        let (algorithm, mut seed) = (ring::hkdf::HKDF_SHA256, [0; 32]);
        let key = ring::hkdf::Salt::new(algorithm, HKDF_SALT).extract(secret);
        key.expand(&[], algorithm).and_then(|output| output.fill(&mut seed)).map_err(describe_failure)?;
        KeyPair::from_seed(seed)
    }

    fn from_seed(seed: [u8; 32]) -> Result<KeyPair> {
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(describe_failure)?;
        let public_key = pair.public_key().as_ref().try_into().map_err(describe_failure)?;
        let signing_key =
            sign::any_eddsa_type(&[&PKCS8_PREFIX[..], &seed].concat().into()).map_err(describe_failure)?;
        let certified_key = Arc::new(CertifiedKey::new(vec![encode_public_key(&public_key).into()], signing_key));
        Ok(KeyPair { public_key, certified_key })
    }

    /// The half that the other processes need.
    pub fn get_public_key(&self) -> PublicKey {
        self.public_key
    }

    /// A pair that claims the public key of `other`, without its private key.
    #[cfg(test)]
    pub(super) fn with_public_key_of(self, other: &KeyPair) -> KeyPair {
        let certified_key = CertifiedKey::new(other.certified_key.cert.clone(), self.certified_key.key.clone());
        KeyPair { public_key: other.public_key, certified_key: Arc::new(certified_key) }
    }
}

/// What a process needs for both sides of a TLS handshake.
#[derive(Clone)]
pub struct Credentials {
    pub(super) client: Arc<ClientConfig>,
    pub(super) server: Arc<ServerConfig>,
}

impl Credentials {
    /// For a job whose processes share `secret`. All derive the same key pair from it, and trust no other.
    pub fn from_secret(secret: &[u8]) -> Result<Credentials> {
        let key_pair = KeyPair::derive(secret)?;
        Credentials::new(&key_pair, &[key_pair.public_key])
    }

    /// For a process that holds `key_pair`, and accepts the holders of `trusted_keys`.
    pub fn new(key_pair: &KeyPair, trusted_keys: &[PublicKey]) -> Result<Credentials> {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange")]
        let provider = Arc::new(CryptoProvider {
            // The fastest suite on processors with AES instructions, and the one that TLS 1.3 makes mandatory.
            cipher_suites: vec![cipher_suite::TLS13_AES_128_GCM_SHA256],
            kx_groups: vec![kx_group::X25519],
            ..rustls::crypto::ring::default_provider()
        });
        let verifier = Arc::new(KeyVerifier::new(trusted_keys, provider.signature_verification_algorithms));
        let (versions, key) = (&[&rustls::version::TLS13], &key_pair.certified_key);
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(versions)
            .map_err(describe_failure)?
            .dangerous()
            .with_custom_certificate_verifier(verifier.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(versions)
            .map_err(describe_failure)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key.clone())));
        // Two processes connect once, so there is nothing to resume.
        client.resumption = Resumption::disabled();
        (server.session_storage, server.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Credentials { client: Arc::new(client), server: Arc::new(server) })
    }
}
