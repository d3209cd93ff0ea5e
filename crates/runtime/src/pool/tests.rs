//! All ranks are on one worker, so that they share a thread on any machine.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Barrier, mpsc};
use std::time::{Duration, Instant};

use super::*;

/// Reached only by a hang.
const TIMEOUT: Duration = Duration::from_secs(120);

fn start_pool(name: &str, rank_count: usize) -> WorkerPool {
    let config = WorkerConfig {
        name: name.into(),
        rank_count,
        cpu_id: None,
        spin: rankwire_core::Spin::Busy,
        spin_timeout: rankwire_core::SpinTimeout::fixed(Duration::from_micros(100)),
    };
    WorkerPool::start(vec![config]).unwrap()
}

fn spawn_rank(pool: &mut WorkerPool, body: impl Future<Output = ()> + Send + 'static) -> RankFuture {
    let future = async {
        body.await;
        Fate::Finished
    };
    pool.spawn(0, Box::pin(future)).1
}

fn assert_finished(ranks: impl IntoIterator<Item = RankFuture>) {
    for rank in ranks {
        assert_eq!(futures_lite::future::block_on(rank), Fate::Finished);
    }
}

fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "the condition never held");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn count_threads(name: &str) -> usize {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    threads.filter(|it| std::fs::read_to_string(it.path().join("comm")).is_ok_and(|text| text.trim() == name)).count()
}

#[test]
fn ranks_that_all_block_get_a_thread_each_and_give_it_back() {
    const RANK_COUNT: usize = 4 * 32;
    let (mut pool, arrived) = (start_pool("all-block", RANK_COUNT), Arc::new(AtomicUsize::new(0)));
    let barrier = Arc::new(Barrier::new(RANK_COUNT));
    let ranks = [(); RANK_COUNT].map(|()| {
        let (arrived, barrier) = (arrived.clone(), barrier.clone());
        spawn_rank(&mut pool, async move {
            arrived.fetch_add(1, SeqCst);
            barrier.wait();
        })
    });
    // A failure must not wait for the blocked threads.
    let pool = std::mem::ManuallyDrop::new(pool);
    wait_until(|| arrived.load(SeqCst) == RANK_COUNT);
    assert_finished(ranks);
    wait_until(|| count_threads("all-block") == 1);
    drop(std::mem::ManuallyDrop::into_inner(pool));
}

#[test]
fn timers_and_tasks_go_on_while_a_rank_computes() {
    let (mut pool, is_done) = (start_pool("computes", 2), Arc::new(AtomicBool::new(false)));
    let (is_done_for_timer, (start, started)) = (is_done.clone(), oneshot::channel());
    let timer = spawn_rank(&mut pool, async move {
        // Both are in the runtime before the other rank takes the thread.
        let task = tokio::spawn(async {
            let sleep = tokio::time::sleep(Duration::from_millis(20));
            started.await.unwrap();
            sleep.await;
        });
        task.await.unwrap();
        tokio::time::sleep(Duration::from_millis(1)).await;
        is_done_for_timer.store(true, SeqCst);
    });
    let computer = spawn_rank(&mut pool, async move {
        start.send(()).unwrap();
        let start_time = Instant::now();
        while !is_done.load(SeqCst) {
            assert!(start_time.elapsed() < TIMEOUT, "the other rank never ran");
        }
    });
    assert_finished([computer, timer]);
}

#[test]
fn ranks_go_on_while_a_spawned_task_blocks() {
    let mut pool = start_pool("task-blocks", 1);
    let ((is_blocking, blocked), (wake, woken), (release, released)) =
        (mpsc::channel(), oneshot::channel(), mpsc::channel());
    let rank = spawn_rank(&mut pool, async move {
        let task = tokio::spawn(async move {
            // Long enough for the worker and the watchdog to park.
            tokio::time::sleep(Duration::from_millis(50)).await;
            is_blocking.send(()).unwrap();
            released.recv_timeout(TIMEOUT)
        });
        woken.await.unwrap();
        release.send(()).unwrap();
        task.await.unwrap().unwrap();
    });
    blocked.recv_timeout(TIMEOUT).unwrap();
    wake.send(()).unwrap();
    assert_finished([rank]);
}

#[test]
fn ranks_that_yield_share_threads() {
    const RANK_COUNT: usize = 1000;
    let (mut pool, (sender, thread_ids)) = (start_pool("yield", RANK_COUNT), mpsc::channel());
    let ranks = Vec::from_iter((0..RANK_COUNT).map(|_| sender.clone()).map(|sender| {
        spawn_rank(&mut pool, async move {
            tokio::task::yield_now().await;
            sender.send(std::thread::current().id()).unwrap();
        })
    }));
    assert_finished(ranks);
    // On a loaded machine, a thread that the kernel preempts is replaced too.
    assert!(HashSet::<_>::from_iter(thread_ids.try_iter()).len() < RANK_COUNT / 10);
}

#[test]
fn dropping_the_pool_cancels_a_rank_that_a_blocked_one_waits_for() {
    struct PanicOnDrop;
    impl Drop for PanicOnDrop {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new("on purpose"));
        }
    }
    let mut pool = start_pool("cancel", 2);
    let ((sender, receiver), (is_blocking, blocked)) = (mpsc::channel::<()>(), mpsc::channel());
    let idle = spawn_rank(&mut pool, async move {
        let _held = (sender, PanicOnDrop);
        std::future::pending().await
    });
    let waiter = spawn_rank(&mut pool, async move {
        is_blocking.send(()).unwrap();
        assert_eq!(receiver.recv_timeout(TIMEOUT), Err(mpsc::RecvTimeoutError::Disconnected));
    });
    blocked.recv_timeout(TIMEOUT).unwrap();
    drop(pool);
    assert_eq!(futures_lite::future::block_on(idle), Fate::Failed(stopped()));
    assert_finished([waiter]);
}
