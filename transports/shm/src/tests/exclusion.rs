//! A rank that a peer has stopped reading from is still running, and must find that out.

use std::sync::{Barrier, mpsc};
use std::task::Wake;

use rankwire::prelude::Communicators;
use rankwire::transport::Connection;
use rankwire::{Config, Error, World};

use super::*;

/// Writes an entry with an invalid mark to the ring from `sender` to `receiver`, which must be unused.
fn corrupt_ring(segment: &Arc<Segment>, sender: Rank, receiver: Rank) {
    assert!(segment.rings(sender, receiver).0.push(&Header::zeroed(), 9, &[]));
    segment.notify(receiver, false);
}

/// Makes rank 0 find the ring from rank 1 corrupt.
fn exclude_rank_1(segment: &Arc<Segment>, port: &mut Port) {
    corrupt_ring(segment, 1, 0);
    let mut sink = Hoard::default();
    port.poll(&mut sink);
    assert!(matches!(sink.gone[..], [(1, Fate::Failed(Cause { kind: CauseKind::Corrupt, .. }))]));
}

#[track_caller]
fn assert_excluded_by_rank_0(port: &mut Port, expected_frame_count: usize) {
    let mut sink = Hoard::default();
    port.poll(&mut sink);
    assert_eq!(sink.gone, [(0, Fate::Failed(Cause::new(CauseKind::Unreachable, "it has excluded this rank")))]);
    assert_eq!(sink.frames.len(), expected_frame_count);
    assert!(!port.ready());
}

#[test]
fn an_excluded_rank_is_told_after_the_last_frames_even_if_the_peer_has_finished() {
    for has_finished in [false, true] {
        let (segment, mut ports) = ports(3, 3);
        let (mut bystander, mut excluded) = (ports.remove(2), ports.remove(1));
        [1, 600, CHUNK].into_iter().for_each(|len| send(&mut ports[0], 1, pattern(len)));
        exclude_rank_1(&segment, &mut ports[0]);
        let mut sink = Hoard::default();
        bystander.poll(&mut sink);
        assert_eq!(sink.gone, []);
        if has_finished {
            Box::new(ports.remove(0)).close(&Fate::Finished);
        }
        assert_excluded_by_rank_0(&mut excluded, 3);
    }
}

#[test]
fn a_rank_whose_state_is_corrupt_is_told_of_its_exclusion() {
    let (segment, mut ports) = ports(2, 2);
    segment.control(1).state.store(77, Relaxed);
    segment.notify(0, false);
    ports[0].poll(&mut Hoard::default());
    assert_excluded_by_rank_0(&mut ports[1], 0);
}

#[test]
fn an_exclusion_triggers_an_alarm_that_is_not_armed() {
    struct Alarm(mpsc::Sender<()>);
    impl Wake for Alarm {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let ((segment, mut ports), (sender, wakeups)) = (ports(2, 2), mpsc::channel());
    ports[1].start(Arc::new(Alarm(sender)).into());
    wakeups.recv_timeout(PATIENCE).expect("`start` triggers the alarm once");
    exclude_rank_1(&segment, &mut ports[0]);
    assert_eq!(wakeups.recv_timeout(PATIENCE), Ok(()));
}

#[test]
fn an_excluded_rank_does_not_wait_to_deliver_its_backlog() {
    let ((segment, mut ports), (sender, closed)) = (ports(2, 2), mpsc::channel());
    exclude_rank_1(&segment, &mut ports[0]);
    let mut excluded = Box::new(ports.remove(1));
    (0..2 * segment.layout.slots).for_each(|_| send(&mut excluded, 0, vec![1]));
    std::thread::spawn(move || {
        excluded.close(&Fate::Finished);
        sender.send(())
    });
    assert_eq!(closed.recv_timeout(PATIENCE), Ok(()));
}

/// The size of each rank's recovered communicator, after `receiver` has found the ring from `sender` corrupt.
fn recover_from_corrupt_ring(sender: Rank, receiver: Rank) -> Vec<Result<usize, Error>> {
    let ((segment, ports), barrier) = (ports(3, 3), Barrier::new(3));
    corrupt_ring(&segment, sender, receiver);
    let ends = ports.into_iter().map(|port| Box::new(port) as _).collect();
    let world = World::over(Connection { ends, ranks_per_core: 1, cores: 0 }, Config::default());
    let results = world.run_blocking(move |comm| {
        // The sender's first frame would overwrite the corrupt entry.
        let probe = (comm.rank() == receiver).then(|| comm.probe(sender, rankwire::ANY_TAG).timeout(PATIENCE).wait());
        barrier.wait();
        let recovered = comm.recover().timeout(PATIENCE).wait();
        // No rank may learn anything from another's end.
        barrier.wait();
        assert!(probe.is_none_or(|result| matches!(result, Err(Error::RankFailed { .. }))));
        Ok(recovered.map(|survivors| survivors.size()))
    });
    results.unwrap()
}

#[test]
fn recover_excludes_one_end_of_a_corrupt_ring() {
    for (sender, receiver) in [(2, 0), (0, 2), (1, 0), (0, 1), (2, 1), (1, 2)] {
        let results = recover_from_corrupt_ring(sender, receiver);
        let is_excluded = |rank: Rank| matches!(results[rank], Err(Error::Excluded { .. }));
        let survivor_count = results.iter().filter(|result| matches!(result, Ok(2))).count();
        assert!(
            (is_excluded(sender) || is_excluded(receiver)) && survivor_count == 2,
            "ring from {sender} to {receiver}: {results:?}"
        );
    }
}
