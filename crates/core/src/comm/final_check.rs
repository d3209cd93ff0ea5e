//! The check, as a rank ends, that it agreed with the others about the collectives in which nobody waited.

use std::sync::Arc;
use std::time::Duration;

use super::Comm;
use crate::protocol::Context;
use crate::transport::Class;
use crate::{Element, Endpoint, Result, Tag};

/// The communicator on which peers answer. It is never poisoned.
const FLUSH_CONTEXT_ID: u64 = u64::MAX;
const FLUSH_TAG: Tag = Tag::new(0, 0);
/// A peer that takes longer is stopped, and will compare the calls itself when it goes on.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

impl Endpoint {
    /// Compares the last collectives with the neighbours'. Returns a mismatch that this rank knows of and its program has not seen.
    pub async fn check_last_collectives(&self) -> Result<()> {
        let context = Context::new(FLUSH_CONTEXT_ID, self.0.world.group.clone(), self.0.world.rank, Class::INTERNAL);
        let comm = Comm::new(self.clone(), Arc::new(context));
        let peers = comm.lock().protocol.start_final_check(comm.header(FLUSH_TAG, u8::DATATYPE));
        let wait_for_answers = async {
            for peer in peers {
                // An error means that the peer has ended, which comes after all its frames too.
                let _ = comm.recv::<u8>(&mut [], peer as usize, FLUSH_TAG).await;
            }
        };
        Box::pin(futures_lite::future::or(wait_for_answers, async { comm.sleep(FLUSH_TIMEOUT).await })).await;
        comm.lock().protocol.finish_final_check().map_or(Ok(()), Err)
    }
}
