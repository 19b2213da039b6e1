//! Reads files from disk and from zip and tar archives. It writes no file, so a member's path cannot escape.

use super::tree::{Directory, Entry};
use super::walk::{Candidate, Thumbnails, has_extension, has_image_extension, is_hidden};
use crate::memory::check_host_memory;
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::{Component, Path};
use std::sync::Arc;
use zip::ZipArchive;
use zip::result::ZipError;

const MAX_MEMBER_BYTES: u64 = 4 << 30;
/// A tar archive has no index, so it is unpacked into memory.
const MAX_TAR_BYTES: u64 = 16 << 30;
const MAX_ZIP_BYTES: u64 = 256 << 30;
const MAX_MEMBER_DEPTH: usize = 64;
const UNPACK_REMEDY: &str = "Unpack the archive, and name the directory";

#[derive(Clone)]
pub enum Content {
    Disk,
    Memory(Bytes),
    Zip {
        archive: Arc<ZipArchive<Cursor<Bytes>>>,
        index: usize,
    },
    /// The message of the error that reading gives.
    Unavailable(Arc<str>),
}

impl Candidate {
    pub(super) fn from_path(path: &Path) -> Self {
        Self { path: path.into(), must_be_image: has_image_extension(path), content: Content::Disk }
    }

    pub(super) fn with_reader<T>(&self, read: impl FnOnce(&mut dyn Read) -> Result<T>) -> Result<T> {
        match &self.content {
            Content::Disk => read(&mut File::open(&self.path).context("cannot open it")?),
            Content::Memory(bytes) => read(&mut &bytes[..]),
            Content::Zip { archive, index } => {
                let mut archive = ZipArchive::clone(archive);
                let member = archive.by_index(*index).map_err(|error| describe_zip_error(&error))?;
                // One byte more, so that the reader reaches the end and verifies the checksum.
                let limit = member.size() + 1;
                read(&mut member.take(limit))
            }
            Content::Unavailable(message) => bail!("{message}"),
        }
    }

    /// The whole content. A file on disk is mapped.
    pub(super) fn read_all(&self) -> Result<Bytes> {
        let read = || match &self.content {
            Content::Disk => map_file(&self.path),
            Content::Memory(bytes) => Ok(bytes.clone()),
            Content::Zip { archive, index } if let Some(bytes) = slice_stored_member(archive, *index) => Ok(bytes),
            content => {
                let mut bytes = Vec::new();
                if let Content::Zip { archive, index } = content {
                    let size = archive.by_index_data(*index)?.size();
                    check_host_memory(size as f64, "unpacking it", UNPACK_REMEDY)?;
                    bytes.try_reserve_exact(size as usize)?;
                }
                self.with_reader(|reader| reader.read_to_end(&mut bytes).context("it is damaged; fetch it again"))?;
                Ok(bytes.into())
            }
        };
        read().with_context(|| format!("cannot read {}", self.path.display()))
    }
}

/// An uncompressed member without a copy. `None` if it is compressed or damaged.
fn slice_stored_member(archive: &ZipArchive<Cursor<Bytes>>, index: usize) -> Option<Bytes> {
    let (bytes, mut archive) = (archive.clone().into_inner().into_inner(), archive.clone());
    let member =
        archive.by_index_raw(index).ok().filter(|member| member.compression() == zip::CompressionMethod::Stored)?;
    let content = bytes.get(member.data_start()? as usize..)?.get(..member.size() as usize)?;
    (crc32fast::hash(content) == member.crc32()).then(|| bytes.slice_ref(content))
}

#[allow(unsafe_code)]
fn map_file(path: &Path) -> Result<Bytes> {
    let file = File::open(path)?;
    // SAFETY: The map is only read. Its contract is that no other process changes or truncates the file meanwhile.
    match unsafe { memmap2::Mmap::map(&file) } {
        Ok(map) if !map.is_empty() => Ok(Bytes::from_owner(map)),
        // Pipes and some network file systems cannot be mapped.
        _ => {
            let mut bytes = Vec::new();
            (&file).read_to_end(&mut bytes)?;
            Ok(bytes.into())
        }
    }
}

fn describe_zip_error(error: &ZipError) -> anyhow::Error {
    match error {
        ZipError::UnsupportedArchive(_) | ZipError::CompressionMethodNotSupported(_) => {
            anyhow!("this kind of zip archive is not supported ({error}). {UNPACK_REMEDY}")
        }
        _ => anyhow!("it is not a complete zip archive ({error}); fetch it again"),
    }
}

pub fn has_archive_extension(path: &Path) -> bool {
    has_extension(path, &["zip", "tar", "tgz"]) || path.to_string_lossy().to_lowercase().ends_with(".tar.gz")
}

/// The members of `file`, whose content is `bytes`. `None` if it is not a zip or tar archive.
pub fn open_archive(file: &Path, bytes: &Bytes) -> Result<Option<Directory>> {
    if bytes.starts_with(b"PK") {
        read_zip(file, bytes.clone()).with_context(|| format!("cannot read {}", file.display())).map(Some)
    } else if bytes.starts_with(b"\x1f\x8b") {
        read_tar(file, MultiGzDecoder::new(&bytes[..])).map(Some)
    } else if bytes.get(257..262) == Some(b"ustar") || has_extension(file, &["tar"]) {
        read_tar(file, &bytes[..]).map(Some)
    } else {
        Ok(None)
    }
}

