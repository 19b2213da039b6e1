//! Keeps the published data sets under `./data` or `$CIFAR_DATA_DIR`. Only verified files are written there.

use super::archive::{Edition, Members, read_archive, read_directory};
use super::checksums::{Checksums, is_official_archive};
use super::download::download;
use super::spec::DatasetSpec;
use crate::files;
use crate::monitor::Monitor;
use anyhow::{Context, Result, anyhow, ensure};
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Where only the archive's digest is published: the digests of the members that were unpacked from it.
const MANIFEST: &str = "SHA256SUMS";

pub struct CachedDataset {
    pub members: Members,
    /// The directory or archive that holds the members.
    pub path: PathBuf,
    /// False for an archive that has the published file name, but other content.
    pub is_verified: bool,
}

pub struct Cache {
    spec: &'static DatasetSpec,
    root: PathBuf,
    unpacked_directory: PathBuf,
    archive: PathBuf,
    checksums: Option<Checksums>,
}

impl Cache {
    pub fn new(spec: &'static DatasetSpec) -> Result<Self> {
        let root = env::var_os("CIFAR_DATA_DIR").filter(|path| !path.is_empty()).map_or("data".into(), PathBuf::from);
        Self::with_root(spec, root)
    }

    fn with_root(spec: &'static DatasetSpec, root: PathBuf) -> Result<Self> {
        let (unpacked_directory, archive) = (root.join(spec.directory), root.join(spec.archive));
        Ok(Self { spec, root, unpacked_directory, archive, checksums: Checksums::find(spec)? })
    }

    /// Whether [`load_members`](Self::load_members) needs no download.
    pub fn is_present(&self) -> bool {
        self.is_unpacked() || self.archive.exists() || self.read_python_edition().is_some()
    }

    /// The data set's members: already unpacked, or from its archive, or downloaded from `urls`.
    pub fn load_members(&self, urls: &[String], monitor: &dyn Monitor) -> Result<CachedDataset> {
        if self.is_unpacked() {
            return self.read_unpacked();
        }
        if !self.archive.exists()
            && let Some(dataset) = self.read_python_edition()
        {
            return Ok(dataset);
        }
        let lock = self.acquire_lock(monitor);
        if self.is_unpacked() {
            return self.read_unpacked();
        }
        let members = if self.archive.exists() {
            let archive = self.archive.display();
            monitor.log_status(&format!("Unpacking {archive}."));
            let members = read_archive(&self.archive)?;
            if self.checksums.is_none() && !is_official_archive(self.spec, &self.archive)? {
                return Ok(CachedDataset { members, path: self.archive.clone(), is_verified: false });
            }
            self.verify(&members).with_context(|| {
                let title = self.spec.title;
                format!("{archive} is not {title}. Delete it to download again; if it holds batches of your own, pass `--data {archive}`")
            })?;
            members
        } else {
            lock.as_ref().map_err(|error| anyhow!("{error:#}"))?;
            self.download(urls, monitor)?
        };
        self.check_unpacked_members(&members)?;
        let path = match self.unpack(&members) {
            Ok(()) => self.unpacked_directory.clone(),
            Err(error) => {
                monitor.log_note(&format!("{error:#}. Reading the verified archive instead."));
                self.archive.clone()
            }
        };
        Ok(CachedDataset { members, path, is_verified: true })
    }

    /// The Python edition that torchvision keeps in the same directory, if it converts to the verified members.
    fn read_python_edition(&self) -> Option<CachedDataset> {
        let (checksums, python) = (self.checksums.as_ref()?, &self.spec.python);
        [python.directory, python.archive].into_iter().map(|name| self.root.join(name)).find_map(|path| {
            let members =
                if path.is_dir() { read_directory(self.spec, Edition::Python, &path) } else { read_archive(&path) };
            let members = members.ok().filter(|members| checksums.verify(members).is_ok())?;
            Some(CachedDataset { members, path, is_verified: true })
        })
    }

    fn has_members(&self) -> bool {
        self.spec.members().all(|name| self.unpacked_directory.join(name).is_file())
    }

    /// Whether all members are unpacked, and there are digests to verify them with.
    fn is_unpacked(&self) -> bool {
        self.has_members() && (self.checksums.is_some() || self.unpacked_directory.join(MANIFEST).is_file())
    }

