//! Label tables: CSV files that give the class of each image, by file name or index.

use super::names::{SplitName, fold_name, parse_integer, split_words};
use crate::dataset::split::Split;
use crate::dataset::walk::Candidate;
use anyhow::{Result, anyhow, bail, ensure};
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

/// Column names without their separators, in descending order of certainty.
const LABEL_NAMES: [&[&str]; 3] = [
    &["label", "labels", "labelname", "classlabel", "finelabel"],
    &["class", "classes", "classname", "category", "categoryname", "target", "species", "breed", "diagnosis", "dx"],
    &["classid", "categoryid", "labelid", "y"],
];
const ID_NAMES: [&[&str]; 2] = [
    &["file", "filename", "filenames", "fname", "filepath", "path", "image", "imagename", "imagepath", "img"],
    &["id", "imageid", "idcode", "name", "index", "idx"],
];
const SPLIT_NAMES: [&str; 5] = ["split", "set", "subset", "dataset", "partition"];
const MISSING_VALUES: [&str; 4] = ["", "#N/A", "nan", "NaN"];
/// The rows that decide the delimiter, and among which the header is sought.
const PREAMBLE_ROW_COUNT: usize = 50;

pub struct Table {
    pub path: PathBuf,
    records: Vec<csv::StringRecord>,
    has_invalid_text: bool,
}

pub struct Row<'a> {
    pub line: u64,
    pub id: &'a str,
    pub label: Option<Arc<str>>,
    pub split: Option<Split>,
}

pub enum Columns<'a> {
    /// No column names an image.
    Unrelated,
    /// There is a column of IDs, and no other.
    Unlabelled,
    Labelled(Vec<Row<'a>>),
}

fn parse_records(text: &str, delimiter: u8) -> impl Iterator<Item = csv::StringRecord> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    // Flexible reading of valid UTF-8 in memory has no errors.
    let records = builder.from_reader(text.as_bytes()).into_records().flatten();
    records.filter(|record| count_cells(record) > 0)
}

fn count_cells(record: &csv::StringRecord) -> usize {
    record.iter().filter(|cell| !cell.trim().is_empty()).count()
}

fn get_cell(record: &csv::StringRecord, column: usize) -> &str {
    record.get(column).unwrap_or_default().trim()
}

/// The index of the first list in `names` that has `name`.
fn rank_name(name: &str, names: &[&[&str]]) -> Option<usize> {
    let name = split_words(name).concat();
    names.iter().position(|names| names.contains(&name.as_str()))
}

/// Of `candidates`, those whose name is the most certain name of a label column; all if none has such a name.
pub fn select_label_columns<T>(mut candidates: Vec<T>, get_name: impl Fn(&T) -> &str) -> Vec<T> {
    // `label_2` is a label column too, but not the first.
    let get_rank = |candidate: &T| {
        let name = get_name(candidate);
        Some((rank_name(name, &LABEL_NAMES)?, name.contains(|character: char| character.is_ascii_digit())))
    };
    let best_rank = candidates.iter().filter_map(get_rank).min();
    candidates.retain(|candidate| get_rank(candidate) == best_rank);
    candidates
}

impl Table {
    pub fn read(file: &Candidate) -> Result<Self> {
        let bytes = file.read_all()?;
        let (text, _, has_invalid_text) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(
            !text.contains('\0'),
            "{} is not a text file. Save the label table as CSV, in UTF-8",
            file.path.display()
        );
        let count_rows = |&delimiter: &u8| {
            parse_records(&text, delimiter).take(PREAMBLE_ROW_COUNT).filter(|record| count_cells(record) > 1).count()
        };
        // The last of equals wins, and a comma is the likeliest to be part of a value.
        let delimiter = b"|,;\t".iter().copied().max_by_key(count_rows).unwrap_or(b',');
        Ok(Self { path: file.path.clone(), records: parse_records(&text, delimiter).collect(), has_invalid_text })
    }

    /// The header, if there is one, and the rows after it. Titles above them are skipped.
    fn split_header(&self, is_id: impl Fn(&str) -> bool) -> (Option<&csv::StringRecord>, &[csv::StringRecord]) {
        let has_id = |record: &csv::StringRecord| record.iter().any(|cell| is_id(cell.trim()));
        let first = self.records.iter().position(|record| count_cells(record) > 1).unwrap_or(0);
        let preamble = self.records[first..].iter().take(PREAMBLE_ROW_COUNT).take_while(|record| !has_id(record));
        let count_known_names = |record: &csv::StringRecord| {
            record.iter().filter(|cell| rank_name(cell, &LABEL_NAMES).or(rank_name(cell, &ID_NAMES)).is_some()).count()
        };
        let header = (first..).zip(preamble).min_by_key(|(_, record)| std::cmp::Reverse(count_known_names(record)));
        match header {
            Some((index, record)) => (Some(record), &self.records[index + 1..]),
            None => (None, &self.records[first..]),
        }
    }

    /// `is_id` tells whether a cell names an image.
    pub fn find_columns(&self, is_id: impl Fn(&str) -> bool) -> Result<Columns<'_>> {
        let (header, records) = self.split_header(&is_id);
        let column_count = header.or(records.first()).map_or(0, csv::StringRecord::len);
        let get_name = |column: usize| header.map_or("", |header| get_cell(header, column));
        let list_cells = |column: usize| records.iter().map(move |record| get_cell(record, column));
        let create_unclear_error = |role: &str| {
            let names = header.or(records.first()).into_iter().flatten().map(|name| format!("`{:.40}`", name.trim()));
            anyhow!(
                "it is unclear which column of {} has the {role}; its columns are {}. Call the two columns `id` and `label`",
                self.path.display(),
                names.collect::<Vec<_>>().join(", ")
            )
        };

