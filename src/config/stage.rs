//! The two stages of typed settings: as requested, and as resolved.

use super::Auto;
use serde::{Serialize, de::DeserializeOwned};
use std::fmt::Debug;

pub trait SettingValue: Clone + Debug + PartialEq + Serialize + DeserializeOwned {}

impl<T: Clone + Debug + PartialEq + Serialize + DeserializeOwned> SettingValue for T {}

/// Selects the type of the settings that may be `"auto"`.
pub trait Stage: Clone + Debug + PartialEq {
    type Value<T: SettingValue>: SettingValue;

    /// `None` for `"auto"`.
    fn get_value<T: SettingValue>(value: &Self::Value<T>) -> Option<T>;
}

/// What the user asked for.
#[derive(Clone, Debug, PartialEq)]
pub enum Requested {}

/// What a run uses.
#[derive(Clone, Debug, PartialEq)]
pub enum Resolved {}

impl Stage for Requested {
    type Value<T: SettingValue> = Auto<T>;

    fn get_value<T: SettingValue>(value: &Auto<T>) -> Option<T> {
        value.given()
    }
}

impl Stage for Resolved {
    type Value<T: SettingValue> = T;

    fn get_value<T: SettingValue>(value: &T) -> Option<T> {
        Some(value.clone())
    }
}
