//! Finds the image files under a path.

use super::containers::Content;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use walkdir::WalkDir;

/// A file that may be an image.
#[derive(Clone)]
pub struct Candidate {
    /// For a member of an archive, the archive's path followed by the member's.
    pub path: PathBuf,
    /// Whether it was named on its own or has an image's extension, so that other content is an error.
    pub must_be_image: bool,
    pub(super) content: Content,
}

pub(super) enum WalkEntry {
    File(Candidate),
    Directory(PathBuf),
}

/// Directories in which file servers and photo managers keep thumbnails or deleted files.
const THUMBNAIL_DIRECTORIES: [&str; 6] = ["@eaDir", "@__thumb", "@Recycle", "#recycle", "#snapshot", "$RECYCLE.BIN"];

/// Whether to enter `THUMBNAIL_DIRECTORIES`.
#[derive(Clone, Copy, PartialEq)]
pub enum Thumbnails {
    Skip,
    Include,
}

/// Whether a directory entry is one that systems and archivers create.
pub fn is_hidden(name: &OsStr, thumbnails: Thumbnails) -> bool {
    name.as_encoded_bytes().starts_with(b".")
        || name == "__MACOSX"
        || thumbnails == Thumbnails::Skip && is_thumbnail_directory(name)
}

pub(super) fn is_thumbnail_directory(name: &OsStr) -> bool {
    THUMBNAIL_DIRECTORIES.iter().any(|directory| name == *directory)
}

/// Depth first, by name, following links but not loops.
pub fn find_candidates(root: &Path, thumbnails: Thumbnails) -> impl Iterator<Item = Candidate> + use<> {
    walk(WalkDir::new(root).sort_by_file_name(), thumbnails).filter_map(|entry| match entry {
        WalkEntry::File(file) => Some(file),
        WalkEntry::Directory(_) => None,
    })
}

/// In the order that `walker` is set to.
pub(super) fn walk(walker: WalkDir, thumbnails: Thumbnails) -> impl Iterator<Item = WalkEntry> + use<> {
    let entries = walker.follow_links(true).into_iter();
    entries.filter_entry(move |entry| entry.depth() == 0 || !is_hidden(entry.file_name(), thumbnails)).filter_map(
        move |entry| match entry {
            Ok(entry) if entry.file_type().is_dir() => Some(WalkEntry::Directory(entry.into_path())),
            Ok(entry) => {
                let must_be_image = entry.depth() == 0 || has_image_extension(entry.path());
                let is_file = entry.file_type().is_file();
                let file = Candidate { path: entry.into_path(), must_be_image, content: Content::Disk };
                is_file.then_some(WalkEntry::File(file))
            }
            Err(error) => {
                let path = error.path()?;
                let is_dangling_link = path.is_symlink() && !path.exists() && !has_image_extension(path);
                let is_ignored = error.depth() > 0
                    && (is_dangling_link || path.file_name().is_some_and(|name| is_hidden(name, thumbnails)));
                let cause = error.io_error().filter(|_| !is_ignored)?;
                let content = Content::Unavailable(format!("cannot open it: {cause}").into());
                Some(WalkEntry::File(Candidate { path: path.into(), must_be_image: true, content }))
            }
        },
    )
}

pub fn has_image_extension(path: &Path) -> bool {
    const UNSUPPORTED_EXTENSIONS: [&str; 6] = ["dcm", "heic", "heif", "jp2", "jxl", "mpo"];
    path.extension().and_then(image::ImageFormat::from_extension).is_some()
        || has_extension(path, &UNSUPPORTED_EXTENSIONS)
}

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    path.extension().is_some_and(|extension| extensions.iter().any(|other| extension.eq_ignore_ascii_case(other)))
}
