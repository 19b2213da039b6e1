//! Fetches weights from Hugging Face into the cache that its own tools use.

use super::state_dict::TimmPreprocessing;
use crate::config::Filter;
use crate::dataset::{create_agent, download, hex};
use crate::error::usage;
use crate::files;
use crate::monitor::Monitor;
use anyhow::{Context, Result, anyhow, ensure};
use sha2::{Digest, Sha256};
use std::env;
use std::path::{Path, PathBuf};

pub const PREFIX: &str = "hf:";
pub(super) const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_REVISION: &str = "main";
const COMMIT_LEN: usize = 40;
const SHA256_LEN: usize = 64;

struct PinnedModel {
    repository: &'static str,
    commit: &'static str,
    /// Of its weights.
    sha256: &'static str,
    /// As its `config.json` has it.
    preprocessing: TimmPreprocessing,
}

const A1_PREPROCESSING: TimmPreprocessing =
    TimmPreprocessing { interpolation: Filter::Bicubic, crop_pct: 0.95, ..TimmPreprocessing::TORCHVISION };

const PINNED_MODELS: [PinnedModel; 3] = [
    PinnedModel {
        repository: "timm/resnet18.tv_in1k",
        commit: "bbd144b3e5565108aad885f145491d11bc6ce807",
        sha256: "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
        preprocessing: TimmPreprocessing::TORCHVISION,
    },
    PinnedModel {
        repository: "timm/resnet18.a1_in1k",
        commit: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        sha256: "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
        preprocessing: A1_PREPROCESSING,
    },
    PinnedModel {
        repository: "timm/resnet34.a1_in1k",
        commit: "0e8757122c4c09b15fb9300c0fd09b3fe89e28bf",
        sha256: "829a220f9529d2b1ffdc8719d3273463001e0daf411eaf1916865d9db62c0ed2",
        preprocessing: A1_PREPROCESSING,
    },
];

/// The `model.init` of the first pinned model with this `model.architecture`.
pub fn find_default_weights(architecture: &str) -> Option<String> {
    let has_architecture = |model: &&PinnedModel| model.repository.starts_with(&format!("timm/{architecture}."));
    PINNED_MODELS.iter().find(has_architecture).map(|model| format!("{PREFIX}{}", model.repository))
}

/// `name` is `OWNER/NAME` or `OWNER/NAME@REVISION`. Returns the path of the weights in the cache.
pub(super) fn fetch_model(name: &str, monitor: &dyn Monitor) -> Result<(PathBuf, TimmPreprocessing)> {
    let (name, revision) = name.split_once('@').map_or((name, None), |(name, revision)| (name, Some(revision)));
    let parts: Vec<_> = name.split('/').collect();
    if parts.len() != 2 || !parts.into_iter().chain(revision).all(is_valid_name) {
        return Err(usage!(
            "model.init must be {PREFIX}OWNER/NAME or {PREFIX}OWNER/NAME@REVISION, such as {PREFIX}{}",
            PINNED_MODELS[0].repository
        ));
    }
    let repository = Repository::new(name, monitor)?;
    let is_requested =
        |model: &&PinnedModel| model.repository == name && revision.is_none_or(|revision| revision == model.commit);
    if let Some(model) = PINNED_MODELS.iter().find(is_requested) {
        return Ok((repository.fetch_file(model.commit, WEIGHTS, Some(model.sha256))?, model.preprocessing));
    }
    let (commit, sha256) = repository.resolve_revision(revision.unwrap_or(DEFAULT_REVISION))?;
    let weights = repository.fetch_file(&commit, WEIGHTS, sha256.as_deref())?;
    Ok((weights, super::read_timm_config(&repository.fetch_file(&commit, CONFIG, None)?)?))
}

/// Whether `name` is safe as a component of a URL and of a path.
fn is_valid_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "._-".contains(character))
}

fn is_hexadecimal(text: &str, len: usize) -> bool {
    text.len() == len && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn get_variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn check_online() -> Result<()> {
    let is_true = |value: String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
    ensure!(!get_variable("HF_HUB_OFFLINE").is_some_and(is_true), "  HF_HUB_OFFLINE is set");
    Ok(())
}

struct Repository<'a> {
    name: &'a str,
    /// Its directory in the cache.
    directory: PathBuf,
    monitor: &'a dyn Monitor,
}

