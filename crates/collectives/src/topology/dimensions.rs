//! Chooses the shape of a grid.

use rankwire_core::{Error, Result};

/// Replaces the zeros in `dimensions` so that the grid has `size` ranks (`MPI_Dims_create`).
///
/// The chosen sides are in descending order, and the longest is as short as it can be.
///
/// ```
/// # use rankwire_collectives::choose_dimensions;
/// assert_eq!(choose_dimensions(72, [0, 0])?, [9, 8]);
/// assert_eq!(choose_dimensions(24, [0, 3, 0])?, [4, 3, 2]);
/// # Ok::<(), rankwire_core::Error>(())
/// ```
pub fn choose_dimensions<D: AsMut<[usize]>>(size: usize, mut dimensions: D) -> Result<D> {
    let sides = dimensions.as_mut();
    let fixed = sides.iter().try_fold(1usize, |product, &side| product.checked_mul(side.max(1)));
    let rest = fixed.filter(|&fixed| size > 0 && u32::try_from(size).is_ok() && size.is_multiple_of(fixed));
    let chosen = rest.map(|fixed| size / fixed).and_then(|rest| {
        let low = (1..=rest.isqrt()).filter(|&divisor| rest.is_multiple_of(divisor));
        let divisors: Vec<usize> = low.clone().chain(low.rev().map(|divisor| rest / divisor)).collect();
        factor(rest, sides.iter().filter(|&&side| side == 0).count(), &divisors)
    });
    let Some(mut chosen) = chosen else {
        return Err(Error::invalid(format_args!("no grid of the shape {sides:?} has exactly {size} ranks")));
    };
    sides.iter_mut().filter(|side| **side == 0).for_each(|side| *side = chosen.pop().unwrap_or(1));
    Ok(dimensions)
}

/// At most `parts` of the ascending `divisors` whose product is `number`, ascending, with the least possible maximum.
fn factor(number: usize, parts: usize, divisors: &[usize]) -> Option<Vec<usize>> {
    if number == 1 {
        return Some(Vec::new());
    }
    let suffices = |side: usize| side.checked_pow(parts.min(64) as u32).is_none_or(|most| most >= number);
    let mut longest = divisors.iter().enumerate().filter(|&(_, &side)| number.is_multiple_of(side) && suffices(side));
    longest.find_map(|(index, &side)| {
        let mut rest = factor(number / side, parts - 1, &divisors[..=index])?;
        rest.push(side);
        Some(rest)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_sides_are_the_best_that_a_search_finds() {
        for size in 1..=400usize {
            let shapes = (1..=size).flat_map(|a| (1..=a.min(size / a)).map(move |b| [a, b, size / a / b]));
            let best = shapes.filter(|&[a, b, c]| c <= b && a * b * c == size).min();
            assert_eq!(choose_dimensions(size, [0; 3]).ok(), best);
        }
    }

    #[test]
    fn impossible_shapes_are_errors() {
        assert_eq!(choose_dimensions(1, []).unwrap(), []);
        for (size, shape) in
            [(6, vec![4, 0]), (6, vec![2, 2]), (6, vec![3]), (0, vec![0]), (2, vec![]), (4, vec![usize::MAX, 2])]
        {
            assert!(choose_dimensions(size, shape).is_err());
        }
    }
}
