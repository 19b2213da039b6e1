//! `cifar audit`.

use super::console::Console;
use super::options::{ComputeOptions, Format, SettingsOptions, apply_flags};
use super::output::Outputs;
use super::text::{escape_formula, format_table};
use super::{Outcome, signals};
use crate::audit::{Audit, Finding, Issue, Request, audit};
use crate::config::Settings;
use crate::dataset::split::Split;
use crate::files::OutputFile;
use crate::monitor::{Monitor, format_count, format_percent};
use anyhow::Result;
use serde::Serialize;
use std::collections::BTreeSet;
use std::io::{BufWriter, Write, stdout};
use std::path::PathBuf;

/// The rows of a table, unless `--top` is given.
const DEFAULT_TABLE_ROW_COUNT: usize = 30;
/// A user who sets one of these has chosen the network.
const MODEL_KEYS: [&str; 4] = ["model.architecture", "model.init", "model.widths", "model.depth"];
const COLUMNS: [&str; 8] = ["index", "path", "issue", "label", "suggested_label", "score", "split", "duplicate_of"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The data set to check [default: cifar10]
    #[arg(long, value_name = "SOURCE")]
    data: Option<String>,
    /// A CSV of file names or indices with labels, or an .npy of labels
    #[arg(long, value_name = "FILE")]
    labels: Option<String>,
    /// Report on this split only [default: all; for a built-in set, train]
    #[arg(long)]
    split: Option<Split>,
    /// List only the worst N findings [default: all; in a table, 30]
    #[arg(long, value_name = "N")]
    top: Option<usize>,
    /// How to print the findings [default: by the extension of --output, or table]
    #[arg(long)]
    format: Option<Format>,
    /// Write the findings to a file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Also write a page with the picture of each finding
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the indices of the training images without a finding, for data.indices
    #[arg(long, value_name = "FILE")]
    keep: Option<PathBuf>,
    /// The folds of cross-validation [default: 3; on a model's features, 10]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u8).range(2..=100))]
    folds: Option<u8>,
    /// Fit linear classifiers to this model's features, instead of training from scratch
    #[arg(long, value_name = "MODEL")]
    init: Option<String>,
    #[command(flatten)]
    settings: SettingsOptions,
    #[command(flatten)]
    compute: ComputeOptions,
}

/// Its fields are `COLUMNS`.
#[derive(Serialize)]
struct Row {
    index: usize,
    path: Option<String>,
    issue: Issue,
    label: String,
    suggested_label: Option<String>,
    score: f64,
    split: Split,
    duplicate_of: Option<String>,
}

impl Arguments {
    fn load_settings(&self, default: Settings) -> Result<Settings> {
        let quote = |value: &Option<String>| value.as_deref().map(|text| toml::Value::from(text).to_string());
        let flags = [("data.source", quote(&self.data)), ("data.labels", quote(&self.labels))];
        apply_flags(self.settings.load_settings_over(default, quote(&self.init))?, flags)
    }

    pub fn run(self, console: &Console) -> Result<Outcome> {
        let backend = self.compute.start()?;
        let settings =
            &self.load_settings(if self.init.is_some() { Settings::default() } else { Settings::preset("fast")? })?;
        let has_default_recipe = !self.settings.has_config();
        let has_default_model = has_default_recipe && !MODEL_KEYS.iter().any(|key| settings.is_user_set(key));
        let pretrained_settings =
            has_default_model.then(|| self.load_settings(Settings::preset("finetune")?)).transpose()?;
        let mut outputs = Outputs::new(settings.to_config()?.paths_mut().map(|path| path.clone()));
        let [output, html, keep] = [&self.output, &self.html, &self.keep]
            .map(|path| path.as_deref().map(|path| outputs.open(path)).transpose());
        let (output, html, keep) = (output?, html?, keep?);

        let request = Request {
            settings,
            has_default_recipe,
            pretrained_settings: pretrained_settings.as_ref(),
            fold_count: self.folds.map(usize::from),
            split: self.split,
            backend,
            defer_signals: signals::set_deferred,
            should_stop: signals::is_pending,
        };
        let audit = audit(&request, console)?;
        let findings = &audit.findings[..self.top.unwrap_or(usize::MAX).min(audit.findings.len())];
        html.map(|file| crate::report::write_audit_page(file, &audit, findings)).transpose()?;
        keep.map(|file| write_kept_indices(file, &audit, findings)).transpose()?;

        let format = Format::select(self.format, self.output.as_deref());
        let row_count =
            if format == Format::Table && self.top.is_none() { DEFAULT_TABLE_ROW_COUNT } else { usize::MAX };
        let mut output = output.unwrap_or_else(|| OutputFile::Stream(Box::new(stdout())));
        write_findings(&mut output, format, &audit, &findings[..row_count.min(findings.len())])?;
        output.commit()?;
        report_totals(&audit, findings.len() > row_count, console);
        Ok(Outcome::with_unreadable(audit.dataset.unreadable_count))
    }
}

