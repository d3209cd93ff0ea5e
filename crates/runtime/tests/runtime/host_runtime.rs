//! Jobs whose ranks are tasks of the program's own runtime.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rankwire_runtime::World;

use crate::{HANG, TAG};

#[tokio::test]
async fn long_messages_let_the_host_serve_its_timers_and_sockets() {
    const ROUND_COUNT: usize = 40;
    for rank_count in [2, 3] {
        // A task that yields is polled again only after the runtime has polled its timers and sockets.
        let yield_count = Arc::new(AtomicUsize::new(0));
        let counter = yield_count.clone();
        let counting_task = tokio::spawn(async move {
            loop {
                tokio::task::yield_now().await;
                counter.fetch_add(1, Relaxed);
            }
        });
        let run = World::threads(rank_count).run_async(move |comm| async move {
            let (next, previous) = ((comm.rank() + 1) % rank_count, (comm.rank() + rank_count - 1) % rank_count);
            let (data, mut buffer) = (vec![1u8; 3 << 20], vec![0u8; 3 << 20]);
            for _ in 0..ROUND_COUNT {
                comm.sendrecv(&data, next, &mut buffer, previous, TAG).await?;
            }
            Ok(())
        });
        run.await.unwrap();
        counting_task.abort();
        assert!(yield_count.load(Relaxed) >= ROUND_COUNT / 2, "{yield_count:?} yields with {rank_count} ranks");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_blocking_wait_on_a_worker_completes() {
    let run = World::threads(2).run_async(|comm| async move {
        if comm.rank() == 0 {
            return comm.recv(&mut [0u8], 1, TAG).wait().map(drop);
        }
        // The worker is blocked, and its runtime's timers may be too.
        let send_later = move || {
            std::thread::sleep(std::time::Duration::from_millis(20));
            comm.send(&[1u8], 0, TAG).wait()
        };
        tokio::task::spawn_blocking(send_later).await.unwrap()
    });
    assert_eq!(tokio::time::timeout(HANG, run).await.unwrap().unwrap().len(), 2);
}
