//! Every collective against a serial reference. Each rank can work out every rank's input.

use rankwire::prelude::*;
use rankwire::{
    BitAnd, BitOr, BitXor, Element, Located, LogicalAnd, LogicalOr, LogicalXor, MaxLoc, MinLoc, Operator, Result,
    ThroughF32, bf16, f16,
};

use super::*;
use crate::Need::{OneProcess, RealTime};
use crate::case::cases;

const SIZES: &[usize] = &[1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 33];

cases![
    short_inputs_equal_the_reference { sizes: SIZES },
    long_inputs_equal_the_reference { sizes: SIZES, needs: &[RealTime] },
    every_operator_gives_its_result { sizes: &[2, 5] },
    sixteen_bit_ones_add_up { sizes: &[1024], needs: &[OneProcess, RealTime] },
    thousands_of_ranks_agree { sizes: &[4096, 10_000], needs: &[OneProcess, RealTime], long: true },
];

/// A number that looks unrelated to its neighbours.
fn word(rank: Rank, at: usize) -> u32 {
    ((((rank as u64) << 32 | at as u64) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 29) as u32
}

fn words(rank: Rank, len: usize) -> Vec<u32> {
    (0..len).map(|at| word(rank, at)).collect()
}

/// Of so many magnitudes that a sum in any other order has other bits.
fn float(rank: Rank, at: usize) -> f32 {
    let word = word(rank, at);
    f32::from_bits(word & 0x807f_ffff | (120 + (word >> 23 & 7)) << 23)
}

/// Not commutative, and not even associative, so that only the right tree gives the right result.
fn tangle(left: u32, right: u32) -> u32 {
    left.rotate_left(5).wrapping_mul(3).wrapping_add(right)
}

/// Reduces the first `count` of `size` ranks by the documented tree.
fn by_tree<P: Copy>(size: usize, count: usize, input: impl Fn(Rank) -> P, apply: impl Fn(P, P) -> P) -> P {
    let mut level: Vec<P> = (0..count).map(input).collect();
    let mut paired = 2 * (size - (1 << size.ilog2()));
    while level.len() > 1 {
        let (len, end) = (level.len(), paired.min(level.len()) / 2);
        (0..end).for_each(|pair| level[pair] = apply(level[2 * pair], level[2 * pair + 1]));
        level.copy_within(2 * end.., end);
        level.truncate(len - end);
        paired = usize::MAX;
    }
    level[0]
}

/// Uneven lengths, of which every third is 0.
fn uneven(len: usize, rank: Rank) -> usize {
    len * ((rank + 1) % 3) / 2 + rank % 2
}

#[track_caller]
fn assert_bits<T: Element>(found: &[T], expected: &[T], what: &str) {
    assert!(
        bytemuck::cast_slice::<T, u8>(found) == bytemuck::cast_slice::<T, u8>(expected),
        "{what} of {}",
        expected.len()
    );
}

/// Runs every reduction. `reference(count, at)` is the result for one element over the first `count` ranks.
async fn check_reductions<T: Element>(
    comm: &Comm,
    mine: Vec<T>,
    op: impl Operator<T> + Copy,
    reference: impl Fn(usize, usize) -> T,
) -> Result<()> {
    let (rank, size, len) = (comm.rank(), comm.size(), mine.len());
    let over = |count| (0..len).map(|at| reference(count, at)).collect::<Vec<T>>();
    let total = over(size);
    assert_bits(&comm.allreduce(mine.clone(), op).await?, &total, "allreduce");
    let mut values = mine.clone();
    comm.allreduce_in_place(&mut values, op).await?;
    assert_bits(&values, &total, "allreduce_in_place");
    for root in [0, 1 % size, size - 1] {
        values.clone_from(&mine);
        comm.reduce(&mut values, op, root).await?;
        assert_bits(&values, if rank == root { &total } else { &mine }, "reduce");
    }

    values.clone_from(&mine);
    let count = len / size;
    let block = comm.reduce_scatter(&mut values[..count * size], op).await?;
    assert_bits(block, &total[rank * count..][..count], "reduce_scatter");
    values.clone_from(&mine);
    let start = |rank: Rank| if rank == size { len } else { len * (rank - rank % 3 / 2).pow(2) / size.pow(2) };
    let counts: Vec<usize> = (0..size).map(|rank| start(rank + 1) - start(rank)).collect();
    let block = comm.reduce_scatterv(&mut values, &counts, op).await?;
    assert_bits(block, &total[start(rank)..start(rank + 1)], "reduce_scatterv");

    values.clone_from(&mine);
    comm.scan(&mut values, op).await?;
    assert_bits(&values, &over(rank + 1), "scan");
    values.clone_from(&mine);
    comm.exclusive_scan(&mut values, op, T::zeroed()).await?;
    assert_bits(&values, &if rank == 0 { vec![T::zeroed(); len] } else { over(rank) }, "exclusive_scan");
    Ok(())
}

/// The inputs repeat at this prime, so that the reference for a long vector is cheap.
const CYCLE: usize = 251;

/// How the reference widens, combines and narrows.
type Reference<T, P> = (fn(T) -> P, fn(P, P) -> P, fn(P) -> T);

async fn check_operator<T: Element, P: Copy>(
    comm: &Comm,
    len: usize,
    op: impl Operator<T> + Copy,
    input: impl Fn(Rank, usize) -> T,
    (widen, apply, narrow): Reference<T, P>,
) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let table = |count| -> Vec<T> {
        (0..len.min(CYCLE)).map(|at| narrow(by_tree(size, count, |rank| widen(input(rank, at)), apply))).collect()
    };
    let (all, inclusive, exclusive) = (table(size), table(rank + 1), table(rank.max(1)));
    let mine = (0..len).map(|at| input(rank, at % CYCLE)).collect();
    let reference = |count, at| match count {
        _ if count == size => all[at % CYCLE],
        _ if count == rank => exclusive[at % CYCLE],
        _ => inclusive[at % CYCLE],
    };
    check_reductions(comm, mine, op, reference).await
}

