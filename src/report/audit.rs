//! `audit --html`: a card for each finding, with its picture and that of any copy.

use super::page::{describe_original, load_templates};
use crate::audit::{Audit, Finding};
use crate::files::OutputFile;
use anyhow::Result;
use minijinja::context;
use minijinja::value::Serde;
use rayon::prelude::*;
use std::io::Write;

/// Bounds the page at some tens of megabytes.
const MAX_CARDS: usize = 2000;

pub fn write_audit_page(mut file: OutputFile, audit: &Audit, findings: &[Finding]) -> Result<()> {
    let dataset = &audit.dataset;
    let describe_finding = |finding: &Finding| {
        Ok(context! {
            image => describe_original(dataset, finding.image, true)?,
            copy => finding.copy.map(|copy| describe_original(dataset, copy, true)).transpose()?,
            issue => Serde(finding.issue),
            suggestion => finding.suggested_label.map(|label| dataset.classes[label].as_str()),
            score => format!("{:.3}", finding.score),
        })
    };
    let page = load_templates()?.get_template("audit.html")?.render(context! {
        data => super::page::get_file_name(&dataset.name),
        image_count => audit.image_count,
        finding_count => audit.findings.len(),
        agreement => audit.agreement,
        findings => findings.par_iter().take(MAX_CARDS).map(describe_finding).collect::<Result<Vec<_>>>()?,
    })?;
    file.write_all(page.as_bytes())?;
    file.commit()
}
