//! Deadlines, cancellation, full queues and deferred replies.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures::poll;
use rankwire_core::{Comm, Error, Message, Result};
use rankwire_runtime::{Actor, Call, ServiceBuilder};
use tokio::sync::mpsc::unbounded_channel;

use crate::scripted::*;
use crate::service::list_builders;
use crate::{HANG, TAG, panic_quietly};

const SHORT_TIMEOUT: Duration = Duration::from_millis(20);

#[tokio::test]
async fn a_request_whose_caller_has_stopped_waiting_is_skipped() {
    for builder in list_builders(1) {
        let (service, run_count) = (start_scripted(builder), Arc::new(AtomicU64::new(0)));
        let script = script!([run_count] | _ | Ok(run_count.fetch_add(1, Relaxed)));
        let release = occupy_rank(&service, 0, || ()).await;
        assert!(poll!(Box::pin(service.call(0, script.clone()))).is_pending());
        assert!(matches!(service.with_timeout(SHORT_TIMEOUT).call(0, script.clone()).await, Err(Error::Timeout)));
        // This caller is not polled at its deadline.
        let expired = service.with_deadline(Instant::now());
        let mut unpolled = Box::pin(expired.call_all(script.clone()));
        let first_poll = poll!(&mut unpolled);
        drop(release);
        assert_eq!(service.call(0, script).await.unwrap(), 0);
        assert!(first_poll.is_ready() || matches!(unpolled.await, Err(Error::Timeout)));
    }
}

#[tokio::test]
async fn a_handler_sees_the_deadline_and_the_cancellation() {
    for (builder, is_collective) in list_builders(2).into_iter().zip([false, true, false]) {
        let (service, (sender, mut reports)) = (start_scripted(builder), unbounded_channel());
        let script = create_raw_script(move |_, mut call| {
            let sender = sender.clone();
            async move {
                let report = |call: &Call<u64>| (call.is_cancelled(), call.deadline(), call.is_collective());
                let reports = call.comm().rank() == 0;
                reports.then(|| sender.send(report(&call)));
                call.cancelled().await;
                reports.then(|| sender.send(report(&call)));
            }
        });
        let deadline = Instant::now() + HANG / 2;
        let service = service.with_deadline(deadline);
        let call = async { if is_collective { service.call_all(script).await } else { service.call(0, script).await } };
        tokio::select! {
            reply = call => panic!("{reply:?}"),
            report = reports.recv() => assert_eq!(report, Some((false, Some(deadline), is_collective))),
        }
        assert_eq!(reports.recv().await, Some((true, Some(deadline), is_collective)));
        service.shutdown(HANG).await.unwrap();
    }
}

#[test]
fn a_timeout_needs_no_runtime_of_the_callers() {
    let service = start_scripted(rankwire_runtime::World::threads(1).service()).with_timeout(SHORT_TIMEOUT);
    let script = create_raw_script(|_, mut call| async move { call.cancelled().await });
    assert!(matches!(futures::executor::block_on(service.call(0, script)), Err(Error::Timeout)));
}

#[tokio::test]
async fn a_full_queue_refuses_a_try_call_and_delays_a_call() {
    for builder in list_builders(2) {
        let (service, script) = (start_scripted(builder.queue(2)), script!(|_| Ok(1)));
        let release = occupy_rank(&service, 1, || ()).await;
        let mut calls = Box::pin(futures::future::try_join_all((0..3).map(|_| service.call(1, script.clone()))));
        let mut group_calls = Box::pin(futures::future::try_join_all((0..3).map(|_| service.call_all(script.clone()))));
        assert!(poll!(&mut calls).is_pending() && poll!(&mut group_calls).is_pending());
        let error = service.try_call(1, script.clone()).await.unwrap_err();
        assert_eq!(error.to_string(), "the queue for rank 1 is full: it holds 2 requests");
        let error = service.try_call_all(script.clone()).await.unwrap_err();
        assert!(matches!(error, Error::QueueFull { rank: None, capacity: 2 }));
        assert!(matches!(service.with_timeout(SHORT_TIMEOUT).send(1, script.clone()).await, Err(Error::Timeout)));
        assert_eq!(service.try_call(0, script.clone()).await.unwrap(), 1);
        drop(release);
        assert_eq!((calls.await.unwrap(), group_calls.await.unwrap()), (vec![1; 3], vec![1; 3]));
        assert_eq!(service.try_call(1, script).await.unwrap(), 1);
    }
}

