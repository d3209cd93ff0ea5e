//! One step of the start, whose outcome all processes share.

use rankwire_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Bootstrap, PROTOCOL, PeerError, other_version};

/// Tells every process how a step went here. Returns what all made, or the first failure.
pub(crate) fn exchange<T: Serialize + DeserializeOwned>(
    bootstrap: &mut dyn Bootstrap,
    own: Result<T>,
) -> Result<Vec<T>> {
    let entry = (PROTOCOL, own.as_ref().map_err(Error::to_string));
    let entries = bootstrap.all_gather(postcard::to_vec(&entry).map_err(Error::other)?);
    own?;
    let read = |(rank, entry): (usize, &Vec<u8>)| {
        let unreadable = |_| Error::transport(format_args!("what rank {rank} sent at start-up is unreadable"));
        match postcard::take_from_bytes(entry).map_err(unreadable)? {
            (PROTOCOL, rest) => postcard::from_bytes::<Result<T, String>>(rest)
                .map_err(unreadable)?
                .map_err(|problem| PeerError::create(rank, format_args!("rank {rank} could not start: {problem}"))),
            (version, _) => Err(Error::transport(other_version(rank, version))),
        }
    };
    entries?.iter().enumerate().map(read).collect()
}
