//! Recycled heap chunks for streaming, for transports that have no special memory of their own.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;
use rustc_hash::FxHashMap;

use rankwire_core::{Buffer, Lease, Rank, get_thread_id};

use crate::{AdaptiveCopy, RecentBufferCache};

/// Idle chunks of each sort kept for reuse, in bytes. Fresh memory costs a page fault for every 4 KiB, several times
/// the copy.
const KEPT: usize = 8 << 20;

/// The bytes that a [rotating](ChunkPool::rotating) pool cycles through: more than a core's own cache.
const ROTATION: usize = 2 << 20;

thread_local! {
    /// The chunks that this thread has just read, whichever pool they came from.
    static JUST_READ: RefCell<RecentBufferCache<Vec<Line>>> = RefCell::default();
}

/// Whole cache lines, so that a chunk can be read as any element type.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Implements [`Communicator::lease`](rankwire_core::transport::Communicator::lease) and `spare` for one sender.
pub struct ChunkPool {
    chunk: usize,
    window: u64,
    /// Made on first use: most ranks of a large world never stream.
    idle: Option<Arc<Idle>>,
    peers: FxHashMap<Rank, Flow>,
    /// How many more chunks to make before any idle one is used again.
    unmade: usize,
    rotates: bool,
}

/// The chunks that were last read on the thread that filled them, and the others.
type Idle = [ArrayQueue<Vec<Line>>; 2];

struct Flow {
    lent: u64,
    returns: Arc<Returns>,
}

struct Returns {
    count: AtomicU64,
    adaptive_copy: CachePadded<AdaptiveCopy>,
    idle: Arc<Idle>,
    /// The last chunk was read on another thread than the one that filled it.
    is_far: AtomicBool,
}

struct Chunk {
    lines: Vec<Line>,
    len: usize,
    /// Its lines are likely to be in another core's cache.
    is_far: bool,
    filled_on: usize,
    returns: Arc<Returns>,
}

impl ChunkPool {
    /// A pool of `chunk`-byte buffers, `window` of which may be on their way to each peer.
    pub fn new(chunk: usize, window: usize) -> ChunkPool {
        ChunkPool { chunk, window: window as u64, idle: None, peers: FxHashMap::default(), unmade: 0, rotates: false }
    }

    /// Says whether the chunks are read on other cores. One that was just read is in that core's own cache, and writing
    /// it again costs twice as much as one that has sunk to the shared cache, so the pool then uses many in turn.
    pub fn rotating(self, rotates: bool) -> ChunkPool {
        ChunkPool { unmade: if rotates { ROTATION / self.chunk } else { 0 }, rotates, ..self }
    }

    /// A buffer of `len` bytes, at most a chunk, unless the window to `to` is full.
    pub fn lease(&mut self, to: Rank, len: usize) -> Result<Buffer, u64> {
        let window = self.window;
        let flow = self.flow(to);
        let returned = flow.returns.count.load(Relaxed);
        if flow.lent - returned >= window { Err(returned) } else { Ok(self.take(to, len)) }
    }

    /// A buffer of `len` bytes, at most a chunk, whatever the window.
    pub fn spare(&mut self, to: Rank, len: usize) -> Buffer {
        // It may wait for long, so it must not hold much more than the budget is charged for.
        if len < self.chunk - self.chunk / 8 { Buffer::from_vec(vec![0u8; len]) } else { self.take(to, len) }
    }

    fn flow(&mut self, to: Rank) -> &mut Flow {
        self.peers.entry(to).or_insert_with(|| {
            let queue = |_| ArrayQueue::new(KEPT.div_ceil(self.chunk));
            let idle = self.idle.get_or_insert_with(|| Arc::new(std::array::from_fn(queue))).clone();
            let (count, adaptive_copy, is_far) = (AtomicU64::new(0), Default::default(), AtomicBool::new(self.rotates));
            Flow { lent: 0, returns: Arc::new(Returns { count, adaptive_copy, idle, is_far }) }
        })
    }

    fn take(&mut self, to: Rank, len: usize) -> Buffer {
        let lines = self.chunk.div_ceil(size_of::<Line>());
        let at_hand = JUST_READ.try_with(|read| read.borrow_mut().take(len)).ok().flatten();
        let fresh = at_hand.is_none() && self.unmade > 0;
        self.unmade -= usize::from(fresh);
        let flow = self.flow(to);
        flow.lent += 1;
        let (returns, is_far) = (flow.returns.clone(), at_hand.is_none() && flow.returns.is_far.load(Relaxed));
        let reuse = || returns.idle[usize::from(is_far)].pop().or_else(|| returns.idle[usize::from(!is_far)].pop());
        let idle = if fresh { None } else { at_hand.or_else(reuse) };
        let lines = idle.filter(|chunk| chunk.len() == lines).unwrap_or_else(|| bytemuck::zeroed_vec(lines));
        Buffer::from_lease(Chunk { lines, len, is_far, filled_on: get_thread_id(), returns })
    }
}

impl Lease for Chunk {
    fn bytes(&self) -> &[u8] {
        &self.lines.bytes()[..self.len]
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.lines.bytes_mut()[..self.len]
    }

    fn copy_in(&mut self, bytes: &[u8]) {
        let to = &mut self.lines.bytes_mut()[..self.len];
        if self.is_far { self.returns.adaptive_copy.copy(to, bytes) } else { to.copy_from_slice(bytes) }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let (lines, is_far) = (std::mem::take(&mut self.lines), self.filled_on != get_thread_id());
        self.returns.is_far.store(is_far, Relaxed);
        if let Ok(Some(oldest)) = JUST_READ.try_with(|read| read.borrow_mut().keep(lines, self.len)) {
            drop(self.returns.idle[usize::from(is_far)].push(oldest));
        }
        self.returns.count.fetch_add(1, Relaxed);
    }
}
