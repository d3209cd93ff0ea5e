//! What ranks are waiting for.

use std::fmt;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::{Rank, Tag};

/// How many ranks, and how many waits of each, are displayed.
const SHOWN: usize = 16;

/// One operation that has not completed. Ranks are world ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Wait {
    /// The sort of operation.
    pub kind: WaitKind,
    /// Whom it waits for; `None` is any rank, or no rank for an unpolled collective.
    pub peer: Option<Rank>,
    /// Its tag; `None` is any tag. A collective has one only if it has an operation id.
    pub tag: Option<Tag>,
    /// A number that is the same on all members of its communicator, and 0 for the world.
    pub communicator: u64,
}

/// The sorts of [`Wait`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum WaitKind {
    /// A receive or a probe.
    Receive,
    /// A send beyond the budget, which waits for its receive.
    Send,
    /// A collective. Those without an operation id are numbered from 0 on each communicator.
    Collective(u32),
    /// A collective, numbered likewise, that cannot advance until its rank polls it.
    UnpolledCollective(u32),
}

/// What each running rank of a process is waiting for. It displays as a line for each wait.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The ranks in order. One without waits is computing, or waits for something other than a rank.
    pub ranks: Vec<(Rank, Vec<Wait>)>,
}

impl Snapshot {
    /// Ranks of which each waits first for the next, and the last for the first. Empty if there are none.
    pub fn cycle(&self) -> Vec<Rank> {
        let first_peer = |(rank, waits): &(Rank, Vec<Wait>)| Some((*rank, waits.iter().find_map(|wait| wait.peer)?));
        let mut unvisited: FxHashMap<Rank, Rank> = self.ranks.iter().filter_map(first_peer).collect();
        for &(mut rank, _) in &self.ranks {
            let mut path = Vec::new();
            while let Some(next) = unvisited.remove(&rank) {
                path.push(std::mem::replace(&mut rank, next));
            }
            if let Some(start) = path.iter().position(|&earlier| earlier == rank) {
                return path.split_off(start);
            }
        }
        Vec::new()
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peer = self.peer.map_or("any rank".into(), |peer| format!("rank {peer}"));
        let tag = self.tag.map_or("any tag".into(), |tag| tag.to_string());
        match (self.kind, self.tag) {
            (WaitKind::Receive, _) => write!(f, "to receive from {peer} with {tag}"),
            (WaitKind::Send, _) => write!(f, "to send to {peer} with {tag}, beyond its budget"),
            (WaitKind::Collective(_), Some(tag)) => write!(f, "for {peer} in the collective with id {}", tag.op()),
            (WaitKind::Collective(number), None) => write!(f, "for {peer} in collective number {number}"),
            (WaitKind::UnpolledCollective(_), Some(tag)) => {
                write!(f, "without polling its collective with id {}", tag.op())
            }
            (WaitKind::UnpolledCollective(number), None) => write!(f, "without polling its collective number {number}"),
        }?;
        if self.communicator == 0 { Ok(()) } else { write!(f, " on communicator {:x}", self.communicator) }
    }
}

/// A long list is cut short, with the ranks of the [cycle](Snapshot::cycle) first.
impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indices: FxHashMap<Rank, usize> = self.cycle().into_iter().zip(0..).collect();
        let mut ranks: Vec<_> = self.ranks.iter().collect();
        ranks.sort_by_key(|(rank, _)| indices.get(rank).unwrap_or(&usize::MAX));
        let mut lines = Vec::new();
        for (rank, waits) in ranks.iter().take(SHOWN) {
            lines.extend(waits.iter().take(SHOWN).map(|wait| format!("rank {rank} waits {wait}")));
            match waits.len() {
                0 => lines.push(format!("rank {rank} waits for no rank")),
                1..=SHOWN => {}
                all => lines.push(format!("rank {rank} has {} more waits", all - SHOWN)),
            }
        }
        lines.extend((ranks.len() > SHOWN).then(|| format!("and {} more ranks", ranks.len() - SHOWN)));
        f.write_str(&lines.join("\n"))
    }
}
