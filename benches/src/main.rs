//! Times rankwire beside the installed MPIs, and prints how many times faster it is than the best of them.
//!
//! The distance between two cores can change within seconds, so the contenders alternate over several rounds, and
//! their median times are compared.

#![forbid(unsafe_code)]

mod contender;
mod mpi;
mod overhead;
mod plot;
mod report;
mod rows;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::ensure;
use clap::Parser;

use contender::{Contender, Rankwire};
use report::{Column, Report, find_median};
use rows::Row;

/// Times rankwire beside the installed MPIs.
#[derive(Parser)]
struct Args {
    /// Rows as CASE:BYTES:RANKS, such as latency:8:2; without any, the application steps
    rows: Vec<Row>,
    /// The numbers of ranks at which to time the application steps
    #[arg(long, value_delimiter = ',', default_value = "2")]
    #[arg(conflicts_with_all = ["rows", "microbenchmarks", "collectives", "tcp", "over_mpi"])]
    ranks: Vec<usize>,
    /// Time latency, message rate, bandwidth and common collectives, on buffers that are not touched
    #[arg(long, conflicts_with_all = ["rows", "collectives"])]
    microbenchmarks: bool,
    /// Time every collective at 8 B, 64 KiB and 4 MiB, on 2 and 16 ranks
    #[arg(long, conflicts_with = "rows")]
    collectives: bool,
    /// Our transports to time; with --tcp, tcp (the default) or ucx
    #[arg(long, value_delimiter = ',', default_value = "threads,shm", default_value_if("tcp", "true", "tcp"))]
    transport: Vec<String>,
    /// Compare on TCP over loopback, with and without TLS, with Open MPI over UCX and over its own TCP
    #[arg(long)]
    tcp: bool,
    /// Time our MPI transport beside each MPI beneath it
    #[arg(long, conflicts_with_all = ["transport", "tcp", "with"])]
    over_mpi: bool,
    /// The prefix of an MPI to time; without any, those on PATH
    #[arg(long)]
    mpi: Vec<PathBuf>,
    /// Also time the MPIs on PATH
    #[arg(long)]
    system_mpi: bool,
    /// A rankwire binary; without it, one is built with `cargo build --release`
    #[arg(long)]
    rankwire: Option<PathBuf>,
    /// A second rankwire binary, to time with the same settings and compare with the first
    #[arg(long, value_name = "BINARY", conflicts_with = "over_mpi")]
    baseline: Option<PathBuf>,
    /// Also time each transport with the ranks as tasks of the program's own tokio runtime
    #[arg(long, conflicts_with = "over_mpi")]
    host: bool,
    /// More arguments for `rankwire bench`, such as "--api blocking"; each use adds a column
    #[arg(long, allow_hyphen_values = true, default_value = "")]
    with: Vec<String>,
    /// Also draw each contender's median time against the rows' sizes, as an SVG file
    #[arg(long, value_name = "FILE", requires = "rows", conflicts_with = "over_mpi")]
    plot: Option<PathBuf>,
    /// How many times each contender runs
    #[arg(long, default_value = "9")]
    rounds: NonZeroUsize,
}

fn main() -> anyhow::Result<()> {
    let mut args = Args::parse();
    if args.over_mpi {
        let rows = if args.rows.is_empty() { overhead::usual_rows() } else { args.rows };
        let mpis = mpi::find(&args.mpi, args.system_mpi)?;
        return overhead::compare(&mpis, args.rankwire.as_deref(), &rows, args.rounds.get());
    }
    let rows = match args.rows {
        _ if args.microbenchmarks => rows::list_microbenchmarks(),
        _ if args.collectives => rows::collectives(),
        rows if rows.is_empty() && args.tcp => rows::on_tcp(),
        rows if rows.is_empty() => rows::list_application_steps(&args.ranks),
        rows => rows,
    };
    let binary = args.rankwire.map_or_else(contender::build_rankwire, Ok)?;
    args.with.extend(args.host.then(|| "--api host".into()));
    let mut ours = Vec::new();
    for with in &args.with {
        for transport in &args.transport {
            let contender = Rankwire::new(&binary, transport, with);
            ours.extend(if args.tcp { contender.make_network_variants().into() } else { vec![contender] });
        }
    }
    let baselines: Vec<_> =
        args.baseline.iter().flat_map(|binary| ours.iter().map(|it| it.make_baseline(binary))).collect();
    let mpis = mpi::find(&args.mpi, args.system_mpi)?.into_iter();
    let mpis: Vec<_> = mpis.filter_map(|mpi| if args.tcp { mpi.on_tcp() } else { Some(mpi) }).collect();
    ensure!(!mpis.is_empty(), "found no MPI: install Open MPI or MPICH, or give --mpi PREFIX");

    let mut contenders: Vec<&dyn Contender> = ours.iter().chain(&baselines).map(|it| it as _).collect();
    contenders.extend(mpis.iter().map(|mpi| mpi as &dyn Contender));
    let columns = time_contenders(&contenders, &rows, args.rounds.get())?;
    let (ours, others) = columns.split_at(ours.len());
    let (baselines, mpis) = others.split_at(baselines.len());
    print!("{}", Report { rows: &rows, ours, baselines, mpis });

    let Some(path) = args.plot else { return Ok(()) };
    let make_line = |Column { name, times }: Column| {
        let points = rows.iter().map(|row| row.bytes.max(1) as f64).zip(times);
        (name, points.filter(|(_, time)| time.is_finite()).collect())
    };
    let lines: Vec<plot::Line> = columns.into_iter().map(make_line).collect();
    plot::draw(&path, &format!("{}, {} ranks", rows[0].case, rows[0].ranks), &lines)
}

/// In each round, a contender is launched once for each run of consecutive rows that have one number of ranks.
fn time_contenders(contenders: &[&dyn Contender], rows: &[Row], round_count: usize) -> anyhow::Result<Vec<Column>> {
    let mut samples = vec![Vec::new(); contenders.len()];
    for round_index in 0..round_count {
        eprintln!("round {} of {round_count}", round_index + 1);
        for launch_rows in rows.chunk_by(|left, right| left.ranks == right.ranks) {
            // The order rotates, so that no contender is always first.
            for index in (0..contenders.len()).map(|offset| (round_index + offset) % contenders.len()) {
                samples[index].extend(contenders[index].time(launch_rows)?);
            }
        }
    }
    let make_column = |(contender, samples): (&&dyn Contender, Vec<f64>)| {
        let find_row_median = |index| find_median(samples.iter().copied().skip(index).step_by(rows.len()).collect());
        Column { name: contender.name().into(), times: (0..rows.len()).map(find_row_median).collect() }
    };
    Ok(contenders.iter().zip(samples).map(make_column).collect())
}
