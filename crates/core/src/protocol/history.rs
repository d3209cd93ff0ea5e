//! A rank's recent collective calls, in the form that another rank compares with its own.

use serde::{Deserialize, Serialize};

use crate::Rank;
use crate::types::signature::CallDescription;

/// Consecutive calls on one communicator, each with the mark that its messages carried.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct History {
    /// The number of the first call.
    pub start: u64,
    pub calls: Vec<(u64, CallDescription)>,
}

impl History {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (u64, u64, &CallDescription)> {
        let calls = self.calls.iter().enumerate();
        calls.map(|(index, (mark, call))| (self.start.wrapping_add(index as u64), *mark, call))
    }

    pub fn get(&self, number: u64) -> Option<&(u64, CallDescription)> {
        self.calls.get(usize::try_from(number.checked_sub(self.start)?).ok()?)
    }

    /// Forgets all but the last `count` calls.
    pub fn keep_last(&mut self, count: usize) {
        let excess = self.calls.len().saturating_sub(count);
        self.start += excess as u64;
        self.calls = self.calls.split_off(excess);
    }

    /// Describes the first call that two ranks have both made, and disagree on. `name_call` takes a call's number.
    pub fn describe_mismatch(mut ranks: [(u32, &History); 2], name_call: impl Fn(u64) -> String) -> Option<String> {
        ranks.sort_by_key(|(rank, _)| *rank);
        let [(rank, ours), (other_rank, theirs)] = ranks;
        ours.iter().find_map(|(number, mark, our_call)| {
            let (_, their_call) = theirs.get(number).filter(|(their_mark, _)| *their_mark != mark)?;
            let (name, calls) = (name_call(number), [(rank as Rank, our_call), (other_rank as Rank, their_call)]);
            Some(CallDescription::describe_difference(&name, calls).unwrap_or_else(|| format!("a call before {name}")))
        })
    }
}
