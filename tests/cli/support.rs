//! A temporary directory to run the binary in, and generated inputs.

use image::{Rgb, RgbImage};
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

pub const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
/// A network that learns the shapes in about a second.
pub const SMALL: &str = "--set model.widths=[16,32,32]";
/// For tests of what is stored, not of what is learned.
pub const TINY: &str = "--set model.widths=[16,16] --set data.size=12";

pub struct TestDirectory(tempfile::TempDir);

pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl TestDirectory {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// With the released fixture as the only run.
    pub fn with_model() -> Self {
        let directory = Self::new();
        directory.copy_fixture("runs/fixture", &["config.toml", "model.safetensors", "summary.json"]);
        directory
    }

    pub fn copy_fixture(&self, subdirectory: &str, files: &[&str]) {
        files.iter().for_each(|file| {
            self.write(&format!("{subdirectory}/{file}"), fs::read(Path::new(FIXTURE).join(file)).unwrap())
        });
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn save_image(&self, name: &str, image: impl Into<image::DynamicImage>) {
        self.write(name, encode_image(image, image::ImageFormat::from_path(name).unwrap()));
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn read_text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    /// `program` in this directory, isolated from the real mirrors and the user's data and proxies.
    pub fn create_isolated_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).stdout(Stdio::piped()).stderr(Stdio::piped()).env("CIFAR_URL", "nowhere");
        for name in [
            "CIFAR_DATA_DIR",
            "CIFAR_CHECKSUMS",
            "ALL_PROXY",
            "HTTP_PROXY",
            "HTTPS_PROXY",
            "NO_PROXY",
            "SSL_CERT_FILE",
            "SSL_CERT_DIR",
        ] {
            command.env_remove(name).env_remove(name.to_lowercase());
        }
        command
    }

    /// Arguments are split at spaces. Unless they say otherwise, computing commands use the CPU.
    pub fn create_command(&self, arguments: &str) -> Command {
        let mut command = self.create_isolated_command(env!("CARGO_BIN_EXE_cifar"));
        command.args(arguments.split_whitespace());
        if ["train", "eval", "predict", "bench"].iter().any(|name| arguments.starts_with(name))
            && !arguments.contains("--backend")
        {
            command.args(["--backend", "cpu"]);
        }
        command
    }

    pub fn run(&self, arguments: &str) -> CommandOutput {
        self.create_command(arguments).output().unwrap().into()
    }

    #[track_caller]
    pub fn run_successfully(&self, arguments: &str) -> CommandOutput {
        self.run(arguments).assert_exit_code(0)
    }

    /// In `script`, `$0` is the binary.
    #[cfg(unix)]
    pub fn run_in_shell(&self, script: &str) -> CommandOutput {
        self.create_isolated_command("sh").args(["-c", script, env!("CARGO_BIN_EXE_cifar")]).output().unwrap().into()
    }

    #[cfg(unix)]
    pub fn send_signal(&self, child: &std::process::Child, name: &str) {
        self.run_in_shell(&format!("kill -{name} {}", child.id())).assert_exit_code(0);
    }

    #[cfg(unix)]
    #[track_caller]
    pub fn wait_for_file(&self, name: &str) {
        wait_until(|| self.path(name).exists());
    }

    /// Writes `count` images to each class directory. Their colour determines the class.
    pub fn create_class_directories(&self, root: &str, classes: &[&str], count: usize) {
        let seed = root.bytes().map(u64::from).sum::<u64>() << 20;
        for (label, class) in classes.iter().enumerate() {
            (0..count).for_each(|index| {
                self.save_image(
                    &format!("{root}/{class}/{index}.png"),
                    generate_image(label, seed + (label * count + index) as u64),
                )
            });
        }
    }
}

impl From<Output> for CommandOutput {
    fn from(output: Output) -> Self {
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked") && !stderr.contains("fatal failure"), "{stderr}");
        Self { code: output.status.code().unwrap_or(-1), stdout, stderr }
    }
}

impl CommandOutput {
    #[track_caller]
    pub fn assert_exit_code(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn assert_stderr_contains(self, phrases: &[&str]) -> Self {
        phrases.iter().for_each(|phrase| assert!(self.stderr.contains(phrase), "no `{phrase}` in: {}", self.stderr));
        self
    }

    #[track_caller]
    pub fn assert_stdout_contains(self, phrases: &[&str]) -> Self {
        phrases.iter().for_each(|phrase| assert!(self.stdout.contains(phrase), "no `{phrase}` in: {}", self.stdout));
        self
    }

    pub fn parse_json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn parse_json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

#[cfg(unix)]
#[track_caller]
pub fn wait_until(condition: impl Fn() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed().as_secs() < 60, "timed out");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

pub fn get_number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

pub fn encode_image(image: impl Into<image::DynamicImage>, format: image::ImageFormat) -> Vec<u8> {
    let mut bytes = std::io::Cursor::new(Vec::new());
    image.into().write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

/// 32x32 noise whose mean colour encodes `label`.
pub fn generate_image(label: usize, seed: u64) -> RgbImage {
    let mut random = fastrand::Rng::with_seed(seed);
    RgbImage::from_fn(32, 32, |_, _| Rgb([1, 3, 9].map(|digit| (label / digit % 3) as u8 * 90 + random.u8(..70))))
}

/// Records of `label_bytes` labels and planar pixels, cycling through `classes`.
pub fn generate_batch(records: usize, classes: usize, label_bytes: usize, seed: u64) -> Vec<u8> {
    let record = |index: usize| {
        let image = generate_image(index % classes, (seed << 20) + index as u64);
        let planes = (0..3).flat_map(|colour| image.pixels().map(move |pixel| pixel[colour]));
        [0].repeat(label_bytes - 1).into_iter().chain([(index % classes) as u8]).chain(planes).collect::<Vec<_>>()
    };
    (0..records).flat_map(record).collect()
}

/// A data set of three colours in CIFAR-10's layout.
pub fn generate_members() -> Vec<(String, Vec<u8>)> {
    let names = (1..=5).map(|number| format!("data_batch_{number}.bin")).chain(["test_batch.bin".into()]);
    let batches = names.zip(0..).map(|(name, seed)| (name, generate_batch(30, 3, 1, seed)));
    batches.chain([("batches.meta.txt".into(), b"dark\ndull\nred\n\n".into())]).collect()
}

pub fn create_archive(subdirectory: &str, members: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    for (name, bytes) in members {
        // Written raw, so that a test can hold names that the builder would refuse.
        let (mut header, path) = (tar::Header::new_gnu(), format!("{subdirectory}/{name}"));
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        builder.append(&header, &bytes[..]).unwrap();
    }
    builder.into_inner().unwrap().finish().unwrap()
}
