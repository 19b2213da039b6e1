//! A setting that may be `"auto"`.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

const KEYWORD: &str = "auto";

/// A value, or `"auto"` until the data is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Auto<T>(Option<T>);

impl<T: Clone> Auto<T> {
    pub fn of(value: T) -> Self {
        Self(Some(value))
    }

    pub fn given(&self) -> Option<T> {
        self.0.clone()
    }
}

pub(super) fn is_auto(value: &toml::Value) -> bool {
    value.as_str() == Some(KEYWORD)
}

impl<T: Serialize> Serialize for Auto<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.0 {
            Some(value) => value.serialize(serializer),
            None => serializer.serialize_str(KEYWORD),
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Auto<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(deserializer)?;
        if is_auto(&value) {
            return Ok(Self(None));
        }
        let given =
            value.try_into().map_err(|error| D::Error::custom(format!("{} or \"{KEYWORD}\"", error.message())))?;
        Ok(Self(Some(given)))
    }
}
