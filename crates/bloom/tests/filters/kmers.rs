//! What the k-mer filter promises its users.

use rankwire_bloom::{
    Alphabet, Block, DEFAULT_ERROR_RATE, Error, Hits, KmerFilter, MatchRule, Params, SimdLevel, reference,
};

use crate::{dna, random_text};

fn filter_of(params: Params, text: &[u8], error_rate: f64) -> KmerFilter {
    let mut filter = KmerFilter::with_capacity(params, params.positions(text.len()) as u64, error_rate).unwrap();
    filter.insert(text);
    filter
}

fn usual(alphabet: Alphabet) -> Params {
    Params::with_defaults(alphabet, None, None, None, None).unwrap()
}

#[test]
fn a_block_takes_slices_or_salted_products() {
    let hash = 0x0123_4567_89ab_cdef;
    let mut masks = [0, 0, 0, 1];
    Block::add_masks(hash, 4, &mut masks);
    assert_eq!(masks, [1 << 0x2f, 1 << 0x2b, 1 << 0x27, 1 << 0x23 | 1]);
    assert_eq!(Block::bit_position(hash, 5, 8), 0x05);
    assert_eq!(Block::SALTS[0], 0xe220_a839_7b1d_cdaf);
    assert_eq!(Block::bit_position(1, 0, 12), 0xe2 >> 2);
    assert_eq!((size_of::<Block>(), align_of::<Block>()), (32, 32));
}

#[test]
fn every_base_affects_the_hash() {
    let dna_with = |alphabet, k, s, m, hashes| Params::new(alphabet, k, s, m, hashes).unwrap();
    let cases: [(Params, &[u8]); 8] = [
        (Params::default(), b"ACGT"),
        (dna_with(Alphabet::Dna, 31, 28, 16, 4), b"ACGT"),
        (dna_with(Alphabet::Dna, 32, 32, 32, 8), b"ACGT"),
        (dna_with(Alphabet::Dna, 15, 15, 9, 12), b"ACGT"),
        (dna_with(Alphabet::DnaForward, 32, 32, 17, 4), b"ACGT"),
        (dna_with(Alphabet::DnaForward, 8, 8, 4, 4), b"ACGT"),
        (usual(Alphabet::Triplet), b"ACGT"),
        (usual(Alphabet::Protein), b"ACDEFGHIKLMNPQRSTVWY"),
    ];
    for (params, letters) in cases {
        for seed in 0..10 {
            let kmer = random_text(letters, params.k() * params.alphabet().width(), seed);
            // With one block, only the s-mer hashes can tell two k-mers apart.
            let mut filter = KmerFilter::new(params, 1).unwrap();
            filter.insert(&kmer);
            for (position, &letter) in (0..kmer.len()).flat_map(|at| letters.iter().map(move |letter| (at, letter))) {
                let mut near = kmer.clone();
                near[position] = letter;
                assert_eq!(filter.query(&near).hits, u64::from(near == kmer), "{params:?}, position {position}");
            }
        }
    }
}

#[test]
fn every_bit_of_a_minimizer_affects_its_order() {
    for m in 1..=32 {
        let params = Params::new(Alphabet::DnaForward, 32, 32, m, 4).unwrap();
        let mmer = 0x9c3a_51e7_0b68_d24f >> (64 - 2 * m);
        for bit in 0..2 * m {
            assert_ne!(reference::order(&params, mmer), reference::order(&params, mmer ^ 1 << bit), "m {m}, bit {bit}");
        }
    }
}

#[test]
fn lower_case_and_u_are_bases_and_n_is_not() {
    let genome = dna(300, 1);
    let filter = filter_of(Params::default(), &genome, DEFAULT_ERROR_RATE);
    let mut rna: Vec<u8> = genome.iter().map(|&base| if base == b'T' { b'u' } else { base + 32 }).collect();
    assert_eq!(filter_of(Params::default(), &rna, DEFAULT_ERROR_RATE), filter);
    rna[100] = b'N';
    assert_eq!(filter.query(&rna), Hits { hits: 239, kmers: 239 });
    assert_eq!(filter.query(&[b'N'; 100]), Hits::default());
}

