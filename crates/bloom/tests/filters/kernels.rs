//! Properties over all parameters, at every SIMD level that the CPU has.

use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rankwire_bloom::{Alphabet, Block, Hits, KmerFilter, MatchRule, Packed, Params, SimdLevel, reference};

use crate::{random_text, reverse_complement};

fn any_params() -> impl Strategy<Value = Params> {
    let printable: String = ('!'..='~').filter(|&letter| letter != ',').collect();
    let custom = (2..=printable.len()).prop_map(move |len| Alphabet::custom(&printable[..len]).unwrap());
    let alphabets = prop_oneof![
        4 => Just(Alphabet::Dna),
        1 => Just(Alphabet::DnaForward),
        1 => Just(Alphabet::Protein),
        1 => Just(Alphabet::Triplet),
        1 => Just(Alphabet::custom("AG,CT,N,-,x").unwrap()),
        2 => custom,
    ];
    let free = alphabets
        .prop_flat_map(|alphabet| (Just(alphabet), 1..=64 / alphabet.bits()))
        .prop_flat_map(|(alphabet, k)| {
            (Just((alphabet, k)), prop_oneof![1..=k, k.saturating_sub(4) + 1..=k], 1..=k, 1..=4usize)
        })
        .prop_map(|((alphabet, k), s, m, rounds)| Params::new(alphabet, k, s, m, 4 * rounds).unwrap());
    prop_oneof![1 => Just(Params::default()), 9 => free]
}

fn letters(params: &Params) -> Vec<u8> {
    (0..=255).filter(|&byte| params.alphabet().code(byte).is_some()).collect()
}

/// Random letters with stretches of one letter, of short repeats and of other bytes.
fn rough_text(params: &Params, len: usize, seed: u64) -> Vec<u8> {
    let mut rng = SmallRng::seed_from_u64(!seed);
    let mut text = random_text(&letters(params), len, seed);
    for _ in 0..len / 250 {
        let start = rng.random_range(3..len);
        let (end, period) = (len.min(start + rng.random_range(1..150)), rng.random_range(1..=3));
        match rng.random_range(0..4) {
            0 => text[start..end].fill(b' '),
            1 => (start..end).for_each(|at| text[at] = text[at - period]),
            _ => text[start] = rng.random(),
        }
    }
    text
}

fn some_records(len: usize, seed: u64) -> Vec<Range<usize>> {
    let mut rng = SmallRng::seed_from_u64(seed);
    let record = |_| {
        let (start, longest) = (rng.random_range(0..=len), [1, 40, 200, 1700][rng.random_range(0..4)]);
        start..len.min(start + rng.random_range(0..longest))
    };
    (0..12).map(record).collect()
}

