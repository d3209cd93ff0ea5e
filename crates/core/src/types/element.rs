//! What a message can hold, and the code that names it on the wire.

use std::cell::Cell;
use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

/// A plain-data type that slices and vectors of can be sent.
///
/// ```
/// # use rankwire_core::{Datatype, Element};
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[repr(C)]
/// struct Particle {
///     position: [f32; 3],
///     id: u32,
/// }
///
/// impl Element for Particle {
///     const DATATYPE: Datatype = Datatype::named::<Self>("Particle");
/// }
/// ```
pub trait Element: Pod + Send + Sync {
    /// The code that a receive checks before it accepts a message.
    const DATATYPE: Datatype;
}

/// An element type's code: its size, its alignment and a hash of its name. It is the same in every build.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub struct Datatype(u64);

const ALIGN_BITS: u32 = 4;
const SIZE_BITS: u32 = 24;
const LAYOUT_MASK: u64 = (1 << (ALIGN_BITS + SIZE_BITS)) - 1;

/// Folds `words` into one, with the same result in every build and on every machine.
#[inline]
pub const fn stable_hash(words: &[u64]) -> u64 {
    let (mut hash, mut at) = (0x243f_6a88_85a3_08d3_u64, 0);
    while at < words.len() {
        hash = (hash ^ words[at]).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        hash = (hash ^ hash >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        hash ^= hash >> 32;
        at += 1;
    }
    hash
}

/// FNV-1a, continued from `hash`.
const fn hash_text(mut hash: u64, text: &str) -> u64 {
    let mut at = 0;
    while at < text.len() {
        hash = (hash ^ text.as_bytes()[at] as u64).wrapping_mul(0x100_0000_01b3);
        at += 1;
    }
    hash
}

impl Datatype {
    /// The code for `T` under this name. `T` must be between 1 byte and 16 MiB long.
    pub const fn named<T>(name: &str) -> Datatype {
        Datatype::hashed::<T>(stable_hash(&[hash_text(1, name)]))
    }

    /// The code for a type `T` that is made from elements of type `inner`, such as an array or a pair.
    pub const fn generic<T>(name: &str, inner: Datatype) -> Datatype {
        Datatype::hashed::<T>(stable_hash(&[hash_text(1, name), inner.0]))
    }

    #[inline]
    pub(crate) const fn hashed<T>(hash: u64) -> Datatype {
        let (size, align) = (size_of::<T>() as u64, align_of::<T>().trailing_zeros() as u64);
        assert!(size > 0 && size >> SIZE_BITS == 0 && align >> ALIGN_BITS == 0, "an element is 1 byte to 16 MiB long");
        Datatype(hash & !LAYOUT_MASK | size << ALIGN_BITS | align)
    }

    /// The part that [`hashed`](Self::hashed) took from its argument.
    #[inline]
    pub(crate) const fn hash(self) -> u64 {
        self.0 & !LAYOUT_MASK
    }

    /// The code for the serde encoding of `T`, from its path. The standard library's module names are left out,
    /// since they differ between compilers.
    pub fn of_value<T>() -> Datatype {
        thread_local! {
            /// Recent codes, by the address of the name. Working one out takes longer than sending a short message.
            static KNOWN: [Cell<(&'static str, Datatype)>; 7] = const { [const { Cell::new(("", Datatype(0))) }; 7] };
        }
        let name = std::any::type_name::<T>();
        KNOWN.with(|known| {
            let known = &known[name.as_ptr().addr() % known.len()];
            if !std::ptr::eq(known.get().0, name) {
                known.set((name, Datatype::of_name(name)));
            }
            known.get().1
        })
    }

    fn of_name(name: &str) -> Datatype {
        let paths = name.split_inclusive(['<', ' ', '(', '[']);
        let hash = paths.fold(2, |hash, path| match path.split_once(':') {
            Some(("std" | "core" | "alloc", _)) => hash_text(hash, path.rsplit(':').next().unwrap_or(path)),
            _ => hash_text(hash, path),
        });
        Datatype::hashed::<u8>(stable_hash(&[hash]))
    }

    /// The code as a number.
    #[inline]
    pub const fn code(self) -> u64 {
        self.0
    }

    /// An element's size in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        ((self.0 & LAYOUT_MASK) >> ALIGN_BITS) as usize
    }

    /// An element's alignment in bytes.
    #[inline]
    pub const fn align(self) -> usize {
        1 << (self.0 & ((1 << ALIGN_BITS) - 1))
    }
}

macro_rules! primitives {
    ($($type:ident)*) => {
        $(impl Element for $type {
            const DATATYPE: Datatype = Datatype::named::<$type>(stringify!($type));
        })*
        const PRIMITIVES: &[(Datatype, &str)] = &[$(($type::DATATYPE, stringify!($type))),*];
    };
}

primitives!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f16 bf16 f32 f64);

impl<T: Element, const N: usize> Element for [T; N] {
    const DATATYPE: Datatype = Datatype::generic::<Self>("array", T::DATATYPE);
}

impl fmt::Display for Datatype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hash = self.0 >> (ALIGN_BITS + SIZE_BITS);
        match PRIMITIVES.iter().find(|(code, _)| code == self) {
            Some((_, name)) => f.write_str(name),
            None if self.size() == 1 => write!(f, "a serde value or 1-byte type (code {hash:09x})"),
            None => write!(f, "a {}-byte type (code {hash:09x})", self.size()),
        }
    }
}

impl fmt::Debug for Datatype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_of_one_size_have_different_codes() {
        assert_ne!(f16::DATATYPE, bf16::DATATYPE);
        assert_ne!(<[u32; 2]>::DATATYPE, <[f32; 2]>::DATATYPE);
        assert_ne!(Datatype::of_value::<u8>(), u8::DATATYPE);
        assert_ne!(Datatype::of_value::<Vec<u32>>(), Datatype::of_value::<Vec<i32>>());
        assert_ne!(Datatype::of_value::<(String, u8)>(), Datatype::of_value::<(Vec<u8>, u8)>());
        assert_eq!((<[u16; 5]>::DATATYPE.size(), <[u16; 5]>::DATATYPE.align()), (10, 2));
    }

    #[test]
    fn value_codes_ignore_the_standard_librarys_modules() {
        let by_hand = Datatype::hashed::<u8>(stable_hash(&[hash_text(2, "Vec<Option<String>>")]));
        assert_eq!(Datatype::of_value::<Vec<Option<String>>>(), by_hand);
    }
}