/// Answers its calls three at a time, with their sum. It panics at a 0, and hands a 100 to another task.
#[derive(Default)]
struct Batcher(Vec<(u64, Call<u64>)>);

impl Actor for Batcher {
    type Request = u64;
    type Reply = u64;

    async fn handle_call(&mut self, value: u64, call: Call<u64>) -> Result<()> {
        match value {
            0 => panic_quietly(),
            100 => drop(tokio::spawn(async move {
                tokio::time::sleep(SHORT_TIMEOUT).await;
                call.reply(Ok(value));
            })),
            _ => self.0.push((value, call)),
        }
        if self.0.len() == 3 {
            let sum = self.0.iter().map(|(value, _)| value).sum();
            self.0.drain(..).for_each(|(_, call)| call.reply(Ok(sum)));
        }
        Ok(())
    }
}

#[tokio::test]
async fn deferred_replies_arrive_or_fail_with_their_rank_and_a_shutdown_waits_for_them() {
    for builder in list_builders(1) {
        let service = builder.restart(1, HANG).start_actors(|_| async { Ok(Batcher::default()) }).unwrap();
        let call = |value| service.call(0, value);
        assert_eq!(tokio::try_join!(call(1), call(2), call(4)).unwrap(), (7, 7, 7));
        let (kept, crashed) = tokio::join!(biased; call(1), call(0));
        assert_panicked(kept, 0);
        assert_panicked(crashed, 0);
        let (reply, outcome) = tokio::join!(biased; call(100), service.shutdown(HANG));
        assert!(matches!((reply, outcome), (Ok(100), Ok(()))));
    }
}

enum Deferral {
    /// A task sends a message to rank 1 after a while, and then replies.
    Task,
    UntilDrain,
    UntilStop,
}

/// Counts the messages that it handles.
struct Deferrer {
    message_count: Arc<AtomicU64>,
    until_drain: Vec<Call<()>>,
    until_stop: Vec<Call<()>>,
}

impl Actor for Deferrer {
    type Request = Deferral;
    type Reply = ();

    async fn handle_call(&mut self, deferral: Deferral, call: Call<()>) -> Result<()> {
        match deferral {
            Deferral::Task => drop(tokio::spawn(async move {
                tokio::time::sleep(SHORT_TIMEOUT).await;
                let sent = call.comm().send(&[0u8], 1, TAG).await;
                call.reply(sent);
            })),
            Deferral::UntilDrain => self.until_drain.push(call),
            Deferral::UntilStop => self.until_stop.push(call),
        }
        Ok(())
    }

    async fn message(&mut self, _: &Comm, _: Message) -> Result<()> {
        self.message_count.fetch_add(1, Relaxed);
        Ok(())
    }

    async fn drain(&mut self, _: &Comm) -> Result<()> {
        self.until_drain.drain(..).for_each(|call| call.reply(Ok(())));
        Ok(())
    }

    async fn stop(self, _: &Comm) -> Result<()> {
        self.until_stop.into_iter().for_each(|call| call.reply(Ok(())));
        Ok(())
    }
}

/// Shuts a service down with one such call in flight. Returns how many messages its actors handled.
async fn shut_down_during(builder: ServiceBuilder, deferral: Deferral, deadline: Duration) -> u64 {
    let message_count = Arc::new(AtomicU64::new(0));
    let counted = message_count.clone();
    let create_actor = move |_| {
        std::future::ready(Ok(Deferrer { message_count: counted.clone(), until_drain: vec![], until_stop: vec![] }))
    };
    let service = builder.start_actors(create_actor).unwrap();
    let both = async { tokio::try_join!(biased; service.call(0, deferral), service.shutdown(deadline)) };
    tokio::time::timeout(HANG, both).await.expect("the shutdown hung").unwrap();
    message_count.load(Relaxed)
}

#[tokio::test]
async fn a_shutdown_handles_the_messages_of_deferred_calls() {
    for builder in list_builders(2) {
        assert_eq!(shut_down_during(builder, Deferral::Task, 10 * HANG).await, 1);
    }
}

#[tokio::test]
async fn calls_that_an_actor_keeps_are_answered_in_a_shutdown() {
    for builder in list_builders(2) {
        assert_eq!(shut_down_during(builder, Deferral::UntilDrain, 10 * HANG).await, 0);
    }
    let shut_down = |builder| shut_down_during(builder, Deferral::UntilStop, Duration::from_secs(4));
    assert_eq!(futures::future::join_all(list_builders(2).map(shut_down)).await, [0; 3]);
}
