//! Finds the host's daemons in `/proc`, with their arguments, units and start times.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use rustix::{
    param::clock_ticks_per_second,
    time::{ClockId, clock_gettime},
};

use super::{services::has_systemd, state::entries, unit::UnitEnvironment};

/// Start times and file times both come from coarse clocks.
const CLOCK_SLACK: Duration = Duration::from_millis(30);

pub struct HostProcess {
    pub started_at: SystemTime,
    pub arguments: Vec<String>,
    /// Its folder in `/proc`.
    folder: PathBuf,
}

/// The value of the last `--name value` or `--name=value`. Go's programs take a flag with one dash too.
pub fn flag_in<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(at, argument)| {
        let rest = argument.strip_prefix("--").or(argument.strip_prefix('-'))?.strip_prefix(name)?;
        if rest.is_empty() { arguments.get(at + 1).map(String::as_str) } else { rest.strip_prefix('=') }
    })
}

impl HostProcess {
    /// The processes of this program, leaving out those in containers.
    pub fn all(program: &str) -> impl Iterator<Item = Self> {
        let namespace_of = |process: &Path| fs::read_link(process.join("ns/pid")).ok();
        let own = namespace_of(Path::new("/proc/self"));
        entries(Path::new("/proc")).map(|entry| entry.path()).filter_map(move |folder| {
            let line = fs::read_to_string(folder.join("cmdline")).ok()?;
            let arguments = Vec::from_iter(line.split('\0').map(String::from));
            // k3s replaces the arguments of its containerd with one word and a space.
            let is_it = arguments[0].trim_end().rsplit('/').next() == Some(program) && namespace_of(&folder) == own;
            is_it.then(|| Some(Self { started_at: start_of(&folder)?, arguments, folder }))?
        })
    }

    /// The oldest process of this program.
    pub fn find(program: &str) -> Option<Self> {
        Self::all(program).min_by_key(|process| process.started_at)
    }

    pub fn id(&self) -> String {
        self.folder.file_name().unwrap_or_default().display().to_string()
    }

    pub fn program(&self) -> Option<PathBuf> {
        fs::read_link(self.folder.join("exe")).ok()
    }

    /// Makes a path among its arguments absolute.
    pub fn resolve(&self, path: &str) -> String {
        fs::read_link(self.folder.join("cwd")).unwrap_or_default().join(path).display().to_string()
    }

    /// The service in whose control group it runs.
    pub fn unit(&self) -> Option<String> {
        let groups = fs::read_to_string(self.folder.join("cgroup")).ok().filter(|_| has_systemd())?;
        let line = groups.lines().find(|line| line.contains(":name=systemd:")).or(groups.lines().last())?;
        line.rsplit('/').next().filter(|name| name.ends_with(".service")).map(String::from)
    }

    pub fn environment(&self) -> Option<UnitEnvironment> {
        let all = fs::read(self.folder.join("environ")).ok()?;
        Some(String::from_utf8_lossy(&all).split('\0').collect()).filter(|own: &UnitEnvironment| !own.0.is_empty())
    }

    /// Whether the file was written after the process started, and so has not been read by it.
    pub fn predates(&self, file: &Path) -> bool {
        let written_at = file.metadata().and_then(|file| file.modified());
        written_at.is_ok_and(|at| at > self.started_at + CLOCK_SLACK && at <= SystemTime::now())
    }
}

fn start_of(process: &Path) -> Option<SystemTime> {
    // The start is the twentieth field after the name, in ticks since the boot.
    let ticks: u64 =
        fs::read_to_string(process.join("stat")).ok()?.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    SystemTime::now().checked_sub(uptime.saturating_sub(Duration::from_millis(ticks * 1000 / clock_ticks_per_second())))
}
