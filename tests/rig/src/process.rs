use std::{
    ffi::OsStr,
    fs::{self, File},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use tempfile::NamedTempFile;

const PATIENCE: Duration = Duration::from_secs(90);
/// For a check that starts a program.
pub(crate) const SLOW_POLL: Duration = Duration::from_millis(500);

/// Polls until `check` gives a value.
pub fn eventually<T>(what: &str, check: impl FnMut() -> Option<T>) -> T {
    poll(what, PATIENCE, Duration::from_millis(10), check)
}

/// Polls twice a second, for something that may take minutes.
pub fn within<T>(minutes: u64, what: &str, check: impl FnMut() -> Option<T>) -> T {
    poll(what, Duration::from_secs(60 * minutes), SLOW_POLL, check)
}

fn poll<T>(what: &str, patience: Duration, pause: Duration, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = check() {
            return value;
        }
        assert!(started.elapsed() < patience, "gave up waiting until {what}");
        thread::sleep(pause);
    }
}

/// Runs a command that must succeed, and gives its standard output.
pub fn output(command: &mut Command) -> String {
    let ran = command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [out, err] = [&ran.stdout, &ran.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(ran.status.success(), "{command:?} gave {}\n{}\n{}", ran.status, tail(&out), tail(&err));
    out.into_owned()
}

/// Runs a command that must succeed, and gives what it wrote to the file that it was made with.
pub fn printed(command: impl FnOnce(&Path) -> Command) -> String {
    let log = NamedTempFile::new().expect("a log file");
    let mut command = command(log.path());
    let ran = command.stdin(Stdio::null()).output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let (text, err) = (read(&log), String::from_utf8_lossy(&ran.stderr));
    assert!(ran.status.success(), "{command:?} gave {}\n{}\n{}", ran.status, tail(&text), tail(&err));
    text
}

fn read(log: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(log).expect("the log file")).into_owned()
}

pub(crate) fn tail(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(15)..].join("\n")
}

/// A background process, whose log is shown if the test fails.
pub struct Daemon {
    name: String,
    child: Child,
    log: NamedTempFile,
}

impl Daemon {
    /// The program gets no settings or credentials from the environment, and dies with the thread that starts it.
    pub fn command(program: impl AsRef<OsStr>) -> Command {
        // Without the whole path, this process would be forked, which takes tenths of a second once it holds a large image.
        let mut command = Command::new("/usr/bin/setpriv");
        command.args(["--pdeathsig", "KILL"]).arg(program).env_clear().env("AWS_EC2_METADATA_DISABLED", "true");
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command
    }

    pub fn start(name: &str, command: &mut Command) -> Self {
        Self::spawn(name, command, NamedTempFile::new().expect("a log file"))
    }

    /// For a command that is told where its log is.
    pub fn logging(name: &str, command: impl FnOnce(&Path) -> Command) -> Self {
        let log = NamedTempFile::new().expect("a log file");
        Self::spawn(name, &mut command(log.path()), log)
    }

    fn spawn(name: &str, command: &mut Command, log: NamedTempFile) -> Self {
        let append = || File::options().append(true).open(&log).expect("the log file");
        let child = command.stdin(Stdio::null()).stdout(append()).stderr(append()).spawn();
        Self { name: name.into(), child: child.unwrap_or_else(|error| panic!("cannot start {name}: {error}")), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The process that `unshare --fork` started.
    pub(crate) fn only_child(&self) -> u32 {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid())).expect("a child");
        children.trim().parse().expect("one child")
    }

    /// A line of its status, such as `VmHWM`, in MiB.
    pub fn memory(&self, line: &str) -> f64 {
        self.memory_while_running(line).expect("a size in KiB")
    }

    /// Returns `None` once the process has ended.
    pub fn memory_while_running(&self, line: &str) -> Option<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).ok()?;
        Some(status.split_once(line)?.1.split_whitespace().nth(1)?.parse::<f64>().ok()? / 1024.0)
    }

    /// From now on it dies when it needs more memory or processor time than this.
    pub fn cap(&self, bytes: u64, seconds: u64) {
        for (resource, most) in [(Resource::Data, bytes), (Resource::Cpu, seconds)] {
            let limit = Rlimit { current: Some(most), maximum: Some(most) };
            prlimit(Some(Pid::from_child(&self.child)), resource, limit).expect("the process is ours");
        }
    }

    pub fn log(&self) -> String {
        read(&self.log)
    }

    /// Polls until `check` gives a value, as long as the process lives.
    pub fn until<T>(&mut self, what: &str, mut check: impl FnMut(&Self) -> Option<T>) -> T {
        eventually(what, || {
            let exit = self.child.try_wait().expect("the process's status");
            assert!(exit.is_none(), "{} ended with {exit:?} before {what}", self.name);
            check(self)
        })
    }

    pub fn terminate(&self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).expect("the process is ours");
    }

    /// While it is frozen it takes connections, and answers nothing.
    pub fn freeze(&self, is_frozen: bool) {
        kill_process(Pid::from_child(&self.child), if is_frozen { Signal::STOP } else { Signal::CONT })
            .expect("the process is ours");
    }

    pub fn exit_status(&mut self) -> ExitStatus {
        eventually("the process ends", || self.child.try_wait().expect("the process's status"))
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            eprintln!("--- the end of {}'s log\n{}", self.name, tail(&self.log()));
        }
    }
}
