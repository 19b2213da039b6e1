//! The files in `configs/`, compiled in.

use super::keys::{find_key_offset, flatten_table};
use crate::error::usage;
use anyhow::Result;
use toml::Value;
use toml::de::DeTable;

/// `default` comes first.
pub const PRESETS: [(&str, &str); 6] = [
    ("default", include_str!("../../configs/default.toml")),
    ("fast", include_str!("../../configs/fast.toml")),
    ("best", include_str!("../../configs/best.toml")),
    ("resnet20", include_str!("../../configs/resnet20.toml")),
    ("resnet18", include_str!("../../configs/resnet18.toml")),
    ("finetune", include_str!("../../configs/finetune.toml")),
];

pub(super) fn find_preset(name: &str) -> Result<&'static str> {
    let preset = PRESETS.iter().find(|(known, _)| *known == name);
    preset.map(|(_, text)| *text).ok_or_else(|| usage!("there is no preset `{name}`; choose {}", list_preset_names()))
}

pub(super) fn list_preset_names() -> String {
    PRESETS.map(|(name, _)| name).join(", ")
}

pub(super) fn parse_preset(text: &str) -> impl Iterator<Item = (String, Value)> + use<> {
    flatten_table(text.parse().expect("the presets are valid TOML")).into_iter()
}

/// A preset in full: the commented default file, with this preset's heading and values.
pub fn format_preset(name: &str) -> Result<String> {
    let (preset, mut text) = (find_preset(name)?, PRESETS[0].1.to_owned());
    let spans = DeTable::parse(PRESETS[0].1)?.into_inner();
    for (key, value) in parse_preset(preset).filter(|_| name != PRESETS[0].0) {
        let start = find_key_offset(&spans, &key).unwrap_or(0);
        let line = PRESETS[0].1[start..].lines().next().unwrap_or_default();
        text = text.replacen(
            &format!("\n{line}"),
            &format!("\n{}= {value}", line.split('=').next().unwrap_or_default()),
            1,
        );
    }
    let heading_len = |text: &str| text.lines().take_while(|line| line.starts_with('#')).count();
    let lines = preset.lines().take(heading_len(preset)).chain(text.lines().skip(heading_len(&text)));
    Ok(lines.map(|line| format!("{line}\n")).collect())
}
