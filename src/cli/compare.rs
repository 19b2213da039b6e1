//! `cifar compare`.

use super::Outcome;
use super::console::Console;
use super::options::Format;
use super::text::{escape_formula, format_duration, format_table};
use crate::monitor::Monitor;
use crate::report::comparison::{Group, MeanStd, compare};
use crate::run::RunDirectory;
use anyhow::{Result, ensure};
use serde_json::json;
use std::collections::BTreeSet;
use std::io::{Write, stdout};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    /// Run directories, or directories that contain them
    #[arg(required = true, value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// How to print the groups
    #[arg(long, default_value = "table")]
    format: Format,
}

impl Arguments {
    pub fn run(self, console: &Console) -> Result<Outcome> {
        let (mut runs, mut seen, mut unreadable_count) = (Vec::new(), BTreeSet::new(), 0);
        for directory in &self.directories {
            let found = RunDirectory::find_all(directory);
            if found.is_empty() {
                console.log_warning(&format!("there is no run in {}.", directory.display()));
                unreadable_count += 1;
            }
            for run in found.into_iter().filter(|run| seen.insert(run.path.canonicalize().ok())) {
                if !run.is_finished() {
                    console.log_warning(&format!("{} is not finished, and is excluded.", run.path.display()));
                    continue;
                }
                match run.read_summary().and_then(|summary| Ok((run.read_settings()?.to_config()?, summary))) {
                    Ok(run) => runs.push(run),
                    Err(error) => {
                        console.log_warning(&format!("{error:#}"));
                        unreadable_count += 1;
                    }
                }
            }
        }
        ensure!(!runs.is_empty(), "found no finished run to compare. Make some with `cifar train --seeds 1..5`");

        let groups = compare(runs);
        for (number, group) in (1..).zip(&groups) {
            if !group.repeated_seeds.is_empty() {
                console.log_warning(&format!(
                    "group {number} has repeated seeds {:?}, so its spread is too small.",
                    group.repeated_seeds
                ));
            }
            if !group.failed_seeds.is_empty() {
                console.log_warning(&format!(
                    "group {number} has failed runs: seeds {:?} learned nothing.",
                    group.failed_seeds
                ));
            }
        }
        let text = match self.format {
            Format::Table => format_groups(&groups) + "\n",
            Format::Csv => format_csv(&groups)?,
            Format::Jsonl => groups.iter().map(|group| format!("{}\n", json!(group))).collect(),
        };
        stdout().write_all(text.as_bytes())?;
        Ok(Outcome::with_unreadable(unreadable_count))
    }
}

fn format_settings(group: &Group) -> String {
    group.settings.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(" ")
}

fn format_groups(groups: &[Group]) -> String {
    let mean_std = |mean_std: Option<MeanStd>| match mean_std {
        None => "-".into(),
        Some(MeanStd { mean, std: None }) => format!("{:.2}%", mean * 100.0),
        Some(MeanStd { mean, std: Some(std) }) => format!("{:.2}% ± {:.2}", mean * 100.0, std * 100.0),
    };
    let row = |(number, group): (usize, &Group)| {
        let run_count = match group.failed_seeds.len() {
            0 => group.run_count.to_string(),
            failed_count => format!("{} ({failed_count} failed)", group.run_count),
        };
        let accuracies = [group.val_accuracy_tta, group.accuracy, group.accuracy_tta].map(mean_std);
        [number.to_string(), format_settings(group), run_count, format_duration(group.train_seconds)]
            .into_iter()
            .chain(accuracies)
            .collect()
    };
    let mut text = format_table(
        &["group", "settings that differ", "runs", "time", "validation with TTA", "test", "test with TTA"],
        (1..).zip(groups).map(row),
        2,
        2,
    );
    for (number, group) in (1..).zip(groups).skip(1) {
        let comparison = match group.compared_with.zip(group.behind_best) {
            None if group.val_accuracy_tta.is_none() => "has no validation split, so it cannot be compared".into(),
            None => "was validated on other images than the groups above, so it cannot be compared with them".into(),
            Some((best_number, gap)) => {
                let noise = if group.within_noise == Some(true) { "within noise" } else { "more than noise" };
                format!("is {:.2} points behind group {best_number} on validation, which is {noise}", gap * 100.0)
            }
        };
        text += &format!("{}\nGroup {number} {comparison}.", if number == 2 { "\n" } else { "" });
    }
    text
}

fn format_csv(groups: &[Group]) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let statistics =
        ["val_accuracy", "accuracy", "accuracy_tta"].map(|name| [format!("{name}_mean"), format!("{name}_std")]);
    let keys: Vec<_> =
        groups.iter().flat_map(|group| group.settings.keys()).collect::<BTreeSet<_>>().into_iter().collect();
    writer.serialize((
        &keys,
        "runs",
        "seeds",
        "repeated_seeds",
        "train_seconds",
        statistics,
        "behind_best",
        "within_noise",
        ["compared_with", "failed_seeds", "val_accuracy_tta_mean", "val_accuracy_tta_std"],
    ))?;
    for group in groups {
        let format_value =
            |value: &toml::Value| value.as_str().map_or(value.to_string(), |text| escape_formula(text).into());
        let values: Vec<_> = keys.iter().map(|&key| group.settings.get(key).map(format_value)).collect();
        let [seeds, repeated_seeds, failed_seeds] = [&group.seeds, &group.repeated_seeds, &group.failed_seeds]
            .map(|seeds| seeds.iter().map(u64::to_string).collect::<Vec<_>>().join(" "));
        let [statistics @ .., val_tta_statistics] =
            [group.val_accuracy, group.accuracy, group.accuracy_tta, group.val_accuracy_tta]
                .map(|mean_std| [mean_std.map(|mean_std| mean_std.mean), mean_std.and_then(|mean_std| mean_std.std)]);
        writer.serialize((
            values,
            group.run_count,
            [seeds, repeated_seeds],
            group.train_seconds,
            statistics,
            group.behind_best,
            group.within_noise,
            (group.compared_with, failed_seeds, val_tta_statistics),
        ))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
