//! Lets some ranks of a collective find out whether all could use another algorithm, at no cost to those that cannot.
//!
//! Such ranks send each other *proposals*: non-empty messages of the call, on a tag of their own. A rank that makes
//! the plain call never looks at that tag, so its engine declines for it with an empty message.

use super::queue::{ANY, Id, Key};
use super::{OutboundPayload, Protocol};
use crate::Buffer;
use crate::transport::{Class, Header, Kind};

/// The other messages of an ordered collective have tag 0.
pub(crate) const PROPOSAL_TAG: u32 = 1;

impl Protocol {
    /// Declines the queued proposals for a call, if this rank has made the plain one.
    #[cold]
    pub(super) fn decline_proposals(&mut self, context: u64, generation: u32) {
        if self.is_plain_call(context, generation) {
            let pattern = Key { context, generation, class: Class::ORDERED, source: ANY, tag: PROPOSAL_TAG };
            while let Some(message) = self.messages.first_matched_by(&pattern)
                && self.messages[message].is_complete()
            {
                self.discard_message(message);
            }
        }
    }

    pub(super) fn decline_if_proposal(&mut self, message: Id) {
        let (&Key { context, generation, class, source, tag }, message) =
            (self.messages.key(message), &self.messages[message]);
        if (class, tag) == (Class::ORDERED, PROPOSAL_TAG) && message.len > 0 {
            let datatype = message.datatype;
            let header = Header { context, generation, class, tag, datatype, ..Header::control(Kind::MESSAGE, 0) };
            self.queue_frame(source, header, OutboundPayload::Data(Buffer::default()));
        }
    }
}
