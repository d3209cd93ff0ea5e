//! A service whose ranks run whatever they are sent.

use std::sync::{Arc, Mutex};

use futures::future::BoxFuture;
use rankwire_core::{Comm, Result};
use rankwire_runtime::{Call, Inbox, Service, ServiceBuilder};
use tokio::sync::{Semaphore, oneshot};

use crate::{HANG, panic_quietly};

/// It gets the world and the call.
pub type Script = Arc<dyn Fn(Comm, Call<u64>) -> BoxFuture<'static, ()> + Send + Sync>;
pub type ScriptedService = Service<Script, u64>;

pub fn start_scripted(builder: ServiceBuilder) -> ScriptedService {
    let body = |world: Comm, mut inbox: Inbox<Script, u64>| async move {
        while let Some((script, call)) = inbox.recv().await {
            script(world.clone(), call).await;
        }
        Ok(())
    };
    builder.start(body).unwrap().with_timeout(HANG)
}

pub fn create_raw_script<F>(script: impl Fn(Comm, Call<u64>) -> F + Send + Sync + 'static) -> Script
where
    F: Future<Output = ()> + Send + 'static,
{
    Arc::new(move |world, call| Box::pin(script(world, call)))
}

/// A script that replies with the result of `$body`, in which `$comm` is the call's communicator.
macro_rules! script {
    ($([$($captured:ident),*])? |$comm:pat_param| $body:expr) => {{
        $($(let $captured = $captured.clone();)*)?
        $crate::scripted::create_raw_script(move |_, call| {
            $($(let $captured = $captured.clone();)*)?
            async move {
                let $comm = call.comm();
                let reply: rankwire_core::Result<u64> = async { $body }.await;
                call.reply(reply);
            }
        })
    }};
}

pub(crate) use script;

pub async fn crash_rank(service: &ScriptedService, rank: usize) {
    assert_panicked(service.call(rank, script!(|_| panic_quietly())).await, rank);
}

#[track_caller]
pub fn assert_panicked<T: std::fmt::Debug>(result: Result<T>, rank: usize) {
    assert_eq!(result.unwrap_err().to_string(), format!("rank {rank} panicked: on purpose"));
}

/// Keeps `rank` in a handler until the returned sender is dropped, and then has it run `finish`.
pub async fn occupy_rank(service: &ScriptedService, rank: usize, finish: fn()) -> oneshot::Sender<()> {
    let ((release, released), begun) = (oneshot::channel(), Arc::new(Semaphore::new(0)));
    let released = Arc::new(Mutex::new(Some(released)));
    let script = script!(
        [begun, released] | _ | {
            begun.add_permits(1);
            let released = released.lock().unwrap().take().unwrap();
            let _ = released.await;
            finish();
            Ok(0)
        }
    );
    service.send(rank, script).await.unwrap();
    begun.acquire().await.unwrap().forget();
    release
}
