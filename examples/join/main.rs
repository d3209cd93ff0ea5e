//! A distributed hash join, in which a Bloom filter keeps most rows out of the shuffle.
//!
//! `cargo run --release --example join` joins all orders with the few customers that a query has selected. It does so
//! with and without the filter, checks both results, and prints the bytes that each sent between ranks.

use std::collections::HashMap;
use std::process::ExitCode;

use rankwire::prelude::*;
use rankwire::{Error, Result};
use rankwire_bloom::KeyFilter;
use rankwire_workloads::union_across_ranks;

/// A customer's key, and a value: the discount of a customer, or the price of an order.
type Row = [u64; 2];

/// The query selects one customer in this many.
const SELECTIVITY: u64 = 20;
const ORDERS_PER_CUSTOMER: u64 = 8;
const ERROR_RATE: f64 = 0.01;

/// Sums over all ranks.
#[derive(Debug, PartialEq)]
struct Outcome {
    rows: u64,
    discounts: u64,
    shuffled_bytes: u64,
    filter_bytes: u64,
}

fn scramble(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}

fn selected_customer(key: u64) -> Option<Row> {
    key.is_multiple_of(SELECTIVITY).then_some([key, 1 + key % 7])
}

fn order(number: u64, customers: u64) -> Row {
    [scramble(number) % customers, 100 + number % 900]
}

/// Sends each row to the rank that owns its key. Returns this rank's rows, and the bytes that it sent to others.
async fn shuffle(comm: &Comm, rows: Vec<Row>) -> Result<(Vec<Row>, u64)> {
    let mut parts = vec![Vec::new(); comm.size()];
    rows.into_iter().for_each(|row| parts[scramble(row[0]) as usize % comm.size()].push(row));
    let sent = parts.iter().map(Vec::len).sum::<usize>() - parts[comm.rank()].len();
    let shuffle = comm.shuffle::<Row>(ShuffleOptions::new(comm.size())).await?;
    for (partition, part) in parts.into_iter().enumerate() {
        shuffle.insert(partition, &[], part).await?;
    }
    shuffle.finish().await?;
    Ok((shuffle.extract(comm.rank()).await?.concat()?, (sent * size_of::<Row>()) as u64))
}

/// Drops nearly all the orders that no selected customer has placed. Returns the filter's size.
async fn thin(comm: &Comm, selected: &[Row], orders: &mut Vec<Row>) -> Result<u64> {
    let keys = |rows: &[Row]| rows.iter().map(|row| row[0]).collect::<Vec<_>>();
    let total = comm.allreduce(vec![selected.len() as u64], Sum).await?[0];
    let mut filter = KeyFilter::with_capacity(total, ERROR_RATE).map_err(Error::other)?;
    filter.insert_batch(&keys(selected));
    union_across_ranks(comm, &mut filter).await?;

    let mut found = Vec::new();
    filter.contains_batch(&keys(orders), &mut found);
    let mut found = found.into_iter();
    orders.retain(|_| found.next() == Some(true));
    Ok(filter.as_bytes().len() as u64)
}

async fn join(comm: &Comm, customers: u64, use_filter: bool) -> Result<Outcome> {
    let (rank, size) = (comm.rank() as u64, comm.size() as u64);
    let share = |rows: u64| rank * rows / size..(rank + 1) * rows / size;
    let selected: Vec<_> = share(customers).filter_map(selected_customer).collect();
    let mut orders = share(customers * ORDERS_PER_CUSTOMER).map(|number| order(number, customers)).collect();
    let filter_size = if use_filter { thin(comm, &selected, &mut orders).await? } else { 0 };

    let (selected, selected_bytes) = shuffle(comm, selected).await?;
    let (orders, order_bytes) = shuffle(comm, orders).await?;
    let table: HashMap<_, _> = selected.into_iter().map(|[key, discount]| (key, discount)).collect();
    let (rows, discounts) = count_and_sum(orders.iter().filter_map(|[key, price]| Some(table.get(key)? * price)));

    let sums = comm.allreduce(vec![rows, discounts, selected_bytes + order_bytes], Sum).await?;
    // In an allreduce the other ranks' filters come in, and the union goes back out.
    let filter_bytes = 2 * (size - 1) * filter_size;
    Ok(Outcome { rows: sums[0], discounts: sums[1], shuffled_bytes: sums[2], filter_bytes })
}

fn count_and_sum(values: impl Iterator<Item = u64>) -> (u64, u64) {
    values.fold((0, 0), |(count, sum), value| (count + 1, sum + value))
}

/// Joins without the filter and with it. Rank 0 checks both against a plain loop, and returns them.
async fn compare(comm: Comm, customers: u64) -> Result<Option<[Outcome; 2]>> {
    let outcomes = [join(&comm, customers, false).await?, join(&comm, customers, true).await?];
    if comm.rank() != 0 {
        return Ok(None);
    }
    let orders = (0..customers * ORDERS_PER_CUSTOMER).map(|number| order(number, customers));
    let expected = count_and_sum(orders.filter_map(|[key, price]| Some(selected_customer(key)?[1] * price)));
    match outcomes.iter().find(|outcome| (outcome.rows, outcome.discounts) != expected) {
        Some(wrong) => Err(Error::other(format!("expected rows and discounts of {expected:?}, but got {wrong:?}"))),
        None => Ok(Some(outcomes)),
    }
}

fn run() -> Result<()> {
    let world = World::from_env()?;
    let ranks = world.size();
    for [plain, thinned] in world.run(|comm| compare(comm, 1_000_000))?.into_iter().flatten() {
        let (before, after) = (plain.shuffled_bytes, thinned.shuffled_bytes + thinned.filter_bytes);
        println!("Joined {} rows on {ranks} ranks, and both results are right.", plain.rows);
        println!("without the filter {before:>11} bytes shuffled");
        println!(
            "with the filter    {:>11} bytes shuffled, and {} to unite it",
            thinned.shuffled_bytes, thinned.filter_bytes
        );
        let saved = before as i64 - after as i64;
        println!("saved              {saved:>11} bytes ({:.1}%)", 100.0 * saved as f64 / before.max(1) as f64);
    }
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("join: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[test]
fn the_join_is_right_and_the_filter_saves_most_of_the_shuffle() {
    for ranks in [1, 2, 7] {
        let [plain, thinned] = World::threads(ranks).run(|comm| compare(comm, 20_000)).unwrap().remove(0).unwrap();
        assert!(plain.rows > 0 && thinned.shuffled_bytes + thinned.filter_bytes <= plain.shuffled_bytes / 8);
    }
}
