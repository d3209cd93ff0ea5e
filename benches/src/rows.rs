//! What to time.

use std::str::FromStr;

use anyhow::Context;

#[derive(Clone)]
pub struct Row {
    pub case: String,
    pub bytes: usize,
    pub ranks: usize,
}

impl FromStr for Row {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Row> {
        let parts: Vec<_> = text.split(':').collect();
        let [case, bytes, ranks] = parts[..].try_into().context("expected CASE:BYTES:RANKS")?;
        Ok(Row { case: case.into(), bytes: bytes.parse()?, ranks: ranks.parse()? })
    }
}

/// Every application step at every size, for each of `rank_counts`.
pub fn list_application_steps(rank_counts: &[usize]) -> Vec<Row> {
    let mut rows = Vec::new();
    for &ranks in rank_counts {
        let steps = ["ping-pong", "halo", "allreduce", "broadcast", "allgather", "alltoallv", "uneven-arrival"];
        for step in steps.into_iter().filter(|&step| ranks > 1 || step != "ping-pong") {
            let make_row = |bytes| Row { case: format!("app-{step}"), bytes, ranks };
            rows.extend([8, 600, 20_000, 700_000, 12_000_000].map(make_row));
        }
    }
    rows
}

pub fn list_microbenchmarks() -> Vec<Row> {
    let pairwise = [("latency", 8), ("latency", 4096), ("rate", 8), ("bandwidth", 1 << 20), ("backlog", 10_000)];
    let collective = [("barrier", 0), ("allreduce", 8), ("allreduce", 1 << 20), ("alltoall", 64 << 10)];
    let two = pairwise.into_iter().chain(collective).chain([("allreduce", 64 << 20)]).map(|row| (row, 2));
    let rows = two.chain(collective.map(|row| (row, 16)));
    rows.map(|((case, bytes), ranks)| Row { case: case.into(), bytes, ranks }).collect()
}

pub fn collectives() -> Vec<Row> {
    let cases = "broadcast reduce allreduce allreduce-in-place reduce-scatter scan exclusive-scan gather gatherv scatter \
                 scatterv allgather allgatherv alltoall alltoallv";
    let sizes = |ranks, case: &str| [8, 64 << 10, 4 << 20].map(|bytes| Row { case: case.into(), bytes, ranks });
    [2, 16].into_iter().flat_map(|ranks| cases.split(' ').flat_map(move |case| sizes(ranks, case))).collect()
}

pub fn on_tcp() -> Vec<Row> {
    let rows = [("latency", 8), ("rate", 8), ("bandwidth", 1 << 20)];
    rows.map(|(case, bytes)| Row { case: case.into(), bytes, ranks: 2 }).into()
}
