//! A gateway's part in replacing a process.

use std::future::pending;
use std::time::Duration;

use futures_lite::future::or;
use rankwire_core::{Error, Rank};

use super::{Gateway, State};
use crate::service::frame::Frame;
use crate::service::lifecycle::{DEFAULT_SHUTDOWN_DEADLINE, HostRole};

impl<R> State<R> {
    pub(super) fn get_restart_count(&self, rank: Rank) -> u32 {
        self.restart_counts.get(&rank).copied().unwrap_or(0)
    }

    /// Whether the incarnation of `rank` with this `restart_count` has ended.
    pub(super) fn has_ended(&self, rank: Rank, restart_count: u32) -> bool {
        (self.get_restart_count(rank), self.ended_ranks.contains_key(&rank)) > (restart_count, false)
    }
}

impl<Q: Send + 'static, R: Send + 'static> Gateway<Q, R> {
    /// Receives from one incarnation of `rank` after another.
    pub(super) async fn serve_rank(&self, rank: Rank, is_remote: bool, shut_down: &impl Fn(Duration)) {
        while let Some(Error::RankFailed { .. }) = self.receive_from(rank, is_remote, shut_down).await
            && is_remote
        {
            // Without rank 0 there are no requests to all ranks.
            let give_up = async {
                if rank == 0 {
                    self.wait_for_replacement_timeout().await;
                    shut_down(DEFAULT_SHUTDOWN_DEADLINE);
                }
                pending().await
            };
            let wait_for_successor = async {
                let Some(handover) = &self.handover else { return pending().await };
                handover.wait_for_successor(rank).await
            };
            self.admit_successor(rank, or(wait_for_successor, give_up).await);
        }
    }

    /// Completes at once if no process can be replaced.
    pub(super) async fn wait_for_replacement_timeout(&self) {
        if let Some(handover) = &self.handover {
            handover.wait_for_timeout().await;
        }
    }

    /// Has an idle rank revive the peers that have been replaced.
    pub(super) async fn wake_for_successors(&self) {
        if let Some(handover) = &self.handover {
            handover.watch_successors(|| self.queue.wake()).await;
        }
    }

    fn admit_successor(&self, rank: Rank, restart_count: u32) {
        self.update(|state| {
            state.restart_counts.insert(rank, restart_count);
            state.ended_ranks.remove(&rank);
            state.sent.remove(&rank);
            state.received_counts.remove(&rank);
            state.open_ranks.insert(rank);
            state.front_ranks.insert(rank);
        });
        // It has missed what this rank told everyone.
        let send = |frame: Frame| self.channel.send(&frame.encode(), rank);
        if self.lifecycle.is_rank_ready(self.queue.rank) {
            send(Frame::Ready);
        }
        send(Frame::Passive(self.lifecycle.get_role() == HostRole::Passive));
        if self.lifecycle.is_shutting_down() {
            send(Frame::Shutdown { deadline: DEFAULT_SHUTDOWN_DEADLINE });
            send(Frame::Closed);
        }
    }
}
