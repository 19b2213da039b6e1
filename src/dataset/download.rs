//! Fetches one file from the first mirror that delivers it.

use super::hex;
use super::http::{IO_TIMEOUT, create_agent};
use crate::files::{create_write_error, rename};
use crate::monitor::{Monitor, ProgressUnit};
use anyhow::{Result, anyhow, bail};
use sha2::{Digest, Sha256};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Measured over windows of `IO_TIMEOUT`. Below this the archive would take over a quarter of an hour.
const MIN_BYTES_PER_SECOND: f64 = 180_000.0;
/// Maximum number of consecutive attempts that download no new bytes.
const MAX_ATTEMPTS: u32 = 3;
/// Several times the largest archive.
const MAX_BYTES: u64 = 1 << 30;

enum Failure {
    /// Throughput, in bytes per second, is below `MIN_BYTES_PER_SECOND`.
    Slow(f64),
    /// A retry may succeed.
    Transient(anyhow::Error),
    /// Only another mirror may succeed.
    Permanent(anyhow::Error),
    /// A local I/O error, which ends the download.
    Local(io::Error),
}

/// Saves the first download that `accept` takes as `destination`.
pub fn download<T>(
    urls: &[String],
    destination: &Path,
    accept: impl Fn(&Path) -> Result<T>,
    monitor: &dyn Monitor,
) -> Result<T> {
    // Mirrors pack the same members differently, so each resumes only its own bytes.
    let get_partial_path =
        |url: &String| destination.with_extension(format!("{}.part", hex(&Sha256::digest(url)[..4])));
    let mut queue: Vec<_> = urls.iter().rev().map(|url| (url, urls.len() > 1)).collect();
    let agent = &create_agent()?;
    let mut slow = Vec::new();
    let mut failures = Vec::new();
    while let Some((url, has_fallback)) = queue.pop() {
        let transfer = Transfer { agent, url, partial: get_partial_path(url), has_fallback, monitor };
        monitor.log_status(&format!("Downloading {}", transfer.redact_url()));
        let outcome = transfer.fetch_and_check(&accept);
        monitor.end_task();
        match outcome {
            Ok(accepted) => {
                rename(&transfer.partial, destination)?;
                urls.iter().for_each(|url| drop(fs::remove_file(get_partial_path(url))));
                return Ok(accepted);
            }
            Err(Failure::Local(error)) => return Err(create_write_error(&transfer.partial, error)),
            Err(Failure::Slow(rate)) => {
                monitor
                    .log_note(&format!("this mirror serves only {:.0} kB/s; looking for a faster one.", rate / 1000.0));
                slow.push((rate, url));
            }
            Err(Failure::Transient(error) | Failure::Permanent(error)) => {
                failures.push(format!("  {}: {error:#}", transfer.redact_url()))
            }
        }
        if queue.is_empty() {
            // Retry the slow mirrors, fastest first, without the throughput limit.
            slow.sort_by(|a, b| a.0.total_cmp(&b.0));
            queue.extend(slow.drain(..).map(|(_, url)| (url, false)));
        }
    }
    bail!("{}", failures.join("\n"))
}

struct Transfer<'a> {
    agent: &'a ureq::Agent,
    url: &'a str,
    partial: PathBuf,
    /// Whether throughput below `MIN_BYTES_PER_SECOND` aborts the transfer.
    has_fallback: bool,
    monitor: &'a dyn Monitor,
}

