//! A simulated world's settings, and the ways to run a body in it.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use rankwire_core::life::{Ending, live};
use rankwire_core::transport::Limits;
use rankwire_core::{Comm, Endpoint, Error, Level, Rank, Result, Settings, Spin, Topology};

use crate::faults::{Fault, When};
use crate::network::{Net, Network, killed};
use crate::port::Port;
use crate::scheduler::{Life, Scheduler};
use crate::time::nanoseconds;
use crate::{Failure, Problem, Report};

/// The seed picks one, since real transports cut messages at different sizes.
const LIMITS: [Limits; 3] = [
    Limits { inline: 512, chunk: 8 << 10 },
    Limits { inline: 8 << 10, chunk: 32 << 10 },
    Limits { inline: 2 << 10, chunk: 256 << 10 },
];

/// The source of the topology, which is built only once the number of ranks is known to be valid.
#[derive(Clone, Debug)]
enum Layout {
    Processes,
    Threads { ranks_per_core: usize },
    Custom(Topology),
}

/// A world of simulated ranks, to be run under any number of seeds.
#[derive(Clone, Debug)]
#[must_use]
pub struct Simulation {
    size: usize,
    budget: usize,
    max_delay: Duration,
    step_limit: u64,
    layout: Layout,
    faults: Vec<(Fault, When)>,
}

impl Simulation {
    /// A world of `size` ranks that behave as processes with a core each.
    pub fn new(size: usize) -> Simulation {
        Simulation {
            size,
            budget: Settings::DEFAULT_BUDGET,
            max_delay: Duration::from_micros(200),
            step_limit: 200_000_000,
            layout: Layout::Processes,
            faults: Vec::new(),
        }
    }

    /// Sets each rank's budget for unreceived bytes. With 0, a program that relies on buffering deadlocks.
    pub fn budget(self, budget: usize) -> Simulation {
        Simulation { budget, ..self }
    }

    /// Sets the longest that a message travels, or that a woken rank waits for its turn. 200 µs by default.
    pub fn max_delay(self, max_delay: Duration) -> Simulation {
        Simulation { max_delay, ..self }
    }

    /// Sets how many arrivals, timers and turns a run may take before it counts as endless. 200 million by default.
    pub fn step_limit(self, step_limit: u64) -> Simulation {
        Simulation { step_limit, ..self }
    }

    /// Has the collectives take the paths that they do among threads, this many of which share each core.
    pub fn as_threads(self, ranks_per_core: usize) -> Simulation {
        Simulation { layout: Layout::Threads { ranks_per_core: ranks_per_core.max(1) }, ..self }
    }

    /// Lays the ranks out on hosts, processes and cores, from which collectives choose their algorithms. `topology`
    /// must have as many ranks as the simulation.
    pub fn topology(self, topology: Topology) -> Simulation {
        Simulation { layout: Layout::Custom(topology), ..self }
    }

    /// Kills `rank`, as a signal kills a process: what it had sent arrives, and its destructors send nothing.
    pub fn kill(self, rank: Rank, when: When) -> Simulation {
        self.inject(Fault::Kill(Some(rank)), when)
    }

    /// Kills a running rank that the seed picks.
    pub fn kill_any(self, when: When) -> Simulation {
        self.inject(Fault::Kill(None), when)
    }

    /// Cuts `ranks` off from the others for good. Messages on their way across are lost, and both sides go on running
    /// and find the other unreachable.
    pub fn partition(self, ranks: impl IntoIterator<Item = Rank>, when: When) -> Simulation {
        self.inject(Fault::Partition(ranks.into_iter().collect()), when)
    }

    fn inject(mut self, fault: Fault, when: When) -> Simulation {
        self.faults.push((fault, when));
        self
    }

    /// Runs `body` under each seed, and stops at the first whose run fails.
    pub fn explore<T, F: Future<Output = Result<T>>>(
        &self,
        seeds: impl IntoIterator<Item = u64>,
        body: impl Fn(Comm) -> F,
    ) -> Result<(), Failure> {
        seeds.into_iter().try_for_each(|seed| self.run(seed, &body).results().map(drop))
    }

    /// Runs `body` on each rank, on this thread. The same seed gives the same run.
    pub fn run<T, F: Future<Output = Result<T>>>(&self, seed: u64, body: impl Fn(Comm) -> F) -> Report<T> {
        if let Err(error) = self.check() {
            let (elapsed, messages, bytes, inter_host_messages, inter_host_bytes, schedule, endings) =
                Default::default();
            let stopped = Some(Problem::Error(error));
            return Report {
                seed,
                elapsed,
                messages,
                bytes,
                inter_host_messages,
                inter_host_bytes,
                schedule,
                stopped,
                endings,
            };
        }
        let topology = self.build_topology();
        let hosts = (0..self.size).map(|rank| topology.get_domain(Level::Host, rank));
        let net = Net::new(Network::new(hosts, seed, nanoseconds(self.max_delay), &self.faults));
        let limits = LIMITS[net.lock().rng.sample_index(LIMITS.len())];
        let Simulation { size, budget, .. } = *self;
        let settings = Settings {
            budget,
            spin: Spin::Never,
            spin_timeout: rankwire_core::SpinTimeout::ZERO,
            may_pause: false,
            topology: topology.clone(),
            one_process: topology.is_one_process(),
            incarnation: 0,
            clock: Arc::new(net.clone()),
        };
        let endings = RefCell::new(Vec::new());
        let ranks = (0..size).map(|rank| {
            let endpoint = Endpoint::new(Box::new(Port::new(rank, size, net.clone(), limits)), settings.clone());
            let (comm, body, net, endings) = (endpoint.world(), &body, &net, &endings);
            let record = move |ending| {
                // A rank that is killed between two sends runs on, unheard, until it yields.
                let dead = net.lock().killed.contains(&rank);
                endings.borrow_mut().push((rank, if dead { Ending::Failed(killed(), None, None) } else { ending }));
            };
            (endpoint.clone(), Box::pin(live(endpoint, move || body(comm), record)) as Life<'_>)
        });
        let mut scheduler = Scheduler::new(&net, ranks);
        let (stopped, schedule) = (scheduler.run(self.step_limit).err(), scheduler.schedule);
        let Network { now, messages, bytes, inter_host_messages, inter_host_bytes, .. } = *net.lock();
        drop(scheduler);
        let elapsed = Duration::from_nanos(now);
        let endings = endings.into_inner();
        Report { seed, elapsed, messages, bytes, inter_host_messages, inter_host_bytes, schedule, stopped, endings }
    }

    fn build_topology(&self) -> Topology {
        match self.layout {
            Layout::Processes => Topology::uniform(1, self.size, 1, self.size),
            Layout::Threads { ranks_per_core } => {
                Topology::uniform(1, 1, self.size, self.size.div_ceil(ranks_per_core))
                    .with_ranks_per_core(ranks_per_core)
            }
            Layout::Custom(ref topology) => topology.clone(),
        }
    }

    fn check(&self) -> Result<()> {
        Settings::check_ranks(self.size)?;
        if let Layout::Custom(topology) = &self.layout
            && topology.rank_count() != self.size
        {
            let problem = format_args!("it has {} ranks, and the simulation has {}", topology.rank_count(), self.size);
            return Err(Error::config("topology", problem));
        }
        match self.faults.iter().flat_map(|(fault, _)| fault.ranks()).find(|&&rank| rank >= self.size) {
            Some(&rank) => Err(Error::InvalidRank { rank, size: self.size }),
            None => Ok(()),
        }
    }
}
