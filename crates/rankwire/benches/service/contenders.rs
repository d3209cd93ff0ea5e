//! The same shards as a rankwire service, as tokio tasks behind channels, and as ractor actors.

use std::sync::Arc;

use futures::future::join_all;
use ractor::{ActorProcessingErr, ActorRef, RpcReplyPort};
use rankwire::prelude::*;
use rankwire::{Actor, Result, Service};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

/// The default of a rankwire service.
const QUEUE_CAPACITY: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Channels,
    Ractor,
    OwnThreads,
    OnRuntime,
}

/// How a request reaches the shards, and who adds up their answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pattern {
    /// One shard.
    Call,
    /// All shards. The ranks of a service reduce among themselves.
    Reduce,
    /// All shards. The caller adds up the replies.
    Merge,
}

pub fn compute_answer(shard: usize, key: u64) -> u64 {
    key * (shard as u64 + 1)
}

struct RankShard;

impl Actor for RankShard {
    type Request = (u64, Pattern);
    type Reply = u64;

    async fn request(&mut self, comm: &Comm, (key, pattern): (u64, Pattern)) -> Result<u64> {
        let mut answer = [compute_answer(comm.rank(), key)];
        if pattern == Pattern::Reduce {
            comm.reduce(&mut answer, Sum, 0).await?;
        }
        Ok(answer[0])
    }
}

struct RactorShard(usize);

type RactorRequest = (u64, RpcReplyPort<u64>);

impl ractor::Actor for RactorShard {
    type Msg = RactorRequest;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<RactorRequest>, (): ()) -> Result<(), ActorProcessingErr> {
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<RactorRequest>,
        (key, reply): RactorRequest,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let _ = reply.send(compute_answer(self.0, key));
        Ok(())
    }
}

type ChannelShard = mpsc::Sender<(u64, oneshot::Sender<u64>)>;

#[derive(Clone)]
pub enum Contender {
    Channels(Arc<[ChannelShard]>),
    Ractor(Arc<[ActorRef<RactorRequest>]>),
    Rankwire(Service<(u64, Pattern), u64>),
}

impl Contender {
    pub async fn start(kind: Kind, shard_count: usize) -> Contender {
        let spawn_task = |shard| {
            let (sender, mut receiver) = mpsc::channel::<(u64, oneshot::Sender<u64>)>(QUEUE_CAPACITY);
            tokio::spawn(async move {
                while let Some((key, reply)) = receiver.recv().await {
                    let _ = reply.send(compute_answer(shard, key));
                }
            });
            sender
        };
        let spawn_actor = async |shard| ractor::Actor::spawn(None, RactorShard(shard), ()).await.unwrap().0;
        let builder = match kind {
            Kind::Channels => return Contender::Channels((0..shard_count).map(spawn_task).collect()),
            Kind::Ractor => return Contender::Ractor(join_all((0..shard_count).map(spawn_actor)).await.into()),
            Kind::OwnThreads => World::threads(shard_count).service(),
            Kind::OnRuntime => World::threads(shard_count).service().on_runtime(Handle::current()),
        };
        let service = builder.start_actors(|_| async { Ok(RankShard) }).unwrap();
        service.ready().await.unwrap();
        Contender::Rankwire(service)
    }

    pub async fn call(&self, shard: usize, key: u64) -> u64 {
        match self {
            Contender::Channels(shards) => {
                let (sender, receiver) = oneshot::channel();
                shards[shard].send((key, sender)).await.unwrap();
                receiver.await.unwrap()
            }
            Contender::Ractor(shards) => shards[shard].call(|reply| (key, reply), None).await.unwrap().unwrap(),
            Contender::Rankwire(service) => service.call(shard, (key, Pattern::Call)).await.unwrap(),
        }
    }

    pub async fn call_all(&self, pattern: Pattern, key: u64) -> u64 {
        let mut receivers = Vec::new();
        match self {
            Contender::Rankwire(service) if pattern == Pattern::Reduce => {
                return service.call_all((key, pattern)).await.unwrap();
            }
            Contender::Rankwire(service) => return service.call_each((key, pattern)).await.unwrap().into_iter().sum(),
            Contender::Channels(shards) => {
                receivers.reserve(shards.len());
                for shard in shards.iter() {
                    let (sender, receiver) = oneshot::channel();
                    shard.send((key, sender)).await.unwrap();
                    receivers.push(receiver);
                }
            }
            Contender::Ractor(shards) => {
                receivers.reserve(shards.len());
                for shard in shards.iter() {
                    let (sender, receiver) = oneshot::channel();
                    shard.cast((key, sender.into())).unwrap();
                    receivers.push(receiver);
                }
            }
        }
        let mut sum = 0;
        for receiver in receivers {
            sum += receiver.await.unwrap();
        }
        sum
    }

    pub async fn stop(self) {
        match self {
            Contender::Channels(_) => {}
            Contender::Ractor(shards) => shards.iter().for_each(|shard| shard.stop(None)),
            Contender::Rankwire(service) => service.shutdown(std::time::Duration::from_secs(60)).await.unwrap(),
        }
    }
}
