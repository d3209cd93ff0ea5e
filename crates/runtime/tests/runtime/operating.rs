//! Readiness, events, spans, metrics, tower and ractor.

use std::time::Duration;

use futures::{StreamExt, poll};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use ractor::{ActorProcessingErr, ActorRef, SupervisionEvent};
use rankwire_core::{Comm, Error, Result};
use rankwire_runtime::{Actor, ServiceEvent, World};
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tower::{Service, ServiceBuilder, ServiceExt};
use tracing::{Instrument, Span};

use crate::HANG;
use crate::call_all::create_sum_script;
use crate::scripted::*;
use crate::service::list_builders;

/// Replies with the name of its current span.
struct SpanReporter;

impl Actor for SpanReporter {
    type Request = ();
    type Reply = Option<&'static str>;

    async fn request(&mut self, _: &Comm, (): ()) -> Result<Option<&'static str>> {
        tokio::task::yield_now().await;
        Ok(Span::current().metadata().map(|metadata| metadata.name()))
    }
}

#[tokio::test]
async fn a_service_is_ready_once_every_actor_is_made() {
    for builder in list_builders(2) {
        let (loaded, receiver) = watch::channel(1);
        let create_actor = move |comm: Comm| {
            let mut receiver = receiver.clone();
            async move { receiver.wait_for(|&count| count > comm.rank()).await.map(|_| SpanReporter).map_err(Error::other) }
        };
        let service = builder.start_actors(create_actor).unwrap();
        service.call(0, ()).await.unwrap();
        assert!(!service.is_ready() && poll!(Box::pin(service.ready())).is_pending());
        loaded.send_replace(2);
        service.ready().await.unwrap();
        assert!(service.is_ready());
        service.shutdown(HANG).await.unwrap();
        assert!(!service.is_ready() && matches!(service.ready().await, Err(Error::ShuttingDown)));
    }
}

