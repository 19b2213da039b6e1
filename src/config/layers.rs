//! Overrides the defaults with presets, files and single settings, and records the origin of each value.

use super::Config;
use super::auto::is_auto;
use super::keys::{find_key_offset, find_similar_key, flatten_table};
use super::presets::{PRESETS, find_preset, list_preset_names, parse_preset};
use crate::error::usage;
use crate::models::{LAYERS_KEY, describe_position};
use anyhow::Result;
use serde_path_to_error::Segment;
use std::collections::BTreeMap;
use std::path::Path;
use toml::de::DeTable;
use toml::{Table, Value};

#[derive(Clone, Debug, PartialEq)]
enum Origin {
    Default,
    Preset,
    /// With the file's name and the line.
    File(String),
    /// The same for a run's `config.toml`, which lists every setting whether or not it had an effect.
    StoredRun(String),
    CommandLine,
}

impl Origin {
    /// Where the user gave the value; `None` if the user did not.
    fn get_location(&self) -> Option<&str> {
        match self {
            Self::Default | Self::Preset => None,
            Self::File(location) | Self::StoredRun(location) => Some(location),
            Self::CommandLine => Some("the command line"),
        }
    }
}

/// The settings of a training run: the `default` preset, and any overrides.
///
/// ```
/// let settings = cifar::Settings::preset("fast")?.set("train.epochs", "0.5")?;
/// assert!(settings.set("train.epoch", "2").is_err());
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
pub struct Settings(BTreeMap<String, (Value, Origin)>);

impl Default for Settings {
    fn default() -> Self {
        Self(parse_preset(PRESETS[0].1).map(|(key, value)| (key, (value, Origin::Default))).collect())
    }
}

impl Settings {
    /// The preset `default`, `fast`, `best`, `resnet20`, `resnet18` or `finetune`.
    pub fn preset(name: &str) -> Result<Self> {
        let mut settings = Self::default();
        for (_, origin) in settings.0.values_mut() {
            *origin = Origin::Preset;
        }
        settings.0.extend(parse_preset(find_preset(name)?).map(|(key, value)| (key, (value, Origin::Preset))));
        Ok(settings)
    }

