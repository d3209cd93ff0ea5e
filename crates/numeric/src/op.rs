//! The element-wise operations.

/// An element-wise operation, computed in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// `left + right`
    Add,
    /// `left - right`
    Sub,
    /// `left * right`
    Mul,
    /// `left / right`
    Div,
    /// IEEE 754's `minimum`: NaN if either operand is, and -0 is below +0. So the order of operands never matters.
    Min,
    /// IEEE 754's `maximum`: NaN if either operand is, and +0 is above -0.
    Max,
}

impl Op {
    /// The operation on one pair of values, as the slice functions compute it.
    #[inline(always)]
    pub fn apply(self, left: f32, right: f32) -> f32 {
        match self {
            Self::Add => left + right,
            Self::Sub => left - right,
            Self::Mul => left * right,
            Self::Div => left / right,
            Self::Min => minimum(left, right),
            Self::Max => -minimum(-left, -right),
        }
    }
}

/// The two orders disagree only on zeros and NaNs, where the union of their bits is -0 or a NaN.
#[inline(always)]
fn minimum(a: f32, b: f32) -> f32 {
    let lesser = |x: f32, y: f32| if x < y { x } else { y };
    f32::from_bits(lesser(a, b).to_bits() | lesser(b, a).to_bits())
}
