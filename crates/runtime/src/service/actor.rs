//! A rank written as state and handlers.

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::{Context, Poll, Wake, Waker};

use futures::FutureExt;
use futures_lite::future::or;
use rankwire_core::{ANY_SOURCE, ANY_TAG, Cause, Comm, Error, Matched, Message, Rank, Result, Source, Spin};
use tracing::Instrument;

use super::call::Call;
use super::constructor::{ConstructorMonitor, Phase};
use super::inbox::{Inbox, Next};
use super::lifecycle::Lifecycle;
use super::quiescence::QuiescenceDetector;

/// While requests keep coming, an actor looks for a message after this many of them.
const REQUESTS_PER_PROBE: u32 = 16;
/// And while messages keep coming, for a request after this many of them.
const MESSAGES_PER_REQUEST: usize = 16;

/// A rank with state, whose handlers run one at a time. They may send, receive and call collectives.
///
/// Implement [`request`](Actor::request), or [`handle_call`](Actor::handle_call) for more control. A panic fails the
/// rank. So does an error that has no caller to go to, unless it is a peer's [`Error::RankFailed`].
pub trait Actor: Send + Sized + 'static {
    /// What the host sends.
    type Request: Send + 'static;
    /// What a call gets back.
    type Reply: Send + 'static;

    /// Handles a request from the host. `comm` is the [call's](Call::comm).
    fn request(&mut self, _comm: &Comm, _request: Self::Request) -> impl Future<Output = Result<Self::Reply>> + Send {
        async { Err(Error::invalid("the actor implements neither `request` nor `handle_call`")) }
    }

    /// Handles a request in place of [`request`](Actor::request), with its deadline and cancellation. It may keep
    /// `call` and reply later.
    #[inline]
    fn handle_call(
        &mut self,
        request: Self::Request,
        call: Call<Self::Reply>,
    ) -> impl Future<Output = Result<()>> + Send {
        async move {
            match self.request(call.comm(), request).await {
                Err(error) if !call.expects_reply() => return Err(error),
                reply => call.reply(reply),
            }
            Ok(())
        }
    }

    /// Handles a message from a rank, if no handler's own receive has taken it.
    fn message(&mut self, _comm: &Comm, message: Message) -> impl Future<Output = Result<()>> + Send {
        let (source, tag) = (message.source(), message.tag());
        async move { Err(Error::invalid(format_args!("no handler for the message from rank {source} with {tag}"))) }
    }

    /// Learns that a peer has failed, after its last message. The failure is
    /// [acknowledged](Comm::acknowledge_failures) already, so a peer that was restarted can be reached again.
    fn peer_failed(&mut self, _comm: &Comm, _rank: Rank, _cause: Cause) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs in a shutdown, after the last request. An actor that keeps [`Call`]s in its state answers or drops them
    /// here, since the shutdown then waits for its unanswered calls, for up to half of its deadline.
    fn drain(&mut self, _comm: &Comm) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs last in a shutdown, when no actor has a request or a message left.
    fn stop(self, _comm: &Comm) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

/// Where an actor's messages come from.
struct Mailbox<'a> {
    comm: &'a Comm,
    lifecycle: Arc<Lifecycle>,
    constructors: Option<Arc<ConstructorMonitor>>,
    source: Source,
    /// The epoch that `source` was chosen in. A later one may have senders again.
    epoch_id: u64,
    /// The count of failures when the world was found poisoned. It has no messages until a restart begins a new epoch.
    poisoned_at: Option<usize>,
}

impl Mailbox<'_> {
    fn report_phase(&self, phase: Phase) {
        self.constructors.as_ref().inspect(|monitor| monitor.set_phase(self.comm.rank(), phase));
    }

    /// Waits for something to handle.
    async fn wait(&self) {
        match self.poisoned_at {
            Some(failure_count) => Box::pin(self.lifecycle.wait_for_failure(failure_count)).await,
            None => drop(self.comm.probe(self.source, ANY_TAG).await),
        }
    }
}

