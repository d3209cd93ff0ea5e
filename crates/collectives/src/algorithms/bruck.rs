//! Bruck's alltoall, in `log n` steps: a block makes one hop for each bit of the distance that it has to go.

use rankwire_core::{Element, Exchange, Step};

/// Blocks of `count` elements, in place.
pub(crate) async fn alltoall<T: Element>(exchange: &Exchange<'_>, values: &mut [T], count: usize) -> Step {
    let (rank, size) = (exchange.comm().rank(), exchange.comm().size());
    let mut packed = Vec::with_capacity(values.len() / 2);
    values.rotate_left(rank * count);
    for distance in (0..size.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
        // The blocks whose distance has this bit are every other run of `distance` blocks.
        let run_len = (distance * count).max(1);
        packed.clear();
        values.chunks(run_len).skip(1).step_by(2).for_each(|blocks| packed.extend_from_slice(blocks));
        exchange.send(&packed, (rank + distance) % size)?;
        exchange.recv(&mut packed, (rank + size - distance) % size).await?;
        let runs = values.chunks_mut(run_len).skip(1).step_by(2);
        runs.zip(packed.chunks(run_len)).for_each(|(blocks, received)| blocks.copy_from_slice(received));
    }
    // The block at each index is from that many ranks before this one.
    values.reverse();
    values.chunks_mut(count.max(1)).for_each(<[T]>::reverse);
    values.rotate_right((rank + 1) * count);
    Ok(())
}
