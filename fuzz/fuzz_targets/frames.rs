//! Frames: exactly the invalid ones fail their sender, and no operation is left waiting.
//!
//! The input makes the choices of the seeded test: the frames, the damage to them, and the endpoint's operations.

#![no_main]

#[allow(unused, reason = "the rest of the file serves its tests")]
#[path = "../../crates/core/tests/frames.rs"]
mod frames;

use std::convert::Infallible;
use std::io::Read;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng, TryRng};

const FALLBACK_SEED: u64 = 0;

/// Yields the input, and then seeded bytes: rejection sampling might never end on constant ones.
struct InputRng<'a> {
    input: &'a [u8],
    fallback: SmallRng,
}

impl InputRng<'_> {
    fn take_bytes<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.fill_bytes(&mut bytes);
        bytes
    }
}

impl TryRng for InputRng<'_> {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(u32::from_le_bytes(self.take_bytes()))
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(u64::from_le_bytes(self.take_bytes()))
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        let len = self.input.read(bytes).expect("reading a slice cannot fail");
        self.fallback.try_fill_bytes(&mut bytes[len..])
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    frames::play(FALLBACK_SEED, &mut InputRng { input, fallback: SmallRng::seed_from_u64(FALLBACK_SEED) });
});
