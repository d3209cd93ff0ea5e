//! How settings are written as text.

use std::fmt::Display;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

/// One way of writing a `T`.
pub(super) trait Format<T> {
    /// Whether an error must leave out the text that it refuses.
    const IS_SECRET: bool = false;

    /// The error says what was expected.
    fn parse(text: &str) -> Result<T, String>;

    /// `None` for a setting that has no value.
    fn show(value: &T) -> Option<String>;
}

/// By the type's own `FromStr` and `Display`.
pub(super) struct Parsed;

impl<T: FromStr<Err: Display> + Display> Format<T> for Parsed {
    fn parse(text: &str) -> Result<T, String> {
        text.parse().map_err(|problem: T::Err| problem.to_string())
    }

    fn show(value: &T) -> Option<String> {
        Some(value.to_string())
    }
}

/// A token, which is never written.
pub(super) struct Secret;

impl Format<crate::Token> for Secret {
    const IS_SECRET: bool = true;

    fn parse(text: &str) -> Result<crate::Token, String> {
        text.parse().map_err(String::from)
    }

    fn show(_: &crate::Token) -> Option<String> {
        None
    }
}

/// `on` or `off`.
pub(super) struct Switch;

impl Format<bool> for Switch {
    fn parse(text: &str) -> Result<bool, String> {
        match text {
            "on" | "true" => Ok(true),
            "off" | "false" => Ok(false),
            _ => Err("expected on or off".into()),
        }
    }

    fn show(value: &bool) -> Option<String> {
        Some(if *value { "on" } else { "off" }.into())
    }
}

/// A size: `4096`, `64MiB`, `1.5GB`.
pub(super) struct Bytes;

impl<T: TryFrom<u64> + Display> Format<T> for Bytes {
    fn parse(text: &str) -> Result<T, String> {
        let size = parse_size::parse_size(text).ok().and_then(|size| size.try_into().ok());
        size.ok_or_else(|| "expected a size such as 65536 or 64MiB".into())
    }

    fn show(value: &T) -> Option<String> {
        Some(value.to_string())
    }
}

/// A length of time: `30s`, `250ms`, `2min`.
pub(super) struct Time;

impl Format<Duration> for Time {
    fn parse(text: &str) -> Result<Duration, String> {
        humantime::parse_duration(text).map_err(|_| "expected a time with its unit, such as 30s or 250ms".into())
    }

    fn show(value: &Duration) -> Option<String> {
        Some(humantime::format_duration(*value).to_string())
    }
}

/// The name of a file or a directory.
pub(super) struct Path;

impl Format<PathBuf> for Path {
    fn parse(text: &str) -> Result<PathBuf, String> {
        Ok(text.into())
    }

    fn show(value: &PathBuf) -> Option<String> {
        Some(value.display().to_string())
    }
}

/// Nothing, or a value in the format `F`.
pub(super) struct Optional<F>(PhantomData<F>);

impl<T, F: Format<T>> Format<Option<T>> for Optional<F> {
    const IS_SECRET: bool = F::IS_SECRET;

    fn parse(text: &str) -> Result<Option<T>, String> {
        if text.is_empty() { Ok(None) } else { F::parse(text).map(Some) }
    }

    fn show(value: &Option<T>) -> Option<String> {
        F::show(value.as_ref()?)
    }
}
