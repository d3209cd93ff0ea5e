//! The shared memory itself, and where its parts are.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use rankwire_core::transport::Barrier;
use rankwire_core::{Error, Result};
use rankwire_ring::ring::{self, Reader, Writer};
use rustix::fs::{self, FallocateFlags, MemfdFlags, Mode, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::LocalRank;
use crate::layout::{Control, Layout, Pair};
use crate::wakeup::WakeupSender;

/// A mapping of the memory that some ranks share.
pub(crate) struct Segment {
    base: NonNull<u8>,
    pub layout: Layout,
    /// For each local rank, the first local rank of its process.
    pub homes: Box<[LocalRank]>,
    /// A receiver can have the kernel fence this process's threads, so that they need not fence themselves.
    pub fenceable: bool,
    pub wakeup_sender: WakeupSender,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics, rings and chunks.
unsafe impl Send for Segment {}
// SAFETY: as for `Send`.
unsafe impl Sync for Segment {}

/// Makes the memory for `rank_count` ranks. Its pages are reserved and its size sealed, so no access raises SIGBUS.
pub(crate) fn allocate(rank_count: usize) -> Result<OwnedFd> {
    let len = Layout::new(rank_count)?.len() as u64;
    let create = || {
        // Going past this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len) {
            return Err(std::io::Error::other("the file size limit (ulimit -f) is lower"));
        }
        let file = fs::memfd_create("rankwire", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
        rustix::io::retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, len))?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(file)
    };
    create().map_err(|error| {
        let mebibytes = len.div_ceil(1 << 20);
        Error::transport(format_args!("{rank_count} ranks need {mebibytes} MiB of shared memory, but: {error}"))
    })
}

impl Segment {
    pub fn map(file: &OwnedFd, homes: Box<[LocalRank]>) -> Result<Arc<Segment>> {
        let layout = Layout::new(homes.len())?;
        let failed = |error| Error::transport(format_args!("cannot map the job's shared memory: {error}"));
        let sealed = fs::fcntl_get_seals(file).map_err(failed)?.contains(SealFlags::SHRINK);
        if !sealed || fs::fstat(file).map_err(failed)?.st_size as u64 != layout.len() as u64 {
            return Err(Error::transport("the job's shared memory is not sealed at the size that its ranks need"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let base = unsafe { mm::mmap(std::ptr::null_mut(), layout.len(), access, MapFlags::SHARED, file, 0) };
        let base = NonNull::new(base.map_err(failed)?.cast()).expect("the kernel maps nothing at address zero");
        Ok(Arc::new(Segment {
            base,
            layout,
            homes,
            fenceable: Barrier::Processes.is_enabled(),
            wakeup_sender: WakeupSender::new(),
        }))
    }

    #[inline]
    pub fn control(&self, local_rank: LocalRank) -> &Control {
        assert!(local_rank < self.layout.rank_count);
        // SAFETY: the layout keeps it aligned and inside the mapping, and it is all atomics.
        unsafe { self.base.add(self.layout.control(local_rank)).cast().as_ref() }
    }

    #[inline]
    pub fn pair(&self, from: LocalRank, to: LocalRank) -> &Pair {
        assert!(from.max(to) < self.layout.rank_count);
        // SAFETY: as in `control`.
        unsafe { self.base.add(self.layout.pair(from, to)).cast().as_ref() }
    }

    /// Where a chunk starts. `None` if there is no such chunk.
    pub fn chunk(&self, owner: LocalRank, index: usize) -> Option<NonNull<u8>> {
        let valid = owner < self.layout.rank_count && index < self.layout.chunks;
        // SAFETY: the layout keeps it inside the mapping.
        valid.then(|| unsafe { self.base.add(self.layout.chunk(owner, index)) })
    }

    /// The rings from `local_rank` to `peer` and back. Only that local rank's port asks for them, and once.
    pub fn rings(self: &Arc<Self>, local_rank: LocalRank, peer: LocalRank) -> (Writer, Reader) {
        assert!(local_rank.max(peer) < self.layout.rank_count);
        // SAFETY: the layout puts an aligned ring after each pair's words. It starts as zeros, and each rank is given
        // to one port, so it has one writer and one reader. Their other ends are coupled here too.
        let (mut writer, mut reader) = unsafe {
            let ring = |from, to| self.base.add(self.layout.pair(from, to) + size_of::<Pair>());
            (
                Writer::from_raw(ring(local_rank, peer), self.layout.ring, self.clone()),
                Reader::from_raw(ring(peer, local_rank), self.layout.ring, self.clone()),
            )
        };
        ring::couple(&mut writer, &mut reader);
        (writer, reader)
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: whatever points into the mapping keeps the segment alive.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.layout.len()) };
    }
}
