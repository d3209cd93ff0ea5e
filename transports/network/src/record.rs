//! The format of a connection's stream, after the hello.
//!
//! Each record starts with 32 bits: its kind in the low 8, and the length of what follows in the rest.
//!
//! | Kind | What follows |
//! |---|---|
//! | `FRAME` | An envelope and a payload |
//! | `REPEAT` | A payload, whose envelope is that of the last `FRAME` |
//! | `LONG` | An envelope and a 64-bit length. A payload of that length comes after the record |
//! | `CONTROL` | A [`Control`] |

use bytemuck::{Pod, Zeroable, bytes_of};
use rankwire_core::Buffer;
use rankwire_core::transport::{Header, Payload};

use crate::notice::Control;
use crate::pools::Pools;

const FRAME: u8 = 1;
const REPEAT: u8 = 2;
const LONG: u8 = 3;
const CONTROL: u8 = 4;

const PREFIX_LEN: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Envelope {
    pub header: Header,
    pub from: u32,
    pub to: u32,
}

pub(crate) enum Record<'a> {
    Frame(&'a Envelope, Payload<'a>),
    Control(Control),
}

/// Appends records to `bytes`.
pub(crate) struct Encoder {
    pub bytes: Vec<u8>,
    last_envelope: Envelope,
}

impl Default for Encoder {
    fn default() -> Encoder {
        Encoder { bytes: Vec::new(), last_envelope: Envelope::zeroed() }
    }
}

impl Encoder {
    #[inline]
    fn push_record(&mut self, kind: u8, first: &[u8], second: &[u8]) {
        let len = first.len() + second.len();
        debug_assert!(len < 1 << 24);
        self.bytes.reserve(PREFIX_LEN + len);
        self.bytes.extend_from_slice(&((len as u32) << 8 | u32::from(kind)).to_le_bytes());
        self.bytes.extend_from_slice(first);
        self.bytes.extend_from_slice(second);
    }

    #[inline]
    pub fn push_frame(&mut self, envelope: &Envelope, payload: &[u8]) {
        if self.last_envelope == *envelope {
            self.push_record(REPEAT, &[], payload);
        } else {
            self.last_envelope = *envelope;
            self.push_record(FRAME, bytes_of(envelope), payload);
        }
    }

    /// The caller sends the payload after `bytes`.
    pub fn push_long_header(&mut self, envelope: &Envelope, payload_len: usize) {
        self.push_record(LONG, bytes_of(envelope), &(payload_len as u64).to_le_bytes());
    }

    pub fn push_control(&mut self, control: &Control) {
        self.push_record(CONTROL, &postcard::to_vec(control).expect("a control message is serialisable"), &[]);
    }
}

/// The payload of a `LONG` record, while it arrives.
struct ReassemblyBuffer {
    envelope: Envelope,
    len: usize,
    /// Allocated on first use, since the back end may bring its own.
    buffer: Option<Buffer>,
    filled_len: usize,
}

/// Where a decoder delivers.
pub(crate) trait RecordSink {
    /// The error says why the stream is invalid.
    fn handle_record(&mut self, record: Record<'_>) -> Result<(), String>;

    fn get_pools(&mut self) -> &mut Pools;
}

/// Reads records from a stream that may be split anywhere. After an error it must not be used.
pub(crate) struct Decoder {
    /// The start of a record.
    partial: Vec<u8>,
    last_envelope: Envelope,
    reassembly: Option<ReassemblyBuffer>,
}

/// The length of the record at the start of `bytes`, or of its prefix if that is incomplete.
#[inline]
fn get_record_len(bytes: &[u8]) -> usize {
    PREFIX_LEN + bytes.first_chunk().map_or(0, |prefix| u32::from_le_bytes(*prefix) as usize >> 8)
}

fn split_envelope(bytes: &[u8]) -> Result<(Envelope, &[u8]), String> {
    let (envelope, rest) = bytes.split_at_checked(size_of::<Envelope>()).ok_or("a record has no envelope")?;
    Ok((bytemuck::pod_read_unaligned(envelope), rest))
}

impl Decoder {
    pub fn new() -> Decoder {
        Decoder { partial: Vec::new(), last_envelope: Envelope::zeroed(), reassembly: None }
    }

    #[inline]
    pub fn decode(&mut self, mut bytes: &[u8], sink: &mut impl RecordSink) -> Result<(), String> {
        while !bytes.is_empty() {
            let consumed_len = if let Some(unfilled) = self.get_unfilled(sink.get_pools())? {
                let len = unfilled.len().min(bytes.len());
                unfilled[..len].copy_from_slice(&bytes[..len]);
                self.mark_filled(len, sink)?;
                len
            } else if let Some(record) = bytes.get(..get_record_len(bytes)).filter(|_| self.partial.is_empty()) {
                self.decode_record(record, sink)?;
                record.len()
            } else {
                let len = (get_record_len(&self.partial) - self.partial.len()).min(bytes.len());
                self.partial.extend_from_slice(&bytes[..len]);
                if self.partial.len() == get_record_len(&self.partial) {
                    let record = std::mem::take(&mut self.partial);
                    self.decode_record(&record, sink)?;
                }
                len
            };
            bytes = &bytes[consumed_len..];
        }
        Ok(())
    }

    /// Like [`Decoder::decode`], but delivers `buffer` itself if it is exactly the next payload.
    pub fn decode_buffer(&mut self, buffer: Buffer, sink: &mut impl RecordSink) -> Result<(), String> {
        match self.reassembly.take_if(|it| it.filled_len == 0 && it.len == buffer.len()) {
            Some(reassembly) => sink.handle_record(Record::Frame(&reassembly.envelope, Payload::Owned(buffer))),
            None => self.decode(&buffer, sink).map(|()| sink.get_pools().recycle(buffer)),
        }
    }

