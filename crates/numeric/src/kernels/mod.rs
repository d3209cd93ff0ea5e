//! The slice kernels of each level. Every level has the same functions, and callers have checked the lengths.

/// Expands `$body` once for each operation, with `$op` a constant, so that no loop has a `match` inside it.
macro_rules! specialise {
    ($value:expr, $op:ident => $body:expr) => {
        specialise!($value, $op => $body; Add Sub Mul Div Min Max)
    };
    ($value:expr, $op:ident => $body:expr; $($name:ident)+) => {
        match $value {
            $(Op::$name => {
                const $op: Op = Op::$name;
                $body
            })+
        }
    };
}

#[cfg(target_arch = "x86_64")]
#[macro_use]
mod loops;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod portable;

/// Sums keep this many `f32` partial sums on every level, and term `i` goes to partial sum `i % PARTIALS`. It is
/// four AVX2 registers, which hides the latency of an addition.
pub(crate) const PARTIALS: usize = 32;

/// Calls a kernel of `$level`, panicking if the CPU lacks it.
macro_rules! dispatch {
    ($level:expr, $kernel:ident($($argument:expr),*)) => {{
        $level.require();
        match $level {
            // SAFETY: `require` found the level's features on this CPU, and the kernels need nothing else.
            #[cfg(target_arch = "x86_64")]
            SimdLevel::Avx2 => unsafe { $crate::kernels::avx2::$kernel($($argument),*) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            SimdLevel::Avx512 => unsafe { $crate::kernels::avx512::$kernel($($argument),*) },
            _ => $crate::kernels::portable::$kernel($($argument),*),
        }
    }};
}
pub(crate) use dispatch;