fn same<T>(value: T) -> T {
    value
}

pub(super) async fn check_order_and_rounding(comm: &Comm, len: usize) -> Result<()> {
    check_operator(comm, len, tangle, word, (same, tangle, same)).await?;
    let input = |rank, at| bf16::from_f32(float(rank, at));
    check_operator(comm, len, Sum, input, (bf16::to_f32, |a, b| a + b, bf16::from_f32)).await
}

/// Runs every collective that only moves data, with blocks of about `len`.
pub(super) async fn check_movements(comm: &Comm, len: usize) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let (mine, everything) = (words(rank, len), (0..size).flat_map(|rank| words(rank, len)).collect::<Vec<_>>());
    let ragged: Vec<Vec<u32>> = (0..size).map(|rank| words(rank, uneven(len, rank))).collect();
    let mut all = vec![0; len * size];
    comm.allgather(&mine, &mut all).await?;
    assert_bits(&all, &everything, "allgather");
    assert!(comm.allgatherv(ragged[rank].clone()).await? == ragged, "allgatherv of {len}");
    let (counts, joined): (Vec<usize>, _) = (ragged.iter().map(Vec::len).collect(), ragged.concat());
    let mut slots = vec![0; joined.len()];
    comm.allgatherv_into(&ragged[rank], &mut slots, &counts).await?;
    assert_bits(&slots, &joined, "allgatherv_into");

    let blocks = comm.alltoall((0..size).flat_map(|to| words(rank * size + to, len)).collect()).await?;
    assert!(blocks.into_iter().eq((0..size).flat_map(|from| words(from * size + rank, len))), "alltoall of {len}");
    let block = |from: Rank, to: Rank| words(from * size + to, uneven(len, from + 2 * to));
    let blocks = comm.alltoallv((0..size).map(|to| block(rank, to)).collect()).await?;
    assert!(blocks.into_iter().eq((0..size).map(|from| block(from, rank))), "alltoallv of {len}");
    let [sent, expected]: [Vec<_>; 2] =
        [(0..size).map(|to| block(rank, to)).collect(), (0..size).map(|from| block(from, rank)).collect()];
    let [send_counts, receive_counts] = [&sent, &expected].map(|all| all.iter().map(Vec::len).collect::<Vec<_>>());
    let mut received = vec![0; receive_counts.iter().sum()];
    comm.alltoallv_into(&sent.concat(), &send_counts, &mut received, &receive_counts).await?;
    assert_bits(&received, &expected.concat(), "alltoallv_into");

    for root in [0, 1 % size, size - 1] {
        let at_root = usize::from(rank == root);
        all.fill(0);
        comm.gather(&mine, &mut all[..at_root * len * size], root).await?;
        assert!(rank != root || all == everything, "gather of {len}");
        let mut values = vec![0; len];
        comm.scatter(&all[..at_root * len * size], &mut values, root).await?;
        assert_bits(&values, &mine, "scatter");
        comm.broadcast(&mut all, root).await?;
        assert_bits(&all, &everything, "broadcast");

        slots.fill(0);
        let (slots, counts) = (&mut slots[..at_root * joined.len()], &counts[..at_root * size]);
        comm.gatherv_into(&ragged[rank], slots, counts, root).await?;
        assert_bits(slots, &joined[..slots.len()], "gatherv_into");
        let mut values = vec![0; ragged[rank].len()];
        comm.scatterv_into(slots, counts, &mut values, root).await?;
        assert_bits(&values, &ragged[rank], "scatterv_into");

        let mut gathered = comm.gatherv(&mut values, root).await?;
        assert!(values.is_empty() && gathered == ragged[..at_root * size], "gatherv of {len}");
        let mut values = comm.scatterv(&mut gathered, root).await?;
        assert_bits(&values, &ragged[rank], "scatterv");
        comm.broadcast_vec(&mut values, root).await?;
        assert_bits(&values, &ragged[root], "broadcast_vec");
        let mut value = (rank == root).then(|| (root, "x".repeat(len)));
        comm.broadcast_value(&mut value, root).await?;
        assert!(value == Some((root, "x".repeat(len))), "broadcast_value of {len}");
    }
    Ok(())
}

