//! `cifar download`.

use super::Outcome;
use super::console::Console;
use super::text::escape_controls;
use crate::config::TUNED_SIZE;
use crate::dataset::{LoadOptions, Preprocessing, Source};
use crate::monitor::format_count;
use anyhow::Result;
use std::io::{Write, stdout};

#[derive(clap::Args)]
pub struct Arguments {
    /// cifar10 or cifar100; any other source is only checked
    #[arg(long, value_name = "SOURCE", default_value = "cifar10")]
    data: String,
    /// A label file to check the source with
    #[arg(long, value_name = "FILE")]
    labels: Option<std::path::PathBuf>,
    /// Fetch from here instead of the built-in mirrors; may be repeated [default: $CIFAR_URL]
    #[arg(long)]
    url: Vec<String>,
}

impl Arguments {
    pub fn run(self, console: &Console) -> Result<Outcome> {
        let source = Source::parse(&self.data);
        let (message, unreadable_count) = match source.download(&self.url, console)? {
            Some(path) => (format!("{} is ready in {}.", self.data, path.display()), 0),
            None => {
                let dataset = source.load(
                    &LoadOptions { labels: self.labels.as_deref(), ..LoadOptions::new(Preprocessing::new(TUNED_SIZE)) },
                    console,
                )?;
                (
                    format!(
                        "{} needs no download: it has {} images.",
                        dataset.name,
                        format_count(dataset.labels.len())
                    ),
                    dataset.unreadable_count,
                )
            }
        };
        writeln!(stdout(), "{}", escape_controls(&message))?;
        Ok(Outcome::with_unreadable(unreadable_count))
    }
}
