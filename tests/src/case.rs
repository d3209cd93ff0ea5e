//! A rank program that checks itself, and what it needs.

use futures::future::BoxFuture;
use rankwire::{Comm, Config, Result};

/// Something that only some targets offer. A case does not apply to a target without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// All ranks are in one address space.
    OneProcess,
    /// Each rank is a process that the others outlive when it is killed.
    Processes,
    /// A rank may block its thread, or start others, without stopping its peers.
    Blocking,
    /// Messages go through memory, so a hundred million take only minutes.
    SharedMemory,
    /// A waiting rank sleeps.
    Sleep,
    /// The case moves too much data or uses real time, so it is not for a simulator.
    RealTime,
}

/// One test. It passes when every rank but the `victims` returns `Ok`.
#[derive(Clone, Copy)]
pub struct Case {
    /// The path of its body.
    pub name: &'static str,
    /// The rank program.
    pub body: fn(Comm) -> BoxFuture<'static, Result<()>>,
    /// The world sizes to run it at.
    pub sizes: &'static [usize],
    /// What it needs of a target.
    pub needs: &'static [Need],
    /// The budget, if not the default.
    pub budget: Option<usize>,
    /// How many ranks fail on purpose. The survivors acknowledge them.
    pub victims: usize,
    /// It takes gigabytes or minutes, so it runs only with `--ignored`.
    pub long: bool,
}

impl Case {
    /// The settings to run it with.
    pub fn config(&self, size: usize) -> Config {
        let mut config = Config::default();
        config.ranks = Some(size);
        config.budget = self.budget.unwrap_or(config.budget);
        config
    }
}

/// Lists cases: `cases![name, other_name { sizes: &[1, 3], budget: Some(0) }]`. By default a case runs on two ranks.
macro_rules! cases {
    ($($name:ident $({ $($field:ident: $value:expr),* })?),* $(,)?) => {
        pub(super) fn all() -> Vec<$crate::Case> {
            vec![$({
                #[allow(unused_mut)]
                let mut case = $crate::Case {
                    name: concat!(module_path!(), "::", stringify!($name)).trim_start_matches("rankwire_conformance::cases::"),
                    body: |comm| Box::pin($name(comm)),
                    sizes: &[2],
                    needs: &[],
                    budget: None,
                    victims: 0,
                    long: false,
                };
                $($(case.$field = $value;)*)?
                case
            }),*]
        }
    };
}

pub(crate) use cases;
