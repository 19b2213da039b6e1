//! Checks estimated allocations against the host's memory limit.

use crate::error::usage;
use anyhow::Result;
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};

/// Smaller allocations skip the check, because querying the limit is slow.
const MIN_CHECKED_BYTES: f64 = 256e6;

/// Fails if the job in `description` needs more `bytes` than the machine, or this process's cgroup, has.
pub fn check_host_memory(bytes: f64, description: &str, remedy: &str) -> Result<()> {
    if bytes < MIN_CHECKED_BYTES {
        return Ok(());
    }
    let Some(total) = get_memory_limit().map(|limit| limit as f64) else { return Ok(()) };
    if bytes > total {
        return Err(usage!(
            "{description} would need about {:.1} GB of memory, and this process may use {:.1} GB. {remedy}",
            bytes / 1e9,
            total / 1e9
        ));
    }
    Ok(())
}

/// The smallest of the machine's memory, the container's limit, and the limit that Slurm or systemd set on this process.
fn get_memory_limit() -> Option<u64> {
    let refresh_kind = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let mut system = System::new_with_specifics(refresh_kind).ok()?;
    let process_limits = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    let limits = [process_limits, system.cgroup_limits()].into_iter().flatten();
    Some(limits.map(|limits| limits.total_memory).fold(system.total_memory(), u64::min))
}
