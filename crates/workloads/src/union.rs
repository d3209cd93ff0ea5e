//! ORs filters across ranks.

use rankwire_bloom::KeyFilter;
use rankwire_collectives::{BitOr, Collectives, Max};
use rankwire_core::{Comm, Error, Result};

/// Words reduced at a time, so that a large filter is never held twice.
const CHUNK: usize = 256 << 10;

/// Adds every other rank's keys to `filter`, so that all ranks end with the same bits.
///
/// This is a collective. The filters must be equally large, so size each for the keys of all ranks.
pub async fn union_across_ranks(comm: &Comm, filter: &mut KeyFilter) -> Result<()> {
    let blocks = filter.block_count();
    let extremes = comm.allreduce(vec![blocks, !blocks], Max).await?;
    let (most, fewest) = (extremes[0], !extremes[1]);
    if fewest != most {
        return Err(Error::invalid(format_args!(
            "the ranks' key filters have from {fewest} to {most} blocks; make them all with the same capacity"
        )));
    }
    or_words(comm, filter.words_mut()).await
}

/// Leaves the OR of every rank's `words` on each of them.
pub(crate) async fn or_words(comm: &Comm, words: &mut [u64]) -> Result<()> {
    let mut buffer = Vec::new();
    for chunk in words.chunks_mut(CHUNK) {
        chunk.clone_into(&mut buffer);
        buffer = comm.allreduce(buffer, BitOr).await?;
        chunk.copy_from_slice(&buffer);
    }
    Ok(())
}
