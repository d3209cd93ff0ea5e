//! The label that a receive matches on.

use std::fmt;

/// A message label: an operation id and a stage, packed as `op * 8 + stage`.
///
/// All 23 bits are the user's; the runtime's own traffic travels outside the tag.
///
/// ```
/// # use rankwire_core::Tag;
/// const HALO: Tag = Tag::new(5, 2);
/// assert_eq!((HALO.op(), HALO.stage(), HALO.to_i32()), (5, 2, 42));
/// ```
///
/// A part that does not fit fails to compile in a constant:
///
/// ```compile_fail
/// const BAD: rankwire_core::Tag = rankwire_core::Tag::new(0, 8);
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(into = "i32", try_from = "i32")]
pub struct Tag(i32);

/// A tag, or one of its parts, was negative or too large.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("tag overflow: the {part} {value} is outside 0..={max}")]
pub struct TagOverflow {
    part: &'static str,
    value: i32,
    max: i32,
}

const fn check(part: &'static str, value: i32, max: i32) -> Result<(), TagOverflow> {
    if value < 0 || value > max {
        return Err(TagOverflow { part, value, max });
    }
    Ok(())
}

impl Tag {
    /// The width of the stage.
    pub const STAGE_BITS: u32 = 3;
    /// The width of the operation id.
    pub const OP_BITS: u32 = 20;
    /// The width of a whole tag.
    pub const BIT_LENGTH: u32 = Self::STAGE_BITS + Self::OP_BITS;
    /// The bits that hold the stage.
    pub const STAGE_MASK: i32 = (1 << Self::STAGE_BITS) - 1;
    /// The bits that hold the operation id.
    pub const OP_MASK: i32 = ((1 << Self::OP_BITS) - 1) << Self::STAGE_BITS;
    /// The greatest tag, 8,388,607.
    pub const MAX: Tag = Tag(Self::OP_MASK | Self::STAGE_MASK);

    /// Packs an operation id and a stage.
    ///
    /// # Panics
    ///
    /// If a part is negative or too large. [`Tag::try_new`] returns an error instead.
    #[inline]
    #[track_caller]
    pub const fn new(op: i32, stage: i32) -> Tag {
        match Self::try_new(op, stage) {
            Ok(tag) => tag,
            Err(_) => panic!("tag overflow: the operation id must be in 0..=1048575 and the stage in 0..=7"),
        }
    }

    /// Packs an operation id and a stage, or says which does not fit.
    #[inline]
    pub const fn try_new(op: i32, stage: i32) -> Result<Tag, TagOverflow> {
        if let Err(overflow) = check("operation id", op, Self::MAX.op()) {
            return Err(overflow);
        }
        if let Err(overflow) = check("stage", stage, Self::STAGE_MASK) {
            return Err(overflow);
        }
        Ok(Tag(op << Self::STAGE_BITS | stage))
    }

    /// The tag with this packed value.
    #[inline]
    pub const fn from_i32(value: i32) -> Result<Tag, TagOverflow> {
        match check("value", value, Self::MAX.0) {
            Ok(()) => Ok(Tag(value)),
            Err(overflow) => Err(overflow),
        }
    }

    /// The packed value.
    #[inline]
    pub const fn to_i32(self) -> i32 {
        self.0
    }

    /// The operation id.
    #[inline]
    pub const fn op(self) -> i32 {
        self.0 >> Self::STAGE_BITS
    }

    /// The stage.
    #[inline]
    pub const fn stage(self) -> i32 {
        self.0 & Self::STAGE_MASK
    }
}

impl TryFrom<i32> for Tag {
    type Error = TagOverflow;

    fn try_from(value: i32) -> Result<Tag, TagOverflow> {
        Tag::from_i32(value)
    }
}

impl From<Tag> for i32 {
    fn from(tag: Tag) -> i32 {
        tag.0
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tag({}, {})", self.op(), self.stage())
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn layout_is_op_times_eight_plus_stage() {
        assert_eq!((Tag::STAGE_MASK, Tag::OP_MASK, Tag::BIT_LENGTH), (0x7, 0x7F_FFF8, 23));
        assert_eq!(Tag::MAX.to_i32(), 8_388_607);
        assert_eq!(Tag::new(1_048_575, 7), Tag::MAX);
        assert_eq!(Tag::try_from(43), Ok(Tag::new(5, 3)));
    }

    #[test]
    fn negative_and_oversized_parts_overflow() {
        for (op, stage) in [(-1, 0), (0, -1), (1 << 20, 0), (0, 8)] {
            assert!(Tag::try_new(op, stage).is_err());
        }
        assert!(Tag::from_i32(-1).is_err());
        let message = Tag::from_i32(1 << 23).unwrap_err().to_string();
        assert_eq!(message, "tag overflow: the value 8388608 is outside 0..=8388607");
    }
}
