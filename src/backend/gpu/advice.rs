//! Explains why there is no GPU.

use super::Adapter;
use std::path::{Path, PathBuf};

/// The likely reason that no real GPU is among `adapters`, and the fix.
pub fn explain_missing_gpu(adapters: &[Adapter]) -> String {
    const LINUX_DRIVERS: &str = "Install the Vulkan driver: `mesa-vulkan-drivers` for AMD and Intel, or NVIDIA's own driver (in a container, also set NVIDIA_DRIVER_CAPABILITIES=all)";
    let found = if adapters.is_empty() {
        "No graphics adapter was found"
    } else {
        "Only a software adapter was found, which is slower than the CPU kernels"
    };
    let remedy = match std::env::consts::OS {
        "windows" => {
            "Install the current driver from the GPU's maker; Windows' own basic display driver cannot compute".into()
        }
        "macos" => "Metal is not available here, as in most virtual machines; run cifar on the Mac itself".into(),
        _ => {
            let nodes = list_device_nodes();
            let denied = |node: &&PathBuf| {
                std::fs::File::options()
                    .read(true)
                    .write(true)
                    .open(node)
                    .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
            };
            match nodes.iter().find(denied) {
                Some(node) => format!(
                    "There is no permission to use {}: run `sudo usermod -aG render,video $USER`, then log in again",
                    node.display()
                ),
                None if adapters.is_empty() && !has_vulkan_loader() => format!(
                    "There is no Vulkan loader: install `libvulkan1` (Debian, Ubuntu) or `vulkan-loader` (Fedora). Then: {LINUX_DRIVERS}"
                ),
                None if nodes.is_empty() => format!(
                    "The system shows no GPU device, so there is none, or it has no driver, or it is not passed into this container. If there is one: {LINUX_DRIVERS}"
                ),
                None => format!("A GPU is present but has no Vulkan driver. {LINUX_DRIVERS}"),
            }
        }
    };
    format!("{found}. {remedy}.")
}

fn find_files(directory: &str, prefix: &str) -> Vec<PathBuf> {
    let entries = Path::new(directory).read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path()).collect()
}

fn list_device_nodes() -> Vec<PathBuf> {
    [find_files("/dev/dri", "renderD"), find_files("/dev", "nvidiactl")].concat()
}

fn has_vulkan_loader() -> bool {
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let search_path = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    let mut directories =
        [multiarch.as_str(), "/usr/lib64", "/usr/lib", "/usr/local/lib"].into_iter().chain(search_path.split(':'));
    directories.any(|directory| Path::new(directory).join("libvulkan.so.1").exists())
}
