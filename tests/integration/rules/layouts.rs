//! Which files are rule files.

use std::fs::File;
use std::os::unix::fs::symlink;

use super::{rule_file, write};
use crate::support::{Tidegate, TidegateBuilder};

#[track_caller]
fn domains(builder: TidegateBuilder) -> Vec<String> {
    let report = builder.cli(&["check", "--json"]).json();
    assert_eq!(report["valid"], true, "{report}");
    report["domains"].as_array().unwrap().iter().map(|domain| domain["name"].as_str().unwrap().into()).collect()
}

#[test]
fn a_folder_is_read_whatever_the_extensions_but_without_hidden_and_backup_files() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join(".rules");
    for (name, domain) in [("a.yaml", "a"), ("b.yml", "b"), ("c", "c"), ("team/d.yaml", "d")] {
        write(&folder, name, &rule_file(domain, 1));
    }
    write(&folder, "e.json", r#"{"domain": "e"}"#);
    symlink(write(parent.path(), "f.yaml", &rule_file("f", 1)), folder.join("linked.yaml")).unwrap();
    symlink(&folder, folder.join("loop")).unwrap();
    for name in ["a.yaml~", "a.yaml.bak", "a.yaml.orig", ".a.yaml.swp", "#a.yaml#", ".git/a.yaml"] {
        write(&folder, name, &rule_file("a", 0));
    }
    assert_eq!(domains(Tidegate::with_rules_at(&folder)), ["a", "b", "c", "d", "e", "f"]);
}

#[test]
fn the_runtime_variables_find_the_files_that_go_finds() {
    let root = tempfile::tempdir().unwrap();
    for (name, domain) in [("app/config/a.yaml", "a"), ("app/config.yaml", "beside"), ("app/other/b.yaml", "b")] {
        write(root.path(), name, &rule_file(domain, 1));
    }
    write(root.path(), "flat/config.yaml", &rule_file("flat", 1));
    let under =
        |subdirectory| Tidegate::builder().env("RUNTIME_ROOT", root.path()).env("RUNTIME_SUBDIRECTORY", subdirectory);
    assert_eq!(domains(under("app")), ["a", "beside"]);
    assert_eq!(domains(under("/app/").env("RUNTIME_WATCH_ROOT", "false")), ["a"]);
    assert_eq!(domains(under("app").env("RUNTIME_APPDIRECTORY", "other")), ["b"]);
    assert_eq!(domains(under("app").env("RUNTIME_APPDIRECTORY", "/")), ["a", "b", "beside"]);
    assert_eq!(domains(under("flat")), ["flat"]);
    assert_eq!(domains(under("app").env("RULES", root.path().join("flat"))), ["flat"]);
}

#[test]
fn two_files_share_a_domain_only_when_merging_is_on() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "a.yaml", &rule_file("api", 1));
    write(folder.path(), "b.yaml", &rule_file("api", 1).replace("tenant", "user"));
    let builder = Tidegate::with_rules_at(folder.path());
    assert_eq!(builder.cli(&["check"]).code, Some(1));
    assert_eq!(domains(builder.env("MERGE_DOMAIN_CONFIG", "1")), ["api"]);
}

#[test]
fn what_is_too_large_to_be_rules_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    File::create(folder.path().join("core")).unwrap().set_len(1 << 32).unwrap();
    let output = Tidegate::with_rules_at(folder.path()).cli(&["check"]);
    assert!(
        output.code == Some(1) && output.stdout.contains("core: error: the rule files exceed 64 MiB"),
        "{output:?}"
    );
}

#[test]
fn a_test_file_is_skipped_but_rules_with_such_a_name_are_read() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "a.test.yaml", "domain: a\ntests: []\n");
    let waiting = Tidegate::with_rules_at(folder.path()).env("FORCE_START_WITHOUT_INITIAL_CONFIG", "true").start();
    waiting.wait_for_log("starting with no limits");

    write(folder.path(), "a.yaml", &rule_file("a", 1));
    write(folder.path(), "b.test.yaml", &rule_file("b", 1));
    assert_eq!(domains(Tidegate::with_rules_at(folder.path())), ["a", "b"]);
}