        let count_ids = |column| match rank_name(get_name(column), &LABEL_NAMES) {
            Some(_) => 0,
            None => HashSet::<&str>::from_iter(list_cells(column)).into_iter().filter(|cell| is_id(cell)).count(),
        };
        let id_counts: Vec<_> = (0..column_count).map(count_ids).collect();
        let Some(max_id_count) = id_counts.iter().copied().max().filter(|&count| count > 0) else {
            return Ok(Columns::Unrelated);
        };
        // A column without a name, under a header, is the row index of pandas or R.
        let rank_id_column = |column: usize| {
            let name_rank = rank_name(get_name(column), &ID_NAMES).unwrap_or(usize::MAX);
            (name_rank, get_name(column).is_empty(), max_id_count - id_counts[column])
        };
        let mut id_columns: Vec<_> = (0..column_count).filter(|&column| 2 * id_counts[column] > max_id_count).collect();
        id_columns.sort_by_key(|&column| rank_id_column(column));
        let id_column = id_columns[0];
        let get_stem = |id| std::path::Path::new(id).file_stem();
        if let Some(&other) = id_columns.get(1).filter(|&&other| rank_id_column(other) == rank_id_column(id_column))
            && !list_cells(other).map(get_stem).eq(list_cells(id_column).map(get_stem))
        {
            return Err(create_unclear_error("images"));
        }

        let is_split_column = |&column: &usize| {
            rank_name(get_name(column), &[&SPLIT_NAMES]).is_some()
                && list_cells(column).any(|cell| SplitName::parse_unqualified(cell).is_some())
        };
        let split_column = (0..column_count).find(is_split_column);
        let is_fraction = |cell: &str| parse_integer(cell).is_none() && cell.replace(',', ".").parse::<f64>().is_ok();
        let may_have_labels = |&column: &usize| {
            column != id_column
                && Some(column) != split_column
                && rank_name(get_name(column), &ID_NAMES[..1]).is_none()
                && (header.is_none() || !get_name(column).is_empty() && !get_name(column).starts_with("Unnamed:"))
                && (rank_name(get_name(column), &LABEL_NAMES).is_some()
                    || list_cells(column).any(|cell| !cell.is_empty() && !is_fraction(cell)))
        };
        let candidates = (0..column_count).filter(may_have_labels).map(|column| (column, get_name(column)));
        let label_column = match select_label_columns(candidates.collect(), |(_, name)| name)[..] {
            [] => return Ok(Columns::Unlabelled),
            [(column, _)] => column,
            _ => return Err(create_unclear_error("labels")),
        };

        let classes = unify_spellings(list_cells(label_column));
        if classes.is_empty() {
            return Ok(Columns::Unlabelled);
        }
        let mut rows = Vec::with_capacity(records.len());
        for record in records.iter().filter(|&record| Some(record) != header) {
            let (line, id) = (record.position().map_or(0, csv::Position::line), get_cell(record, id_column));
            let label = get_cell(record, label_column);
            let location = || format!("{}, line {line}", self.path.display());
            if self.has_invalid_text && [id, label].iter().any(|cell| cell.contains(char::REPLACEMENT_CHARACTER)) {
                bail!("{} is not UTF-8 text. Save the table as CSV in UTF-8", location());
            }
            ensure!(
                record.iter().skip(column_count).all(|cell| cell.trim().is_empty())
                    && !record.iter().any(|cell| cell.lines().nth(1).is_some() && [id, label].contains(&cell.trim())),
                "{} does not have the {column_count} columns of the first row. Check its quotes",
                location()
            );
            let parse_split = |column| {
                let cell = get_cell(record, column);
                let split = SplitName::parse(cell).map(|name| name.split);
                split.ok_or_else(|| anyhow!("{}: the split `{cell:.40}` is not train, val or test", location()))
            };
            let label = classes.get(label).cloned();
            let split = split_column.filter(|_| label.is_some()).map(parse_split).transpose()?;
            rows.push(Row { line, id, label, split });
        }
        Ok(Columns::Labelled(rows))
    }
}

/// Maps each cell that has a label to its class, in that class's most frequent spelling.
fn unify_spellings<'a>(cells: impl Iterator<Item = &'a str>) -> HashMap<&'a str, Arc<str>> {
    let mut counts = HashMap::new();
    cells.filter(|cell| !MISSING_VALUES.contains(cell)).for_each(|cell| *counts.entry(cell).or_insert(0) += 1);
    let mut cells = Vec::from_iter(counts.keys().copied());
    cells.sort_by_key(|cell| (std::cmp::Reverse(counts[cell]), *cell));
    let are_integers = cells.iter().all(|cell| parse_integer(cell).is_some());
    let mut classes = HashMap::<String, Arc<str>>::new();
    let get_class = |cell: &'a str| {
        let spelling = parse_integer(cell).filter(|_| are_integers).map_or(cell.into(), |number| number.to_string());
        // The letters `A` and `a` are two classes.
        let key = if cell.chars().count() == 1 { spelling.clone() } else { fold_name(spelling.trim_end_matches('.')) };
        (cell, classes.entry(key).or_insert(spelling.into()).clone())
    };
    cells.into_iter().map(get_class).collect()
}
