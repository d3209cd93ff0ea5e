//! How processes learn of each other's ends, with and without a link between them.

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rankwire_core::CauseKind;
use rankwire_core::transport::Communicator;

use crate::support::*;

#[test]
fn frames_of_any_length_arrive_in_order_and_before_their_senders_end() {
    for is_encrypted in [true, false] {
        let mut members = Job::new(4, is_encrypted).start_all();
        let lengths = [0, 1, 8, 8, 8192, 8193, 5, 256 << 10, 0, 20 << 20, 100_001, 3];
        let payloads = lengths.map(|len| Vec::from_iter((0..=250).cycle().skip(len % 7).take(len)));
        payloads.iter().for_each(|payload| members[0].send(2, payload));
        members.remove(0).finish();
        let expected = payloads.into_iter().map(|payload| Event::Frame(0, payload)).chain([Event::Finished(0)]);
        assert!(members[1].take_events(lengths.len() + 1).into_iter().eq(expected));
    }
}

#[test]
fn a_process_that_has_left_is_known_to_have_finished_without_a_link_to_it() {
    let mut members = Job::new(8, true).start_all();
    members.drain(1..5).for_each(Member::finish);
    for member in &mut members {
        (1..5).for_each(|rank| member.port.watch(rank));
        let events = member.take_events(4);
        assert!((1..5).all(|rank| events.contains(&Event::Finished(rank))), "{events:?}");
    }
}

#[test]
fn processes_that_finish_at_once_are_never_reported_as_failed() {
    for seed in 0..30 {
        let (mut rng, size) = (SmallRng::seed_from_u64(seed), 12);
        let mut members = Job::new(size, seed % 8 == 0).start_all();
        members.shuffle(&mut rng);
        let leaving = members.split_off(rng.random_range(1..4));
        let (leaving_count, watched) = (leaving.len(), leaving[0].port.rank());
        std::thread::scope(|scope| {
            for mut member in leaving {
                let peer = (member.port.rank() + rng.random_range(1..size)) % size;
                scope.spawn(move || {
                    member.port.watch(peer);
                    member.finish();
                });
            }
            members[0].port.watch(watched);
        });
        for member in &mut members {
            let events = member.take_events(leaving_count);
            assert!(events.iter().all(|event| matches!(event, Event::Finished(_))), "seed {seed}: {events:?}");
        }
    }
}

#[test]
fn neighbours_that_die_together_are_reported_to_all_without_a_timeout() {
    let mut job = Job::new(9, true);
    let dead = [1, 2, 3, 6, 7];
    let mut members = [0, 4, 5, 8].map(|index| job.start_process(index));
    dead.into_iter().for_each(|index| job.close_listener(index));
    for member in &mut members {
        let events = member.take_events(dead.len());
        assert!(dead.iter().all(|&rank| events.contains(&Event::Failed(rank, CauseKind::Unreachable))), "{events:?}");
    }
}

#[test]
fn a_process_that_one_peer_has_given_up_stays_reachable_for_the_others() {
    let mut members = Job::new(6, true).start_all();
    assert!(members[2].network.replace_process(1, 1, |_| ()));
    // The notice of its end follows that of the loss, round the ring.
    members.remove(2).finish();
    let [_, given_up, _, bystander, _] = &mut members[..] else { unreachable!() };
    let events = bystander.take_events(1);
    assert!(matches!(events[..], [Event::Finished(2) | Event::Failed(2, _)]), "{events:?}");
    given_up.send(4, b"alive");
    assert_eq!(bystander.take_events(1), [Event::Frame(1, b"alive".to_vec())]);
}

#[test]
fn silent_successors_time_out_together() {
    // One after another, their timeouts would outlast the test's.
    let mut job = Job::new(100, false);
    job.settings.peer_timeout = TEST_TIMEOUT / 60;
    let (mut survivor, successor) = (job.start_process(0), job.start_process(1));
    survivor.wait_for_connections();
    successor.finish();
    assert_eq!(survivor.take_events(99).len(), 99);
}

#[test]
fn a_newer_incarnation_replaces_a_link_and_the_older_is_refused() {
    for is_encrypted in [true, false] {
        let mut job = Job::new(2, is_encrypted);
        let Ok([mut survivor, mut old]) = <[_; 2]>::try_from(job.start_all()) else { unreachable!() };
        job.rebind(1);
        job.settings.processes[1].incarnation = 1;
        let mut new = job.start_process(1);
        new.send(0, b"new");
        let replace =
            |incarnation| survivor.network.replace_process(1, incarnation, |tcp| tcp.set_address(1, job.addresses[1]));
        assert!(replace(1) && !replace(1) && !replace(0));
        old.send(0, b"old");
        assert_eq!(old.take_events(1), [Event::Failed(0, CauseKind::Unreachable)]);

        job.rebind(1);
        job.settings.processes[1].incarnation = 0;
        let error = job.start_process(1).network.wait_for_connections(TEST_TIMEOUT).unwrap_err();
        assert!(error.to_string().contains("refused this process"), "{error}");

        assert_eq!(
            survivor.take_events(2),
            [Event::Failed(1, CauseKind::Unreachable), Event::Frame(1, b"new".to_vec())]
        );
        assert_connected(&mut [survivor, new]);
    }
}
