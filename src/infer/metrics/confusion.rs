//! A sparse confusion matrix, whose size is linear in the class count, and the scores that follow from it.

use serde::{Serialize, Serializer};
use std::collections::BTreeMap;

/// Classes are uneven if the largest has at least this many times the images of the smallest.
const IMBALANCE_RATIO: f64 = 1.5;

#[derive(Clone, Debug)]
pub struct Confusion {
    /// The non-zero counts, by label and predicted class.
    cells: BTreeMap<(usize, usize), usize>,
    pub label_counts: Vec<usize>,
    pub prediction_counts: Vec<usize>,
}

pub struct ConfusedPair {
    pub label: usize,
    pub predicted_class: usize,
    pub image_count: usize,
}

/// A ratio is `None` where it has no images to count.
#[derive(Clone, Debug, Serialize)]
pub struct ClassScore<'a> {
    pub name: &'a str,
    #[serde(rename = "images")]
    pub image_count: usize,
    pub precision: Option<f64>,
    pub recall: Option<f64>,
    pub f1: Option<f64>,
}

impl Confusion {
    /// `pairs` yields each image's label and predicted class.
    pub fn new(class_count: usize, pairs: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let zeros = vec![0; class_count];
        let mut confusion = Self { cells: BTreeMap::new(), label_counts: zeros.clone(), prediction_counts: zeros };
        for (label, predicted_class) in pairs {
            *confusion.cells.entry((label, predicted_class)).or_default() += 1;
            confusion.label_counts[label] += 1;
            confusion.prediction_counts[predicted_class] += 1;
        }
        confusion
    }

    pub fn image_count(&self) -> usize {
        self.label_counts.iter().sum()
    }

    fn count_correct(&self, class: usize) -> usize {
        self.cells.get(&(class, class)).copied().unwrap_or(0)
    }

    pub fn accuracy(&self) -> f64 {
        (0..self.label_counts.len()).map(|class| self.count_correct(class)).sum::<usize>() as f64
            / self.image_count() as f64
    }

    /// The mean recall of the classes that have images.
    pub fn balanced_accuracy(&self) -> f64 {
        let classes = self.label_counts.iter().enumerate().filter(|&(_, &count)| count > 0);
        let recalls: Vec<_> = classes.map(|(class, &count)| self.count_correct(class) as f64 / count as f64).collect();
        recalls.iter().sum::<f64>() / recalls.len() as f64
    }

    /// The expected accuracy of the same predictions for shuffled images.
    pub fn chance_accuracy(&self) -> f64 {
        let agreements = self.label_counts.iter().zip(&self.prediction_counts).map(|(&a, &b)| a as f64 * b as f64);
        agreements.sum::<f64>() / (self.image_count() as f64).powi(2)
    }

    pub fn is_imbalanced(&self) -> bool {
        let sizes = self.label_counts.iter().filter(|&&count| count > 0);
        sizes.clone().min().zip(sizes.max()).is_some_and(|(&min, &max)| max as f64 >= IMBALANCE_RATIO * min as f64)
    }

    pub fn compute_class_scores<'a>(&self, names: &'a [String]) -> Vec<ClassScore<'a>> {
        let divide =
            |numerator: usize, denominator: usize| (denominator > 0).then(|| numerator as f64 / denominator as f64);
        let score_class = |(class, name): (usize, &'a String)| {
            let (image_count, prediction_count) = (self.label_counts[class], self.prediction_counts[class]);
            let correct_count = self.count_correct(class);
            ClassScore {
                name,
                image_count,
                precision: divide(correct_count, prediction_count),
                recall: divide(correct_count, image_count),
                f1: divide(2 * correct_count, image_count + prediction_count).filter(|_| image_count > 0),
            }
        };
        names.iter().enumerate().map(score_class).collect()
    }

    /// A note on the classes that have no images in the split called `split_name`, if there are any.
    pub fn describe_missing_classes(&self, names: &[String], split_name: &str) -> Option<String> {
        const MAX_NAMED_CLASSES: usize = 10;
        let missing = names.iter().zip(&self.label_counts).filter(|&(_, &count)| count == 0);
        let missing: Vec<_> = missing.map(|(name, _)| name.as_str()).collect();
        let (named, unnamed) = missing.split_at(missing.len().min(MAX_NAMED_CLASSES));
        let remainder = if unnamed.is_empty() { String::new() } else { format!(" and {} more", unnamed.len()) };
        (!missing.is_empty()).then(|| {
            format!("these classes have no {split_name} images, so no recall or F1: {}{remainder}.", named.join(", "))
        })
    }

    /// The off-diagonal cells, largest first.
    pub fn list_errors(&self) -> Vec<ConfusedPair> {
        let cells = self.cells.iter().filter(|((label, predicted_class), _)| label != predicted_class);
        let mut pairs: Vec<_> = cells
            .map(|(&(label, predicted_class), &image_count)| ConfusedPair { label, predicted_class, image_count })
            .collect();
        pairs.sort_by_key(|pair| std::cmp::Reverse(pair.image_count));
        pairs
    }

    /// A dense row for each label, with a column for each predicted class.
    pub fn rows(&self) -> impl Iterator<Item = Vec<usize>> {
        (0..self.label_counts.len()).map(|label| {
            let mut row = vec![0; self.label_counts.len()];
            self.cells.range((label, 0)..(label + 1, 0)).for_each(|(&(_, column), &count)| row[column] = count);
            row
        })
    }
}

/// As a dense matrix, of which only one row is in memory at a time.
impl Serialize for Confusion {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows())
    }
}