/// Adds the file `name` of an archive to its `tree`, unless it is hidden.
fn add_member(tree: &mut Directory, name: &str, size: u64, read: impl FnOnce() -> Result<Content>) -> Result<()> {
    let name = name.replace('\\', "/");
    let components = Path::new(&name).components().filter(|component| matches!(component, Component::Normal(_)));
    let names: Vec<_> = components.map(Component::as_os_str).collect();
    if names.iter().any(|name| is_hidden(name, Thumbnails::Skip)) {
        return Ok(());
    }
    let path = names.iter().fold(tree.path.clone(), |mut path, name| {
        path.push(name);
        path
    });
    ensure!(size <= MAX_MEMBER_BYTES, "{} is larger than the limit of 4 GiB a member. {UNPACK_REMEDY}", path.display());
    ensure!(names.len() <= MAX_MEMBER_DEPTH, "{} is more than {MAX_MEMBER_DEPTH} directories deep", path.display());
    let file = Candidate { must_be_image: has_image_extension(&path), path, content: read()? };
    tree.insert(&names, Some(Entry::File(file)));
    Ok(())
}

fn read_zip(path: &Path, bytes: Bytes) -> Result<Directory> {
    let archive = Arc::new(ZipArchive::new(Cursor::new(bytes)).map_err(|error| describe_zip_error(&error))?);
    let (mut tree, mut total_size) = (Directory::new(path.into()), 0u64);
    for index in 0..archive.len() {
        let member = archive.by_index_data(index)?;
        total_size = total_size.saturating_add(member.size());
        ensure!(total_size <= MAX_ZIP_BYTES, "it unpacks to more than the limit of 256 GiB. {UNPACK_REMEDY}");
        ensure!(!member.encrypted(), "encrypted zip archives are not supported. {UNPACK_REMEDY}");
        #[allow(deprecated)]
        if let zip::CompressionMethod::Unsupported(method) = member.compression() {
            return Err(describe_zip_error(&ZipError::CompressionMethodNotSupported(method)));
        }
        // macOS writes UTF-8 names without the flag that says so.
        let name = str::from_utf8(member.name_raw()).map_or_else(|_| member.name(), |name| Ok(name.into()))?;
        if !name.ends_with(['/', '\\']) {
            add_member(&mut tree, &name, member.size(), || Ok(Content::Zip { archive: archive.clone(), index }))?;
        }
    }
    Ok(tree)
}

fn read_tar(path: &Path, reader: impl Read) -> Result<Directory> {
    let describe_damage = || format!("{} is not a complete .tar.gz archive; fetch it again", path.display());
    let mut archive = tar::Archive::new(io::BufReader::with_capacity(1 << 16, reader).take(2 * MAX_TAR_BYTES));
    let (mut tree, mut contents) = (Directory::new(path.into()), HashMap::new());
    let (mut total_size, mut checked_size) = (0u64, 0);
    for entry in archive.entries().with_context(describe_damage)? {
        let mut entry = entry.with_context(describe_damage)?;
        let (name, size) = (String::from_utf8_lossy(&entry.path_bytes()).into_owned(), entry.size());
        let kind = entry.header().entry_type();
        total_size = total_size.saturating_add(size);
        let check_total = |checked_size: &mut u64| {
            let path = path.display();
            ensure!(total_size <= MAX_TAR_BYTES, "{path} unpacks to more than the limit of 16 GiB. {UNPACK_REMEDY}");
            if total_size > *checked_size + *checked_size / 8 {
                *checked_size = total_size;
                check_host_memory(total_size as f64, &format!("unpacking {path}"), UNPACK_REMEDY)?;
            }
            Ok(())
        };
        if kind.is_file() {
            add_member(&mut tree, &name, size, || {
                check_total(&mut checked_size)?;
                let mut bytes = Vec::new();
                bytes.try_reserve_exact(size as usize)?;
                entry.read_to_end(&mut bytes).with_context(describe_damage)?;
                ensure!(bytes.len() as u64 == size, describe_damage());
                let content = Content::Memory(bytes.into());
                contents.insert(name.clone(), content.clone());
                Ok(content)
            })?;
        } else if let Some(target) = entry.link_name_bytes() {
            let content = contents.get(&*String::from_utf8_lossy(&target)).filter(|_| kind.is_hard_link()).cloned();
            if content.is_some() || has_image_extension(name.as_ref()) {
                let message = format!("it is a link, which is not followed within an archive. {UNPACK_REMEDY}");
                add_member(&mut tree, &name, 0, || Ok(content.unwrap_or(Content::Unavailable(message.into()))))?;
            }
        }
    }
    // Gzip's own checksum comes last.
    io::copy(&mut archive.into_inner(), &mut io::sink()).with_context(describe_damage)?;
    Ok(tree)
}

/// Replaces each archive in `tree` that `is_selected` accepts by a directory of its members.
pub fn expand_archives(tree: &mut Directory, is_selected: impl Fn(&Path) -> bool) -> Result<()> {
    let archives: Vec<_> = tree.find_files(&|file| is_selected(&file.path)).into_iter().cloned().collect();
    for file in archives {
        let members = open_archive(&file.path, &file.read_all()?)?
            .with_context(|| format!("{} is not a zip or tar archive; fetch it again", file.path.display()))?;
        let relative_path = file.path.strip_prefix(&tree.path).unwrap_or(&file.path);
        tree.insert(&Vec::from_iter(relative_path), Some(Entry::Directory(members)));
    }
    Ok(())
}
