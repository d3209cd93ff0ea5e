//! Which SIMD instructions this CPU has, and running code compiled for them.

use std::fmt;
use std::sync::LazyLock;

/// A set of CPU instructions. Each level includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SimdLevel {
    /// Whatever the build's target guarantees: SSE2 on x86-64, NEON on AArch64.
    Portable,
    /// AVX2, F16C, FMA, BMI1, BMI2, LZCNT and POPCNT.
    Avx2,
    /// All of [`Avx2`](Self::Avx2), with AVX-512 F, BW, VL and DQ.
    Avx512,
}

impl SimdLevel {
    /// Every level, lowest first, whether or not this CPU has it.
    pub const ALL: [Self; 3] = [Self::Portable, Self::Avx2, Self::Avx512];

    /// The highest level that this CPU and operating system support. The answer is cached.
    #[inline]
    pub fn detect() -> Self {
        static BEST: LazyLock<SimdLevel> = LazyLock::new(probe);
        *BEST
    }

    /// The levels that this CPU supports, lowest first.
    pub fn available() -> impl Iterator<Item = Self> + Clone {
        Self::ALL.into_iter().filter(|level| level.is_available())
    }

    /// Whether this CPU supports the level.
    #[inline]
    pub fn is_available(self) -> bool {
        self <= Self::detect()
    }

    /// Runs `kernel` compiled for this level, so that its loops are vectorised with the level's instructions.
    ///
    /// Only inlined code is compiled anew: mark the closure, and each function in its hot loop, `#[inline(always)]`.
    /// Results never depend on the level, since Rust neither reorders nor fuses floating-point operations.
    ///
    /// ```
    /// use rankwire_numeric::SimdLevel;
    ///
    /// let (mut totals, parts) = ([1.0f32; 100], [2.0f32; 100]);
    /// SimdLevel::detect().run(
    ///     #[inline(always)]
    ///     || {
    ///         for (total, part) in totals.iter_mut().zip(&parts) {
    ///             *total += part;
    ///         }
    ///     },
    /// );
    /// assert_eq!(totals, [3.0; 100]);
    /// ```
    ///
    /// # Panics
    ///
    /// If this CPU lacks the level.
    #[inline(always)]
    #[track_caller]
    pub fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.require();
        match self {
            // SAFETY: `require` found the level's features on this CPU.
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => unsafe { with_avx2(kernel) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => unsafe { with_avx512(kernel) },
            _ => kernel(),
        }
    }

    #[inline(always)]
    #[track_caller]
    pub(crate) fn require(self) {
        assert!(self.is_available(), "this CPU lacks {self}: take the level from SimdLevel::detect()");
    }
}

impl fmt::Display for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        })
    }
}

#[cfg(target_arch = "x86_64")]
fn probe() -> SimdLevel {
    macro_rules! has {
        ($($feature:tt),+) => { $(std::arch::is_x86_feature_detected!($feature))&&+ };
    }
    if !has!("avx2", "f16c", "fma", "bmi1", "bmi2", "lzcnt", "popcnt") {
        SimdLevel::Portable
    } else if !has!("avx512f", "avx512bw", "avx512vl", "avx512dq") {
        SimdLevel::Avx2
    } else {
        SimdLevel::Avx512
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn probe() -> SimdLevel {
    SimdLevel::Portable
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c,fma,bmi1,bmi2,lzcnt,popcnt")]
fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c,fma,bmi1,bmi2,lzcnt,popcnt,avx512f,avx512bw,avx512vl,avx512dq")]
fn with_avx512<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}
