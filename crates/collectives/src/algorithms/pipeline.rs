//! A pipelined broadcast: each rank passes every segment on to its children while the next one arrives.

use rankwire_core::{Element, Exchange, Rank, Step};
use smallvec::SmallVec;

use super::team::Team;
use crate::flow;

/// A rank's edges in a pipeline.
#[derive(Default)]
pub(crate) struct Edges {
    pub parent: Option<Rank>,
    pub children: SmallVec<Rank, 8>,
}

impl Edges {
    /// A tree from the member at `root_index` in which each has `fanout` children: a chain for 1.
    pub fn new(team: Team<'_>, root_index: usize, fanout: usize) -> Edges {
        let distance = (team.index + team.size - root_index) % team.size;
        let get_rank = |distance| team.get_rank((distance + root_index) % team.size);
        Edges {
            parent: distance.checked_sub(1).map(|previous| get_rank(previous / fanout)),
            children: (distance * fanout + 1..team.size.min((distance + 1) * fanout + 1)).map(get_rank).collect(),
        }
    }
}

pub(crate) async fn broadcast<T: Element>(exchange: &Exchange<'_>, buffer: &mut [T], edges: &Edges) -> Step {
    // A segment that is read again for a second child should stay in cache.
    let overwrite = flow::select_overwrite(exchange.comm(), size_of_val(buffer)).filter(|_| edges.children.len() <= 1);
    for segment in flow::split_segments::<T>(0..buffer.len()) {
        let (data, mut children) = (&mut buffer[segment.range.clone()], edges.children.iter().copied());
        if let Some(parent) = edges.parent {
            match children.next() {
                Some(child) => segment.relay(exchange, data, [parent, child], overwrite).await?,
                None => segment.recv(exchange, data, parent, overwrite).await?,
            }
        }
        for child in children {
            segment.send(exchange, data, child).await?;
        }
    }
    Ok(())
}