#[test]
fn a_forward_filter_leaves_out_the_other_strand() {
    let genome = dna(300, 1);
    let filter = filter_of(usual(Alphabet::DnaForward), &genome, 1e-9);
    assert_eq!(filter.query(&crate::reverse_complement(&genome)), Hits { hits: 0, kmers: 270 });
}

#[test]
fn threads_that_share_a_filter_lose_no_bit() {
    // Each round is sparse enough that a lost bit would not be set again, and small enough that threads collide.
    for round in 0..40 {
        let texts: Vec<Vec<u8>> = (0..4).map(|thread| dna(20_000, 4 * round + thread)).collect();
        let mut want = KmerFilter::new(Params::default(), 4000).unwrap();
        let (shared, start) = (want.clone().into_concurrent(), std::sync::Barrier::new(texts.len()));
        std::thread::scope(|scope| {
            for text in &texts {
                scope.spawn(|| (start.wait(), shared.insert(text)));
            }
        });
        texts.iter().for_each(|text| _ = want.insert(text));
        assert_eq!(shared.finish(), want);
    }
}

#[test]
fn merging_equals_inserting_both() {
    let empty = KmerFilter::new(Params::default(), 77).unwrap();
    let [mut first, mut second, mut both] = [(); 3].map(|()| empty.clone());
    for (filter, seed) in [(&mut first, 1), (&mut second, 2)] {
        filter.insert(&dna(500, seed));
        both.insert(&dna(500, seed));
    }
    let shared = first.clone().into_concurrent();
    shared.or_words(0, &second.words()[..9]);
    shared.or_words(9, &second.words()[9..]);
    assert_eq!(shared.finish(), both);
    first.merge(&second).unwrap();
    assert_eq!(first, both);
    first.clear();
    assert_eq!((&first, first.load_factor(), first.size_bytes()), (&empty, 0.0, 77 * 32));
}

#[test]
fn a_misfit_is_refused_by_name() {
    let filter = |alphabet, k, s, m, hashes, blocks| {
        KmerFilter::new(Params::new(alphabet, k, s, m, hashes).unwrap(), blocks).unwrap()
    };
    let mut ours = filter(Alphabet::Dna, 31, 28, 19, 4, 10);
    for (other, name) in [
        (filter(Alphabet::DnaForward, 31, 28, 19, 4, 10), "alphabet (dna and dna-forward)"),
        (filter(Alphabet::Dna, 30, 28, 19, 4, 10), "k (31 and 30)"),
        (filter(Alphabet::Dna, 31, 27, 19, 4, 10), "s (28 and 27)"),
        (filter(Alphabet::Dna, 31, 28, 16, 4, 10), "m (19 and 16)"),
        (filter(Alphabet::Dna, 31, 28, 19, 8, 10), "hash count (4 and 8)"),
        (filter(Alphabet::Dna, 31, 28, 19, 4, 11), "block count (10 and 11)"),
    ] {
        let message = ours.merge(&other).unwrap_err().to_string();
        assert!(message.contains(name), "{message}");
    }
}

#[test]
fn sizing_and_the_estimate_agree_with_the_measured_error_rate() {
    let cases: [(Params, &[u8]); 4] = [
        (Params::default(), b"ACGT"),
        (Params::new(Alphabet::Dna, 31, 31, 16, 8).unwrap(), b"ACGT"),
        (Params::new(Alphabet::DnaForward, 25, 24, 25, 16).unwrap(), b"ACGT"),
        (usual(Alphabet::Protein), b"ACDEFGHIKLMNPQRSTVWY"),
    ];
    for (params, letters) in cases {
        let filter = filter_of(params, &random_text(letters, 300_000, 1), 0.005);
        let Hits { hits, kmers } = filter.query(&random_text(letters, 500_000, 2));
        for rate in [hits as f64 / kmers as f64, filter.estimated_error_rate()] {
            assert!((0.0035..0.0065).contains(&rate), "{params:?}: {rate}");
        }
    }
}