    fn read_unpacked(&self) -> Result<CachedDataset> {
        let path = self.unpacked_directory.clone();
        let members = read_directory(self.spec, Edition::Binary, &path)?;
        let verification = match &self.checksums {
            Some(checksums) => checksums.verify(&members),
            None => Checksums::read(&path.join(MANIFEST))?.verify(&members),
        };
        verification.with_context(|| {
            format!("{0} is damaged or changed. Delete it to get a fresh copy; if these are batches of your own, pass `--data {0}`", path.display())
        })?;
        Ok(CachedDataset { members, path, is_verified: true })
    }

    fn verify(&self, members: &Members) -> Result<()> {
        ensure!(members.spec == self.spec, "it holds {}", members.spec.title);
        self.checksums.as_ref().map_or(Ok(()), |checksums| checksums.verify(members))
    }

    /// Fails if the cache is read-only. Without file locks, processes only risk duplicate work.
    fn acquire_lock(&self, monitor: &dyn Monitor) -> Result<File> {
        files::create_directory(&self.root)?;
        let lock = files::open_lock(&self.root.join(format!(".{}.lock", self.spec.key)))?;
        let is_locked = match lock.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => {
                monitor.log_status(&format!("Waiting for another process that is fetching {}.", self.spec.title));
                lock.lock().is_ok()
            }
            Err(TryLockError::Error(_)) => false,
        };
        if is_locked {
            files::remove_partial_files(&self.unpacked_directory);
        }
        Ok(lock)
    }

    fn download(&self, urls: &[String], monitor: &dyn Monitor) -> Result<Members> {
        let Self { spec, archive, .. } = self;
        let accept = |file: &Path| {
            ensure!(self.checksums.is_some() || is_official_archive(spec, file)?, "the archive has the wrong SHA-256");
            let members = read_archive(file)?;
            self.verify(&members).map(|()| members)
        };
        download(&list_mirrors(spec, urls), archive, accept, monitor).map_err(|error| {
            let alternative = match self.has_members() {
                true => format!(
                    "{0} cannot be verified without it; to use it as your own data, pass `--data {0}`",
                    self.unpacked_directory.display()
                ),
                false => "To try cifar without a network, pass `--data shapes`".into(),
            };
            anyhow!(
                "cannot download {}:\n{error:#}\nFetch {} by other means and save it as {}. {alternative}",
                spec.title,
                spec.mirrors[0],
                archive.display()
            )
        })
    }

    /// Fails if an unpacked file differs from the verified `members`.
    fn check_unpacked_members(&self, members: &Members) -> Result<()> {
        for (name, bytes) in &members.files {
            let path = self.unpacked_directory.join(name);
            ensure!(
                fs::read(&path).ok().is_none_or(|existing| existing == bytes[..]),
                "{} is not the official file. Move it away, or pass `--data {}` to use it",
                path.display(),
                self.unpacked_directory.display()
            );
        }
        Ok(())
    }

    fn unpack(&self, members: &Members) -> Result<()> {
        let directory = &self.unpacked_directory;
        files::create_directory(directory)?;
        for (name, bytes) in members.files.iter().filter(|(name, _)| !directory.join(name).exists()) {
            files::write_atomically(&directory.join(name), bytes)?;
        }
        if self.checksums.is_none() {
            files::write_atomically(&directory.join(MANIFEST), Checksums::compute(members).0.as_bytes())?;
        }
        Ok(())
    }
}

fn list_mirrors(spec: &DatasetSpec, urls: &[String]) -> Vec<String> {
    let from_environment = env::var("CIFAR_URL").unwrap_or_default();
    let lists = [urls.to_vec(), from_environment.split_whitespace().map(String::from).collect()];
    lists
        .into_iter()
        .find(|list| !list.is_empty())
        .unwrap_or_else(|| spec.mirrors.iter().map(|&url| url.into()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dataset::spec::CIFAR100;
    use crate::monitor::NullMonitor;

    #[test]
    fn members_of_a_verified_archive_are_verified_on_each_load() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache::with_root(&CIFAR100, root.path().into()).unwrap();
        let files = CIFAR100.members().map(|name| (name, name.into())).collect();
        cache.unpack(&Members { spec: &CIFAR100, files }).unwrap();
        assert!(cache.is_unpacked() && cache.read_unpacked().unwrap().is_verified);
        fs::write(cache.unpacked_directory.join("train.bin"), "corrupted").unwrap();
        let error = cache.load_members(&["not a URL".into()], &NullMonitor).err().unwrap();
        assert!(format!("{error:#}").contains("train.bin has the wrong SHA-256"));
    }
}
