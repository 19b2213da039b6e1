//! Escaping for terminals, shells and spreadsheets, and formatting of durations and tables.

use comfy_table::{CellAlignment, Table};
use std::borrow::Cow;
use std::path::Path;

/// Escapes control characters and bidirectional overrides.
pub fn escape_controls(text: &str) -> String {
    let is_bidi_control = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || is_bidi_control(c) { escaped.extend(c.escape_default()) } else { escaped.push(c) }
    }
    escaped
}

/// Prefixes `'` to a CSV cell that a spreadsheet would evaluate as a formula.
pub fn escape_formula(text: &str) -> Cow<'_, str> {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}").into() } else { text.into() }
}

/// Quotes `path` for the shell, if it has special characters.
pub fn quote_path(path: &Path) -> String {
    let text = path.display().to_string();
    if text.chars().all(|c| c.is_alphanumeric() || "_-./:".contains(c) || c == std::path::MAIN_SEPARATOR) {
        text
    } else if cfg!(windows) {
        format!("\"{text}\"")
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

pub fn format_duration(seconds: f64) -> String {
    match seconds {
        ..9.95 => format!("{seconds:.1} s"),
        ..600.0 => format!("{seconds:.0} s"),
        _ => format!("{:.0} min", seconds / 60.0),
    }
}

/// A table without borders. The first `text_columns` are aligned left, and the rest right.
pub fn format_table(
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
    text_columns: usize,
    gap: u16,
) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header.iter().map(|cell| escape_controls(cell)));
    table.add_rows(rows.into_iter().map(|row| row.iter().map(|cell| escape_controls(cell)).collect::<Vec<_>>()));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if index == 0 { 0 } else { gap }, 0));
        column.set_cell_alignment(if index < text_columns { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt()
}
