//! Copies between the host and a device.

use std::sync::Mutex;

use rankwire_gpu::{Error, Result};

use crate::actor::assert_says;
use crate::{Case, block_on, cases, device, task};

pub fn all() -> Vec<Case> {
    cases![Everywhere:
        copies_of_any_length_come_back,
        ranges_of_pinned_and_pageable_memory_are_copied,
        closures_see_every_chunk_once,
        errors_in_copies_fail_only_their_call,
    ]
    .into()
}

fn copies_of_any_length_come_back() {
    // A pinned chunk holds 2^18 of these, and the longest copy takes several threads.
    for len in [0, 1, 1000, (1 << 18) - 1, 1 << 18, (1 << 18) + 1, 1 << 19, (13 << 18) + 3] {
        let values: Vec<u32> = (0..len).map(|i: u32| i.wrapping_mul(0x9e37_79b1) | 1).collect();
        let sent = values.clone();
        let buffer = task(move |stream| stream.upload(&sent));
        assert_eq!((buffer.len(), buffer.is_empty()), (len as usize, len == 0));
        let (zeros, copied) = task(move |stream| {
            let mut copy = stream.zeros(buffer.len())?;
            let zeros = stream.download(&copy)?;
            stream.copy(&buffer, &mut copy)?;
            Ok((zeros, stream.download(&copy)?))
        });
        assert!(zeros == vec![0; len as usize] && copied == values, "{len} elements");
    }
}

fn ranges_of_pinned_and_pageable_memory_are_copied() {
    let mut pinned = block_on(device().allocate_pinned::<u32>(600_000)).unwrap();
    assert!(pinned.iter().all(|&value| value == 0));
    pinned.iter_mut().zip(1..).for_each(|(value, index)| *value = index);
    let (pinned, pageable) = task(move |stream| {
        let mut buffer = stream.zeros(500_000)?;
        stream.write_at(&pinned[10..400_010], &mut buffer, 3)?;
        // The copy has ended with its call.
        pinned.fill(7);
        stream.write_at(&[9, 9], &mut buffer, 499_998)?;
        stream.read_at(&buffer, 2, &mut pinned[5..500_003])?;
        let mut pageable = vec![1; 499_998];
        stream.read_at(&buffer, 2, &mut pageable).map(|()| (pinned, pageable))
    });
    let expected: Vec<u32> = [0].into_iter().chain(11..400_011).chain([0; 99_995]).chain([9, 9]).collect();
    assert!(pageable == expected && pinned[5..500_003] == expected);
    assert_eq!((pinned[4], pinned[500_003]), (7, 7));
}

fn closures_see_every_chunk_once() {
    let expected: Vec<u8> = (0..(9 << 20) + 6).map(|index: u32| (index % 251) as u8).collect();
    let source = expected.clone();
    let mut chunks = task(move |stream| {
        let buffer = stream.upload_with::<u16, Error>(source.len() / 2, |offset, chunk| {
            chunk.copy_from_slice(&source[offset..][..chunk.len()]);
            Ok(())
        })?;
        let chunks = Mutex::new(Vec::new());
        stream.read_with(&buffer, |offset, chunk| {
            chunks.lock().unwrap().push((offset, chunk.to_vec()));
            Ok::<(), Error>(())
        })?;
        Ok(chunks.into_inner().unwrap())
    });
    chunks.sort();
    assert!(chunks.into_iter().flat_map(|(_, chunk)| chunk).eq(expected));
}

fn errors_in_copies_fail_only_their_call() {
    fn fail_after_3_mib(offset: usize) -> Result<()> {
        if offset < 3 << 20 { Ok(()) } else { Err(Error::Invalid("the source has ended".into())) }
    }
    let values = task(|stream| {
        let mut buffer = stream.zeros::<u8>(9 << 20)?;
        assert_says(stream.write_at(&[1, 2], &mut buffer, (9 << 20) - 1).unwrap_err(), "2 elements from index 9437183");
        assert_says(stream.read_at(&buffer, usize::MAX, &mut [0]).unwrap_err(), "a buffer of 9437184");
        assert_says(stream.allocate_pinned::<u64>(usize::MAX).unwrap_err(), "exceed the address space");
        let filled = stream.upload_with::<u8, _>(9 << 20, |offset, _| fail_after_3_mib(offset));
        assert_says(filled.unwrap_err(), "the source has ended");
        assert_says(
            stream.read_with(&buffer, |offset, _| fail_after_3_mib(offset)).unwrap_err(),
            "the source has ended",
        );
        stream.upload(&vec![4u8; 3 << 20]).and_then(|buffer| stream.download(&buffer))
    });
    assert!(values == vec![4; 3 << 20]);
}
