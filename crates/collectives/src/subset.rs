//! Makes a communicator of each of several disjoint groups.
//!
//! Every member of a group must give that group. It is enough that each agrees with the next, which rank 0 checks.

use bytemuck::{Pod, Zeroable};
use rankwire_core::{Comm, Datatype, Element, Error, Exchange, Group, Rank, Step, stable_hash};

use crate::agree;

/// How many members of a group an error shows.
const SHOWN_MEMBER_COUNT: usize = 8;

/// What one rank gave. Ranks are world ranks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GroupSummary {
    digest: u64,
    /// The member after that rank, cyclically, or the rank itself if it is no member.
    next_member: u32,
    size: u32,
    first_members: [u32; SHOWN_MEMBER_COUNT],
}

impl Element for GroupSummary {
    const DATATYPE: Datatype = Datatype::named::<Self>("GroupSummary");
}

impl std::fmt::Display for GroupSummary {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.first_members.get(..self.size as usize) {
            Some(members) => write!(f, "{members:?}"),
            None => write!(f, "{} ranks that begin with {:?}", self.size, self.first_members),
        }
    }
}

pub(crate) async fn subset(exchange: &Exchange<'_>, group: Group) -> Step<Option<Comm>> {
    let comm = exchange.comm();
    let world_rank = comm.group().world_rank(comm.rank())?;
    let (index, digest) = (group.rank_of(world_rank), agree::digest(group.world_ranks()));
    let next_member = index.map_or(Ok(world_rank), |index| group.world_rank((index + 1) % group.size()))? as u32;
    let first_members = std::array::from_fn(|index| group.world_rank(index).unwrap_or_default() as u32);
    let summary = GroupSummary { digest, next_member, size: group.size() as u32, first_members };
    if let Some(summaries) = agree::collect(exchange, vec![summary]).await? {
        check_summaries(comm.group(), &summaries)?;
    }
    agree::spread::<u8>(exchange, None, |_, _| Vec::new()).await?;
    Ok(index.map(|_| comm.derive(group, stable_hash(&[exchange.name(), digest]), false)).transpose()?)
}

fn check_summaries(ranks: &Group, summaries: &[GroupSummary]) -> Step {
    for (rank, summary) in ranks.world_ranks().zip(summaries) {
        let member = summary.next_member as Rank;
        let next = ranks.rank_of(member).and_then(|index| summaries.get(index));
        if let Some(next) = next.filter(|next| next.digest != summary.digest) {
            let detail = format!("the group of subset: rank {rank} gave {summary} and its member {member} gave {next}");
            return Err(
                Error::Mismatch { first: rank.min(member), second: rank.max(member), detail: detail.into() }.into()
            );
        }
    }
    Ok(())
}
