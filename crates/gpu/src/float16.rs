//! The slice functions of `rankwire-numeric`, on buffers.

use rankwire_numeric::{Float16, Op};

use crate::buffer::{Arg, Buffer};
use crate::error::Result;
use crate::source::{self, MAP_GROUPS, SUM_GROUPS, THREADS};
use crate::stream::{Grid, Stream, same_length};

/// Conversion and arithmetic give the same bits as the CPU's functions of the same names, NaN payloads aside. All
/// the buffers in one call must have the same length.
impl Stream {
    /// Converts each value to `f32`, exactly.
    pub fn widen<T: Float16>(&mut self, source: &Buffer<T>, out: &mut Buffer<f32>) -> Result<()> {
        self.convert::<T, _, _>("widen", source, out)
    }

    /// Rounds each value to the nearest `T`, ties to even.
    pub fn narrow<T: Float16>(&mut self, source: &Buffer<f32>, out: &mut Buffer<T>) -> Result<()> {
        self.convert::<T, _, _>("narrow", source, out)
    }

    /// Sets `out[i]` to `left[i] op right[i]`, correctly rounded.
    pub fn combine<T: Float16>(
        &mut self,
        op: Op,
        left: &Buffer<T>,
        right: &Buffer<T>,
        out: &mut Buffer<T>,
    ) -> Result<()> {
        self.apply("combine", op, left, right, out)
    }

    /// Sets `left[i]` to `left[i] op right[i]`, correctly rounded.
    pub fn combine_assign<T: Float16>(&mut self, op: Op, left: &mut Buffer<T>, right: &Buffer<T>) -> Result<()> {
        self.apply("combine", op, left, right, left)
    }

    /// Sets `totals[i]` to `totals[i] op right[i]` in `f32`.
    pub fn accumulate<T: Float16>(&mut self, op: Op, totals: &mut Buffer<f32>, right: &Buffer<T>) -> Result<()> {
        self.apply("accumulate", op, totals, right, totals)
    }

    /// The sum of the values, as one element that stays on the device, so that the stream need not wait for it.
    ///
    /// The order of additions depends only on the length. It is not the CPU's order, but has the same bound: the
    /// error is at most 2<sup>-16</sup> of the sum of the magnitudes.
    pub fn sum<T: Float16>(&mut self, values: &Buffer<T>) -> Result<Buffer<f32>> {
        self.reduce("sum", values, values)
    }

    /// The sum of `left[i] * right[i]`, with the order and error bound of [`sum`](Self::sum).
    pub fn dot<T: Float16>(&mut self, left: &Buffer<T>, right: &Buffer<T>) -> Result<Buffer<f32>> {
        self.reduce("dot", left, right)
    }

    fn convert<T: Float16, A, B>(&mut self, name: &str, from: &Buffer<A>, to: &Buffer<B>) -> Result<()> {
        same_length(from.len, to.len)?;
        let kernel = self.kernel(&source::float16::<T>(), name)?;
        let args = [Arg::shared(from), Arg::buffer(to), Arg::value(&from.len)];
        // SAFETY: both conversions take these arguments, and touch `len` elements.
        unsafe { self.launch(&kernel, tiles(from.len, MAP_GROUPS), &args) }
    }

    fn apply<T: Float16, A>(
        &mut self,
        name: &str,
        op: Op,
        left: &Buffer<A>,
        right: &Buffer<T>,
        out: &Buffer<A>,
    ) -> Result<()> {
        same_length(left.len, right.len)?;
        same_length(left.len, out.len)?;
        let op: u32 = match op {
            Op::Add => 0,
            Op::Sub => 1,
            Op::Mul => 2,
            Op::Div => 3,
            Op::Min => 4,
            Op::Max => 5,
        };
        let kernel = self.kernel(&source::float16::<T>(), name)?;
        let args = [Arg::value(&op), Arg::shared(left), Arg::shared(right), Arg::buffer(out), Arg::value(&left.len)];
        // SAFETY: `combine` and `accumulate` take these arguments, and touch `len` elements.
        unsafe { self.launch(&kernel, tiles(left.len, MAP_GROUPS), &args) }
    }

    fn reduce<T: Float16>(&mut self, name: &str, left: &Buffer<T>, right: &Buffer<T>) -> Result<Buffer<f32>> {
        same_length(left.len, right.len)?;
        let source = source::float16::<T>();
        let (first, last) = (self.kernel(&source, name)?, self.kernel(&source, "finish_sum")?);
        let grid = tiles(left.len, SUM_GROUPS);
        let (totals, out) = (self.allocate::<f64>(grid.blocks[0] as usize)?, self.allocate(1)?);
        let args = [Arg::shared(left), Arg::shared(right), Arg::buffer(&totals), Arg::value(&left.len)];
        // SAFETY: `sum` and `dot` read `len` elements and write one total for each block.
        unsafe { self.launch(&first, grid, &args) }?;
        let args = [Arg::buffer(&totals), Arg::buffer(&out), Arg::value(&totals.len)];
        // SAFETY: `finish_sum` reads those totals and writes one element.
        unsafe { self.launch(&last, Grid::covering(1, 1024), &args) }?;
        Ok(out)
    }
}

fn tiles(len: usize, groups: u32) -> Grid {
    Grid::covering(len.div_ceil(8 * groups as usize), THREADS)
}
