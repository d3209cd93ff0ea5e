//! The text of each built-in module: constants that specialise it, then files from `kernels/`.

use std::any::TypeId;
use std::fmt::Write;

use rankwire_bloom::{Alphabet, Block, KeyHash, Params, reference};
use rankwire_core::{Datatype, Element};
use rankwire_numeric::{Float16, bf16, f16};

use crate::device_key::DeviceKey;

const COMMON: &str = include_str!("../kernels/common.cuh");
const ELEMENTS: &str = include_str!("../kernels/elements.cuh");

/// Threads in a block of the 16-bit kernels, and of the plain ones.
pub(crate) const THREADS: u32 = 256;
/// Groups of eight elements that a thread converts or combines.
pub(crate) const MAP_GROUPS: u32 = 2;
/// Groups of eight elements that a thread adds in `f32`. More than 16 would break the stated error bound.
pub(crate) const SUM_GROUPS: u32 = 16;
/// Warps in a block of the k-mer kernels.
pub(crate) const WARPS: u32 = 4;
/// Groups of 32 k-mer positions that a warp takes.
pub(crate) const TILE_GROUPS: u32 = 31;

fn declare(kind: &str, constants: &[(&str, u32)]) -> String {
    constants.iter().fold(String::new(), |mut text, (name, value)| {
        let _ = writeln!(text, "constexpr {kind} {name} = {value};");
        text
    })
}

/// Conversion, arithmetic and sums for one 16-bit type.
pub fn float16<T: Float16>() -> String {
    let is_bf16 = TypeId::of::<T>() == TypeId::of::<bf16>();
    let constants =
        [("IS_BF16", is_bf16.into()), ("THREADS", THREADS), ("MAP_GROUPS", MAP_GROUPS), ("SUM_GROUPS", SUM_GROUPS)];
    [COMMON, &declare("int", &constants), ELEMENTS, include_str!("../kernels/float16.cu")].concat()
}

/// The collectives for `rank_count` ranks, with the built-in operator that has `op_code`. It is `None` for elements
/// that a GPU does not reduce.
pub fn collectives(datatype: Datatype, op_code: u64, rank_count: usize) -> Option<String> {
    let [element, partial, wrapping] = get_reduction_types(datatype)?;
    let types = format!("typedef {element} Element;\ntypedef {partial} Partial;\ntypedef {wrapping} Wrapping;\n");
    let constants = [
        ("IS_BF16", (datatype == bf16::DATATYPE).into()),
        ("IS_FLOAT", matches!(partial, "float" | "double").into()),
        ("OP", op_code as u32),
        ("RANKS", rank_count as u32),
        ("THREADS", THREADS),
    ];
    Some([COMMON, &declare("int", &constants), &types, ELEMENTS, include_str!("../kernels/collectives.cu")].concat())
}

/// The C types of an element, of partial results, and in which sums and products wrap.
pub(crate) fn get_reduction_types(datatype: Datatype) -> Option<[&'static str; 3]> {
    let types = [
        (f16::DATATYPE, ["u16", "float", "float"]),
        (bf16::DATATYPE, ["u16", "float", "float"]),
        (f32::DATATYPE, ["float"; 3]),
        (f64::DATATYPE, ["double"; 3]),
        (u8::DATATYPE, ["u8", "u8", "u32"]),
        (u16::DATATYPE, ["u16", "u16", "u32"]),
        (u32::DATATYPE, ["u32"; 3]),
        (u64::DATATYPE, ["u64"; 3]),
        (usize::DATATYPE, ["size_t"; 3]),
        (i8::DATATYPE, ["signed char", "signed char", "u32"]),
        (i16::DATATYPE, ["short", "short", "u32"]),
        (i32::DATATYPE, ["int", "int", "u32"]),
        (i64::DATATYPE, ["long long", "long long", "u64"]),
        (isize::DATATYPE, ["long long", "long long", "u64"]),
    ];
    types.into_iter().find_map(|(known, names)| (known == datatype).then_some(names))
}

/// Insert and query for k-mer filters with these parameters.
pub fn kmer(params: &Params) -> String {
    let alphabet = params.alphabet();
    let shape = [
        ("BITS", alphabet.bits() as u32),
        ("WIDTH", alphabet.width() as u32),
        ("IS_DNA", matches!(alphabet, Alphabet::Dna | Alphabet::DnaForward).into()),
        ("BOTH_STRANDS", alphabet.both_strands().into()),
        ("K", params.k() as u32),
        ("S", params.s() as u32),
        ("M", params.m() as u32),
        ("H", params.hashes() as u32),
        ("WARPS", WARPS),
        ("TILE_GROUPS", TILE_GROUPS),
    ];
    let hashing = [
        ("ORDER_FIRST", reference::ORDER_FIRST),
        ("ORDER_LAST", reference::ORDER_LAST),
        ("ORDER_OFFSET", reference::ORDER_OFFSET),
        ("BLOCK_SPREAD", reference::BLOCK_SPREAD),
        ("SMER_FIRST", reference::SMER_FIRST),
        ("SMER_LAST", reference::SMER_LAST),
    ];
    let codes = (0..=u8::MAX).map(|letter| alphabet.code(letter).unwrap_or(u8::MAX).into());
    let tables = table("u8 CODES", codes) + &table("u64 SALTS", Block::SALTS);
    let files = [include_str!("../kernels/symbols.cuh"), include_str!("../kernels/kmer.cu")].concat();
    [COMMON, &declare("int", &shape), &declare("u32", &hashing), &tables, &files].concat()
}

/// Insert and query for key filters, with one type of key.
pub fn keys<K: DeviceKey>() -> String {
    let is_hashed = TypeId::of::<K>() == TypeId::of::<KeyHash>();
    let constants = [("KEY_BYTES", size_of::<K>() as u32), ("IS_HASHED", is_hashed.into())];
    [COMMON, &declare("int", &constants), include_str!("../kernels/keys.cu")].concat()
}

/// Merging filters, and counting each record's hits.
pub fn bits() -> String {
    [COMMON, include_str!("../kernels/bits.cu")].concat()
}

fn table(declaration: &str, values: impl IntoIterator<Item = u64>) -> String {
    let values: Vec<String> = values.into_iter().map(|value| format!("{value:#x}")).collect();
    format!("__device__ constexpr {declaration}[] = {{{}}};\n", values.join(", "))
}
