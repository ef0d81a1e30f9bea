//! `tidegate test` and `tidegate replay`.

mod cases;
mod envoy;
mod logs;
mod replay;
mod shipped;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::write;
use crate::support::{Output, Tidegate};

const TENANT: &str = "tenant={x_tenant}";
/// 2027-01-15T08:00:00Z, in milliseconds.
const START: u64 = 1_800_000_000_000;

/// A folder with `rules.yaml`, in which commands run.
struct Folder(TempDir);

impl Folder {
    /// `nodes` is the YAML of the domain's `descriptors`.
    fn with_rules(nodes: &str) -> Folder {
        let folder = Folder(tempfile::tempdir().unwrap());
        folder.write("rules.yaml", format!("domain: api\ndescriptors:\n{nodes}\n"));
        folder
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> String {
        let path = write(self.0.path(), name, "");
        std::fs::write(&path, bytes).unwrap();
        path.display().to_string()
    }

    fn tidegate(&self) -> crate::support::TidegateBuilder {
        Tidegate::with_rules_at(self.0.path().join("rules.yaml"))
    }

    fn replay(&self, log: impl AsRef<[u8]>, flags: &[&str]) -> Output {
        self.tidegate().cli(&[&["replay", &self.write("access.log", log)], flags].concat())
    }

    /// The JSON report for descriptors that have only the tenant.
    #[track_caller]
    fn report(&self, log: impl AsRef<[u8]>, flags: &[&str]) -> Value {
        self.replay(log, &[&["--json", "--descriptor", TENANT], flags].concat()).json()
    }
}

/// A log line, so many milliseconds after [`START`].
fn line(millis: u64, tenant: &str) -> String {
    format!("{}\n", json!({"start_time": START + millis, "x_tenant": tenant}))
}

/// The requests, the refusals and the skipped lines.
fn totals(report: &Value) -> [u64; 3] {
    ["requests", "refused", "skipped"].map(|name| report[name].as_u64().unwrap())
}