    /// A TOML file, which needs only the settings that differ from `default`.
    pub fn file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = crate::files::read_text(path)
            .map_err(|error| usage!("{error:#}. Give a TOML file, or a preset: {}", list_preset_names()))?;
        let invalid = |error| {
            usage!("{} is not valid TOML (it must be UTF-8, or UTF-16 with a byte order mark): {error}", path.display())
        };
        let spans = DeTable::parse(&text).map_err(invalid)?.into_inner();
        let mut settings = Self::default();
        for (key, value) in flatten_table(text.parse().map_err(invalid)?) {
            let line = text[..find_key_offset(&spans, &key).unwrap_or(0)].matches('\n').count() + 1;
            settings.insert(&key, value, Origin::File(format!("{}, line {line}", path.display())))?;
        }
        Ok(settings)
    }

    /// Changes one setting. `value` is TOML; text needs no quotes.
    pub fn set(mut self, key: &str, value: &str) -> Result<Self> {
        let expects_string =
            Self::default().0.get(key).is_some_and(|(default, _)| default.is_str() && !is_auto(default));
        let parsed = value.parse::<Value>().ok().filter(|parsed| parsed.is_str() || !expects_string);
        self.insert(key, parsed.unwrap_or_else(|| value.into()), Origin::CommandLine)?;
        Ok(self)
    }

    fn insert(&mut self, key: &str, value: Value, origin: Origin) -> Result<()> {
        if let Some(setting) = self.0.get_mut(key) {
            *setting = (value, origin);
            return Ok(());
        }
        let location = origin.get_location().unwrap_or_default();
        let suggestion = find_similar_key(key, self.0.keys()).map(|known| format!("Did you mean `{known}`? "));
        let suggestion = suggestion.unwrap_or_default();
        Err(usage!("{location}: unknown setting `{key}`. {suggestion}`cifar config` lists them all"))
    }

    /// The typed settings, or the first that is invalid.
    pub(crate) fn to_config(&self) -> Result<Config> {
        let mut root = Table::new();
        for (key, (value, _)) in &self.0 {
            let (table, name) = match key.split_once('.') {
                Some((section, name)) => (root.entry(section).or_insert(Table::new().into()).as_table_mut(), name),
                None => (Some(&mut root), key.as_str()),
            };
            table.expect("sections hold only tables").insert(name.into(), value.clone());
        }
        let config: Config = serde_path_to_error::deserialize(root).map_err(|error| {
            let path = error.path().to_string();
            let key = path.split('[').next().unwrap_or_default();
            let position = error.path().iter().find_map(|segment| match *segment {
                Segment::Seq { index } if key == LAYERS_KEY => Some(format!("{}: ", describe_position(index))),
                _ => None,
            });
            self.create_error(key, &format!("is wrong: {}{}", position.unwrap_or_default(), error.inner().message()))
        })?;
        config.validate().map_err(|(key, rule)| self.create_error(key, &rule))?;
        Ok(config)
    }

    /// A message that names a setting, its value and where it was set.
    pub(crate) fn describe_problem(&self, key: &str, problem: &str) -> String {
        let Some((value, origin)) = self.0.get(key) else { return format!("{key} {problem}") };
        let location = origin.get_location().map(|location| format!("{location}: ")).unwrap_or_default();
        // A list of layers is too long to repeat.
        let value = if key == LAYERS_KEY { String::new() } else { format!(" = {value}") };
        format!("{location}{key}{value} {problem}")
    }

    pub(crate) fn create_error(&self, key: &str, problem: &str) -> anyhow::Error {
        usage!("{}", self.describe_problem(key, problem))
    }

    /// Whether a file or a single setting, rather than a preset, gave this key a value.
    pub(crate) fn is_user_set(&self, key: &str) -> bool {
        matches!(self.0.get(key), Some((value, origin)) if origin.get_location().is_some() && !is_auto(value))
    }

    /// Whether the user gave this key a value, or a preset changed it.
    pub(crate) fn is_chosen(&self, key: &str) -> bool {
        self.is_user_set(key) || self.0[key].0 != Self::default().0[key].0
    }

    /// Empty unless the value is a string.
    pub(crate) fn get_text(&self, key: &str) -> &str {
        self.0[key].0.as_str().unwrap_or_default()
    }

    /// Gives the values of the preset `name` to the keys that neither the user nor another preset has set.
    pub(crate) fn with_base_preset(mut self, name: &str) -> Result<Self> {
        for (key, value) in parse_preset(find_preset(name)?) {
            if self.0[&key].1 == Origin::Default {
                self.insert(&key, value, Origin::Preset)?;
            }
        }
        Ok(self)
    }

    /// Whether the user chose this value, as opposed to copying it with a run's settings or a printed preset.
    pub(crate) fn is_deliberate(&self, key: &str) -> bool {
        match self.0.get(key) {
            Some((value, Origin::File(_))) => *value != Self::default().0[key].0,
            setting => matches!(setting, Some((value, Origin::CommandLine)) if !is_auto(value)),
        }
    }

    /// Marks the values from a file as a stored run's, and gives each of `omitted` that nothing has set.
    pub(crate) fn into_stored(mut self, omitted: impl IntoIterator<Item = (String, Value)>) -> Result<Self> {
        for (_, origin) in self.0.values_mut() {
            if let Origin::File(location) = origin {
                *origin = Origin::StoredRun(std::mem::take(location));
            }
        }
        for (key, value) in omitted {
            if !self.is_user_set(&key) {
                self.insert(&key, value, Origin::StoredRun("the stored run".into()))?;
            }
        }
        Ok(self)
    }

    /// Whether anything but the defaults gave this key a value.
    pub(crate) fn is_overridden(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|(value, origin)| *origin != Origin::Default && !is_auto(value))
    }
}
