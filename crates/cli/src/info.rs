//! `rankwire info`: what this build finds on this machine.

use std::io::Write;
use std::process::ExitCode;

use rankwire::numeric::SimdLevel;
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// A description of what was found, or why it is missing.
type Finding = Result<String, String>;

fn transports() -> Vec<(&'static str, Finding)> {
    let mpi = rankwire_runtime::mpi_version().map_err(|why| why.to_string());
    let built_in = || Ok("built in".into());
    vec![("threads", built_in()), ("shm", shared_memory()), ("tcp", built_in()), ("ucx", ucx()), ("mpi", mpi)]
}

/// Does what a launcher does before it starts a rank.
fn shared_memory() -> Finding {
    let host = rankwire_shm::Host::new(1, rankwire_shm::Cores::default());
    host.map(|_| format!("built in, for up to {} ranks", rankwire_shm::MAX_RANKS)).map_err(|why| why.to_string())
}

/// Only loads the library: opening its devices would start listening on them.
fn ucx() -> Finding {
    rankwire_ucx::version().map(|version| format!("UCX {version}")).map_err(|why| why.to_string())
}

fn gpus() -> Finding {
    let gpus = rankwire_gpu::gpus().map_err(|why| why.to_string())?;
    Ok(gpus.iter().map(|gpu| format!("{}: {gpu}", gpu.ordinal)).collect::<Vec<_>>().join("; "))
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (version, simd) = (env!("CARGO_PKG_VERSION"), SimdLevel::detect().to_string());
    let cores = std::thread::available_parallelism()?;
    let mut out = std::io::stdout().lock();
    if args.json {
        let entry =
            |finding: Finding| json!({ "available": finding.is_ok(), "detail": finding.unwrap_or_else(|why| why) });
        let transports: serde_json::Map<_, _> =
            transports().into_iter().map(|(name, it)| (name.into(), entry(it))).collect();
        writeln!(
            out,
            "{}",
            json!({ "version": version, "cores": cores, "simd": simd, "transports": transports, "gpus": entry(gpus()) })
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    writeln!(out, "rankwire {version}\n{:<8} {cores}\n{:<8} {simd}", "cores", "simd")?;
    for (name, finding) in transports().into_iter().chain([("gpus", gpus())]) {
        writeln!(out, "{name:<8} {}", finding.unwrap_or_else(|why| format!("missing: {why}")))?;
    }
    Ok(ExitCode::SUCCESS)
}
