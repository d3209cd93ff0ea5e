//! The settings of a world.

mod format;
mod serde_impls;
mod transport;

use std::fmt;
use std::str::FromStr;

use format::{Bytes, Format, Optional, Parsed, Path, Switch, Time};
use rankwire_core::{Error, Result};
pub use transport::Transport;

/// Declares each setting once: its field, its default, and the [`Format`] of its text. The variable and the serde key
/// follow from the field's name.
macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $default:expr => $format:ty;)*) => {
        /// The settings of a world. Every process of a job must have the same `budget`, `transport`, `encryption`
        /// and `peer_timeout`.
        ///
        /// Each can be set in code, read by serde from a map with the fields' names, or taken from the variable
        /// `RANKWIRE_` and the field's name in capitals.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Config {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Default for Config {
            fn default() -> Config {
                Config { $($name: $default,)* }
            }
        }

        impl Config {
            const NAMES: &[&str] = &[$(stringify!($name)),*];

            fn parse(&mut self, name: &str, text: &str) -> Result<(), String> {
                match name {
                    $(stringify!($name) => self.$name = <$format>::parse(text)?,)*
                    _ => return Err(format!("there is no such setting, only {}", Config::NAMES.join(", "))),
                }
                Ok(())
            }

            fn is_secret(name: &str) -> bool {
                match name {
                    $(stringify!($name) => <$format as Format<$type>>::IS_SECRET,)*
                    _ => false,
                }
            }

            /// The settings that have a value, as text that parses back.
            fn texts(&self) -> impl Iterator<Item = (&'static str, String)> {
                Config::NAMES.iter().zip([$(<$format>::show(&self.$name)),*]).filter_map(|(name, text)| Some((*name, text?)))
            }
        }
    };
}

settings! {
    /// How many ranks to start when no launcher has decided that. By default, one for each core.
    ranks: Option<usize> = None => Optional<Parsed>;
    /// How many bytes each rank may have sent that nobody has received yet. Beyond it a send waits for its receive.
    /// 128 MiB by default.
    budget: usize = rankwire_core::Settings::DEFAULT_BUDGET => Bytes;
    /// Which ranks get threads of their own.
    placement: Placement = Placement::Auto => Parsed;
    /// How long an operation may wait before a `tracing` warning says what for. Zero turns that off. 30 s by default.
    long_wait: std::time::Duration = std::time::Duration::from_secs(30) => Time;
    /// The file to write a timeline to, for Perfetto. It needs the `trace` feature.
    trace: Option<std::path::PathBuf> = None => Optional<Path>;
    /// How the processes of a job on a cluster are connected.
    transport: Transport = Transport::Auto => Parsed;
    /// How many ranks this process holds in a job on a cluster. Processes may differ. 1 by default.
    ranks_per_process: usize = 1 => Parsed;
    /// This process's number in a job that starts from a root address. With one rank a process, that is its rank.
    rank: Option<usize> = None => Optional<Parsed>;
    /// The number of processes in that job.
    size: Option<usize> = None => Optional<Parsed>;
    /// The host and port where its process 0 listens while it starts.
    root: Option<String> = None => Optional<Parsed>;
    /// Its secret, without which no process can join. Serialising the settings leaves it out.
    token: Option<crate::Token> = None => Optional<format::Secret>;
    /// Whether messages on a network are encrypted and authenticated, by TLS. On by default.
    encryption: bool = true => Switch;
    /// The one TCP port that this process listens on. It may be that of `root`. By default the system chooses one.
    port: Option<u16> = None => Optional<Parsed>;
    /// The name or an address of the network device that TCP listens on. By default it listens on all.
    interface: Option<String> = None => Optional<Parsed>;
    /// How long the processes of a job on a cluster wait for each other to start. 60 s by default.
    start_timeout: std::time::Duration = std::time::Duration::from_secs(60) => Time;
    /// How soon a process that cannot be reached counts as failed. One that is merely busy never does. 30 s by default.
    peer_timeout: std::time::Duration = std::time::Duration::from_secs(30) => Time;
}

impl Config {
    /// The defaults, overridden by `RANKWIRE_*` variables.
    pub fn from_env() -> Result<Config> {
        Config::default().with_env()
    }

    /// These settings, overridden by `RANKWIRE_*` variables. An empty variable counts as unset.
    pub fn with_env(self) -> Result<Config> {
        self.with_variables(Config::NAMES)
    }

    /// Like [`Config::with_env`], for the settings in `names` only.
    pub(crate) fn with_variables(mut self, names: &[&str]) -> Result<Config> {
        for name in names {
            let variable = format!("RANKWIRE_{}", name.to_uppercase());
            let Some(text) = std::env::var_os(&variable).filter(|text| !text.is_empty()) else { continue };
            let text = text.to_str().ok_or_else(|| Error::config(&variable, "it is not UTF-8"))?;
            self.set_as(name, &variable, text)?;
        }
        Ok(self)
    }

    /// Sets the setting called `name` from text, such as `"budget"` from `"64MiB"`.
    pub fn set(&mut self, name: &str, text: &str) -> Result<()> {
        self.set_as(name, name, text)
    }

    fn set_as(&mut self, name: &str, label: &str, text: &str) -> Result<()> {
        let shown = if Config::is_secret(name) { String::new() } else { format!("{text:?}: ") };
        self.parse(name, text.trim()).map_err(|problem| Error::config(label, format_args!("{shown}{problem}")))
    }
}

/// How a process's ranks are put on threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// A thread each if there are enough cores; otherwise they share one thread for each core, and a rank that
    /// computes or blocks gets a thread to itself meanwhile.
    #[default]
    Auto,
    /// A thread each in any case, for bodies that block often, or that need to stay on one thread.
    Threads,
}

impl FromStr for Placement {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Placement, Self::Err> {
        match text {
            "auto" => Ok(Placement::Auto),
            "threads" => Ok(Placement::Threads),
            _ => Err("expected auto or threads"),
        }
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Placement::Auto => "auto",
            Placement::Threads => "threads",
        })
    }
}
