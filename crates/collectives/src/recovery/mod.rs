//! A new communicator for the survivors of a failure.

mod protocol;
mod verdict;

use rankwire_core::{Comm, Error, Group, Result};

use self::protocol::Member;
use crate::background::{Background, Watched};

/// The new communicator's name among those derived from the old one.
const SUCCESSOR: u64 = u64::MAX - 1;

#[derive(Default)]
enum Outcome {
    #[default]
    Pending,
    Ready(Result<Group>),
    Taken,
}

/// The protocol runs in the background, so a caller that is slow or gives up holds up no other rank.
pub(crate) fn recover(comm: &Comm) -> impl Future<Output = Result<Comm>> + Send {
    let (outcome, lifeline) = comm.recovery::<Watched<Outcome>>();
    if let Some(line) = lifeline {
        let (mut member, outcome) = (Member::new(comm.clone(), line), outcome.clone());
        Background::start(comm, async move {
            let publish = |result| outcome.update(|outcome| *outcome = Outcome::Ready(result));
            match member.agree().await {
                Ok(verdict) => {
                    publish(member.carry_out(verdict.as_ref()).await);
                    // It fails only when this rank or all the others have ended.
                    let _ = member.serve(verdict).await;
                }
                Err(error) => publish(Err(error)),
            }
        });
    }
    async move { comm.derive(outcome.until(Outcome::take).await?, SUCCESSOR, false) }
}

impl Outcome {
    fn take(&mut self) -> Option<Result<Group>> {
        let result = match self {
            Outcome::Pending => return None,
            Outcome::Ready(Err(error)) => return Some(Err(error.clone())),
            Outcome::Ready(Ok(survivors)) => Ok(survivors.clone()),
            Outcome::Taken => {
                Err(Error::invalid("this communicator has been recovered already; recover its successor"))
            }
        };
        *self = Outcome::Taken;
        Some(result)
    }
}
