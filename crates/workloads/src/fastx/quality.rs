//! Tells a wrapped quality string from a short one that runs into the next record.
//!
//! `@` is a valid score, so the count of scores alone would accept the next record's lines as the rest of a short
//! string. Those lines differ in length, while a wrapped string has lines of one width and a last that may be shorter.

/// The shape of the lines of one quality string, as far as they have been parsed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct QualityLines {
    /// The length of the first line that is not blank, or 0 until that has ended.
    width: u64,
    current_len: u64,
    has_short_line: bool,
    is_irregular: bool,
    starts_like_header: bool,
    /// Whether a line after the first starts with `@`.
    pub(super) continues_like_header: bool,
}

impl QualityLines {
    /// Appends `scores` to the current line.
    #[inline]
    pub(super) fn add_scores(&mut self, scores: &[u8]) {
        if self.current_len == 0 && scores.starts_with(b"@") {
            *(if self.width == 0 { &mut self.starts_like_header } else { &mut self.continues_like_header }) = true;
        }
        self.current_len += scores.len() as u64;
    }

    #[inline]
    pub(super) fn end_line(&mut self) {
        let len = std::mem::take(&mut self.current_len);
        if self.width == 0 {
            self.width = len;
        }
        self.is_irregular |= self.has_short_line || len > self.width;
        self.has_short_line |= len < self.width;
    }

    /// Whether the lines include another record's. With no line that starts with `@`, any wrapping is unambiguous.
    pub(super) fn includes_header(&self) -> bool {
        self.is_irregular && (self.starts_like_header || self.continues_like_header)
    }
}
