//! Heat spreading through a plate, with each rank holding a band of rows.
//!
//! `cargo run --release --example heat [PICTURE]` writes `heat.png`. The picture is the same for any number of ranks
//! (set `RANKWIRE_RANKS`) and on any transport.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rankwire::prelude::*;
use rankwire::{Error, Result};

const UPWARDS: Tag = Tag::new(1, 0);
const DOWNWARDS: Tag = Tag::new(1, 1);
const RESULT: Tag = Tag::new(2, 0);

const SIDE: usize = 384;
/// The run ends when no cell changes by more than this in a step.
const TOLERANCE: f32 = 2e-5;
/// Discs that are held at a temperature: row, column and radius as fractions of the side. The plate's edge is at 0.
const HEATERS: [([f32; 3], f32); 3] = [([0.3, 0.3, 0.08], 1.0), ([0.65, 0.7, 0.12], 0.8), ([0.75, 0.25, 0.04], 0.9)];

/// The held temperature of a cell, or NaN if it is free.
fn held(side: usize, row: usize, column: usize) -> f32 {
    let (y, x) = (row as f32 / side as f32, column as f32 / side as f32);
    let heater = HEATERS.iter().find(|([row, column, radius], _)| (y - row).hypot(x - column) <= *radius);
    heater.map_or(f32::NAN, |(_, temperature)| *temperature)
}

/// One Jacobi step of a band that has a ghost row above and below. Returns the greatest change.
fn step(side: usize, fixed: &[f32], old: &[f32], new: &mut [f32]) -> f32 {
    let mut change = 0;
    for (row, (new, fixed)) in new[side..].chunks_exact_mut(side).zip(fixed.chunks_exact(side)).enumerate() {
        let [above, here, below] = [0, 1, 2].map(|offset| &old[(row + offset) * side..][..side]);
        for column in 1..side - 1 {
            let mean = 0.25 * (above[column] + below[column] + here[column - 1] + here[column + 1]);
            new[column] = if fixed[column].is_nan() { mean } else { fixed[column] };
            // Floats that are not negative are ordered like their bits, and a maximum of integers vectorises.
            change = change.max((new[column] - here[column]).abs().to_bits());
        }
    }
    f32::from_bits(change)
}

fn rows_of(rank: usize, ranks: usize, side: usize) -> Range<usize> {
    rank.min(ranks) * side / ranks..(rank + 1).min(ranks) * side / ranks
}

/// Returns the whole plate and the number of steps on rank 0.
pub async fn simulate(comm: Comm, side: usize) -> Result<Option<(Vec<f32>, usize)>> {
    // Ranks beyond one for each row get no rows and no neighbours.
    let (rank, ranks) = (comm.rank(), comm.size().min(side));
    let rows = rows_of(rank, ranks, side);
    let up = Peer::from(rank.checked_sub(1).filter(|_| rank < ranks));
    let down = Peer::from(Some(rank + 1).filter(|&below| below < ranks));

    let fixed: Vec<f32> = rows.flat_map(|row| (0..side).map(move |column| held(side, row, column))).collect();
    let (mut old, mut new) = (vec![0.0; fixed.len() + 2 * side], vec![0.0; fixed.len() + 2 * side]);
    let mut steps = 0;
    loop {
        // With a null peer the ghost row is left as it is: the cold edge of the plate.
        let (ghost_above, rest) = old.split_at_mut(side);
        let (band, ghost_below) = rest.split_at_mut(fixed.len());
        comm.sendrecv(&band[..side.min(band.len())], up, ghost_below, down, UPWARDS).await?;
        comm.sendrecv(&band[band.len().saturating_sub(side)..], down, ghost_above, up, DOWNWARDS).await?;

        let change = step(side, &fixed, &old, &mut new);
        std::mem::swap(&mut old, &mut new);
        steps += 1;
        // Unlike a sum, the maximum does not depend on how the rows are shared out.
        if comm.allreduce(vec![change], Max).await?[0] < TOLERANCE {
            break;
        }
    }

    let mut plate = old[side..][..fixed.len()].to_vec();
    if rank > 0 {
        comm.send_vec(plate, 0, RESULT).await?;
        return Ok(None);
    }
    for from in 1..comm.size() {
        plate.extend(comm.recv_vec::<f32>(from, RESULT).await?.0);
    }
    Ok(Some((plate, steps)))
}

/// Draws from black through red and yellow to white.
fn draw(plate: &[f32], path: &Path) -> Result<(), png::EncodingError> {
    let channels = |heat: &f32| [0.0, 1.0, 2.0].map(|start| (255.0 * (3.0 * heat - start)) as u8);
    let mut encoder = png::Encoder::new(std::fs::File::create(path)?, SIDE as u32, SIDE as u32);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&plate.iter().flat_map(channels).collect::<Vec<_>>())?;
    writer.finish()
}

fn run(path: &Path) -> Result<()> {
    let world = World::from_env()?;
    let ranks = world.size();
    // Under a launcher, only the process with rank 0 has the plate.
    for (plate, steps) in world.run(|comm| simulate(comm, SIDE))?.into_iter().flatten() {
        draw(&plate, path).map_err(|error| Error::other(format!("cannot write {}: {error}", path.display())))?;
        println!("{ranks} ranks took {steps} steps; wrote {}", path.display());
    }
    Ok(())
}

fn main() -> ExitCode {
    let path = std::env::args_os().nth(1).map_or_else(|| PathBuf::from("heat.png"), PathBuf::from);
    if run(&path).inspect_err(|error| eprintln!("heat: {error}")).is_ok() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

#[test]
fn the_plate_is_the_same_for_any_number_of_ranks() {
    let on = |ranks| World::threads(ranks).run(|comm| simulate(comm, 24)).unwrap().remove(0).unwrap();
    let (plate, steps) = on(1);
    assert!(steps > 10 && plate[12 * 24 + 12] > 0.1 && plate.iter().all(|heat| (0.0..=1.0).contains(heat)));
    for ranks in [2, 3, 7, 30] {
        assert!(on(ranks) == (plate.clone(), steps), "{ranks} ranks");
    }
}