impl Transfer<'_> {
    /// The URL without its credentials and query.
    fn redact_url(&self) -> String {
        match self.url.parse::<ureq::http::Uri>() {
            Ok(uri) if uri.scheme().is_some() => {
                let host = uri.authority().and_then(|authority| authority.as_str().rsplit('@').next());
                format!("{}://{}{}", uri.scheme_str().unwrap_or_default(), host.unwrap_or_default(), uri.path())
            }
            _ => "an address that is not a URL".into(),
        }
    }

    fn get_downloaded_bytes(&self) -> u64 {
        fs::metadata(&self.partial).map_or(0, |metadata| metadata.len())
    }

    fn fetch_and_check<T>(&self, accept: &impl Fn(&Path) -> Result<T>) -> Result<T, Failure> {
        loop {
            let is_resumed = self.get_downloaded_bytes() > 0;
            self.fetch_with_retries()?;
            let error = match accept(&self.partial) {
                Ok(accepted) => return Ok(accepted),
                Err(error) => error,
            };
            fs::remove_file(&self.partial).map_err(Failure::Local)?;
            // The resumed prefix may be the corrupt part, so restart once from offset 0.
            if !is_resumed {
                return Err(Failure::Permanent(error));
            }
        }
    }

    fn fetch_with_retries(&self) -> Result<(), Failure> {
        let (mut max_offset, mut failure_count) = (self.get_downloaded_bytes(), 0);
        loop {
            match self.fetch() {
                Err(Failure::Transient(error)) => {
                    failure_count = if self.get_downloaded_bytes() > max_offset { 1 } else { failure_count + 1 };
                    max_offset = max_offset.max(self.get_downloaded_bytes());
                    if failure_count == MAX_ATTEMPTS {
                        return Err(Failure::Transient(error));
                    }
                    std::thread::sleep(Duration::from_millis(200) * failure_count);
                }
                outcome => return outcome,
            }
        }
    }

    fn fetch(&self) -> Result<(), Failure> {
        let mut request = self.agent.get(self.url);
        if self.get_downloaded_bytes() > 0 {
            request = request.header("Range", format!("bytes={}-", self.get_downloaded_bytes()));
        }
        let response = match request.call() {
            Ok(response) => response,
            // Range Not Satisfiable: the partial file is already complete.
            Err(ureq::Error::StatusCode(416)) if self.get_downloaded_bytes() > 0 => return Ok(()),
            Err(error) => return Err(self.classify_error(error)),
        };
        let resumed = response.status() == 206;
        let mut offset = if resumed { self.get_downloaded_bytes() } else { 0 };
        let mut file = File::options()
            .create(true)
            .write(true)
            .append(resumed)
            .truncate(!resumed)
            .open(&self.partial)
            .map_err(Failure::Local)?;
        let total = response.body().content_length().map_or(0, |length| length.saturating_add(offset));
        self.monitor.begin_task("downloading", ProgressUnit::Bytes, offset, total);

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 1 << 16];
        let (mut window_start, mut window_offset) = (Instant::now(), offset);
        loop {
            let count = body.read(&mut buffer).map_err(|error| self.classify_error(error.into()))?;
            if count == 0 {
                return Ok(());
            }
            file.write_all(&buffer[..count]).map_err(Failure::Local)?;
            offset += count as u64;
            self.monitor.advance_task(count as u64);
            if offset.max(total) > MAX_BYTES {
                drop(file);
                fs::remove_file(&self.partial).map_err(Failure::Local)?;
                return Err(Failure::Permanent(anyhow!("the file is far larger than the data set")));
            }
            if window_start.elapsed() > IO_TIMEOUT {
                let rate = (offset - window_offset) as f64 / window_start.elapsed().as_secs_f64();
                if self.has_fallback && rate < MIN_BYTES_PER_SECOND {
                    return Err(Failure::Slow(rate));
                }
                (window_start, window_offset) = (Instant::now(), offset);
            }
        }
    }

    fn classify_error(&self, error: ureq::Error) -> Failure {
        use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        let is_transient = match &error {
            ureq::Error::StatusCode(status) => matches!(status, 408 | 429 | 500..),
            ureq::Error::Io(error) => {
                matches!(error.kind(), UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe)
            }
            // Retry after a timeout only if no other mirror remains.
            ureq::Error::Timeout(_) => !self.has_fallback && self.get_downloaded_bytes() > 0,
            _ => false,
        };
        if is_transient { Failure::Transient(error.into()) } else { Failure::Permanent(error.into()) }
    }
}
