use super::*;
use crate::SendBuffer;

/// A session, with what it has yet to send and all that it has received.
struct End {
    session: Session,
    output: SendBuffer,
    plaintext: Vec<u8>,
}

impl End {
    fn receive(&mut self, bytes: &[u8], part_len: usize) -> Result<(), TlsError> {
        let deliver = &mut |bytes: &[u8]| self.plaintext.extend_from_slice(bytes);
        bytes.to_vec().chunks_mut(part_len).try_for_each(|part| self.session.decrypt(part, &mut self.output, deliver))
    }

    fn encrypt(&mut self, plaintext: &[u8]) -> Vec<u8> {
        self.session.encrypt(plaintext, &mut self.output).unwrap();
        std::mem::take(&mut self.output).as_bytes().to_vec()
    }
}

fn run_handshake(client: &Credentials, server: &Credentials, part_len: usize) -> Result<(End, End), TlsError> {
    let mut output = SendBuffer::default();
    let mut client = End { session: Session::connect(client, &mut output)?, output, plaintext: Vec::new() };
    let mut server = End { session: Session::accept(server)?, output: SendBuffer::default(), plaintext: Vec::new() };
    for _ in 0..2 {
        assert!(!server.session.is_established());
        server.receive(std::mem::take(&mut client.output).as_bytes(), part_len)?;
        client.receive(std::mem::take(&mut server.output).as_bytes(), part_len)?;
    }
    assert!(client.session.is_established() && server.session.is_established());
    Ok((client, server))
}

fn connect_pair(part_len: usize) -> (End, End) {
    let [client, server] = [(); 2].map(|()| Credentials::from_secret(b"the secret of this test").unwrap());
    run_handshake(&client, &server, part_len).unwrap()
}

#[test]
fn plaintext_arrives_however_the_stream_is_split() {
    let plaintext: Vec<u8> = (0..=250).cycle().take(40_000).collect();
    for part_len in [1, 4, 5, 6, 1000, 16_406, 20_000, usize::MAX] {
        let (mut client, mut server) = connect_pair(part_len);
        let ciphertext = client.encrypt(&plaintext);
        assert!(!ciphertext.windows(16).any(|window| window == &plaintext[..16]));
        server.receive(&ciphertext, part_len).unwrap();
        client.receive(&server.encrypt(b"reply"), part_len).unwrap();
        assert!(server.plaintext == plaintext && client.plaintext == b"reply");
    }
}

#[test]
fn each_side_refuses_a_key_that_is_untrusted_or_only_claimed() {
    let [member, other, forger] = [(); 3].map(|()| KeyPair::generate().unwrap());
    let create_credentials = |key_pair: &KeyPair| Credentials::new(key_pair, &[member.get_public_key()]).unwrap();
    let trusted = create_credentials(&member);
    assert!(run_handshake(&trusted, &trusted, usize::MAX).is_ok());
    let other_secret = Credentials::from_secret(b"the secret of another job").unwrap();
    for untrusted in [create_credentials(&other), create_credentials(&forger.with_public_key_of(&member)), other_secret]
    {
        for (client, server) in [(&trusted, &untrusted), (&untrusted, &trusted)] {
            assert!(run_handshake(client, server, usize::MAX).is_err_and(|error| error.is_untrusted_key()));
        }
    }
}

#[test]
fn an_altered_or_replayed_record_is_never_delivered() {
    // From the end of the record's header, which TLS 1.3 does not authenticate byte for byte.
    for index in 5..connect_pair(usize::MAX).0.encrypt(b"data").len() {
        let (mut client, mut server) = connect_pair(usize::MAX);
        let mut record = client.encrypt(b"data");
        record[index] ^= 1;
        assert!(server.receive(&record, usize::MAX).is_err() && server.plaintext.is_empty());
    }
    let (mut client, mut server) = connect_pair(usize::MAX);
    let record = client.encrypt(b"data");
    assert!(server.receive(&record.repeat(2), usize::MAX).is_err());
    assert_eq!(server.plaintext, b"data");
}

#[test]
fn a_long_handshake_message_is_refused_before_it_is_complete() {
    let session = Session::accept(&Credentials::from_secret(b"the secret of this test").unwrap()).unwrap();
    let mut server = End { session, output: SendBuffer::default(), plaintext: Vec::new() };
    // A ClientHello that declares 65,000 bytes, and then records of one byte each.
    server.receive(&[22, 3, 1, 0, 4, 1, 0, 0xfd, 0xe8], usize::MAX).unwrap();
    let error = server.receive(&[22, 3, 1, 0, 1, 0].repeat(6000), 600).unwrap_err();
    assert!(error.to_string().contains("longer than"), "{error}");
}