    #[inline]
    fn decode_record(&mut self, record: &[u8], sink: &mut impl RecordSink) -> Result<(), String> {
        let (kind, body) = (record[0], &record[PREFIX_LEN..]);
        match kind {
            FRAME => {
                let payload;
                (self.last_envelope, payload) = split_envelope(body)?;
                sink.handle_record(Record::Frame(&self.last_envelope, Payload::Inline(payload)))
            }
            REPEAT => sink.handle_record(Record::Frame(&self.last_envelope, Payload::Inline(body))),
            LONG => {
                let (envelope, len) = split_envelope(body)?;
                let len = len.try_into().ok().and_then(|len| usize::try_from(u64::from_le_bytes(len)).ok());
                let len = len.filter(|&len| len > 0).ok_or("a long record has no valid length")?;
                self.reassembly = Some(ReassemblyBuffer { envelope, len, buffer: None, filled_len: 0 });
                Ok(())
            }
            CONTROL => {
                let control = postcard::from_bytes(body).map_err(|error| format!("a control record: {error}"))?;
                sink.handle_record(Record::Control(control))
            }
            _ => Err(format!("a record has the unknown kind {kind}")),
        }
    }

    /// The rest of the long payload that is arriving, if any.
    #[inline]
    pub fn get_unfilled(&mut self, pools: &mut Pools) -> Result<Option<&mut [u8]>, String> {
        let Some(ReassemblyBuffer { envelope, len, buffer, filled_len }) = &mut self.reassembly else {
            return Ok(None);
        };
        if buffer.is_none() {
            *buffer = Some(pools.allocate(*len, envelope.header.align()).map_err(|error| error.to_string())?);
        }
        Ok(buffer.as_mut().map(|buffer| &mut buffer[*filled_len..]))
    }

    pub fn mark_filled(&mut self, len: usize, sink: &mut impl RecordSink) -> Result<(), String> {
        self.reassembly.iter_mut().for_each(|reassembly| reassembly.filled_len += len);
        match self.reassembly.take_if(|reassembly| reassembly.filled_len == reassembly.len) {
            Some(ReassemblyBuffer { envelope, buffer: Some(buffer), .. }) => {
                sink.handle_record(Record::Frame(&envelope, Payload::Owned(buffer)))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    type Frames = Vec<(Envelope, Vec<u8>)>;

    struct FrameCollector {
        frames: Frames,
        last_address: *const u8,
        pools: Pools,
    }

    impl FrameCollector {
        fn new() -> FrameCollector {
            FrameCollector { frames: Vec::new(), last_address: std::ptr::null(), pools: Pools::new(4096) }
        }
    }

    impl RecordSink for FrameCollector {
        fn handle_record(&mut self, record: Record<'_>) -> Result<(), String> {
            if let Record::Frame(envelope, payload) = record {
                self.frames.push((*envelope, payload.bytes().to_vec()));
                self.last_address = payload.bytes().as_ptr();
            }
            Ok(())
        }

        fn get_pools(&mut self) -> &mut Pools {
            &mut self.pools
        }
    }

    fn generate_stream(rng: &mut SmallRng) -> (Frames, Vec<u8>) {
        let (mut frames, mut encoder) = (Frames::new(), Encoder::default());
        for _ in 0..rng.random_range(1..8) {
            let envelope = Envelope { from: rng.random_range(0..2), ..Envelope::zeroed() };
            let payload: Vec<u8> = (0..rng.random_range(0..40)).map(|_| rng.random()).collect();
            encoder.push_control(&Control::Heartbeat);
            if payload.len() > 30 {
                encoder.push_long_header(&envelope, payload.len());
                encoder.bytes.extend_from_slice(&payload);
            } else {
                encoder.push_frame(&envelope, &payload);
            }
            frames.push((envelope, payload));
        }
        (frames, encoder.bytes)
    }

    fn decode_in_parts(stream: &[u8], part_len: usize) -> Frames {
        let (mut decoder, mut collector) = (Decoder::new(), FrameCollector::new());
        let _ = stream.chunks(part_len).try_for_each(|part| decoder.decode(part, &mut collector));
        collector.frames
    }

    #[test]
    fn a_stream_gives_back_its_frames_and_a_damaged_one_no_more_than_it_holds() {
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..3000 {
            let ((frames, mut stream), part_len) = (generate_stream(&mut rng), rng.random_range(1..200));
            assert_eq!(decode_in_parts(&stream, part_len), frames);

            let prefix = decode_in_parts(&stream[..rng.random_range(0..stream.len())], part_len);
            assert!(prefix.len() < frames.len() && frames.starts_with(&prefix));

            let index = rng.random_range(0..stream.len());
            stream[index] = rng.random();
            let decoded = decode_in_parts(&stream, part_len);
            assert!(decoded.iter().map(|(_, payload)| PREFIX_LEN + payload.len()).sum::<usize>() <= stream.len());
        }
    }

    #[test]
    fn a_buffer_that_is_one_payload_is_not_copied() {
        let (mut encoder, mut decoder, mut collector) = (Encoder::default(), Decoder::new(), FrameCollector::new());
        let payload = vec![7u8; 100];
        let address = payload.as_ptr();
        encoder.push_long_header(&Envelope::zeroed(), payload.len());
        decoder.decode(&encoder.bytes, &mut collector).unwrap();
        decoder.decode_buffer(Buffer::from_vec(payload), &mut collector).unwrap();
        assert_eq!(collector.last_address, address);
    }
}
