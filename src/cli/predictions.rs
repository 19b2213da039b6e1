//! `predict`'s output formats. Rows are streamed.

use super::options::Format;
use super::text::{escape_controls, escape_formula};
use crate::infer::{Prediction, UNSURE_THRESHOLD, format_confidence};
use crate::run::ModelCard;
use anyhow::Result;
use serde_json::json;
use std::io::Write;

/// Maximum number of classes in the table's footer.
const MAX_FOOTER_CLASSES: usize = 100;

struct TableRow<'a> {
    label: &'a str,
    confidence: &'a str,
    /// The classes after the first, with their confidences.
    others: &'a str,
    path: &'a str,
}

pub struct PredictionWriter<'a> {
    format: Format,
    card: &'a ModelCard,
    top: usize,
    label_width: usize,
    has_header: bool,
}

impl<'a> PredictionWriter<'a> {
    pub fn new(format: Format, card: &'a ModelCard, top: usize) -> Self {
        let label_width =
            card.classes.iter().map(|class| escape_controls(class).chars().count()).fold("label".len(), usize::max);
        Self { format, card, top: top.min(card.classes.len()), label_width, has_header: false }
    }

    pub fn write_prediction(&mut self, output: &mut Vec<u8>, path: &str, top: &[Prediction]) -> Result<()> {
        let Prediction { label, confidence } = top[0];
        match self.format {
            Format::Jsonl => {
                writeln!(output, "{}", json!({ "path": path, "label": label, "confidence": confidence, "top": top }))?
            }
            Format::Csv => {
                let ranks =
                    top.iter().flat_map(|rank| [escape_formula(rank.label).into(), format!("{:.6}", rank.confidence)]);
                self.write_csv_row(output, path, ranks.collect(), "")?;
            }
            Format::Table => {
                let others: Vec<_> = top[1..]
                    .iter()
                    .map(|rank| format!("{} {}", escape_controls(rank.label), format_confidence(rank.confidence)))
                    .collect();
                let marker = if top[0].is_unsure() { "unsure" } else { "" };
                let row = TableRow {
                    label: &escape_controls(label),
                    confidence: &format!("{:>6} {marker}", format_confidence(confidence)),
                    others: &others.join(", "),
                    path: &escape_controls(path),
                };
                self.write_table_row(output, row)?;
            }
        }
        Ok(())
    }

    pub fn create_write_error(&mut self, output: &mut Vec<u8>, path: &str, error: &str) -> Result<()> {
        match self.format {
            Format::Jsonl => Ok(writeln!(output, "{}", json!({ "path": path, "error": error }))?),
            Format::Csv => self.write_csv_row(output, path, vec![String::new(); 2 * self.top], error),
            // The warning on stderr is enough.
            Format::Table => Ok(()),
        }
    }

    pub fn format_footer(&self) -> String {
        if self.format != Format::Table || !self.has_header {
            return String::new();
        }
        let classes = &self.card.classes;
        let more = if classes.len() > MAX_FOOTER_CLASSES {
            format!(" and {} more", classes.len() - MAX_FOOTER_CLASSES)
        } else {
            String::new()
        };
        let class_list = escape_controls(&classes[..classes.len().min(MAX_FOOTER_CLASSES)].join(", "));
        format!(
            "\nThe model knows only these classes: {class_list}{more}.\n\
             It assigns one of them to any image; below {:.0}% it is marked unsure.\n\
             For other classes, train on your own images: cifar train --data DIR\n",
            UNSURE_THRESHOLD * 100.0
        )
    }

    fn write_csv_row(&mut self, output: &mut Vec<u8>, path: &str, ranks: Vec<String>, error: &str) -> Result<()> {
        let mut writer = csv::Writer::from_writer(output);
        if !std::mem::replace(&mut self.has_header, true) {
            let later = (2..=self.top).flat_map(|rank| [format!("label_{rank}"), format!("confidence_{rank}")]);
            writer.write_record(
                ["path", "label", "confidence"].map(String::from).into_iter().chain(later).chain(["error".into()]),
            )?;
        }
        Ok(writer.serialize((escape_formula(path), ranks, error))?)
    }

    /// The path comes last, so that the columns line up before all paths are known.
    fn write_table_row(&mut self, output: &mut Vec<u8>, row: TableRow) -> Result<()> {
        let TableRow { label, confidence, others, path } = row;
        if !std::mem::replace(&mut self.has_header, true) {
            let others = if self.top > 1 { "then" } else { "" };
            self.write_table_row(output, TableRow { label: "label", confidence: "confidence", others, path: "file" })?;
        }
        let (label_width, others_width) =
            (self.label_width.min(999), ((self.top - 1) * (self.label_width + 8)).min(999));
        Ok(writeln!(output, "{label:label_width$}  {confidence:13}  {others:others_width$} {path}")?)
    }
}