#[test]
fn a_full_filter_says_so() {
    let mut filter = KmerFilter::new(Params::default(), 10).unwrap();
    assert_eq!(filter.estimated_error_rate(), 0.0);
    filter.insert(&dna(50_000, 1));
    assert_eq!((filter.load_factor(), filter.estimated_error_rate()), (1.0, 1.0));
}

#[test]
fn impossible_parameters_are_refused() {
    let params = Params::default();
    for (error, text) in [
        (Params::new(Alphabet::Dna, 33, 28, 16, 4).err(), "k is 33, but must be from 1 to 32"),
        (Params::new(Alphabet::Protein, 13, 9, 5, 4).err(), "from 1 to 12"),
        (Params::with_defaults(Alphabet::Dna, Some(0), None, None, None).err(), "k is 0"),
        (Params::new(Alphabet::Dna, 31, 32, 16, 4).err(), "s is 32"),
        (Params::new(Alphabet::Dna, 31, 28, 0, 4).err(), "m is 0"),
        (Params::new(Alphabet::Dna, 31, 28, 16, 5).err(), "hash count is 5"),
        (KmerFilter::new(params, 0).err(), "one block"),
        (params.blocks_for(9, 0.0).err(), "between 0 and 1"),
        (params.blocks_for(9, f64::NAN).err(), "between 0 and 1"),
        (params.blocks_for(u64::MAX, 0.01).err(), "128 GiB"),
        (Alphabet::custom("A").err(), "two symbols"),
        (Alphabet::custom("ABA").err(), "A twice"),
        (Alphabet::custom("A B").err(), "printable"),
        (Alphabet::custom("A,,B").err(), "each group"),
        ("rna".parse::<Alphabet>().err(), "use dna"),
        (Alphabet::Dna.pack(b"ACNT").err(), "symbol 2"),
    ] {
        let message = error.expect(text).to_string();
        assert!(message.contains(text), "{message}");
    }
    assert_eq!(params.blocks_for(0, 0.01).unwrap(), 1);
}

#[test]
fn every_alphabet_has_defaults_for_every_k_and_a_name_that_parses() {
    for name in ["dna", "dna-forward", "protein", "triplet", "custom:HP", "custom:AG,CT,-", "custom:aA1", "custom:Ab,B"]
    {
        let alphabet: Alphabet = name.parse().unwrap();
        assert_eq!(alphabet.to_string(), name);
        for k in 1..=64 / alphabet.bits() {
            assert_eq!(Params::with_defaults(alphabet, Some(k), None, None, None).unwrap().k(), k);
        }
    }
    let grouped = Alphabet::custom("AG,ct").unwrap();
    assert_eq!(b"AgCTn".map(|letter| grouped.code(letter)), [Some(0), Some(0), Some(1), Some(1), None]);
}

#[test]
fn the_best_simd_level_runs_unless_another_is_forced() {
    let mut filter = KmerFilter::new(Params::default(), 1).unwrap();
    assert_eq!(filter.simd_level(), SimdLevel::detect());
    for level in SimdLevel::ALL {
        match filter.set_simd_level(level) {
            Ok(()) => assert_eq!(filter.simd_level(), level),
            Err(error) => assert!(matches!(error, Error::Unsupported(_)) && !level.is_available()),
        }
    }
}

#[test]
fn rules_give_the_hits_required() {
    let default = MatchRule::for_params(&Params::default());
    assert_eq!([0, 5, 20, 120, 9970].map(|kmers| default.required(kmers)), [1, 5, 12, 15, 122]);
    let fixed = MatchRule::at_least(2, 0.07);
    assert_eq!([1, 100, 101].map(|kmers| fixed.required(kmers)), [2, 7, 8]);
    assert!(!MatchRule::at_least(0, 0.0).matches(Hits { hits: 0, kmers: 9 }));
}

#[test]
fn the_default_lengths_are_those_in_the_manual() {
    let lengths = |params: Params| [params.k(), params.s(), params.m(), params.hashes()];
    let defaults = [Alphabet::Dna, Alphabet::Protein, Alphabet::Triplet].map(usual).map(lengths);
    assert_eq!(defaults, [[31, 28, 21, 4], [12, 9, 8, 4], [10, 7, 6, 4]]);
}
