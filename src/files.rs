//! Text input, atomic file output and file locks.

use anyhow::{Context, Result, anyhow};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tempfile::NamedTempFile;

const PARTIAL_PREFIX: &str = ".cifar-partial-";
const MAX_RENAME_RETRIES: u32 = 7;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(10);

/// Reads UTF-8 text, or UTF-16 with a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// An error that names `path`, the cause and the remedy.
pub fn create_write_error(path: &Path, error: io::Error) -> anyhow::Error {
    let remedy = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => {
            "Free some disk space and try again; earlier files are intact"
        }
        _ => "Choose a path that you can write to",
    };
    anyhow!("cannot write {}: {error}. {remedy}", path.display())
}

pub fn create_directory(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(|error| create_write_error(path, error))
}

/// Opens or creates a lock file, without truncating it.
pub fn open_lock(path: &Path) -> Result<File> {
    File::options().write(true).create(true).truncate(false).open(path).map_err(|error| create_write_error(path, error))
}

/// Renames `source` over `destination`. Retries for about a second, because on Windows a rename fails while a
/// virus scanner or viewer has either file open.
pub fn rename(source: &Path, destination: &Path) -> Result<()> {
    retry_while_busy(|| fs::rename(source, destination)).map_err(|error| create_write_error(destination, error))
}

fn retry_while_busy(mut operation: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    const ERROR_SHARING_VIOLATION: i32 = 32;
    let is_busy = |error: &io::Error| {
        error.kind() == io::ErrorKind::PermissionDenied
            || cfg!(windows) && error.raw_os_error() == Some(ERROR_SHARING_VIOLATION)
    };
    for retry_index in 0..MAX_RENAME_RETRIES {
        match operation() {
            Err(error) if is_busy(&error) => std::thread::sleep(FIRST_RETRY_DELAY * (1 << retry_index)),
            result => return result,
        }
    }
    operation()
}

/// `path` and then each symbolic link's target, with canonical parent directories. The last need not exist.
pub fn trace_links(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    const MAX_LINK_COUNT: usize = 40;
    let canonicalise_parent = |path: &Path| {
        let resolve = || Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?));
        resolve().unwrap_or_else(|| path.into())
    };
    let follow = move |link: &PathBuf| Some(canonicalise_parent(&link.parent()?.join(link.read_link().ok()?)));
    std::iter::successors(Some(canonicalise_parent(path)), follow).take(MAX_LINK_COUNT)
}

/// The file that a write to `path` would reach.
pub fn resolve_links(path: &Path) -> PathBuf {
    path.canonicalize().ok().or_else(|| trace_links(path).last()).unwrap_or_else(|| path.into())
}

/// A file that appears under its name only once it is complete.
pub struct AtomicFile {
    partial: NamedTempFile,
    path: PathBuf,
}

impl AtomicFile {
    /// Fails at once if `path` cannot be written. An existing file's permissions are kept.
    pub fn create(path: &Path) -> Result<Self> {
        let target = resolve_links(path);
        let existing = fs::metadata(&target).ok();
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return Err(create_write_error(path, io::Error::other("it is not a regular file")));
        }
        let directory = target.parent().unwrap_or(Path::new("."));
        let mut partial_paths = lock_partial_paths();
        let partial = tempfile::Builder::new().prefix(PARTIAL_PREFIX).make_in(directory, |name| File::create_new(name));
        let partial = partial.map_err(|error| create_write_error(path, error))?;
        partial_paths.insert(partial.path().into());
        if let Some(existing) = existing {
            // This fails only on file systems without per-file permissions.
            let _ = partial.as_file().set_permissions(existing.permissions());
        }
        Ok(Self { partial, path: target })
    }

    /// Writes and syncs `bytes`, still under the temporary name.
    pub fn write_and_sync(&mut self, bytes: &[u8]) -> Result<()> {
        let file = self.partial.as_file_mut();
        file.write_all(bytes).and_then(|()| file.sync_data()).map_err(|error| create_write_error(&self.path, error))
    }

    /// Writes `bytes` to `path`, unless that exists. Returns whether it did.
    pub fn write_new(path: &Path, bytes: &[u8]) -> Result<bool> {
        let mut file = Self::create(path)?;
        file.partial.write_all(bytes).map_err(|error| create_write_error(path, error))?;
        // The empty file reserves the name, as not every file system has a rename that refuses to replace.
        match File::create_new(path).map(drop) {
            Ok(()) => file.commit().map(|()| true),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(create_write_error(path, error)),
        }
    }

    pub fn commit(mut self) -> Result<()> {
        rename(self.partial.path(), &self.path)?;
        self.partial.disable_cleanup(true);
        Ok(())
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        lock_partial_paths().remove(self.partial.path());
    }
}

fn lock_partial_paths() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    static PARTIAL_PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    PARTIAL_PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes every uncommitted [`AtomicFile`], and exits while no thread can begin another.
pub fn discard_partial_files_and_exit(exit_status: u8) -> ! {
    let partial_paths = lock_partial_paths();
    partial_paths.iter().for_each(|path| drop(fs::remove_file(path)));
    std::process::exit(exit_status.into())
}

/// The destination of an output option.
pub enum OutputFile {
    Atomic(AtomicFile),
    /// A pipe, a device or an inherited descriptor, which is appended to.
    Stream(Box<dyn Write>),
}

impl OutputFile {
    pub fn commit(self) -> Result<()> {
        match self {
            Self::Atomic(mut file) => file.write_and_sync(&[]).and_then(|()| file.commit()),
            Self::Stream(mut stream) => Ok(stream.flush()?),
        }
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Atomic(AtomicFile { partial, path }) => {
                partial.as_file_mut().write(bytes).map_err(|error| io::Error::other(create_write_error(path, error)))
            }
            Self::Stream(stream) => stream.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = AtomicFile::create(path)?;
    file.write_and_sync(bytes)?;
    file.commit()
}

/// Deletes the temporary files that killed processes left in a directory that the caller has locked.
pub fn remove_partial_files(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(PARTIAL_PREFIX) {
            // A temporary file that cannot be removed is harmless.
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use io::ErrorKind::{NotFound, PermissionDenied};

    #[test]
    fn only_a_busy_file_is_retried() {
        for (kind, expected_attempt_count) in [(PermissionDenied, 3), (NotFound, 1)] {
            let mut attempt_count = 0;
            let result = retry_while_busy(|| {
                attempt_count += 1;
                if attempt_count < 3 { Err(kind.into()) } else { Ok(()) }
            });
            assert_eq!((result.is_ok(), attempt_count), (kind == PermissionDenied, expected_attempt_count));
        }
    }
}
