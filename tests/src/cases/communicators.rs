//! Duplicates, splits and groups.

use rankwire::prelude::*;
use rankwire::{Error, Group, Result};

use super::*;
use crate::case::cases;

cases![
    a_duplicate_has_its_own_messages_and_poison { sizes: &[1, 3] },
    a_split_orders_by_key_and_then_rank { sizes: &[1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 33] },
    splits_nest { sizes: &[8] },
    a_subset_takes_the_groups_order { sizes: &[5] },
    groups_are_ordered_sets { sizes: &[6] },
    null_translates_to_null { sizes: &[3] },
    disjoint_groups_each_get_a_communicator { sizes: &[2, 7] },
    making_different_things_is_a_mismatch,
];

async fn a_duplicate_has_its_own_messages_and_poison(comm: Comm) -> Result<()> {
    let (first, second) = (comm.duplicate().await?, comm.duplicate().await?);
    assert_eq!((first.rank(), first.group()), (comm.rank(), comm.group()));
    let next = (comm.rank() + 1) % comm.size();
    for (number, comm) in [&comm, &first, &second].into_iter().enumerate() {
        comm.send(&[number], next, A).await?;
    }
    for (number, comm) in [&comm, &first, &second].into_iter().enumerate().rev() {
        assert_eq!(comm.recv_vec::<usize>((comm.rank() + comm.size() - 1) % comm.size(), ANY_TAG).await?.0, [number]);
    }
    comm.barrier().await?;
    first.revoke();
    assert!(matches!(first.barrier().await, Err(Error::Poisoned { .. })));
    second.barrier().await?;
    comm.barrier().await
}

async fn a_split_orders_by_key_and_then_rank(comm: Comm) -> Result<()> {
    type ColourAndKey = fn(Rank) -> (Option<usize>, i64);
    let rules: [ColourAndKey; 6] = [
        |_| (Some(0), 0),
        |_| (None, 0),
        |rank| (Some(rank % 3), -(rank as i64)),
        |rank| (Some(usize::MAX - rank / 4), [i64::MAX, 0, i64::MIN][rank % 3]),
        |rank| (Some(rank), 1),
        |rank| (Some(pattern(rank, 1)[0] as usize % 3).filter(|&colour| colour > 0), pattern(rank, 2)[1] as i64 % 5),
    ];
    for rule in rules {
        let (colour, key) = rule(comm.rank());
        let part = comm.split(colour, key).await?;
        assert_eq!(part.is_some(), colour.is_some());
        let Some(part) = part else { continue };
        let mut members: Vec<Rank> = (0..comm.size()).filter(|&rank| rule(rank).0 == colour).collect();
        members.sort_by_key(|&rank| rule(rank).1);
        assert_eq!(part.group(), &Group::new(members.clone())?);
        assert_eq!(members[part.rank()], comm.rank());
        assert_eq!(part.allreduce(vec![comm.rank()], Sum).await?, [members.iter().sum::<usize>()]);
    }
    Ok(())
}

async fn splits_nest(comm: Comm) -> Result<()> {
    let half = comm.split(comm.rank() % 2, 0).await?.unwrap();
    let pair = half.split(half.rank() / 2, -(half.rank() as i64)).await?.unwrap();
    let mut other = [0];
    let status = pair.sendrecv(&[comm.rank()], 1 - pair.rank(), &mut other, ANY_SOURCE, A).await?;
    assert_eq!((other, status.source), ([comm.rank() ^ 2], Peer::Rank(1 - pair.rank())));
    Ok(())
}

async fn a_subset_takes_the_groups_order(comm: Comm) -> Result<()> {
    let subset = comm.subset(comm.group().include([3, 0, 4])?).await?;
    assert_eq!(subset.as_ref().map(Comm::rank), [Some(1), None, None, Some(0), Some(2)][comm.rank()]);
    if let Some(subset) = subset {
        assert_eq!(subset.allreduce(vec![comm.rank()], Sum).await?, [7]);
        assert!(subset.subset(comm.group().clone()).await.unwrap_err().to_string().contains("lacks world rank 1"));
    }
    assert!(comm.subset(Group::new([])?).await?.is_none());
    Ok(())
}

async fn groups_are_ordered_sets(comm: Comm) -> Result<()> {
    let ranks = |group: Group| group.world_ranks().collect::<Vec<_>>();
    let (one, other) = (comm.group().include([4, 1, 3])?, comm.group().exclude([1, 5, 0])?);
    assert_eq!(ranks(one.union(&other)), [4, 1, 3, 2]);
    assert_eq!(ranks(one.intersection(&other)), [4, 3]);
    assert_eq!(ranks(other.difference(&one)), [2]);
    assert_eq!(ranks(one.include([2, 0])?), [3, 4]);
    assert!(one.difference(&one).is_empty());
    assert!(one.union(&other) != other.union(&one) && one.union(&other).has_same_members(&other.union(&one)));
    assert!(!one.has_same_members(&other));
    assert!(one.include([0, 0]).is_err());
    assert!(matches!(one.exclude([3]), Err(Error::InvalidRank { rank: 3, size: 3 })));
    Ok(())
}

async fn null_translates_to_null(comm: Comm) -> Result<()> {
    let (all, some) = (comm.group(), comm.group().include([2, 0])?);
    assert_eq!(all.translate(PROC_NULL, &some)?, Some(PROC_NULL));
    assert_eq!(all.translate(PROC_NULL, &Group::new([])?)?, Some(PROC_NULL));
    assert_eq!((all.translate(2, &some)?, all.translate(1, &some)?), (Some(Peer::Rank(0)), None));
    assert!(matches!(some.translate(2, all), Err(Error::InvalidRank { rank: 2, size: 2 })));
    Ok(())
}

async fn making_different_things_is_a_mismatch(comm: Comm) -> Result<()> {
    let result = match comm.rank() {
        0 => comm.duplicate().await.map(drop),
        _ => comm.split(0, 0).await.map(drop),
    };
    assert!(matches!(result, Err(Error::Mismatch { .. })), "{result:?}");
    Ok(())
}

async fn disjoint_groups_each_get_a_communicator(comm: Comm) -> Result<()> {
    // Every third rank gives the empty group.
    let members: Vec<_> = (0..comm.size()).rev().filter(|rank| rank % 3 == comm.rank() % 3 && rank % 3 < 2).collect();
    let Some(subset) = comm.subset(Group::new(members.clone())?).await? else {
        assert_eq!(comm.rank() % 3, 2);
        return Ok(());
    };
    assert_eq!(subset.allgatherv(vec![comm.rank()]).await?.concat(), members);
    Ok(())
}