fn filters(params: Params, blocks: u32) -> impl Iterator<Item = KmerFilter> {
    SimdLevel::available().map(move |level| {
        let mut filter = KmerFilter::new(params, blocks).unwrap();
        filter.set_simd_level(level).unwrap();
        filter
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn batches_equal_the_reference(params in any_params(), len in 0..3000usize, blocks in 1..400u32, seed: u64) {
        let text = rough_text(&params, len, seed);
        let (stored, asked) = (some_records(len, seed), some_records(len, !seed));
        let mut want = vec![Block::default(); blocks as usize];
        let inserted: u64 = stored.iter().map(|record| reference::insert(&params, &mut want, &text[record.clone()])).sum();
        let marks: Vec<_> = asked.iter().map(|record| reference::query(&params, &want, &text[record.clone()])).collect();
        let totals: Vec<Hits> = marks.iter().map(|marks| marks.total()).collect();

        for mut filter in filters(params, blocks) {
            let shared = filter.clone().into_concurrent();
            prop_assert_eq!(shared.insert_batch(&text, &stored), inserted);
            prop_assert!(shared.finish().blocks() == want);
            prop_assert_eq!(filter.insert_batch(&text, &stored), inserted);
            prop_assert!(filter.blocks() == want);
            prop_assert_eq!(&filter.query_batch_kmers(&text, &asked), &marks);
            let mut hits = vec![Hits { hits: 9, kmers: 9 }];
            filter.query_batch(&text, &asked, &mut hits);
            prop_assert_eq!(&hits, &totals);
        }
    }

    #[test]
    fn no_inserted_kmer_is_missed_on_either_strand(params in any_params(), len in 0..2500usize, seed: u64) {
        let text = rough_text(&params, len, seed);
        let valid: Vec<bool> = reference::kmers(&params, &text).iter().map(Option::is_some).collect();
        for mut filter in filters(params, 4999) {
            let kmers = filter.insert(&text);
            prop_assert_eq!(filter.query(&text), Hits { hits: kmers, kmers });
            prop_assert!(filter.query_kmers(&text).iter().eq(valid.iter().copied()));
            if params.alphabet().both_strands() {
                prop_assert_eq!(filter.query(&reverse_complement(&text)), Hits { hits: kmers, kmers });
            }
        }
    }

    #[test]
    fn packed_symbols_equal_their_text(params in any_params(), len in 0..2500usize, seed: u64) {
        let text = random_text(&letters(&params), len, seed);
        let (words, width) = (params.alphabet().pack(&text).unwrap(), params.alphabet().width());
        let half = len / width / 2;
        for mut filter in filters(params, 499) {
            let mut from_text = filter.clone();
            prop_assert_eq!(filter.insert_packed(Packed { words: &words, len: half }), from_text.insert(&text[..half * width]));
            prop_assert_eq!(&filter, &from_text);
            prop_assert_eq!(filter.query_packed(Packed { words: &words, len: len / width }), filter.query_kmers(&text));
        }
    }

    #[test]
    fn screening_decides_as_full_counts_do(params in any_params(), mates in 1..=3usize, least in 0..80u64, seed: u64) {
        let text = rough_text(&params, 3000, seed);
        let mut filter = KmerFilter::new(params, 999).unwrap();
        filter.insert_batch(&text, &some_records(text.len(), seed));
        let records: Vec<_> = (0..5).flat_map(|round| some_records(text.len(), !seed ^ round)).collect();
        let (mut full, mut partial) = (Vec::new(), Vec::new());
        filter.query_batch(&text, &records, &mut full);
        let fixed = [(least, 0.0), (1, least as f64 / 70.0)].map(|(hits, fraction)| MatchRule::at_least(hits, fraction));
        for rule in [MatchRule::for_params(&params), fixed[0], fixed[1]] {
            let decide = |hits: &[Hits]| hits.chunks(mates).map(|read| rule.matches(read.iter().copied().sum())).collect::<Vec<_>>();
            filter.screen_batch(&text, &records, mates, &rule, &mut partial);
            prop_assert_eq!(decide(&partial), decide(&full));
        }
    }

    #[test]
    fn pieces_add_up_to_their_record(params in any_params(), len in 5..1500usize, kmers in 1..700usize, seed: u64) {
        let text = rough_text(&params, len, seed);
        let pieces: Vec<_> = params.pieces(5..len, kmers).collect();
        let (mut whole, mut split) = (KmerFilter::new(params, 99).unwrap(), KmerFilter::new(params, 99).unwrap());
        prop_assert_eq!(whole.insert(&text[5..]), split.insert_batch(&text, &pieces));
        prop_assert_eq!(&whole, &split);
        prop_assert!(pieces.iter().all(|piece| params.positions(piece.len()) <= kmers));
    }
}

#[test]
fn every_length_around_a_tile_equals_the_reference() {
    for params in [Params::default(), Params::new(Alphabet::Dna, 32, 1, 1, 4).unwrap()] {
        let text = crate::dna(1100, 3);
        for len in (0..100).chain(500..580).chain(1020..1060) {
            let mut want = vec![Block::default(); 50];
            reference::insert(&params, &mut want, &text[..len]);
            let marks = reference::query(&params, &want, &text[7..7 + len]);
            for mut filter in filters(params, 50) {
                filter.insert(&text[..len]);
                assert!(filter.blocks() == want, "{len} bases");
                assert_eq!(filter.query_kmers(&text[7..7 + len]), marks, "{len} bases");
            }
        }
    }
}

#[test]
fn every_byte_is_a_letter_or_not_as_the_alphabet_says() {
    let bytes: Vec<u8> = (0..=255).collect();
    for alphabet in [Alphabet::Dna, Alphabet::Protein, Alphabet::custom("!~aA0").unwrap()] {
        for mut filter in filters(Params::new(alphabet, 1, 1, 1, 4).unwrap(), 1) {
            filter.insert(&bytes);
            assert!(filter.query_kmers(&bytes).iter().eq(bytes.iter().map(|&byte| alphabet.code(byte).is_some())));
        }
    }
}