fn report_totals(Audit { findings, image_count, agreement, .. }: &Audit, is_truncated: bool, console: &Console) {
    let count_issues = |issue| format_count(findings.iter().filter(|finding| finding.issue == issue).count());
    console.log_status(&format!(
        "Of {} images, {} have a doubtful label and {} are duplicates. The out-of-fold predictions agree with {} of the labels; their own mistakes are among the findings, mostly with low scores.",
        format_count(*image_count),
        count_issues(Issue::Label),
        count_issues(Issue::Duplicate),
        format_percent(*agreement)
    ));
    if is_truncated {
        console.log_status("For all findings, pass --format csv; for their pictures, --html FILE.");
    }
}

fn write_kept_indices(mut file: OutputFile, audit: &Audit, findings: &[Finding]) -> Result<()> {
    let listed = BTreeSet::from_iter(findings.iter().map(|finding| finding.image));
    let lines = audit.dataset.train_indices().filter(|image| !listed.contains(image)).map(|image| format!("{image}\n"));
    file.write_all(lines.collect::<String>().as_bytes())?;
    file.commit()
}

fn write_findings(
    output: impl Write,
    format: Format,
    Audit { dataset, .. }: &Audit,
    findings: &[Finding],
) -> Result<()> {
    let escape = |text: &str| if format == Format::Csv { escape_formula(text).into_owned() } else { text.into() };
    let rows = findings.iter().map(|&Finding { image, issue, suggested_label, score, copy }| Row {
        index: dataset.original_index(image),
        path: dataset.get_path(image).map(|path| escape(&path.to_string_lossy())),
        issue,
        label: escape(&dataset.classes[dataset.labels[image]]),
        suggested_label: suggested_label.map(|label| escape(&dataset.classes[label])),
        score: (score * 1e6).round() / 1e6,
        split: dataset.get_split(image),
        duplicate_of: copy.map(|copy| escape(&dataset.describe_image(copy))),
    });
    let mut output = BufWriter::new(output);
    match format {
        Format::Jsonl => {
            rows.into_iter().try_for_each(|row| anyhow::Ok(writeln!(output, "{}", serde_json::to_string(&row)?)?))?
        }
        Format::Csv => {
            let mut writer = csv::WriterBuilder::new().has_headers(false).from_writer(&mut output);
            writer.write_record(COLUMNS)?;
            rows.into_iter().try_for_each(|row| writer.serialize(row))?;
            writer.flush()?;
        }
        Format::Table if findings.is_empty() => writeln!(output, "No findings.")?,
        Format::Table => {
            let format_row = |(row, finding): (Row, &Finding)| {
                let copy = row.duplicate_of.map(|copy| format!(", a copy of {copy}")).unwrap_or_default();
                let issue = if row.issue == Issue::Label { "label" } else { "duplicate" };
                let image = dataset.describe_image(finding.image) + &copy;
                let suggestion = row.suggested_label.unwrap_or_default();
                vec![format!("{:.3}", row.score), issue.into(), row.label, suggestion, image]
            };
            let header = ["score", "issue", "label", "suggestion", "image"];
            writeln!(output, "{}", format_table(&header, rows.zip(findings).map(format_row), header.len(), 2))?;
        }
    }
    Ok(output.flush()?)
}
