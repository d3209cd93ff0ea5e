//! Times the MPI transport beside the MPI beneath it, with the same launcher and settings.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::ensure;

use crate::contender::{self, Contender, output};
use crate::mpi::Mpi;
use crate::report::{find_median, format_time};
use crate::rows::Row;

pub fn usual_rows() -> Vec<Row> {
    let rows = [("latency", 8), ("rate", 8), ("bandwidth", 1 << 20)];
    rows.map(|(case, bytes)| Row { case: case.into(), bytes, ranks: 2 }).into()
}

/// With a `binary`, only the MPI that it is linked to is timed. Without, one is built for each.
pub fn compare(mpis: &[Mpi], binary: Option<&Path>, rows: &[Row], rounds: usize) -> anyhow::Result<()> {
    let mut table = String::new();
    for mpi in mpis {
        let binary = binary.map_or_else(|| build(mpi), |binary| Ok(binary.into()))?;
        let info = output(Command::new(&binary).envs(mpi.library_path()).args(["info", "--json"]))?;
        let info: serde_json::Value = serde_json::from_str(&info)?;
        if !info["transports"]["mpi"]["detail"].as_str().is_some_and(|linked| linked.ends_with(&mpi.version)) {
            continue;
        }
        for row in rows {
            let (mut theirs, mut plain, mut encrypted) = (Vec::new(), Vec::new(), Vec::new());
            for _ in 0..rounds {
                theirs.extend(mpi.time(std::slice::from_ref(row))?);
                for (encryption, times) in [("off", &mut plain), ("on", &mut encrypted)] {
                    let Some(mut launcher) = mpi.launch(row.ranks)? else { continue };
                    // A slice cannot be lent to MPI, so long messages are vectors.
                    let payload = if row.case == "bandwidth" { "owned" } else { "slice" };
                    launcher.envs(mpi.library_path()).env("RANKWIRE_ENCRYPTION", encryption).arg(&binary);
                    let arguments = ["--transport", "mpi", "--payload", payload];
                    times.extend(contender::run_bench(launcher, std::slice::from_ref(row), &arguments)?);
                }
            }
            let [theirs, plain, encrypted] = [theirs, plain, encrypted].map(find_median);
            let (Row { case, bytes, ranks }, name) = (row, mpi.name());
            let [plain, encrypted] =
                [plain, encrypted].map(|ours| format!("{} | {:.2}", format_time(ours), ours / theirs));
            let theirs = format_time(theirs);
            table += &format!("| {name} | {case} | {bytes} | {ranks} | {theirs} | {plain} | {encrypted} |\n");
        }
    }
    ensure!(!table.is_empty(), "found no MPI that rankwire is linked to: build it with `--features mpi`");
    println!("| MPI | Case | Bytes | Ranks | Its µs | Plain, µs | Times its time | TLS, µs | Times its time |");
    println!("|---|---|{}", "--:|".repeat(7));
    print!("{table}");
    Ok(())
}

/// mpi-sys does not notice a change of compiler, so each MPI has a target directory of its own.
fn build(mpi: &Mpi) -> anyhow::Result<PathBuf> {
    let directory = std::env::current_exe()?.with_file_name(format!("over-mpi-{}", mpi.version));
    contender::build_rankwire_with(|cargo| {
        cargo.args(["--features", "mpi", "--target-dir"]).arg(directory).env("MPICC", &mpi.compiler);
        cargo.env("OMPI_CC", "cc").env("MPICH_CC", "cc");
    })
}
