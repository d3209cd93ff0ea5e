//! Keeps the incarnations of a restarted rank apart.
//!
//! A port speaks with one incarnation of each peer, and moves on to the latest only when its rank asks. An inbox takes
//! events only for its current incarnation, and a reader parks those from one that it has not moved on to.

use std::collections::BTreeMap;

use rankwire_core::Rank;
use rankwire_core::transport::{Fate, Payload, Sink};

use crate::inbox::{Batch, Content, InboundEvent, Incarnation};

/// The incarnations that one port speaks with.
#[derive(Default)]
pub(crate) struct Peers {
    /// Those that are not the first.
    known: BTreeMap<Rank, Incarnation>,
    /// Bounded by their senders' budgets.
    parked: Vec<InboundEvent>,
}

impl Peers {
    pub fn new(known: BTreeMap<Rank, Incarnation>) -> Peers {
        Peers { known, parked: Vec::new() }
    }

    #[inline(always)]
    pub fn of(&self, rank: Rank) -> Incarnation {
        if self.known.is_empty() { 0 } else { self.known.get(&rank).copied().unwrap_or(0) }
    }

    pub fn list_incarnations(&self) -> Vec<(Rank, Incarnation)> {
        self.known.iter().map(|(&rank, &incarnation)| (rank, incarnation)).collect()
    }

    /// Deals with the first event of `batch`, which is from another incarnation than the known one.
    #[cold]
    pub fn set_aside(&mut self, batch: &mut Batch, sink: &mut dyn Sink) {
        let Some(event) = batch.events.pop_front().filter(|it| it.from.incarnation > self.of(it.from.rank())) else {
            return;
        };
        let from = event.from;
        let content = match event.content {
            Content::Inline(header, range) => {
                Content::Owned(header, Payload::Inline(&batch.bytes[range]).into_buffer())
            }
            Content::Gone(Fate::Finished) => return,
            // The roster keeps only a rank's latest failure, so this may be the only news of the earlier ones.
            Content::Gone(fate) => {
                self.parked.retain(|it| it.from.rank() != from.rank() || it.from.incarnation > from.incarnation);
                return sink.gone(from.rank(), &fate);
            }
            content => content,
        };
        self.parked.push(InboundEvent { content, ..event });
    }

    /// Moves on to this incarnation of `rank`, whose parked events go back to the front of `batch`.
    pub fn adopt(&mut self, rank: Rank, incarnation: Incarnation, batch: &mut Batch) {
        self.known.insert(rank, incarnation);
        let events: Vec<_> = self.parked.extract_if(.., |event| event.from.rank() == rank).collect();
        events.into_iter().rev().for_each(|event| batch.events.push_front(event));
    }
}
