//! Reads the CPU quotas of a process's cgroups.
//!
//! A quota limits the total time of all processes in a cgroup and its descendants (the kernel's
//! `Documentation/scheduler/sched-bwc.rst`), so each ancestor's quota applies too.

use std::fs::read_to_string;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The CPU quota of one cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CpuQuota {
    /// The device and inode of the cgroup's directory. Unlike its path, they are the same in every container.
    pub cgroup_id: (u64, u64),
    /// The quota in whole cores: rounded down, but at least 1.
    pub core_count: usize,
}

/// The quotas that apply to this process, as far as its mounts show them.
pub(crate) fn read_cpu_quotas() -> Vec<CpuQuota> {
    let read = |name| std::fs::read(Path::new("/proc/self").join(name)).unwrap_or_default();
    find_quotas(&String::from_utf8_lossy(&read("cgroup")), &String::from_utf8_lossy(&read("mountinfo")))
}

/// The arguments are the texts of `/proc/self/cgroup` and `/proc/self/mountinfo`.
fn find_quotas(cgroups: &str, mounts: &str) -> Vec<CpuQuota> {
    let Some((mount_point, directory)) = find_cpu_cgroup(cgroups, mounts) else { return Vec::new() };
    directory.ancestors().take_while(|it| it.starts_with(mount_point)).filter_map(read_quota).collect()
}

/// The mount point of the hierarchy that has the CPU controller, and the directory of the process's cgroup in it.
fn find_cpu_cgroup<'a>(cgroups: &str, mounts: &'a str) -> Option<(&'a str, PathBuf)> {
    let has_cpu = |list: &str| list.split(',').any(|name| name == "cpu");
    let memberships = cgroups.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    // The version 2 hierarchy lists no controllers, and has those that no version 1 hierarchy has taken.
    let version_1 = memberships.clone().find(|(controllers, _)| has_cpu(controllers));
    let (_, path) = version_1.or_else(|| memberships.clone().find(|(controllers, _)| controllers.is_empty()))?;
    mounts.lines().find_map(|line| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let is_hierarchy = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup", _, options] => has_cpu(options),
            ["cgroup2", ..] => version_1.is_none(),
            _ => false,
        };
        let [_, _, _, root, mount_point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else { return None };
        let relative_path = Path::new(path).strip_prefix(root).ok().filter(|_| is_hierarchy)?;
        Some((mount_point, Path::new(mount_point).join(relative_path)))
    })
}

fn read_quota(directory: &Path) -> Option<CpuQuota> {
    let read = |name| read_to_string(directory.join(name)).ok();
    let text = read("cpu.max").or_else(|| Some(read("cpu.cfs_quota_us")? + " " + &read("cpu.cfs_period_us")?))?;
    // Without a quota the first number is `max` or -1.
    let mut numbers = text.split_whitespace().map(|word| word.parse::<usize>().ok());
    let core_count = numbers.next()??.checked_div(numbers.next()??)?.max(1);
    directory.metadata().ok().map(|it| CpuQuota { cgroup_id: (it.dev(), it.ino()), core_count })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_tree(files: &[(&str, &str)]) -> tempfile::TempDir {
        let tree = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = tree.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
        }
        tree
    }

    fn get_core_counts(quotas: &[CpuQuota]) -> Vec<usize> {
        quotas.iter().map(|quota| quota.core_count).collect()
    }

    #[test]
    fn version_2_siblings_have_their_ancestors_quota_in_common() {
        let tree = create_tree(&[
            ("cpu.max", "100000 100000\n"),
            ("mount/job/cpu.max", "450000 100000\n"),
            ("mount/job/step/cpu.max", "max 100000\n"),
            ("mount/job/step/a/cpu.max", "50000 100000\n"),
            ("mount/job/step/b/cpu.max", "200000 100000\n"),
        ]);
        let mounts = format!("46 36 0:42 / {}/mount rw shared:9 - cgroup2 cgroup2 rw", tree.path().display());
        let [a, b] = ["a", "b"].map(|name| find_quotas(&format!("0::/job/step/{name}\n"), &mounts));
        assert_eq!((get_core_counts(&a), get_core_counts(&b)), (vec![1, 4], vec![2, 4]));
        assert!(a[0].cgroup_id != b[0].cgroup_id && a[1] == b[1]);
    }

    #[test]
    fn version_1_is_found_beneath_the_mount_root_of_a_container() {
        let tree = create_tree(&[
            ("cpu/cpu.cfs_quota_us", "300000\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("cpu/task/cpu.cfs_quota_us", "-1\n"),
            ("cpu/task/cpu.cfs_period_us", "100000\n"),
        ]);
        let path = tree.path().display();
        let mounts = format!(
            "35 30 0:31 / {path}/unified rw - cgroup2 cgroup2 rw\n\
             36 30 0:32 /docker/1 {path}/cpuset rw - cgroup cgroup rw,cpuset\n\
             37 30 0:33 /docker/1 {path}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
        );
        let quotas = find_quotas("3:cpuset:/docker/1\n2:cpu,cpuacct:/docker/1/task\n0::/\n", &mounts);
        assert_eq!(get_core_counts(&quotas), [3]);
    }
}