pub(super) async fn run_actor<A: Actor>(
    constructor: impl Future<Output = Result<A>>,
    comm: Comm,
    mut inbox: Inbox<A::Request, A::Reply>,
    quiescence: Arc<QuiescenceDetector>,
    constructors: Option<Arc<ConstructorMonitor>>,
) -> Result<()> {
    let lifecycle = inbox.lifecycle.clone();
    let mut mailbox =
        Mailbox { comm: &comm, lifecycle, constructors, source: ANY_SOURCE, epoch_id: 0, poisoned_at: None };
    mailbox.report_phase(Phase::Constructing);
    let detect_deadlock = async {
        let Some(monitor) = mailbox.constructors.as_ref().filter(|_| comm.restarts() > 0) else {
            return pending().await;
        };
        Err(monitor.wait_for_deadlock(&comm).await)
    };
    let mut actor = or(constructor, detect_deadlock).await?;
    mailbox.report_phase(Phase::Serving(comm.clone()));
    while serve_requests(&mut actor, &mailbox, &mut inbox).await? {
        inbox.leave_request();
        handle_mailbox(&mut actor, &mut mailbox).await?;
    }
    ignore_peer_failure(actor.drain(&comm).await)?;
    // The tasks of deferred calls may still send messages. A call that is kept for `stop` is never answered before it.
    let wait_for_timeout = async { comm.sleep(inbox.lifecycle.get_time_to_half_deadline().await).await };
    let mut wait_for_replies = pin!(or(inbox.wait_for_replies(), wait_for_timeout));
    while or(wait_for_replies.as_mut().map(|()| false), mailbox.wait().map(|()| true)).await {
        handle_mailbox(&mut actor, &mut mailbox).await?;
    }
    // Its requests may have sent messages to actors that are idle already.
    quiescence.record_work();
    loop {
        let round = quiescence.get_round();
        comm.endpoint().catch_up();
        if !handle_mailbox(&mut actor, &mut mailbox).await? {
            let wait_for_message = async {
                mailbox.wait().await;
                None
            };
            match or(async { Some(quiescence.wait_while_idle(round).await) }, wait_for_message).await {
                Some(true) => return actor.stop(&comm).await,
                Some(false) => continue,
                None => {}
            }
        }
        quiescence.record_work();
    }
}

/// Notes that it was woken, and wakes a task.
struct FlagWaker {
    is_woken: AtomicBool,
    task: Waker,
}

impl Wake for FlagWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, Release);
        self.task.wake_by_ref();
    }
}

/// Polls `future` only if it has been woken since its last poll with this `flag`.
#[inline]
fn poll_if_woken<F: Future>(
    future: Pin<&mut F>,
    flag: &mut Option<Arc<FlagWaker>>,
    cx: &Context<'_>,
) -> Poll<F::Output> {
    flag.take_if(|flag| !flag.task.will_wake(cx.waker()));
    let flag = flag.get_or_insert_with(|| Arc::new(FlagWaker { is_woken: true.into(), task: cx.waker().clone() }));
    match flag.is_woken.load(Relaxed) && flag.is_woken.swap(false, Acquire) {
        true => future.poll(&mut Context::from_waker(&flag.clone().into())),
        false => Poll::Pending,
    }
}

/// Handles requests until the mailbox needs attention, and returns true, or until the inbox ends.
async fn serve_requests<A: Actor>(
    actor: &mut A,
    mailbox: &Mailbox<'_>,
    inbox: &mut Inbox<A::Request, A::Reply>,
) -> Result<bool> {
    let comm = mailbox.comm;
    // It claims no message, so it can stay posted while a handler receives.
    let mut probe = pin!(None);
    // A driver that spins polls it with no waker.
    let (mut request_count, mut flag, spins) = (0u32, None, comm.endpoint().settings().spin != Spin::Never);
    loop {
        request_count = request_count.wrapping_add(1);
        let next = poll_fn(|cx| {
            let mut poll_probe = |cx: &mut Context<'_>| {
                if probe.is_none() {
                    probe.set(Some(mailbox.wait()));
                    flag.iter().for_each(|flag: &Arc<FlagWaker>| flag.is_woken.store(true, Relaxed));
                }
                let probe = probe.as_mut().as_pin_mut().expect("it has been posted");
                if spins { probe.poll(cx) } else { poll_if_woken(probe, &mut flag, cx) }.map(|_| None)
            };
            if request_count.is_multiple_of(REQUESTS_PER_PROBE) && poll_probe(cx).is_ready() {
                return Poll::Ready(None);
            }
            match inbox.poll_next_request(cx, true) {
                Poll::Pending => poll_probe(cx),
                Poll::Ready(Next::Yield) => Poll::Pending,
                next => next.map(Some),
            }
        });
        let next = next.await;
        // While it waits, each message of a collective would set off the rank's alarm on its sender's thread.
        if matches!(&next, Some(Next::Request(_, call)) if call.is_collective()) && !inbox.is_empty() {
            probe.set(None);
        }
        match next {
            Some(Next::Request(request, call)) if call.span().is_none() => {
                ignore_peer_failure(actor.handle_call(request, call).await)?;
            }
            Some(Next::Request(request, call)) => {
                let span = call.span().clone();
                ignore_peer_failure(actor.handle_call(request, call).instrument(span).await)?;
            }
            Some(Next::Failures) => {
                comm.endpoint().catch_up();
                return Ok(true);
            }
            Some(Next::End) => return Ok(false),
            Some(Next::Yield) | None => return Ok(true),
        }
    }
}

