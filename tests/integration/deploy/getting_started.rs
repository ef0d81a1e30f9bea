//! Runs each `sh` block of `docs/getting-started.md`, and compares its output with the `text` block after it.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use regex::Regex;
use tempfile::TempDir;

use crate::support::{Process, Signal, eventually, free_port, repo_path};

const BINARY: &str = "target/release/tidegate";
const RULES: &str = "target/demo/api.yaml";
const RELOADED: &str = "rules loaded";

/// Stops the demo as a reader does. If it were killed, its servers would stay.
struct Demo(Process);

impl Drop for Demo {
    fn drop(&mut self) {
        self.0.signal(Signal::INT);
        self.0.wait_for_exit();
    }
}

/// The files that the demo needs, and ports that are free.
struct Checkout {
    folder: TempDir,
    envoy_port: String,
    admin_port: String,
}

impl Checkout {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let place = |file: &str| {
            let path = folder.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        for file in ["scripts/demo", "tests/tools.sh", "config/api.yaml"] {
            fs::copy(repo_path(file), place(file)).unwrap();
        }
        // A busy machine would miss Envoy's timeouts.
        let example = "examples/envoy/envoy.yaml";
        let config = fs::read_to_string(repo_path(example)).unwrap();
        let patient = Regex::new(r"timeout: [\d.]+s").unwrap().replace_all(&config, "timeout: 20s");
        fs::write(place(example), &*patient).unwrap();
        symlink(env!("CARGO_BIN_EXE_tidegate"), place(BINARY)).unwrap();
        Self { folder, envoy_port: free_port().to_string(), admin_port: free_port().to_string() }
    }

    fn shell(&self, script: &str) -> Command {
        let script = script.replace("localhost:10000", &format!("127.0.0.1:{}", self.envoy_port));
        let script = script.replace("localhost:6070", &format!("127.0.0.1:{}", self.admin_port));
        let mut command = Command::new("bash");
        command.args(["-ec", &script]).current_dir(&self.folder).env_clear();
        command.envs(std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"));
        command.envs([("ENVOY_PORT", &self.envoy_port), ("DEBUG_PORT", &self.admin_port)]);
        command.envs([("TIDEGATE_BINARY", BINARY), ("STORE_TIMEOUT", "5s")]);
        command
    }

    fn start_demo(&self, script: &str) -> Demo {
        let demo = Demo(Process::spawn(&mut self.shell(&format!("exec {script}"))));
        demo.0.wait_until_ready(|| demo.0.logs().contains("The demo is ready").then_some(()));
        demo
    }

    /// Shows what the script printed unless it succeeds with the expected lines, in which `…` is any text.
    fn prints(&self, script: &str, expected: &str) -> bool {
        let output = self.shell(script).output().unwrap();
        let words = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
        let lines = |text: &str| text.trim().lines().map(words).collect::<Vec<_>>().join("\n");
        let pattern = format!("(?s)^{}$", regex::escape(&lines(expected)).replace('…', ".*"));
        let printed = String::from_utf8_lossy(&output.stdout);
        let matches = output.status.success() && Regex::new(&pattern).unwrap().is_match(&lines(&printed));
        if !matches {
            eprintln!("$ {script}{printed}{}", String::from_utf8_lossy(&output.stderr));
        }
        matches
    }

    fn rules(&self) -> String {
        fs::read_to_string(self.folder.path().join(RULES)).unwrap()
    }
}

#[test]
fn every_command_prints_what_the_page_shows() {
    let page = fs::read_to_string(repo_path("docs/getting-started.md")).unwrap();
    let blocks = Regex::new(r"```sh\n([^`]*)```(?:\s*```text\n([^`]*)```)?").unwrap();
    assert_eq!(blocks.find_iter(&page).count(), page.matches("```sh").count());
    let checkout = Checkout::new();
    let mut demo = None;
    for block in blocks.captures_iter(&page) {
        let (script, expected) = (&block[1], block.get(2).map_or("", |found| found.as_str()));
        if script.starts_with("scripts/demo") {
            drop(demo.take());
            demo = Some(checkout.start_demo(script));
        } else if script.starts_with(BINARY) {
            // These only read, and the replicas take a moment to publish what they show.
            eventually(&format!("{script} prints\n{expected}"), || checkout.prints(script, expected));
        } else {
            let reloads = || demo.as_ref().unwrap().0.logs().matches(RELOADED).count();
            let (rules, reloads_before) = (checkout.rules(), reloads());
            assert!(checkout.prints(script, expected), "the page shows\n{expected}");
            if checkout.rules() != rules {
                eventually("the edit is loaded", || reloads() > reloads_before);
            }
        }
    }

    let demo = demo.expect("the page starts the demo");
    let refused = checkout.shell("scripts/demo").output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("set ENVOY_PORT"), "{refused:?}");
    drop(demo);
    for port in [&checkout.envoy_port, &checkout.admin_port] {
        assert!(std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_err(), "a server outlives the demo");
    }
}
