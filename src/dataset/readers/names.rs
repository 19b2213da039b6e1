//! What the words in the name of a file, directory, array or column say.

use crate::dataset::split::Split;
use std::borrow::Cow;
use std::path::Path;
use unicode_normalization::UnicodeNormalization;

const SPLIT_WORDS: [(Split, &[&str]); 3] = [
    (Split::Train, &["train", "training"]),
    (Split::Val, &["val", "valid", "validation", "validate", "dev"]),
    (Split::Test, &["test", "testing", "eval", "evaluation"]),
];
/// Words that say nothing about what images show.
const GENERIC_WORDS: [&str; 19] = [
    "set", "sets", "data", "dataset", "split", "image", "images", "img", "imgs", "photos", "pictures", "files", "seg",
    "zip", "tar", "gz", "tgz", "x", "y",
];

/// The lower-case runs of letters in `name`, also split where camel case starts a word.
pub fn split_words(name: &str) -> Vec<String> {
    let (mut words, mut previous) = (Vec::<String>::new(), ' ');
    for character in name.chars() {
        if character.is_alphabetic() {
            if !previous.is_alphabetic() || previous.is_lowercase() && character.is_uppercase() {
                words.push(String::new());
            }
            words.last_mut().expect("a word was begun").extend(character.to_lowercase());
        }
        previous = character;
    }
    words
}

pub fn has_any_word(name: &str, words: &[&str]) -> bool {
    split_words(name).iter().any(|word| words.contains(&word.as_str()))
}

/// `word` may be joined to a generic word, as in `trainset` and `xtest`.
fn parse_split_word(word: &str) -> Option<Split> {
    let is_generic = |affix: &str| affix.is_empty() || GENERIC_WORDS.contains(&affix) || affix == "labels";
    let is_match = |stem: &&str| word.strip_prefix(stem).or(word.strip_suffix(stem)).is_some_and(is_generic);
    SPLIT_WORDS.into_iter().find(|(_, stems)| stems.iter().any(is_match)).map(|(split, _)| split)
}

/// A name that has the word of exactly one split.
pub struct SplitName {
    pub split: Split,
    /// Its other words, except generic ones: none for `train_set`, and `bullet` for `bullet_train`.
    pub qualifiers: Vec<String>,
}

impl SplitName {
    pub fn parse(name: &str) -> Option<Self> {
        let mut words = split_words(name);
        let splits: Vec<_> = words.iter().filter_map(|word| parse_split_word(word)).collect();
        let split = *splits.first().filter(|first| splits.iter().all(|split| split == *first))?;
        words.retain(|word| parse_split_word(word).is_none() && !GENERIC_WORDS.contains(&word.as_str()));
        Some(Self { split, qualifiers: words })
    }

    /// The split of a name that says nothing else.
    pub fn parse_unqualified(name: &str) -> Option<Split> {
        Self::parse(name).filter(|name| name.qualifiers.is_empty()).map(|name| name.split)
    }
}

/// Whether `name` has words, all of them generic, as `images` does.
pub fn is_generic(name: &str) -> bool {
    let words = split_words(name);
    !words.is_empty() && words.iter().all(|word| word.len() > 1 && GENERIC_WORDS.contains(&word.as_str()))
}

/// The split that the innermost component of `path` below `root` names, if any does.
pub fn find_split(path: &Path, root: &Path) -> Option<Split> {
    let mut names = path.strip_prefix(root).ok()?.iter().rev();
    names.find_map(|name| SplitName::parse(&name.to_string_lossy())).map(|name| name.split)
}

/// Equal for names that differ only in Unicode form.
pub fn normalise_form(name: &str) -> Cow<'_, str> {
    if name.is_ascii() { name.into() } else { name.nfc().collect::<String>().into() }
}

/// Equal for names that differ only in case or Unicode form.
pub fn fold_name(name: &str) -> String {
    if name.is_ascii() { name.to_lowercase() } else { name.nfkc().collect::<String>().to_lowercase() }
}

/// An integer as spreadsheets and NumPy write it: `7`, `007`, `7.0`, `7,00` or `7.000e+00`.
pub fn parse_integer(text: &str) -> Option<i64> {
    let parse_float = || {
        let has_digits = text.starts_with(|character: char| character.is_ascii_digit() || character == '-');
        // `7.000` and `7,000` may be seven thousand.
        let is_grouped = text.rsplit_once(['.', ',']).is_some_and(|(_, fraction)| fraction.len() == 3);
        let has_point = text.contains(['.', ',']);
        let value: f64 = (has_digits && has_point && !is_grouped).then(|| text.replace(',', "."))?.parse().ok()?;
        (value.fract() == 0.0 && value.abs() < 1e15).then_some(value as i64)
    };
    text.parse().ok().or_else(parse_float)
}
