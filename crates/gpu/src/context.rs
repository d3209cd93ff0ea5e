//! What all the streams of one device share: the CUDA context, its memory pool and its loaded kernels.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cudarc::driver::{CudaContext, CudaFunction, CudaModule};
use cudarc::nvrtc::Ptx;

use crate::actor::Actor;
use crate::driver::{Event, RawContext, RawStream, get_uuid};
use crate::error::{During, Error, Result};
use crate::pool::MemoryPool;
use crate::probe::Gpu;
use crate::staging_buffers::Staging;
use crate::{cache, lock};

/// Tasks that run at once. CUDA has as many hardware queues by default.
const TASK_LIMIT: usize = 8;

/// Steps of messages that run at once. Most only sleep, and none waits for another.
const MESSAGE_JOB_LIMIT: usize = 32;

/// A compiled `__global__` function, from [`Stream::kernel`](crate::Stream::kernel).
#[derive(Clone, Debug)]
pub struct Kernel {
    pub(crate) function: CudaFunction,
    pub(crate) name: Arc<str>,
    pub(crate) ordinal: usize,
}

/// Locked while its source compiles, so that tasks which want the same source wait and others do not.
type ModuleSlot = Arc<Mutex<Option<Arc<CudaModule>>>>;

/// It lives as long as the process, like the CUDA context that it owns.
pub(crate) struct Context {
    pub(crate) gpu: Gpu,
    pub(crate) uuid: [u8; 16],
    pub(crate) raw: RawContext,
    /// `None` on a GPU without stream-ordered allocation.
    pub(crate) pool: Option<MemoryPool>,
    /// Runs users' tasks.
    pub(crate) actor: Actor,
    /// Runs the blocking steps of messages, which must not queue behind tasks that wait for a message.
    pub(crate) message_actor: Actor,
    pub(crate) idle_streams: Mutex<Vec<(RawStream, Event)>>,
    pub(crate) idle_staging: Mutex<Vec<Staging>>,
    cuda: Arc<CudaContext>,
    modules: Mutex<HashMap<String, ModuleSlot>>,
}

impl Context {
    pub(crate) fn start(gpu: Gpu) -> Result<&'static Self> {
        let cuda = CudaContext::new(gpu.ordinal).during(gpu.ordinal, "start")?;
        let uuid = get_uuid(gpu.ordinal).during(gpu.ordinal, "report its UUID")?;
        let raw = RawContext(cuda.cu_ctx());
        let pool = cuda.has_async_alloc().then(|| MemoryPool::new(raw, &gpu)).transpose();
        let (pool, actor) = (pool.during(gpu.ordinal, "create a memory pool")?, Actor::new(TASK_LIMIT));
        let message_actor = Actor::new(MESSAGE_JOB_LIMIT);
        let (idle_streams, idle_staging, modules) = Default::default();
        Ok(Box::leak(Box::new(Self {
            gpu,
            uuid,
            raw,
            pool,
            actor,
            message_actor,
            idle_streams,
            idle_staging,
            cuda,
            modules,
        })))
    }

    pub(crate) fn check_ordinal(&self, what: &str, ordinal: usize) -> Result<()> {
        if ordinal == self.gpu.ordinal {
            return Ok(());
        }
        Err(Error::Invalid(format!("a {what} of GPU {ordinal} was used in a task on GPU {}", self.gpu.ordinal)))
    }

    pub(crate) fn kernel(&self, source: &str, name: &str) -> Result<Kernel> {
        let ordinal = self.gpu.ordinal;
        if name.contains('\0') {
            return Err(Error::Invalid(format!("the kernel name {name:?} holds a NUL byte")));
        }
        let function = self.module(source)?.load_function(name);
        let function = function.during(ordinal, format_args!("find an extern \"C\" kernel named `{name}`"))?;
        Ok(Kernel { function, name: name.into(), ordinal })
    }

    fn module(&self, source: &str) -> Result<Arc<CudaModule>> {
        let slot = lock(&self.modules).entry(source.into()).or_default().clone();
        let mut slot = lock(&slot);
        if let Some(module) = &*slot {
            return Ok(module.clone());
        }
        let cubin = Ptx::from_binary(cache::cubin(source, self.gpu.capability)?);
        let module = self.cuda.load_module(cubin).during(self.gpu.ordinal, "load a kernel")?;
        Ok(slot.insert(module).clone())
    }
}
