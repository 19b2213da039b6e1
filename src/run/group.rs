//! The directory of a `--seeds` group: a run in `seed-N` for each seed, and the range of seeds in `seeds.json`.

use super::{RunDirectory, migrate};
use crate::files;
use anyhow::{Context, Result};
use std::ops::RangeInclusive;
use std::path::PathBuf;

pub(super) const SEEDS: &str = "seeds.json";
const RUN_PREFIX: &str = "seed-";

pub struct SeedGroup {
    pub path: PathBuf,
}

impl SeedGroup {
    pub fn get_run(&self, seed: u64) -> RunDirectory {
        RunDirectory::new(&self.path.join(format!("{RUN_PREFIX}{seed}")))
    }

    /// The seeds whose runs have started, in ascending order.
    pub fn list_started_seeds(&self) -> Vec<u64> {
        let entries = self.path.read_dir().into_iter().flatten().flatten();
        let seeds = entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix(RUN_PREFIX)?.parse().ok());
        let mut seeds: Vec<_> = seeds.filter(|&seed| self.get_run(seed).is_started()).collect();
        seeds.sort_unstable();
        seeds
    }

    pub fn has_seeds_file(&self) -> bool {
        self.path.join(SEEDS).is_file()
    }

    /// `None` if the directory is not a group's.
    pub fn read_seeds(&self) -> Result<Option<RangeInclusive<u64>>> {
        let path = self.path.join(SEEDS);
        if RunDirectory::new(&self.path).is_started() {
            return Ok(None);
        }
        if !self.has_seeds_file() {
            return Ok(migrate::infer_seed_range(self));
        }
        let seeds = serde_json::from_str(&files::read_text(&path)?);
        seeds.map(Some).with_context(|| format!("{} is damaged; give the range with --seeds", path.display()))
    }

    /// Keeps a stored range that includes `seeds`.
    pub fn write_seeds(&self, seeds: &RangeInclusive<u64>) -> Result<()> {
        let includes_seeds =
            |stored: RangeInclusive<u64>| stored.contains(seeds.start()) && stored.contains(seeds.end());
        if self.has_seeds_file() && self.read_seeds().ok().flatten().is_some_and(includes_seeds) {
            return Ok(());
        }
        files::write_atomically(&self.path.join(SEEDS), (serde_json::to_string(seeds)? + "\n").as_bytes())
    }
}
