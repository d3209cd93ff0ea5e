//! Ranks on a grid, in row-major order.

use std::ops::Deref;

use rankwire_core::{Comm, Error, Op, Operation, Peer, Rank, Result, Signature, Step, stable_hash};

use super::dimensions::choose_dimensions;
use super::graph::Graph;
use crate::call::Scope;
use crate::start::start_owned;
use crate::{agree, allreduce};

const CARTESIAN: Operation = Operation::synchronizing("cartesian");
const SUB_GRID: Operation = Operation::synchronizing("sub_grid");

/// A communicator whose ranks form a grid, with the last coordinate changing fastest.
///
/// It dereferences to a [`Graph`], and so to a [`Comm`]. Each dimension gives two neighbours: the lower, then the higher.
#[derive(Clone, Debug)]
pub struct Cartesian {
    graph: Graph,
    dimensions: Vec<usize>,
    periodic: Vec<bool>,
}

pub(crate) fn cartesian(
    comm: &Comm,
    dimensions: Vec<usize>,
    periodic: Vec<bool>,
) -> impl Future<Output = Step<Cartesian>> + Send {
    let dimensions = check_one_per_dimension(periodic.len(), "periodic flags", &dimensions)
        .and_then(|()| choose_dimensions(comm.size(), dimensions));
    let signature = dimensions.clone().map(|dimensions| {
        let values = dimensions.into_iter().chain(periodic.iter().map(|&flag| flag.into()));
        Signature::new(&CARTESIAN).with_list("dimensions and periodic flags", values)
    });
    start_owned!(Scope::ordered(comm).begin_checked(signature), |exchange| {
        agree::duplicate(exchange).await.and_then(|comm| Ok(Cartesian::new(comm, dimensions?, periodic)))
    })
}

fn check_one_per_dimension(count: usize, argument: &str, dimensions: &[usize]) -> Result<()> {
    let expected = dimensions.len();
    match count == expected {
        true => Ok(()),
        false => Err(Error::invalid(format_args!(
            "{count} {argument} for the grid {dimensions:?}; pass {expected}, one for each dimension"
        ))),
    }
}

impl Cartesian {
    fn new(comm: Comm, dimensions: Vec<usize>, periodic: Vec<bool>) -> Cartesian {
        let grid = Cartesian { graph: Graph::new(comm.clone(), Vec::new(), Vec::new(), true), dimensions, periodic };
        let neighbours: Vec<_> =
            (0..grid.dimensions.len()).flat_map(|axis| <[Peer; 2]>::from(grid.shift(axis, 1))).collect();
        Cartesian { graph: Graph::new(comm, neighbours.clone(), neighbours, true), ..grid }
    }

    /// The number of ranks along each dimension.
    pub fn dimensions(&self) -> &[usize] {
        &self.dimensions
    }

    /// Whether each dimension wraps round.
    pub fn periodic(&self) -> &[bool] {
        &self.periodic
    }

    /// This rank's coordinates.
    pub fn coordinates(&self) -> Vec<usize> {
        self.compute_coordinates(self.rank())
    }

    /// Any rank's coordinates (`MPI_Cart_coords`).
    pub fn coordinates_of(&self, rank: Rank) -> Result<Vec<usize>> {
        self.group().world_rank(rank).map(|_| self.compute_coordinates(rank))
    }

    /// The rank at these coordinates, which wrap in periodic dimensions. Null if they are off the grid
    /// (`MPI_Cart_rank`).
    pub fn rank_at(&self, coordinates: impl AsRef<[isize]>) -> Result<Peer> {
        check_one_per_dimension(coordinates.as_ref().len(), "coordinates", &self.dimensions)?;
        let offsets = coordinates.as_ref().iter().enumerate().map(|(axis, &at)| self.offset(axis, at as i128));
        Ok(offsets.sum::<Option<Rank>>().into())
    }

    /// The source and the destination of a shift by `displacement` along `dimension` (`MPI_Cart_shift`). Off the edge
    /// of a dimension that is not periodic, they are null.
    ///
    /// # Panics
    ///
    /// If the grid has no such dimension.
    #[track_caller]
    pub fn shift(&self, dimension: usize, displacement: isize) -> (Peer, Peer) {
        let (dimensions, count) = (&self.dimensions, self.dimensions.len());
        assert!(
            dimension < count,
            "there is no dimension {dimension} in the grid {dimensions:?}; pass one in 0..{count}"
        );
        let here = self.coordinate(self.rank(), dimension);
        let line = self.rank() - here * self.stride(dimension);
        let at = |step: i128| self.offset(dimension, here as i128 + step).map(|offset| line + offset).into();
        (at(-(displacement as i128)), at(displacement as i128))
    }

    /// Cuts the grid into grids of the dimensions that `keep` marks, and returns this rank's (`MPI_Cart_sub`). It is a
    /// collective.
    pub fn sub_grid(&self, keep: impl AsRef<[bool]>) -> Op<'_, impl Future<Output = Result<Cartesian>> + Send> {
        let keep = keep.as_ref();
        let signature = check_one_per_dimension(keep.len(), "keep flags", &self.dimensions)
            .map(|()| Signature::new(&SUB_GRID).with_list("keep flags", keep.iter().map(|&flag| flag.into())));
        let kept = (0..self.dimensions.len()).filter(|&axis| keep.get(axis) == Some(&true));
        let corner =
            kept.clone().fold(self.rank(), |rank, axis| rank - self.coordinate(rank, axis) * self.stride(axis));
        let members = kept.clone().fold(vec![corner], |members, axis| {
            let line = |start| (0..self.dimensions[axis]).map(move |index| start + index * self.stride(axis));
            members.into_iter().flat_map(line).collect()
        });
        let (dimensions, periodic) = kept.map(|axis| (self.dimensions[axis], self.periodic[axis])).unzip();
        self.create_collective(start_owned!(Scope::ordered(self).begin_checked(signature), |exchange| {
            allreduce::barrier(exchange).await.and_then(|()| {
                let (comm, name) = (exchange.comm(), stable_hash(&[exchange.name(), corner as u64]));
                Ok(Cartesian::new(comm.derive(comm.group().include(members)?, name, false)?, dimensions, periodic))
            })
        }))
    }

    fn stride(&self, axis: usize) -> usize {
        self.dimensions[axis + 1..].iter().product()
    }

    fn coordinate(&self, rank: Rank, axis: usize) -> usize {
        rank / self.stride(axis) % self.dimensions[axis]
    }

    fn compute_coordinates(&self, rank: Rank) -> Vec<usize> {
        (0..self.dimensions.len()).map(|axis| self.coordinate(rank, axis)).collect()
    }

    /// What a coordinate adds to a rank, unless it is off the grid.
    fn offset(&self, axis: usize, at: i128) -> Option<usize> {
        let wrapped = at.rem_euclid(self.dimensions[axis] as i128);
        (self.periodic[axis] || wrapped == at).then(|| wrapped as usize * self.stride(axis))
    }
}

impl Deref for Cartesian {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}
