//! Records spans in a file that Perfetto opens.
//!
//! `tracing-chrome` binds each thread to the first layer that it meets, so a process has one layer, and worlds that run
//! at the same time share a file.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};

use rankwire_core::{Error, Rank, Result};
use tracing::Dispatch;
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing_chrome::{ChromeLayerBuilder, EventOrSpan, FlushGuard, TraceStyle};
use tracing_subscriber::layer::{Context, Layered, SubscriberExt};
use tracing_subscriber::{Layer, Registry};

static RECORDER: Mutex<Option<Recorder>> = Mutex::new(None);

struct Recorder {
    dispatch: Dispatch,
    layer: FlushGuard,
    recording: Option<Recording>,
    /// How many files each setting has led to.
    files: HashMap<PathBuf, usize>,
}

struct Recording {
    setting: PathBuf,
    path: PathBuf,
    worlds: usize,
    written: mpsc::Receiver<io::Result<()>>,
}

fn recorder() -> MutexGuard<'static, Option<Recorder>> {
    RECORDER.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Recorder {
    fn new() -> Recorder {
        let builder = ChromeLayerBuilder::new().trace_style(TraceStyle::Async).include_args(true);
        let (layer, guard) = builder.name_fn(Box::new(name)).include_locations(false).writer(io::sink()).build();
        let dispatch = Dispatch::new(tracing_subscriber::registry().with(Labels).with(layer));
        Recorder { dispatch, layer: guard, recording: None, files: HashMap::new() }
    }

    /// `trace.json` becomes `trace.rank3.json` in one of several processes, and `trace.2.json` for a second file.
    fn begin(&mut self, setting: &Path, part: Option<Rank>) -> Result<Recording> {
        let files = self.files.entry(setting.into()).or_default();
        let mut name = setting.file_stem().unwrap_or_default().to_owned();
        let marks = [part.map(|rank| format!("rank{rank}")), (*files > 0).then(|| (*files + 1).to_string())];
        for mark in marks.iter().flatten().map(AsRef::as_ref).chain(setting.extension()) {
            name.extend([".".as_ref(), mark]);
        }
        let path = setting.with_file_name(name);
        let (file, (done, written)) = (File::create(&path).map_err(|error| unwritable(&path, error))?, mpsc::channel());
        *files += 1;
        self.layer.start_new(Some(Box::new(Output { file, result: Ok(()), done })));
        Ok(Recording { setting: setting.into(), path, worlds: 0, written })
    }
}

/// Gives our spans a [`Label`], since all that have one name would share a track and a colour.
struct Labels;

struct Label(String);

impl Layer<Registry> for Labels {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, Registry>) {
        let Some(span) = context.span(id) else { return };
        attributes.record(&mut |field: &Field, value: &dyn std::fmt::Debug| match (span.name(), field.name()) {
            ("rank", "rank") => drop(span.extensions_mut().replace(Label(format!("rank {value:?}")))),
            ("collective", "operation") => drop(span.extensions_mut().replace(Label(format!("{value:?}")))),
            _ => {}
        });
    }
}

fn name(entry: &EventOrSpan<'_, '_, Layered<Labels, Registry>>) -> String {
    match entry {
        EventOrSpan::Span(span) => span.extensions().get().map_or_else(|| span.name().into(), |Label(it)| it.clone()),
        EventOrSpan::Event(event) => event.metadata().name().into(),
    }
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    Error::config("trace", format_args!("cannot write {}: {error}", path.display()))
}

/// One world's share in the recording.
pub(crate) struct Timeline {
    dispatch: Dispatch,
    left: bool,
}

impl Timeline {
    /// `part` is this process's first rank, if there are other processes.
    pub fn join(setting: &Path, part: Option<Rank>) -> Result<Timeline> {
        let mut recorder = recorder();
        let recorder = recorder.get_or_insert_with(Recorder::new);
        let recording = recorder.recording.take().map_or_else(|| recorder.begin(setting, part), Ok)?;
        let recording = recorder.recording.insert(recording);
        if recording.setting != setting {
            let path = recording.path.display();
            return Err(Error::config("trace", format_args!("another world of this process is recording to {path}")));
        }
        recording.worlds += 1;
        Ok(Timeline { dispatch: recorder.dispatch.clone(), left: false })
    }

    pub fn dispatch(&self) -> &Dispatch {
        &self.dispatch
    }

    /// The last world to leave waits until the file is complete.
    pub fn leave(mut self) -> Result<()> {
        let Some(Recording { path, written, .. }) = self.release() else { return Ok(()) };
        written.recv().map_err(Error::other)?.map_err(|error| unwritable(&path, error))
    }

    fn release(&mut self) -> Option<Recording> {
        let mut recorder = recorder();
        let recorder = recorder.as_mut().filter(|_| !std::mem::replace(&mut self.left, true))?;
        recorder.recording.as_mut()?.worlds -= 1;
        let ended = recorder.recording.take_if(|recording| recording.worlds == 0)?;
        recorder.layer.start_new(Some(Box::new(io::sink())));
        Some(ended)
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        self.release();
    }
}

/// Keeps the first error from the layer, which would panic, and reports it when the layer has finished.
struct Output {
    file: File,
    result: io::Result<()>,
    done: mpsc::Sender<io::Result<()>>,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.result.is_ok() {
            self.result = self.file.write_all(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let _ = self.done.send(std::mem::replace(&mut self.result, Ok(())));
    }
}