async fn short_inputs_equal_the_reference(comm: Comm) -> Result<()> {
    for len in [0, 1, 3, 70] {
        check_movements(&comm, len).await?;
        check_order_and_rounding(&comm, len).await?;
    }
    // Long enough for a scan to go in pieces, then to lend, and then to halve.
    for len in [300, 1100, 4201] {
        check_order_and_rounding(&comm, len).await?;
    }
    check_operator(&comm, 70, Sum, float, (same, |a, b| a + b, same)).await
}

async fn long_inputs_equal_the_reference(comm: Comm) -> Result<()> {
    let size = comm.size();
    // Several windows of pieces where the ranks are few, and in any case a broadcast of several pieces.
    check_movements(&comm, if size <= 3 { 170_001 } else { 140_000 / size.pow(2) + 1030 }).await?;
    // Whole pieces, and enough of them for an allgather to go round a ring.
    check_movements(&comm, if size <= 9 { 16_384 } else { 0 }).await?;
    check_order_and_rounding(&comm, if size <= 5 { 300_007 } else { 40_009 }).await?;
    check_operator(&comm, 9001, Sum, float, (same, |a, b| a + b, same)).await
}

async fn every_operator_gives_its_result(comm: Comm) -> Result<()> {
    async fn check<T: Element>(
        comm: &Comm,
        op: impl Operator<T>,
        input: impl Fn(Rank, usize) -> T,
        apply: fn(T, T) -> T,
    ) -> Result<()> {
        let (size, what) = (comm.size(), std::any::type_name_of_val(&op));
        let expected: Vec<T> = (0..100).map(|at| by_tree(size, size, |rank| input(rank, at), apply)).collect();
        let found = comm.allreduce((0..100).map(|at| input(comm.rank(), at)).collect(), op).await?;
        assert_bits(&found, &expected, what);
        Ok(())
    }
    let few = |rank, at| word(rank, at) % 3;
    check(&comm, Sum, word, u32::wrapping_add).await?;
    check(&comm, Product, word, u32::wrapping_mul).await?;
    check(&comm, Min, |rank, at| word(rank, at) as i8, i8::min).await?;
    check(&comm, Max, float, f32::max).await?;
    check(&comm, BitAnd, word, |a, b| a & b).await?;
    check(&comm, BitOr, word, |a, b| a | b).await?;
    check(&comm, BitXor, word, |a, b| a ^ b).await?;
    check(&comm, LogicalAnd, few, |a, b| u32::from(a > 0 && b > 0)).await?;
    check(&comm, LogicalOr, few, |a, b| u32::from(a > 0 || b > 0)).await?;
    check(&comm, LogicalXor, few, |a, b| u32::from((a > 0) != (b > 0))).await?;

    // Later ranks have lower locations, so they win the ties.
    let located = |rank, at| Located::new(few(rank, at) as f32, 100 - rank);
    check(&comm, MinLoc, located, |a, b| if a.value() < b.value() { a } else { b }).await?;
    check(&comm, MaxLoc, located, |a, b| if a.value() > b.value() { a } else { b }).await?;
    let mine = if comm.rank() == 1 { f32::NAN } else { 1.0 };
    assert_eq!(comm.allreduce(vec![Located::new(mine, comm.rank())], MinLoc).await?[0].location(), 1);
    assert_eq!(comm.allreduce(vec![Located::new(mine, comm.rank())], MaxLoc).await?[0].location(), 1);
    assert!(comm.allreduce(vec![mine], Min).await?[0].is_nan() && comm.allreduce(vec![mine], Max).await?[0].is_nan());

    let input = |rank, at| f16::from_f32(float(rank, at));
    let blend = |a: f32, b: f32| 0.3 * a + b;
    check_operator(&comm, 5000, ThroughF32(blend), input, (f16::to_f32, blend, f16::from_f32)).await?;
    check_operator(&comm, 5000, Product, input, (f16::to_f32, |a, b| a * b, f16::from_f32)).await
}

