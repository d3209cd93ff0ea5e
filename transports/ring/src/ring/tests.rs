use bytemuck::cast;
use rankwire_core::transport::Header;

use super::*;

fn numbered(number: u32) -> Header {
    cast([number; 8])
}

#[cfg(not(loom))]
mod plain {
    use std::sync::atomic::Ordering::Release;

    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;
    use rankwire_core::Buffer;

    #[test]
    fn frames_of_every_length_come_out_whole_and_in_order() {
        let shape = Shape::new(8, 512);
        let (mut writer, mut reader) = on_heap(shape);
        let (mut random, mut queued) = (SmallRng::seed_from_u64(1), std::collections::VecDeque::new());
        for number in 0..100_000 {
            let payload: Vec<u8> = (0..random.random_range(0..=shape.max_payload())).map(|_| random.random()).collect();
            if writer.push(&numbered(number), number as u8 / 2, &payload) {
                queued.push_back((numbered(number), number as u8 / 2, payload));
            } else {
                assert!(!queued.is_empty(), "an empty ring refused {} bytes", payload.len());
            }
            while random.random_bool(0.5) {
                let popped = reader.pop(|header, mark, bytes| (*header, mark, bytes.to_vec()));
                assert_eq!(popped, Ok(queued.pop_front()));
            }
        }
    }

    #[test]
    fn coupled_rings_keep_payloads_whole_whichever_way_they_flow() {
        let ((mut there, mut at_second), (mut back, mut at_first)) =
            [(); 2].map(|()| on_heap(Shape::new(8, 4096))).into();
        couple(&mut there, &mut at_first);
        couple(&mut back, &mut at_second);
        let mut ways = [(there, at_second), (back, at_first)].map(|ends| (ends, std::collections::VecDeque::new()));
        let mut random = SmallRng::seed_from_u64(2);
        for number in 0..100_000 {
            let ((writer, reader), queued) = &mut ways[random.random_range(0..2)];
            let payload: Vec<u8> = (0..random.random_range(0..700)).map(|_| random.random()).collect();
            if random.random_bool(0.6) {
                assert_eq!(reader.pop(|_, _, bytes| bytes.to_vec()), Ok(queued.pop_front()));
            } else if writer.push(&numbered(number), 0, &payload) {
                queued.push_back(payload);
            }
        }
    }

    #[test]
    fn a_reply_buffer_of_another_ring_is_an_error() {
        let [(mut first, mut at_second), (mut second, mut at_third), (mut third, mut at_first)] =
            [(); 3].map(|()| on_heap(Shape::new(8, 4096)));
        couple(&mut first, &mut at_first);
        couple(&mut second, &mut at_second);
        couple(&mut third, &mut at_third);
        assert!(first.push(&numbered(0), 0, &[1; 100]) && third.push(&numbered(0), 0, &[3; 100]));
        assert_eq!(at_second.pop(|_, _, bytes| bytes[0]), Ok(Some(1)));
        assert!(second.push(&numbered(0), 0, &[2; 100]) && second.push(&numbered(1), 0, &[2; 100]));
        assert_eq!(at_third.pop(|_, _, bytes| bytes[0]), Ok(Some(2)));
        assert_eq!(at_third.pop(|_, _, bytes| bytes[0]), Err(Corrupt));
    }

    #[test]
    fn the_words_of_a_header_are_its_bytes() {
        let header: Header = cast(std::array::from_fn::<u8, 32, _>(|at| 200 + at as u8));
        assert_eq!(header.to_words(), cast::<_, [u64; 4]>(header));
    }

    #[test]
    fn a_vector_comes_out_as_itself() {
        fn pass<T: bytemuck::Pod + Send + Sync>((writer, reader): &mut (Writer, Reader), len: usize) {
            let mut sent = Vec::<T>::with_capacity(len + 2);
            sent.resize(len, T::zeroed());
            let parts = (sent.as_ptr(), sent.len(), sent.capacity());
            assert!(writer.push(&numbered(1), 0, &[1; 24]));
            writer.push_vector(&numbered(2), Buffer::from_vec(sent)).unwrap();
            assert!(writer.push_vector(&numbered(3), Buffer::default()).is_err() && reader.pop_vector().is_none());
            assert_eq!(reader.pop(|header, _, _| *header), Ok(Some(numbered(1))));
            let (header, received) = reader.pop_vector().map(|(header, it)| (header, it.into_vec::<T>())).unwrap();
            assert_eq!((header, (received.as_ptr(), received.len(), received.capacity())), (numbered(2), parts));
        }
        let ends = &mut on_heap(Shape::new(2, 128));
        for len in [0, 1, 1000] {
            [pass::<u8>, pass::<i16>, pass::<[f32; 3]>, pass::<f64>, pass::<u128>]
                .iter()
                .for_each(|pass| pass(ends, len));
        }
        assert!(ends.0.push_vector(&numbered(0), Buffer::from_lease(vec![0u8])).is_err());
    }

    #[test]
    fn an_impossible_length_is_an_error() {
        let (writer, mut reader) = on_heap(Shape::new(2, 128));
        writer.memory.slot(0).stamp.store(1 << 32 | 65, Release);
        assert_eq!(reader.pop(|_, _, _| ()), Err(Corrupt));
    }
}

#[cfg(loom)]
mod loom_model {
    use loom::thread;

    use super::*;
    use crate::Doorbell;

    #[test]
    fn a_slot_is_reused_only_after_it_was_read() {
        loom::model(|| {
            let (mut writer, mut reader) = on_heap(Shape::new(2, 128));
            let sender = thread::spawn(move || {
                for number in 0..3 {
                    while !writer.push(&numbered(number), 0, &[number as u8; 8]) {
                        thread::yield_now();
                    }
                }
            });
            for number in 0..3 {
                let frame = loop {
                    match reader.pop(|header, _, bytes| (*header, bytes.to_vec())).unwrap() {
                        Some(frame) => break frame,
                        None => thread::yield_now(),
                    }
                };
                assert_eq!(frame, (numbered(number), vec![number as u8; 8]));
            }
            sender.join().unwrap();
        });
    }

    #[test]
    fn a_receiver_that_sleeps_is_woken_exactly_once() {
        loom::model(|| {
            let bell = Arc::new(Doorbell::default());
            let mut readers = Vec::new();
            let senders = [(); 2].map(|()| {
                let ((mut writer, reader), bell) = (on_heap(Shape::new(2, 128)), bell.clone());
                readers.push(reader);
                thread::spawn(move || writer.push(&numbered(0), 0, &[]) && bell.ring())
            });
            bell.arm();
            let sleeps = !readers.iter().any(Reader::ready);
            let wakes = senders.map(|sender| usize::from(sender.join().unwrap())).iter().sum::<usize>();
            assert!(wakes == 1 || wakes == 0 && !sleeps, "{wakes} wake-ups; asleep: {sleeps}");
        });
    }
}
