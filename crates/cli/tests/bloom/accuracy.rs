//! The default parameters and rule, on a genome large enough to show rare mistakes.

#[path = "../../benches/deacon/simulate.rs"]
mod simulate;

use crate::support::Dir;

/// The share of host reads that may be missed in each read set. Deacon 0.20 misses 0.52%, 66% and none.
const MISSED: [f64; 3] = [0.0026, 0.66, 0.0];

#[test]
#[ignore = "long: two genomes of 100 million bases"]
fn the_defaults_match_few_unrelated_reads_and_miss_few_host_reads() {
    for repeats in [false, true] {
        let dir = Dir::new();
        simulate::write(&dir.path(""), repeats).unwrap();
        dir.ok("build ref.fa -o filter");
        for (set, allowed) in simulate::READ_SETS.iter().zip(MISSED) {
            dir.ok(&format!("screen filter {} --deplete -o kept.fq", set.file));
            let ([missed, kept], each) = (simulate::census(&dir.path("kept.fq")).unwrap(), set.reads / 2);
            let case = format!("{} with repeats {repeats}: {missed} missed, {} matched", set.file, each - kept);
            assert!(each - kept <= each / 100_000 && missed as f64 <= allowed * each as f64, "{case}");
        }
    }
}