/// Handles the failures, and some of the messages, that have arrived. Returns whether there were any.
async fn handle_mailbox(actor: &mut impl Actor, mailbox: &mut Mailbox<'_>) -> Result<bool> {
    let (comm, mut has_worked) = (mailbox.comm, false);
    let was_poisoned = mailbox.poisoned_at.take().is_some();
    for _ in 0..MESSAGES_PER_REQUEST {
        let failure_count = mailbox.lifecycle.get_failure_count();
        while let Some((number, rank, cause)) = comm.next_failure() {
            mailbox.report_phase(Phase::HandlingFailure);
            // Its messages come first, so that no answer to one of them goes to its successor.
            while let Ok(Some(found)) = comm.try_matched_probe(rank, ANY_TAG) {
                deliver_message(actor, comm, found).await?;
            }
            comm.acknowledge_failures_before(number + 1);
            ignore_peer_failure(actor.peer_failed(comm, rank, cause).await)?;
            mailbox.report_phase(Phase::Serving(comm.clone()));
            has_worked = true;
        }
        let epoch_id = comm.endpoint().get_epoch_id();
        if std::mem::replace(&mut mailbox.epoch_id, epoch_id) != epoch_id {
            mailbox.source = ANY_SOURCE;
        }
        match comm.try_matched_probe(mailbox.source, ANY_TAG) {
            Ok(None) => break,
            Ok(Some(found)) => deliver_message(actor, comm, found).await?,
            Err(Error::NoSenders) => mailbox.source = Source::from(comm.rank()),
            Err(Error::RankFailed { .. }) if comm.next_failure().is_some() => {}
            // A poisoned communicator reports the failure of a member as its likely cause.
            Err(
                error @ (Error::RankFailed { .. }
                | Error::Poisoned { .. }
                | Error::Mismatch { .. }
                | Error::RankFinished { .. }),
            ) => {
                if !was_poisoned {
                    tracing::warn!(
                        rank = comm.rank(),
                        "the actor gets no messages, since the world is poisoned: {error}"
                    );
                }
                mailbox.poisoned_at = Some(failure_count);
                break;
            }
            Err(error) => ignore_withdrawal(error)?,
        }
        has_worked = true;
    }
    Ok(has_worked)
}

async fn deliver_message(actor: &mut impl Actor, comm: &Comm, found: Matched<'_>) -> Result<()> {
    match found.recv_message().await {
        Ok(message) => ignore_peer_failure(actor.message(comm, message).await),
        Err(error) => ignore_withdrawal(error),
    }
}

/// Passes over a message whose sender cancelled it or ended halfway.
fn ignore_withdrawal(error: Error) -> Result<()> {
    match error {
        Error::RankFinished { .. } | Error::Withdrawn { .. } => Ok(()),
        error => ignore_peer_failure(Err(error)),
    }
}

/// One rank's failure must not spread to all that speak to it. They hear of it in [`Actor::peer_failed`].
#[inline]
fn ignore_peer_failure(result: Result<()>) -> Result<()> {
    if let Err(Error::RankFailed { .. }) = result { Ok(()) } else { result }
}
