//! Collectives that a service's request makes on communicators other than its own.
//!
//! A rank that leaves the request without such a call tells only the request's communicator. So a rank that has waited in
//! one for a while subscribes to that communicator's drop. The notice follows the peer's messages, and says whether the
//! peer is still in any such call. If it is not, a receive that is still unmatched will never be.

use std::sync::atomic::Ordering::Relaxed;

use super::Protocol;
use super::communicators::Poison;
use super::message::{Accept, Stage};
use super::queue::Key;
use crate::Group;
use crate::transport::Class;

const REASON: &str = "left a request before a collective that other ranks have begun in it";

#[derive(Clone)]
pub(super) struct BoundCall {
    /// The id of the request's communicator, and how many earlier requests it has had.
    request: (u64, u32),
    /// The pattern of its receives, with any source.
    pattern: Key,
    group: Group,
}

impl Protocol {
    /// Notes that the call whose receives have `pattern` belongs to the current request of `request_comm_id`.
    pub fn bind_call(&mut self, pattern: Key, group: &Group, request_comm_id: u64) {
        let mut calls = std::mem::take(&mut self.bound_calls);
        calls.retain(|call| self.is_live_call(&call.pattern));
        let request = self.get_current_request(request_comm_id);
        calls.extend(request.map(|request| BoundCall { request, pattern, group: group.clone() }));
        self.bound_calls = calls;
    }

    fn get_current_request(&self, comm_id: u64) -> Option<(u64, u32)> {
        self.get_live_context(comm_id).map(|context| (comm_id, context.request_count.load(Relaxed)))
    }

    fn is_live_call(&self, pattern: &Key) -> bool {
        if pattern.class == Class::ORDERED {
            self.ordered_calls.is_live(pattern)
        } else {
            self.named_calls.is_live(pattern)
        }
    }

    /// Whether this rank is in a call that belongs to a request of the communicator `request_comm_id`.
    pub(super) fn has_live_bound_call(&self, request_comm_id: u64) -> bool {
        self.bound_calls.iter().any(|call| call.request.0 == request_comm_id && self.is_live_call(&call.pattern))
    }

    /// Subscribes to the peers that such collectives wait for, and fails those whose peer has left their request.
    pub(super) fn check_bound_calls(&mut self) {
        for BoundCall { request: request @ (request_comm_id, _), pattern, group } in self.bound_calls.clone() {
            if self.get_current_request(request_comm_id) != Some(request) {
                continue;
            }
            let receives = self.receives.queued().filter(|(_, key, receive)| {
                let is_waiting =
                    matches!(receive.stage, Stage::Waiting) && !matches!(receive.accept, Accept::Signature(..));
                is_waiting && Key { source: pattern.source, ..**key } == pattern
            });
            for peer in receives.map(|(_, key, _)| key.source).collect::<Vec<_>>() {
                self.subscribe(request_comm_id, peer);
                if self.has_left_request(request_comm_id, peer) {
                    self.poison(pattern.context, &group, Poison::By(peer, REASON.into()));
                }
            }
        }
    }
}
