//! Copies that are faster than `copy_from_slice` for very short and very long payloads.

/// `copy_from_slice`, without the call to `memcpy` for the commonest lengths.
#[inline(always)]
pub fn copy_short(to: &mut [u8], from: &[u8]) {
    match from.len() {
        0 => {}
        len @ 8..=16 => {
            to[..8].copy_from_slice(&from[..8]);
            to[len - 8..len].copy_from_slice(&from[len - 8..]);
        }
        _ => to.copy_from_slice(from),
    }
}

/// `copy_from_slice` straight to memory, which spares reading `to` first.
#[cfg(target_arch = "x86_64")]
pub fn copy_past_cache(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _MM_HINT_T0, _mm_prefetch, _mm_sfence, _mm_stream_si128};
    /// Far enough to cover a trip to memory.
    const AHEAD: usize = 1024;

    let (head, lines, tail) = bytemuck::pod_align_to_mut::<u8, [__m128i; 4]>(to);
    let (first, rest) = from.split_at(head.len());
    let (middle, last) = rest.split_at(size_of_val(lines));
    head.copy_from_slice(first);
    tail.copy_from_slice(last);
    // SAFETY: every x86-64 processor has SSE2, a prefetch cannot fault, and each store goes through a reference. The
    // fence comes before anything else can touch what was stored.
    unsafe {
        for (line, bytes) in lines.iter_mut().zip(middle.as_chunks::<64>().0) {
            _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(AHEAD).cast());
            for (word, value) in line.iter_mut().zip(bytemuck::pod_read_unaligned::<[__m128i; 4]>(bytes)) {
                _mm_stream_si128(word, value);
            }
        }
        _mm_sfence();
    }
}

/// `copy_from_slice`.
#[cfg(not(target_arch = "x86_64"))]
pub fn copy_past_cache(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[test]
fn a_copy_past_the_cache_is_exact() {
    let from: Vec<u8> = (0..=255).cycle().take(400).collect();
    for (start, len) in (0..17).flat_map(|start| (0..200).map(move |len| (start, len))) {
        let (mut to, mut expected) = ([0; 256], [0; 256]);
        copy_past_cache(&mut to[start..][..len], &from[len..][..len]);
        expected[start..][..len].copy_from_slice(&from[len..][..len]);
        assert_eq!(to, expected);
    }
}
