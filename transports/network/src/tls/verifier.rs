//! Accepts a TLS peer if it holds one of the job's keys.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime, alg_id};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, SignatureScheme};

use crate::PublicKey;

#[derive(Debug)]
pub(super) struct KeyVerifier {
    /// Each as a DER `SubjectPublicKeyInfo`, sorted.
    trusted_keys: Vec<Vec<u8>>,
    algorithms: WebPkiSupportedAlgorithms,
}

pub(super) fn encode_public_key(key: &PublicKey) -> Vec<u8> {
    rustls::sign::public_key_to_spki(&alg_id::ED25519, key).to_vec()
}

impl KeyVerifier {
    pub fn new(trusted_keys: &[PublicKey], algorithms: WebPkiSupportedAlgorithms) -> KeyVerifier {
        let mut trusted_keys: Vec<_> = trusted_keys.iter().map(encode_public_key).collect();
        trusted_keys.sort_unstable();
        KeyVerifier { trusted_keys, algorithms }
    }

    fn verify_key(&self, key: &[u8]) -> Result<(), Error> {
        let found = self.trusted_keys.binary_search_by(|trusted| trusted[..].cmp(key));
        found.map(drop).map_err(|_| CertificateError::UnknownIssuer.into())
    }
}

/// The methods that the two traits of rustls have in common.
macro_rules! signature_methods {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let key = SubjectPublicKeyInfoDer::from(&key[..]);
            verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for KeyVerifier {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify_key(key).map(|()| ServerCertVerified::assertion())
    }

    signature_methods!();
}

impl ClientCertVerifier for KeyVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify_key(key).map(|()| ClientCertVerified::assertion())
    }

    signature_methods!();
}
