//! `rankwire bench`: times the messaging calls through the public API.

mod application;
mod cases;
mod collectives;
mod memory;
mod model;
mod timing;
mod work;

use std::io::Write;
use std::process::ExitCode;

use anyhow::bail;
use clap::ValueEnum;
use rankwire::{Collectives, Comm, Config, World, bf16, f16};

use application::Application;
use cases::{Case, Payload, Row};
use memory::RankCounts;
use timing::{complete, time_application, time_microbenchmark};
use work::Work;

/// Past this, a case's buffers would fill the memory of most machines.
const MAX_BYTES: usize = 1 << 30;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rankwire bench
  rankwire bench latency --bytes 4KiB
  rankwire bench --row app-halo:20kB --row app-allreduce:12MB
  rankwire bench allreduce --bytes 1MiB -n 16 --type bf16 --json")]
pub struct Args {
    /// What to time; without it, everything
    case: Option<Case>,
    /// The message size, or for `backlog` the depth; without it, the case's usual sizes
    #[arg(long, value_name = "B", value_parser = parse_bytes)]
    bytes: Option<usize>,
    /// A case and its size; repeat it to time several in one run
    #[arg(long = "row", value_name = "CASE:B", value_parser = parse_row, conflicts_with_all = ["case", "bytes"])]
    rows: Vec<(Case, usize)>,
    /// The number of ranks, unless a launcher has started them
    #[arg(short = 'n', value_name = "N", default_value_t = 2)]
    ranks: usize,
    /// The transport between the ranks
    #[arg(long, value_enum, default_value_t = Transport::Threads)]
    transport: Transport,
    /// The element type of reductions; application steps use slices of f64
    #[arg(long = "type", value_enum, default_value_t = Type::F32)]
    element: Type,
    /// What point-to-point cases send, and collectives with variable sizes
    #[arg(long, value_enum, default_value_t = Payload::Slice)]
    payload: Payload,
    /// Receive from any source, with any tag where the case allows
    #[arg(long)]
    wildcard: bool,
    /// How the ranks are run
    #[arg(long, value_enum, default_value_t = Api::Async)]
    api: Api,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Transport {
    Threads,
    Shm,
    Tcp,
    Ucx,
    /// Needs the `mpi` feature, and `mpirun` to start the ranks
    Mpi,
    /// What a job on a cluster uses unless it asks for TCP or UCX throughout
    #[value(hide = true)]
    Mixed,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Type {
    F32,
    F16,
    Bf16,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Api {
    /// Async bodies on the world's own threads
    Async,
    /// Plain threads that wait for each operation
    Blocking,
    /// Tasks in a multi-threaded tokio runtime
    Host,
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn parse_bytes(text: &str) -> Result<usize, parse_size::Error> {
    parse_size::parse_size(text).map(|size| size as usize)
}

fn parse_row(text: &str) -> Result<(Case, usize), String> {
    let (case, bytes) = text.split_once(':').ok_or("expected CASE:BYTES, such as latency:4KiB")?;
    let case = Case::from_str(case, false).map_err(|_| format!("there is no case {case}; --help lists them"))?;
    Ok((case, parse_bytes(bytes).map_err(|error| format!("{bytes} is not a size: {error}"))?))
}

pub fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    let mut config = Config::from_env()?;
    let on_cluster = config.root.is_some() || rankwire_cluster::Pmix::is_offered();
    if crate::run::is_launched() {
        args.transport = Transport::Shm;
    } else if args.transport == Transport::Mpi || config.transport == rankwire::Transport::Mpi {
        (args.transport, config.transport) = (Transport::Mpi, rankwire::Transport::Mpi);
    } else if on_cluster && (args.transport == Transport::Tcp || config.transport == rankwire::Transport::Tcp) {
        (args.transport, config.transport) = (Transport::Tcp, rankwire::Transport::Tcp);
    } else if on_cluster && (args.transport == Transport::Ucx || config.transport == rankwire::Transport::Ucx) {
        (args.transport, config.transport) = (Transport::Ucx, rankwire::Transport::Ucx);
    } else if on_cluster && matches!(args.transport, Transport::Threads | Transport::Shm) {
        (args.transport, config.transport) = (Transport::Mixed, rankwire::Transport::Auto);
    } else if let Ok(transport) = crate::run::Transport::from_str(&name(args.transport), false) {
        // A mistake is reported once, rather than by every rank.
        let rank_counts = RankCounts { world: args.ranks, host: args.ranks, process: 1 };
        memory::check_rows(&select_rows(&args, args.ranks)?, rank_counts)?;
        return crate::run::run_self(args.ranks, transport);
    }
    config.ranks = Some(args.ranks);
    let world = World::new(config)?;
    if args.transport == Transport::Mpi && world.size() == 1 && args.ranks != 1 {
        bail!("MPI's launcher must start the ranks: mpirun -n {} rankwire bench --transport mpi", args.ranks);
    }
    let (rows, api) = (select_rows(&args, world.size())?, args.api);
    let report = Report { transport: name(args.transport), ranks: world.size(), json: args.json };
    let local_ranks = world.local_ranks();
    let (first_local_rank, process_rank_count) = (local_ranks.first().copied(), local_ranks.len());
    let body = move |comm: Comm| {
        let (rows, report) = (rows.clone(), report.clone());
        async move {
            check_memory(&comm, &rows, api == Api::Blocking, first_local_rank, process_rank_count).await?;
            time_rows(&comm, rows, args.element, report).await
        }
    };
    match api {
        Api::Async => world.run(body)?,
        Api::Blocking => world.run_blocking(move |comm| timing::never_pending(body(comm)))?,
        Api::Host => tokio::runtime::Runtime::new()?.block_on(world.run_async(body))?,
    };
    Ok(ExitCode::SUCCESS)
}

fn select_rows(args: &Args, ranks: usize) -> anyhow::Result<Vec<Row>> {
    let cases = match args.case {
        _ if !args.rows.is_empty() => Vec::new(),
        Some(case) => vec![case],
        None => Case::value_variants().iter().copied().filter(|case| ranks == 2 || !case.is_pairwise()).collect(),
    };
    let mut selection = args.rows.clone();
    for case in cases {
        let sizes = args.bytes.map_or_else(|| case.usual_sizes(ranks).to_vec(), |bytes| vec![bytes]);
        selection.extend(sizes.into_iter().map(|bytes| (case, bytes)));
    }
    let (payload, wildcard, blocking) = (args.payload, args.wildcard, args.api == Api::Blocking);
    let make_row = |(case, bytes): (Case, usize)| {
        let limit = case.largest(MAX_BYTES, ranks);
        if case.is_pairwise() && ranks < 2 {
            bail!("{} needs two ranks; give -n 2", name(case));
        } else if bytes > limit {
            bail!("--bytes {bytes} is too large: {} on {ranks} ranks goes up to {limit}", name(case));
        }
        Ok(Row { case, bytes, payload, wildcard, blocking })
    };
    selection.into_iter().map(make_row).collect()
}

/// One rank of each process checks, once the world's own threads and mappings exist and before any rank allocates.
async fn check_memory(
    comm: &Comm,
    rows: &[Row],
    blocking: bool,
    first_local_rank: Option<usize>,
    process_rank_count: usize,
) -> rankwire::Result<()> {
    let (world, process) = (comm.size(), process_rank_count);
    let host = if process == world { world } else { memory::count_host_ranks(comm, blocking).await? };
    if Some(comm.rank()) == first_local_rank {
        memory::check_rows(rows, RankCounts { world, host, process }).map_err(rankwire::Error::other)?;
    }
    complete!(blocking, comm.barrier())
}

async fn time_rows(comm: &Comm, rows: Vec<Row>, element: Type, report: Report) -> rankwire::Result<()> {
    for row in rows {
        let seconds = match element {
            _ if row.case.is_application_step() => {
                time_application(comm, row.blocking, Application::new(comm, row)).await?
            }
            Type::F32 => time_microbenchmark(comm, row.blocking, Work::<f32>::new(comm, row)).await?,
            Type::F16 => time_microbenchmark(comm, row.blocking, Work::<f16>::new(comm, row)).await?,
            Type::Bf16 => time_microbenchmark(comm, row.blocking, Work::<bf16>::new(comm, row)).await?,
        };
        if comm.rank() == 0 {
            report.print(row, seconds * 1e6 / row.operations() as f64)?;
        }
    }
    Ok(())
}

#[derive(Clone)]
struct Report {
    transport: String,
    ranks: usize,
    json: bool,
}

impl Report {
    fn print(&self, Row { case, bytes, .. }: Row, microseconds: f64) -> std::io::Result<()> {
        let (Report { transport, ranks, json }, case) = (self, name(case));
        let mut out = std::io::stdout();
        if *json {
            let line = serde_json::json!({
                "case": case, "bytes": bytes, "ranks": ranks, "transport": transport, "microseconds": microseconds,
            });
            writeln!(out, "{line}")
        } else {
            writeln!(out, "{case:<18} {bytes:>9} B  {ranks} ranks on {transport} {microseconds:>12.4} µs")
        }
    }
}
