//! The arguments of a collective call that every rank must give alike.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Datatype, Peer, Rank, stable_hash};

/// A kind of collective.
#[derive(Debug)]
pub struct Operation {
    name: &'static str,
    code: u64,
    is_synchronizing: bool,
}

impl Operation {
    /// A collective in which a rank may complete without hearing, even indirectly, from some other rank.
    pub const fn new(name: &'static str) -> Operation {
        Operation { name, code: Datatype::named::<u8>(name).code(), is_synchronizing: false }
    }

    /// A collective that completes on a rank only if every rank has made the same call.
    pub const fn synchronizing(name: &'static str) -> Operation {
        Operation { is_synchronizing: true, ..Operation::new(name) }
    }

    /// The name of the method that users call.
    pub fn get_name(&self) -> &'static str {
        self.name
    }
}

/// A reduction's operator.
#[derive(Clone, Copy, Debug)]
pub struct OperatorId {
    /// The same on ranks whose operators agree.
    pub code: u64,
    /// Returns the path of its type, for error messages.
    pub get_type_name: fn() -> &'static str,
}

/// One call's operation and arguments. Those that the operation lacks keep their defaults.
#[derive(Clone, Debug)]
pub struct Signature {
    operation: &'static Operation,
    datatype: u64,
    len: usize,
    operator: OperatorId,
    root: u64,
    list: Option<Box<(&'static str, SmallVec<usize, 4>)>>,
}

const NULL_ROOT: u64 = u64::MAX;

impl Signature {
    /// A call with no arguments.
    #[inline(always)]
    pub fn new(operation: &'static Operation) -> Signature {
        let operator = OperatorId { code: 0, get_type_name: || "no operator" };
        Signature { operation, datatype: 0, len: 0, operator, root: 0, list: None }
    }

    /// Adds the element type.
    #[inline(always)]
    pub fn with_datatype(mut self, datatype: Datatype) -> Signature {
        self.datatype = datatype.code();
        self
    }

    /// Adds the number of elements.
    #[inline(always)]
    pub fn with_len(mut self, len: usize) -> Signature {
        self.len = len;
        self
    }

    /// Adds the operator.
    #[inline(always)]
    pub fn with_operator(mut self, operator: OperatorId) -> Signature {
        self.operator = operator;
        self
    }

    /// Adds the root.
    #[inline(always)]
    pub fn with_root(mut self, root: Peer) -> Signature {
        self.root = root.rank().map_or(NULL_ROOT, |rank| rank as u64);
        self
    }

    /// Adds an argument that is a list of numbers, such as the counts.
    pub fn with_list(mut self, name: &'static str, values: impl IntoIterator<Item = usize>) -> Signature {
        self.list = Some(Box::new((name, values.into_iter().collect())));
        self
    }

    /// Adds the id of the service's request that the call is made in, at the end of any list.
    pub(crate) fn add_request_id(&mut self, id: u64) {
        self.list.get_or_insert_with(|| Box::new(("service request id", SmallVec::new()))).1.push(id as usize);
    }

    #[inline(always)]
    pub(crate) fn get_operation(&self) -> &'static Operation {
        self.operation
    }

    #[inline(always)]
    pub(crate) fn is_synchronizing(&self) -> bool {
        self.operation.is_synchronizing
    }

    /// A hash that is the same in every build.
    #[inline(always)]
    pub(crate) fn compute_hash(&self) -> u64 {
        let mut rest = self.operator.code ^ self.root.rotate_left(32);
        if let Some(list) = &self.list {
            rest = list.1.iter().fold(rest, |hash, &value| stable_hash(&[hash, value as u64]));
        }
        stable_hash(&[self.operation.code ^ self.datatype.rotate_left(17), self.len as u64, rest])
    }

    /// The form that can be sent to another rank.
    pub(crate) fn describe(&self) -> CallDescription {
        CallDescription {
            operation: self.operation.name.into(),
            datatype: self.datatype,
            len: self.len,
            operator: (self.operator.code, (self.operator.get_type_name)().into()),
            root: self.root,
            list: self.list.as_ref().map(|list| (list.0.into(), list.1.to_vec())).unwrap_or_default(),
        }
    }
}

/// A [`Signature`] as it travels between ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct CallDescription {
    pub operation: String,
    datatype: u64,
    len: usize,
    operator: (u64, String),
    root: u64,
    list: (String, Vec<usize>),
}

impl CallDescription {
    /// Names the first argument that differs, and each rank's value. `call` says which call this is.
    pub fn describe_difference(call: &str, [(rank, ours), (other_rank, theirs)]: [(Rank, &Self); 2]) -> Option<String> {
        if ours.operation != theirs.operation {
            let (our_name, their_name) = (&ours.operation, &theirs.operation);
            return Some(format!("{call}: rank {rank} called {our_name} and rank {other_rank} called {their_name}"));
        }
        let (argument, format_value): (&str, fn(&Self) -> String) = if ours.datatype != theirs.datatype {
            ("element type", |it| bytemuck::cast::<u64, Datatype>(it.datatype).to_string())
        } else if ours.root != theirs.root {
            ("root", |it| if it.root == NULL_ROOT { "PROC_NULL".into() } else { it.root.to_string() })
        } else if ours.operator.0 != theirs.operator.0 {
            ("operator", |it| shorten_type_name(&it.operator.1).into())
        } else if ours.list != theirs.list {
            (&ours.list.0, |it| format!("{:?}", it.list.1))
        } else if ours.len != theirs.len {
            ("length", |it| it.len.to_string())
        } else {
            return None;
        };
        let (operation, our_value, their_value) = (&ours.operation, format_value(ours), format_value(theirs));
        Some(format!(
            "the {argument} of {operation}, {call}: rank {rank} gave {our_value} and rank {other_rank} gave {their_value}"
        ))
    }
}

/// A type's name without its path and parameters.
fn shorten_type_name(path: &str) -> &str {
    if path.ends_with("{{closure}}") {
        return "a closure";
    }
    let outer = path.split_once('<').filter(|_| path.ends_with('>')).map_or(path, |(outer, _)| outer);
    outer.rsplit("::").next().unwrap_or(outer)
}
