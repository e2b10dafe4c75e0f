//! How much memory this process may use.

use rustix::process::{Resource, getrlimit};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The least of what the machine has, what the container allows, and the process's own limits.
pub fn available() -> usize {
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    limits.into_iter().flatten().chain(of_machine_or_container()).min().map_or(usize::MAX, |bytes| bytes as usize)
}

fn of_machine_or_container() -> Option<u64> {
    let mut system = System::new().ok()?;
    let this = sysinfo::get_current_pid().ok()?;
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[this]), false, ProcessRefreshKind::nothing());
    let container = system.process(this).and_then(|process| process.cgroup_limits()).or_else(|| system.cgroup_limits());
    Some(container.map_or(system.total_memory(), |limits| limits.total_memory))
}