async fn sixteen_bit_ones_add_up(comm: Comm) -> Result<()> {
    // Added in bf16 one at a time, they would stop at 256.
    let total = bf16::from_f32(comm.size() as f32);
    for len in [1, 4096] {
        assert!(comm.allreduce(vec![bf16::ONE; len], Sum).await? == vec![total; len]);
    }
    let mut ones = [bf16::ONE];
    comm.scan(&mut ones, Sum).await?;
    assert_eq!(ones, [bf16::from_f32((comm.rank() + 1) as f32)]);
    Ok(())
}

/// With a message between every two ranks, this would take far too long.
async fn thousands_of_ranks_agree(comm: Comm) -> Result<()> {
    let (rank, size) = (comm.rank(), comm.size());
    let mut values = comm.allreduce(vec![1u16; 2 * size], Sum).await?;
    assert_eq!(comm.reduce_scatter(&mut values, Max).await?, [size as u16; 2]);
    values.fill(1);
    comm.allreduce_in_place(&mut values, Sum).await?;
    comm.reduce(&mut values, Min, size / 3).await?;
    comm.broadcast(&mut values, size / 3).await?;
    assert!(values.iter().all(|&total| total as usize == size));
    let (mut offset, all) = ([1], &mut values[..size]);
    comm.exclusive_scan(&mut offset, Sum, 0).await?;
    comm.allgather(&offset, all).await?;
    assert!(all.iter().copied().eq(0..size as u16));
    all.fill(0);
    comm.gather(&offset, all, size - 1).await?;
    comm.scatter(all, &mut offset, size - 1).await?;
    assert_eq!(offset, [rank as u16]);
    Ok(())
}
