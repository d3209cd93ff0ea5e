//! Takes a process that has been started again back into a distributed service.
//!
//! 1. A rank's gateway deals with a peer's failure, and records that in the rank's [`Handover`].
//! 2. Once all local gateways have done so for a whole process, the `coordinator` waits for its successor. The job is then
//!    connected anew, which gives each rank a new end.
//! 3. Each rank's `switching_end` moves to that, and keeps the order of the survivors' frames.
//! 4. Between two requests the rank's inbox acknowledges the failure, which revives the peer and begins an epoch.
//! 5. The gateway goes on with the successor.

mod coordinator;
mod handover;
mod switching_end;

pub(super) use coordinator::Coordinator;
pub(super) use handover::Handover;
