//! Finds the host's daemons in `/proc`, with their arguments and start times.

use std::{
    fs,
    path::Path,
    time::{Duration, SystemTime},
};

use rustix::{
    param::clock_ticks_per_second,
    time::{ClockId, clock_gettime},
};

use super::state::entries;

/// Start times and file times both come from coarse clocks.
const CLOCK_SLACK: Duration = Duration::from_millis(30);

pub struct HostProcess {
    pub started_at: SystemTime,
    arguments: Vec<String>,
}

impl HostProcess {
    /// The oldest process of this program, leaving out those in containers.
    pub fn find(program: &str) -> Option<Self> {
        let namespace_of = |process: &Path| fs::read_link(process.join("ns/pid")).ok();
        let own = namespace_of(Path::new("/proc/self"));
        let found = entries(Path::new("/proc")).map(|entry| entry.path()).filter_map(|process| {
            let line = fs::read_to_string(process.join("cmdline")).ok()?;
            let arguments = Vec::from_iter(line.split('\0').map(String::from));
            let is_it = arguments[0].rsplit('/').next() == Some(program) && namespace_of(&process) == own;
            is_it.then(|| Some(Self { started_at: start_of(&process)?, arguments }))?
        });
        found.min_by_key(|process| process.started_at)
    }

    /// The value of `--name value` or `--name=value`.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let mut words = self.arguments.iter().flat_map(|argument| argument.splitn(2, '='));
        words.find(|word| *word == name).and(words.next())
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
