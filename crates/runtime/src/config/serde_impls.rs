//! A [`Config`] as a serde map. Values go through the same parsers as variables, so errors name the setting.

use std::collections::BTreeMap;

use serde::de::{Error, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::Config;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Scalar {
    Null,
    Flag(bool),
    Count(u64),
    Number(f64),
    Text(String),
    #[serde(skip_serializing)]
    Other(IgnoredAny),
}

impl Scalar {
    fn new(text: String) -> Scalar {
        let count = text.parse().ok().filter(|count: &u64| count.to_string() == text).map(Scalar::Count);
        count.or_else(|| text.parse().ok().map(Scalar::Flag)).unwrap_or(Scalar::Text(text))
    }
}

impl Serialize for Config {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.texts().map(|(name, text)| (name, Scalar::new(text))))
    }
}

impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Config, D::Error> {
        let mut config = Config::default();
        for (name, value) in BTreeMap::<String, Scalar>::deserialize(deserializer)? {
            let set = match value {
                Scalar::Null => config.set(&name, ""),
                Scalar::Flag(flag) => config.set(&name, &flag.to_string()),
                Scalar::Count(count) => config.set(&name, &count.to_string()),
                Scalar::Number(number) => config.set(&name, &number.to_string()),
                Scalar::Text(text) => config.set(&name, &text),
                Scalar::Other(_) => Err(rankwire_core::Error::config(&name, "expected a single value")),
            };
            set.map_err(D::Error::custom)?;
        }
        Ok(config)
    }
}
