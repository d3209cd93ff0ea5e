//! Keeps neighbouring ranks on one core when there are more ranks than cores.
//!
//! Collectives move most of their bytes between neighbours, which is about twice as fast within one core's caches.
//! Binding the ranks would leave cores idle when the work is uneven. So a rank only steps back to its own core, unbound,
//! while every rank is waiting for messages often: then all cores are crowded, and it loses nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::LocalRank;
use crate::board::now;
use crate::segment::Segment;

/// How often a waiting rank checks where it is. A move takes some tens of microseconds.
const PERIOD: Duration = Duration::from_millis(1);
/// A rank that has not waited for this long is computing or asleep.
const ACTIVITY_WINDOW: Duration = Duration::from_millis(10);

pub(crate) struct CpuAffinity {
    preferred_cpu: usize,
    checked: Duration,
}

impl CpuAffinity {
    /// `None` if there are processors enough.
    pub fn new(local_rank: LocalRank, rank_count: usize) -> Option<CpuAffinity> {
        let allowed = sched_getaffinity(None).ok()?;
        let count = allowed.count() as usize;
        let preferred_cpu =
            (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(local_rank / rank_count.div_ceil(count))?;
        (count < rank_count).then_some(CpuAffinity { preferred_cpu, checked: Duration::ZERO })
    }

    /// Call when the rank has found nothing to do.
    #[inline(never)]
    pub fn wait(&mut self, segment: &Segment, local_rank: LocalRank) {
        let now = now();
        if now < self.checked + PERIOD {
            return;
        }
        self.checked = now;
        segment.control(local_rank).waited_at.store(now.as_nanos() as u64, Relaxed);
        let has_waited = |local_rank| {
            now < Duration::from_nanos(segment.control(local_rank).waited_at.load(Relaxed)) + ACTIVITY_WINDOW
        };
        if sched_getcpu() != self.preferred_cpu
            && (0..segment.layout.rank_count).all(has_waited)
            && let Ok(allowed) = sched_getaffinity(None)
            && allowed.is_set(self.preferred_cpu)
        {
            let mut cpu_set = CpuSet::new();
            cpu_set.set(self.preferred_cpu);
            // Where a sandbox forbids this, the rank is merely slower.
            let _ = sched_setaffinity(None, &cpu_set).and_then(|()| sched_setaffinity(None, &allowed));
        }
    }
}
