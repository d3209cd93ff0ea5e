//! Who is left out of the new communicator.

use std::cmp::Reverse;

use rankwire_core::{Group, Rank, Result};
use serde::{Deserialize, Serialize};

/// The members that are gone, by their ranks in the old communicator.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Verdict {
    pub finished: Vec<Rank>,
    /// They have certainly failed.
    pub dead: Vec<Rank>,
    /// They may still be running.
    pub lost: Vec<Rank>,
}

impl Verdict {
    fn gone(&self) -> impl Iterator<Item = Rank> {
        self.finished.iter().chain(&self.dead).chain(&self.lost).copied()
    }

    /// Whether the rest may go on: they are all that is running, or a majority.
    pub fn leaves_quorum(&self, size: usize) -> bool {
        self.lost.is_empty() || 2 * self.gone().count() < size
    }

    pub fn survivors(&self, old: &Group) -> Result<Group> {
        old.exclude(self.gone())
    }

    /// For each rank, whether it survives.
    pub fn roll(&self, size: usize) -> Vec<bool> {
        let mut present = vec![true; size];
        self.gone().for_each(|rank| present[rank] = false);
        present
    }

    /// Leaves out one end of each broken link, so that all who remain can reach each other. Ranks with the most broken
    /// links go first.
    pub fn resolve(&mut self, size: usize, broken: impl Iterator<Item = (Rank, Rank)>) {
        let (mut present, mut enemies) = (self.roll(size), vec![Vec::new(); size]);
        for (one, other) in broken.filter(|&(one, other)| present[one] && present[other]) {
            enemies[one].push(other);
            enemies[other].push(one);
        }
        let mut order: Vec<Rank> = (0..size).collect();
        order.sort_unstable_by_key(|&rank| Reverse((enemies[rank].len(), rank)));
        for rank in order {
            if enemies[rank].iter().any(|&enemy| present[enemy]) {
                present[rank] = false;
                self.lost.push(rank);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_is_no_quorum_unless_the_rest_are_certainly_gone() {
        assert!(!Verdict { lost: vec![2, 3], ..Verdict::default() }.leaves_quorum(4));
        assert!(!Verdict { lost: vec![2], dead: vec![3], ..Verdict::default() }.leaves_quorum(4));
        assert!(Verdict { lost: vec![2, 3], ..Verdict::default() }.leaves_quorum(5));
        assert!(Verdict { finished: vec![1], dead: vec![2, 3], ..Verdict::default() }.leaves_quorum(4));
    }

    #[test]
    fn the_rank_with_the_most_broken_links_is_left_out() {
        let mut verdict = Verdict { dead: vec![5], ..Verdict::default() };
        verdict.resolve(6, [(1, 2), (1, 3), (4, 1), (2, 5)].into_iter());
        assert_eq!(verdict.lost, [1]);
    }
}
