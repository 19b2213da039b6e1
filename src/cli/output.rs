//! Opens the files that output options name, and refuses those whose replacement would lose data.

use crate::dataset::walk::has_image_extension;
use crate::dataset::{is_published_file_name, is_source_file};
use crate::error::usage;
use crate::export::is_exported_state_dict;
use crate::files::{AtomicFile, OutputFile, create_write_error, resolve_links, trace_links};
use crate::run::RunDirectory;
use anyhow::Result;
use same_file::{Handle, is_same_file};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

/// The outputs of one command.
pub struct Outputs {
    inputs: Vec<PathBuf>,
    opened_paths: Vec<PathBuf>,
    /// Whether an earlier export may be replaced.
    is_export: bool,
}

impl Outputs {
    /// `inputs` are the paths that the command reads.
    pub fn new(inputs: impl IntoIterator<Item: Into<PathBuf>>) -> Self {
        Self { inputs: inputs.into_iter().map(Into::into).collect(), opened_paths: Vec::new(), is_export: false }
    }

    pub fn for_export(model_path: &Path) -> Self {
        Self { is_export: true, ..Self::new(RunDirectory::for_model(model_path).list_inputs()) }
    }

    pub fn open(&mut self, path: &Path) -> Result<OutputFile> {
        let target = resolve_links(path);
        if let Some(description) = self.describe_protected_file(&target) {
            return Err(usage!(
                "refusing to replace {}, which is {description}; choose another output name",
                path.display()
            ));
        }
        self.opened_paths.push(target);
        // Opening a FIFO to identify it would block, so only regular files are compared.
        let is_stdout = path == Path::new("/dev/stdout")
            || path.is_file()
                && Handle::from_path(path).is_ok_and(|file| Handle::stdout().is_ok_and(|stdout| stdout == file));
        if is_stdout {
            return Ok(OutputFile::Stream(Box::new(std::io::stdout())));
        }
        let is_descriptor = trace_links(path).any(|link| link.starts_with("/dev/fd") || link.starts_with("/proc"));
        if is_descriptor || path.metadata().is_ok_and(|metadata| !metadata.is_file() && !metadata.is_dir()) {
            let stream = File::options().append(true).open(path).map_err(|error| create_write_error(path, error))?;
            return Ok(OutputFile::Stream(Box::new(stream)));
        }
        AtomicFile::create(path).map(OutputFile::Atomic)
    }

    /// `target` has no symbolic links.
    fn describe_protected_file(&self, target: &Path) -> Option<&'static str> {
        if self.opened_paths.iter().any(|path| path == target) {
            return Some("another output of this command");
        }
        if RunDirectory::owns_file(target) {
            return Some("a run's file");
        }
        if !target.is_file() {
            return None;
        }
        if self.is_export && std::fs::read(target).is_ok_and(|bytes| is_exported_state_dict(&bytes)) {
            return None;
        }
        let mut header = Vec::new();
        // An unreadable file is judged by its name alone.
        let _ = File::open(target).and_then(|file| file.take(64).read_to_end(&mut header));
        let has_extension = |name| target.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(name));
        // A safetensors file starts with its header's length, as 64 bits, and then that JSON object.
        if header.get(4..10) == Some(b"\0\0\0\0{\"")
            || has_extension("safetensors")
            || has_extension("onnx") && !self.is_export
        {
            Some("a model")
        } else if has_image_extension(target) || image::guess_format(&header).is_ok() {
            Some("an image")
        } else if target.file_name().and_then(|name| name.to_str()).is_some_and(is_published_file_name)
            || is_source_file(target)
                && self.inputs.iter().any(|input| input.is_dir() && target.starts_with(resolve_links(input)))
        {
            Some("a data set's file")
        } else {
            let is_input = |input: &PathBuf| input.is_file() && is_same_file(input, target).unwrap_or(false);
            self.inputs.iter().any(is_input).then_some("an input of this command")
        }
    }
}