fn describe_event(event: ServiceEvent) -> String {
    match event {
        ServiceEvent::RankReady { rank, restarts } => format!("ready {rank} {restarts}"),
        ServiceEvent::RankFailed { rank, cause, restart_delay } => {
            format!("{rank} {cause} {}", restart_delay.is_some())
        }
        ServiceEvent::RankFinished { rank } => format!("finished {rank}"),
        ServiceEvent::ShutdownBegan { deadline } => format!("shutdown {deadline:?}"),
        ServiceEvent::Ended { outcome } => format!("ended {}", outcome.is_ok()),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn events_tell_the_present_state_and_each_change() {
    for builder in list_builders(1) {
        let service = start_scripted(builder.restart(1, HANG));
        service.ready().await.unwrap();
        let events = service.events();
        crash_rank(&service, 0).await;
        service.ready().await.unwrap();
        service.shutdown(HANG).await.unwrap();
        let expected =
            ["ready 0 0", "0 panicked: on purpose true", "ready 0 1", "shutdown 120s", "finished 0", "ended true"];
        assert_eq!(events.map(describe_event).collect::<Vec<_>>().await, expected);
        let late_events: Vec<_> = service.events().map(describe_event).collect().await;
        assert_eq!(late_events, ["finished 0", "shutdown 120s", "ended true"]);
    }
}

#[tokio::test]
async fn a_handler_runs_in_its_callers_span() {
    let _subscriber = tracing::subscriber::set_default(tracing_subscriber::registry());
    let builder = World::threads(2).service().on_runtime(Handle::current());
    let service = builder.start_actors(|_| async { Ok(SpanReporter) }).unwrap();
    assert_eq!(service.call(1, ()).instrument(tracing::info_span!("lookup")).await.unwrap(), Some("lookup"));
    assert_eq!(service.call_each(()).instrument(tracing::info_span!("search")).await.unwrap(), [Some("search"); 2]);
    assert_eq!(service.call(1, ()).await.unwrap(), Some("rank"));
}

#[tokio::test]
async fn metrics_count_requests_by_outcome() {
    let recorder = DebuggingRecorder::new();
    let builder = World::threads(2).service().queue(2).restart(1, HANG).metrics("search");
    let service = metrics::with_local_recorder(&recorder, || start_scripted(builder));
    service.call_all(create_sum_script(1)).await.unwrap();
    crash_rank(&service, 0).await;
    let release = occupy_rank(&service, 1, || ()).await;
    assert!(poll!(Box::pin(service.call(1, create_sum_script(1)))).is_pending());
    service.with_timeout(Duration::from_millis(20)).call(1, create_sum_script(1)).await.unwrap_err();
    service.try_call(1, create_sum_script(1)).await.unwrap_err();
    service.ready().await.unwrap();

    let mut lines = Vec::new();
    for (key, _, _, value) in recorder.snapshotter().snapshot().into_vec() {
        let labels: Vec<_> = key.key().labels().map(|label| label.value()).collect();
        let value = match value {
            DebugValue::Counter(count) => count as usize,
            DebugValue::Gauge(depth) => depth.0 as usize,
            DebugValue::Histogram(samples) => {
                assert!(labels[1] != "call" || samples.iter().any(|seconds| (0.02..120.0).contains(&seconds.0)));
                samples.len()
            }
        };
        lines.extend((value > 0).then(|| format!("{} {} {value}", key.key().name(), labels.join(" "))));
    }
    lines.sort();
    let expected = [
        "rankwire_queue_depth search 1 2",
        "rankwire_request_duration_seconds search call 4",
        "rankwire_request_duration_seconds search call_all 1",
        "rankwire_request_duration_seconds search send 1",
        "rankwire_requests_total search call cancelled 1",
        "rankwire_requests_total search call error 1",
        "rankwire_requests_total search call refused 1",
        "rankwire_requests_total search call timeout 1",
        "rankwire_requests_total search call_all ok 1",
        "rankwire_requests_total search send ok 1",
        "rankwire_restarts_total search 0 1",
    ];
    assert_eq!(lines, expected);
    drop(release);
}

#[tokio::test]
async fn towers_timeout_and_load_shedding_apply() {
    for is_to_all in [false, true] {
        let service = start_scripted(World::threads(2).service().queue(1));
        let inner = if is_to_all { service.to_tower_all() } else { service.to_tower(1) };
        let script = script!(|comm| Ok(comm.rank() as u64));
        assert_eq!(inner.clone().oneshot(script.clone()).await.unwrap(), u64::from(!is_to_all));

        let mut layered = ServiceBuilder::new().load_shed().timeout(Duration::from_millis(20)).service(inner.clone());
        let release = occupy_rank(&service, 1, || ()).await;
        let error = layered.ready().await.unwrap().call(script.clone()).await.unwrap_err();
        assert!(error.is::<tower::timeout::error::Elapsed>());
        let error = layered.ready().await.unwrap().call(script.clone()).await.unwrap_err();
        assert!(error.is::<tower::load_shed::error::Overloaded>());
        drop((release, layered));
        assert_eq!(inner.clone().oneshot(script.clone()).await.unwrap(), u64::from(!is_to_all));
        service.shutdown(HANG).await.unwrap();
        assert!(matches!(inner.oneshot(script).await, Err(Error::ShuttingDown)));
    }
}

/// Reports how its children end.
struct HostSupervisor(UnboundedSender<String>);

impl ractor::Actor for HostSupervisor {
    type Msg = ();
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<()>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle_supervisor_evt(
        &self,
        _: ActorRef<()>,
        event: SupervisionEvent,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        match event {
            SupervisionEvent::ActorTerminated(..) => Ok(self.0.send("terminated".into())?),
            SupervisionEvent::ActorFailed(_, error) => Ok(self.0.send(error.to_string())?),
            _ => Ok(()),
        }
    }
}

#[tokio::test]
async fn a_linked_service_ends_with_its_supervisor_and_reports_to_it() {
    let (sender, mut reports) = unbounded_channel();
    let (supervisor, _) = ractor::Actor::spawn(None, HostSupervisor(sender), ()).await.unwrap();
    let [failing, finishing, stopped, orphaned] = [(); 4].map(|()| start_scripted(World::threads(1).service()));
    for service in [&failing, &finishing, &orphaned] {
        service.link(supervisor.get_cell()).await.unwrap();
    }
    crash_rank(&failing, 0).await;
    assert_eq!(reports.recv().await.unwrap(), "rank 0 panicked: on purpose");
    finishing.shutdown(HANG).await.unwrap();
    assert_eq!(reports.recv().await.unwrap(), "terminated");
    stopped.link(supervisor.get_cell()).await.unwrap().stop(None);
    stopped.ended().await.unwrap();
    supervisor.stop(None);
    orphaned.ended().await.unwrap();
}
