//! TOML tables as dotted keys.

use std::collections::BTreeMap;
use toml::de::DeTable;
use toml::{Table, Value};

pub fn flatten_table(table: Table) -> BTreeMap<String, Value> {
    let list_entries = |(key, value)| match value {
        Value::Table(section) => {
            flatten_table(section).into_iter().map(|(name, value)| (format!("{key}.{name}"), value)).collect()
        }
        value => vec![(key, value)],
    };
    table.into_iter().flat_map(list_entries).collect()
}

/// The byte offset in the source text of a dotted key's last part.
pub fn find_key_offset(table: &DeTable, key: &str) -> Option<usize> {
    let find = |name: &str| table.iter().find(|(written, _)| written.get_ref() == name);
    if let Some((written, _)) = find(key) {
        return Some(written.span().start);
    }
    let (section, rest) = key.split_once('.')?;
    find_key_offset(find(section)?.1.get_ref().as_table()?, rest)
}

/// The known key that `key` most likely misspells, truncates or puts in the wrong section, if any is close.
pub fn find_similar_key<'a>(key: &str, known_keys: impl Iterator<Item = &'a String>) -> Option<&'a String> {
    /// A name may have one typing error for this many characters.
    const CHARACTERS_PER_EDIT: usize = 4;
    let get_leaf = |key: &str| key.rsplit('.').next().unwrap_or_default().to_lowercase();
    let leaf = get_leaf(key);
    let rank = |known: &'a String| {
        let (known_leaf, distance) = (get_leaf(known), strsim::damerau_levenshtein(key, known));
        let is_close = distance == 1
            || strsim::damerau_levenshtein(&leaf, &known_leaf) <= known_leaf.len() / CHARACTERS_PER_EDIT
            || leaf.len() >= CHARACTERS_PER_EDIT && known_leaf.starts_with(&leaf);
        is_close.then_some((leaf != known_leaf, distance, known))
    };
    known_keys.filter_map(rank).min().map(|(.., known)| known)
}
