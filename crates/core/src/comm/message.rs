//! A message that was received before its type was known.

use std::cell::Cell;
use std::ops::Deref;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Buffer, Datatype, Element, Error, Rank, Result, Status, Tag};

/// A received message of any type. See [`Matched::recv_message`](crate::Matched::recv_message).
#[derive(Debug)]
pub struct Message {
    pub(super) status: Status,
    pub(super) bytes: Buffer,
}

impl Message {
    /// The sender's rank.
    pub fn source(&self) -> Rank {
        self.status.source.rank().unwrap_or_default()
    }

    /// The tag.
    pub fn tag(&self) -> Tag {
        self.status.tag.unwrap_or_default()
    }

    /// The source, tag, length and element type.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The elements, if they are `T`s. A vector that was given away in this process comes back uncopied.
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>> {
        self.expect(T::DATATYPE).map(|()| self.bytes.into_vec())
    }

    /// The serde value, if it is a `T`.
    pub fn value<T: DeserializeOwned>(&self) -> Result<T> {
        self.expect(Datatype::of_value::<T>())?;
        decode_value(&self.bytes, self.source(), self.status.tag)
    }

    fn expect(&self, expected: Datatype) -> Result<()> {
        let (rank, tag, sent) = (self.source(), self.tag(), self.status.datatype);
        if sent == expected {
            return Ok(());
        }
        Err(Error::Encoding(format!("the message from rank {rank} with {tag} holds {sent}, not {expected}").into()))
    }
}

/// Appends a serde value to `bytes`.
#[inline]
pub fn encode_value<T: Serialize>(value: &T, bytes: &mut Vec<u8>) -> Result<()> {
    let to_error =
        |problem| Error::Encoding(format!("cannot encode a {}: {problem}", std::any::type_name::<T>()).into());
    postcard::to_extend(value, bytes).map_err(to_error)
}

/// A serde value's bytes. Dropping it keeps the allocation for this thread's next value.
pub struct EncodedValue(Vec<u8>);

/// A vector that has grown beyond this many bytes is not kept.
const MAX_RETAINED_BYTES: usize = 64 << 10;

thread_local! {
    static SPARE_VECTOR: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

impl EncodedValue {
    /// Encodes `value`.
    #[inline]
    pub fn new<T: Serialize>(value: &T) -> Result<EncodedValue> {
        let mut encoded = EncodedValue(SPARE_VECTOR.try_with(Cell::take).unwrap_or_default());
        encode_value(value, &mut encoded.0).map(|()| encoded)
    }

    pub(super) fn into_vec(mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}

impl Deref for EncodedValue {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for EncodedValue {
    #[inline]
    fn drop(&mut self) {
        if (1..=MAX_RETAINED_BYTES).contains(&self.0.capacity()) {
            self.0.clear();
            let _ = SPARE_VECTOR.try_with(|spare| spare.set(std::mem::take(&mut self.0)));
        }
    }
}

/// Decodes a serde value that `rank` sent. An error holds the bytes.
pub fn decode_value<T: DeserializeOwned>(bytes: &[u8], rank: Rank, tag: Option<Tag>) -> Result<T> {
    postcard::from_bytes_exact(bytes).map_err(|problem| Error::Decoding {
        rank,
        tag,
        type_name: std::any::type_name::<T>(),
        problem: problem.to_string().into(),
        bytes: bytes.into(),
    })
}
