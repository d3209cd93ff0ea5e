//! Reductions and gathers of serde values.

use rankwire::prelude::*;
use rankwire::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::case::cases;

cases![
    values_are_merged_and_gathered_in_rank_order { sizes: &[1, 2, 3, 7] },
    a_value_that_cannot_be_decoded_is_an_error_on_every_rank { sizes: &[3] },
];

async fn values_are_merged_and_gathered_in_rank_order(comm: Comm) -> Result<()> {
    for len in [0, 3, 40_000] {
        let create_text = |rank: usize| format!("<{rank}>").repeat(len + rank % 2);
        let texts: Vec<_> = (0..comm.size()).map(create_text).collect();
        for root in 0..comm.size() {
            let is_root = comm.rank() == root;
            let merged = comm.reduce_value(create_text(comm.rank()), |left, right| left + &right, root).await?;
            assert!(merged == is_root.then(|| texts.concat()), "the merge at root {root} is wrong");
            let gathered = comm.gather_value(create_text(comm.rank()), root).await?;
            assert!(gathered == texts[..if is_root { comm.size() } else { 0 }], "the gather at root {root} is wrong");
        }
    }
    Ok(())
}

/// It is encoded as any number, and decoded only if that is not zero.
#[derive(Debug, Serialize, Deserialize)]
#[serde(from = "std::num::NonZeroU8")]
struct Count(u8);

impl From<std::num::NonZeroU8> for Count {
    fn from(count: std::num::NonZeroU8) -> Count {
        Count(count.get())
    }
}

async fn a_value_that_cannot_be_decoded_is_an_error_on_every_rank(world: Comm) -> Result<()> {
    let comm = world.duplicate().await?;
    let result = comm.gather_value(Count(u8::from(comm.rank() != 2)), 0).await;
    if comm.rank() == 0 {
        assert!(matches!(result, Err(Error::Decoding { rank: 2, .. })), "{result:?}");
    }
    assert!(matches!(comm.barrier().await, Err(Error::Poisoned { rank: 0, .. })));
    world.barrier().await
}
