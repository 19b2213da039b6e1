//! Matches class names: across splits, to a model's, and to those of a label file.

use super::Dataset;
use super::readers::indexed_labels::read_indexed_labels;
use super::readers::names::{fold_name, normalise_form};
use crate::monitor::{Monitor, format_count};
use anyhow::{Context, Result};
use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

/// Finds a class by its name, in any Unicode form, and in any case if only one class matches.
#[derive(Default)]
struct ClassFinder {
    by_form: HashMap<String, usize>,
    by_folded_name: HashMap<String, Vec<usize>>,
}

impl ClassFinder {
    fn new(classes: &[String]) -> Self {
        let mut finder = Self::default();
        classes.iter().enumerate().for_each(|(label, class)| finder.insert(class, label));
        finder
    }

    fn insert(&mut self, class: &str, label: usize) {
        self.by_form.insert(normalise_form(class).into(), label);
        self.by_folded_name.entry(fold_name(class)).or_default().push(label);
    }

    fn find_form(&self, name: &str) -> Option<usize> {
        self.by_form.get(&*normalise_form(name)).copied()
    }

    fn find(&self, name: &str) -> Option<usize> {
        self.find_form(name).or_else(|| match self.by_folded_name.get(&fold_name(name))?[..] {
            [label] => Some(label),
            _ => None,
        })
    }
}

/// For each split, the spelling that each of its classes has in the first split that has that class.
/// Names that differ in case within one split, such as the letters `A` and `a`, stay distinct.
pub(super) fn match_spellings(splits: &[BTreeSet<Arc<str>>; 3]) -> [HashMap<Arc<str>, Arc<str>>; 3] {
    let (mut finder, mut classes) = (ClassFinder::default(), Vec::<Arc<str>>::new());
    splits.each_ref().map(|names| {
        let mut forms = HashMap::<_, BTreeSet<_>>::new();
        for name in names {
            forms.entry(fold_name(name)).or_default().insert(normalise_form(name));
        }
        let get_spelling = |name: &Arc<str>| {
            let label = if forms[&fold_name(name)].len() > 1 { finder.find_form(name) } else { finder.find(name) };
            let label = label.unwrap_or_else(|| {
                finder.insert(name, classes.len());
                classes.push(name.clone());
                classes.len() - 1
            });
            (name.clone(), classes[label].clone())
        };
        names.iter().map(get_spelling).collect()
    })
}

fn are_integers(names: &[String]) -> bool {
    names.iter().all(|name| name.parse::<i64>().is_ok())
}

impl Dataset {
    pub(super) fn describe_class_sizes(&self) -> String {
        let mut sizes = vec![0; self.classes.len()];
        self.labels.iter().for_each(|&label| sizes[label] += 1);
        let descriptions =
            self.classes.iter().zip(sizes).map(|(class, size)| format!("{class} {}", format_count(size)));
        descriptions.collect::<Vec<_>>().join(", ")
    }

    /// Gives the classes the names that a model has for them. Integer labels without names index its classes.
    pub fn adopt_class_names(&mut self, model_classes: &[String], monitor: &dyn Monitor) -> Result<()> {
        if self.has_class_names || are_integers(model_classes) {
            let (finder, own_classes) = (ClassFinder::new(model_classes), BTreeSet::from_iter(self.classes.clone()));
            for class in &mut self.classes {
                let spelling = finder.find(class).map(|label| &model_classes[label]);
                class.clone_from(spelling.filter(|name| !own_classes.contains(*name)).unwrap_or(&class.clone()));
            }
            return Ok(());
        }
        for class in &mut self.classes {
            let name = class.parse().ok().and_then(|label: usize| model_classes.get(label)).with_context(|| {
                let last_label = model_classes.len() - 1;
                format!(
                    "{} has the label {class} and no class names, but the model's labels are 0 to {last_label}",
                    self.name
                )
            })?;
            class.clone_from(name);
        }
        monitor.log_warning(&format!(
            "{} has no class names, so its labels follow the model's class order: 0 is {}, 1 is {}, and so on.",
            self.name, model_classes[0], model_classes[1]
        ));
        Ok(())
    }

    /// Replaces the labels of the training images that the file at `path` lists; of all images, if there are none.
    pub(super) fn replace_labels(&mut self, path: &Path, monitor: &dyn Monitor) -> Result<()> {
        let image_count = Some(self.train_indices().len()).filter(|&count| count > 0).unwrap_or(self.labels.len());
        let (finder, has_integer_names) = (ClassFinder::new(&self.classes), are_integers(&self.classes));
        let (mut listed_count, mut changed_count) = (0, 0);
        for (index, name) in read_indexed_labels(path, image_count)?.into_iter().enumerate() {
            let Some(name) = name else { continue };
            let parse_index =
                || name.parse().ok().filter(|&label: &usize| !has_integer_names && label < self.classes.len());
            let label = finder.find(&name).or_else(parse_index).with_context(|| {
                let classes = self.classes.join(", ");
                format!(
                    "{} gives image {index} the label `{name:.40}`, but {} has {classes:.300}",
                    path.display(),
                    self.name
                )
            })?;
            listed_count += 1;
            changed_count += usize::from(std::mem::replace(&mut self.labels[index], label) != label);
        }
        let [listed_count, changed_count] = [listed_count, changed_count].map(format_count);
        monitor.log_status(&format!("{} labels {listed_count} images, and changes {changed_count}.", path.display()));
        if self.is_published {
            self.name += &format!(" with {}", path.file_name().unwrap_or_default().display());
        }
        self.fingerprint = self.fingerprint_content([&self.fingerprint]);
        Ok(())
    }
}
