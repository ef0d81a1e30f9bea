//! Generates the descriptor set that gRPC reflection serves, from the one that the envoy-types crate packages.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use prost::Message;
use prost_types::{FileDescriptorProto, FileDescriptorSet};

const COMMITTED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/api/grpc/rls.binpb");

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn envoy_types_folder() -> PathBuf {
    let version = stdout(Command::new(env!("CARGO")).arg("-vV"));
    let host = version.lines().find_map(|line| line.strip_prefix("host: ")).unwrap();
    // Without the filter, cargo would want the crates of every other platform.
    let arguments = ["metadata", "--format-version=1", "--offline", "--filter-platform", host];
    let metadata: serde_json::Value =
        serde_json::from_str(&stdout(Command::new(env!("CARGO")).args(arguments))).unwrap();
    let package = metadata["packages"].as_array().unwrap().iter().find(|package| package["name"] == "envoy-types");
    Path::new(package.unwrap()["manifest_path"].as_str().unwrap()).parent().unwrap().into()
}

/// Moves a file from `all` to `set`, after its imports and without its comments.
fn add_with_imports(name: &str, all: &mut BTreeMap<String, FileDescriptorProto>, set: &mut FileDescriptorSet) {
    if set.file.iter().all(|file| file.name() != name) {
        let file = all.remove(name).unwrap_or_else(|| panic!("envoy-types lacks {name}"));
        for import in &file.dependency {
            add_with_imports(import, all, set);
        }
        set.file.push(FileDescriptorProto { source_code_info: None, ..file });
    }
}

#[test]
fn the_descriptor_set_is_that_of_envoy_types() {
    let packaged = std::fs::read(envoy_types_folder().join("src/generated/types.bin")).unwrap();
    let files = FileDescriptorSet::decode(&*packaged).unwrap().file;
    let mut all = files.into_iter().map(|file| (file.name().to_owned(), file)).collect();
    let mut set = FileDescriptorSet::default();
    add_with_imports("envoy/service/ratelimit/v3/rls.proto", &mut all, &mut set);

    if std::env::var_os("TIDEGATE_REGENERATE").is_some() {
        std::fs::write(COMMITTED, set.encode_to_vec()).unwrap();
    }
    let is_current = std::fs::read(COMMITTED).unwrap() == set.encode_to_vec();
    assert!(is_current, "{COMMITTED} is out of date: run this test with TIDEGATE_REGENERATE=1");
}
