//! A child process whose output is kept, and shown when its test fails.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use parking_lot::Mutex;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group};
use tempfile::NamedTempFile;

use super::eventually_some;

const LINES_SHOWN_ON_FAILURE: usize = 60;

pub struct Process {
    name: String,
    child: Mutex<Child>,
    leads_group: bool,
    log: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let name = command.get_program().display().to_string();
        let log = tempfile::Builder::new().append(true).tempfile().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {name} (tests/run installs it): {error}"));
        Self { name, child: Mutex::new(child), leads_group: false, log }
    }

    /// For a program that starts others: signals reach them all.
    pub fn spawn_group(command: &mut Command) -> Self {
        let mut process = Self::spawn(command.process_group(0));
        process.leads_group = true;
        process
    }

    pub fn pid(&self) -> u32 {
        self.child.lock().id()
    }

    /// Standard output and standard error so far.
    pub fn logs(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Waits for a line that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        let find = || self.logs().lines().find(|line| line.contains(text)).map(str::to_owned);
        eventually_some(&format!("{} logs {text:?}", self.name), find)
    }

    /// Does nothing once the process has ended, since its id may be another's by then.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock();
        if child.try_wait().unwrap().is_none() {
            let send = if self.leads_group { kill_process_group } else { kill_process };
            send(Pid::from_child(&child), signal).unwrap();
        }
    }

    /// `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().unwrap()
    }

    #[track_caller]
    pub fn wait_for_exit(&self) -> ExitStatus {
        eventually_some(&format!("{} exits", self.name), || self.exit_status())
    }

    /// Waits until `ready` yields a value, and fails at once if the process ends first.
    #[track_caller]
    pub fn wait_until_ready<T>(&self, mut ready: impl FnMut() -> Option<T>) -> T {
        eventually_some(&format!("{} is ready", self.name), || {
            assert_eq!(self.exit_status(), None, "{} ended while starting", self.name);
            ready()
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.child.get_mut().wait().unwrap();
        if std::thread::panicking() {
            let logs = self.logs();
            let lines: Vec<_> = logs.lines().collect();
            let last = &lines[lines.len().saturating_sub(LINES_SHOWN_ON_FAILURE)..];
            eprintln!("---- {} ({}) ----\n{}", self.name, self.pid(), last.join("\n"));
        }
    }
}
