//! FASTA and FASTQ: the sequential and the parallel reader give the same batches and the same error.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&settings, text)) = input.split_first_chunk() {
        rankwire_workloads::assert_readers_agree(settings, text);
    }
});
