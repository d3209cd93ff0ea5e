//! MPI's lifetime, which the worlds of a process share.

use std::sync::{Arc, Mutex, PoisonError, Weak, mpsc};
use std::time::Duration;

use rankwire_core::{Error, Result};

use crate::ffi::{Calls, Level, Stage};
use crate::registry;

/// Every process has been seen to end its worlds before it finalises, so only one that dies just then takes this long.
const FINALISE_TIME: Duration = Duration::from_secs(60);

/// Keeps MPI running.
pub(crate) struct Library {
    /// `None` if the host program initialised MPI.
    owner: Option<OwnerThread>,
}

/// The thread that has initialised MPI, and waits to finalise it, since one thread must do both.
struct OwnerThread {
    stop: mpsc::Sender<()>,
    /// Disconnects when the thread ends.
    running: Mutex<mpsc::Receiver<Result<()>>>,
}

struct History {
    current: Weak<Library>,
    initialised: bool,
    watching: bool,
}

static HISTORY: Mutex<History> = Mutex::new(History { current: Weak::new(), initialised: false, watching: false });

/// Says why a world cannot start at this stage of an MPI that is not ours, if it cannot.
fn refusal(stage: &Stage, attaching: bool) -> Option<String> {
    let level = |name| {
        format!(
            "the host program initialised MPI with {name}, but rankwire calls it from threads of its own; \
             use MPI_Init_thread with MPI_THREAD_MULTIPLE"
        )
    };
    match stage {
        Stage::Fresh if attaching => Some("a communicator was given, but MPI has not been initialised".into()),
        Stage::Running(Level::Single) => Some(level("MPI_THREAD_SINGLE")),
        Stage::Running(Level::Funneled) => Some(level("MPI_THREAD_FUNNELED")),
        Stage::Running(Level::Serialized) if !attaching => {
            Some(level("MPI_THREAD_SERIALIZED") + ", or World::on_mpi and make no MPI call while the world lives")
        }
        Stage::Finalised => Some("MPI has been finalised, and cannot start again in this process".into()),
        _ => None,
    }
}

impl Library {
    /// A caller that is `attaching` has a communicator of the host program's.
    pub fn open(attaching: bool) -> Result<Arc<Library>> {
        let mut history = HISTORY.lock().unwrap_or_else(PoisonError::into_inner);
        if history.initialised {
            return history.current.upgrade().ok_or_else(|| {
                Error::transport(
                    "MPI was finalised with this process's last world, and cannot start again; \
                     to run worlds one after another, initialise MPI in the host program",
                )
            });
        }
        let stage = registry::lock().calls.stage();
        if let Some(refusal) = refusal(&stage, attaching) {
            return Err(Error::transport(refusal));
        }
        let ours = matches!(stage, Stage::Fresh);
        if !ours && !history.watching {
            registry::lock().calls.watch_for_finalise(registry::close_all_worlds)?;
            history.watching = true;
        }
        let library = Arc::new(Library { owner: ours.then(OwnerThread::start).transpose()? });
        (history.current, history.initialised) = (Arc::downgrade(&library), ours);
        Ok(library)
    }

    /// Whether rankwire initialised MPI, and finalises it when this is dropped.
    pub fn is_ours(&self) -> bool {
        self.owner.is_some()
    }
}

impl OwnerThread {
    fn start() -> Result<OwnerThread> {
        let ((stop, stopped), (report, running)) = (mpsc::channel(), mpsc::channel());
        std::thread::Builder::new().name("rankwire-init".into()).spawn(move || {
            let started = registry::lock().calls.initialise();
            let _ = report.send(started.clone());
            if started.is_ok() && stopped.recv().is_ok() && !registry::lock().has_lost_peer {
                Calls::finalise();
            }
        })?;
        running.recv().map_err(Error::other)??;
        Ok(OwnerThread { stop, running: Mutex::new(running) })
    }
}

impl Drop for OwnerThread {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        // There is nothing to do about a timeout: the launcher reports a process that exits without finalising.
        let _ = self.running.get_mut().unwrap_or_else(PoisonError::into_inner).recv_timeout(FINALISE_TIME);
    }
}