impl<'a> Repository<'a> {
    fn new(name: &'a str, monitor: &'a dyn Monitor) -> Result<Self> {
        let get_path = |variable| env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
        let find_user_cache = || get_path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let find_home = || get_path("HF_HOME").or_else(|| Some(find_user_cache()?.join("huggingface")));
        let cache = get_path("HF_HUB_CACHE").or_else(|| Some(find_home()?.join("hub")));
        let cache = cache.context("there is no home directory to keep pretrained weights in; set HF_HOME")?;
        Ok(Self { name, directory: cache.join(format!("models--{}", name.replace('/', "--"))), monitor })
    }

    fn format_url(&self, endpoint: &str, revision: &str, file: &str) -> String {
        format!("{}/{}/resolve/{revision}/{file}", endpoint.trim_end_matches('/'), self.name)
    }

    fn get_download_url(&self, revision: &str, file: &str) -> String {
        self.format_url(get_variable("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT), revision, file)
    }

    /// The commit, and the SHA-256 of its weights if the server was asked. A cached answer is never refreshed, so
    /// that a repeated run starts from the same weights.
    fn resolve_revision(&self, revision: &str) -> Result<(String, Option<String>)> {
        let reference = self.directory.join("refs").join(revision);
        let cached = files::read_text(&reference).map_or(revision.into(), |text| text.trim().to_owned());
        if is_hexadecimal(&cached, COMMIT_LEN) && self.get_snapshot_path(&cached, WEIGHTS).exists() {
            return Ok((cached, None));
        }
        let request = || {
            check_online()?;
            // The headers are those of the hub's own response, not of the storage that it redirects to.
            let request = create_agent()?.head(self.get_download_url(revision, WEIGHTS));
            request.config().max_redirects(0).build().call().map_err(|error| anyhow!("  {error}"))
        };
        let response = request().map_err(|error| self.explain_failure(error, revision, WEIGHTS, None))?;
        let get_header = |name: &str, len: usize| {
            let value = response.headers().get(name)?.to_str().ok()?.trim_matches('"');
            is_hexadecimal(value, len).then(|| value.to_lowercase())
        };
        let commit = get_header("x-repo-commit", COMMIT_LEN).with_context(|| {
            format!("the server names no commit for {}; check its spelling, and HF_ENDPOINT", self.name)
        })?;
        if commit != revision {
            files::create_directory(&self.directory.join("refs"))?;
            files::write_atomically(&reference, commit.as_bytes())?;
        }
        Ok((commit, get_header("x-linked-etag", SHA256_LEN).or_else(|| get_header("etag", SHA256_LEN))))
    }

    fn get_snapshot_path(&self, commit: &str, file: &str) -> PathBuf {
        self.directory.join("snapshots").join(commit).join(file)
    }

    fn fetch_file(&self, commit: &str, file: &str, sha256: Option<&str>) -> Result<PathBuf> {
        let path = self.get_snapshot_path(commit, file);
        let verify = |path: &Path| {
            let Some(expected) = sha256 else { return Ok(()) };
            ensure!(hex(&Sha256::digest(std::fs::read(path)?)) == expected, "it has the wrong SHA-256");
            Ok(())
        };
        let download_once = || {
            check_online()?;
            files::create_directory(path.parent().unwrap_or(&self.directory))?;
            // Concurrent runs would share a partial file. A file system without locks still works for one.
            let lock = files::open_lock(&self.directory.join(".cifar.lock"))?;
            let _ = lock.lock();
            if path.exists() {
                return verify(&path);
            }
            download(&[self.get_download_url(commit, file)], &path, verify, self.monitor)
        };
        if path.exists() {
            verify(&path).with_context(|| format!("cannot use {}; delete it to download it again", path.display()))?;
        } else {
            download_once().map_err(|error| self.explain_failure(error, commit, file, Some(&path)))?;
        }
        Ok(path)
    }

    /// Says which file to fetch by other means, and where to put it.
    fn explain_failure(&self, error: anyhow::Error, revision: &str, file: &str, path: Option<&Path>) -> anyhow::Error {
        let url = self.format_url(DEFAULT_ENDPOINT, revision, file);
        let remedy = path.map_or("pass its path to --init".into(), |path| format!("save it as\n  {}", path.display()));
        anyhow!("cannot download {file} of {}:\n{error:#}\nFetch\n  {url}\nand {remedy}", self.name)
    }
}
