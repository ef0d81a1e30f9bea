//! The rule files that the project ships or shows, and the schema that describes them.

use std::fs;

use serde::Deserialize;
use serde_json::{Value, json};
use tidegate::rules::RuleSet;

use crate::support::{cli, repo_path};

const SCHEMA: &str = "schema/rules.schema.json";

/// Each file of `config/` and each rule block of the README and `docs/`, with its place.
fn documented_rules() -> Vec<(String, String)> {
    let files = |folder| fs::read_dir(repo_path(folder)).unwrap().map(|entry| entry.unwrap().path());
    let mut found: Vec<_> =
        files("config").map(|path| (path.display().to_string(), fs::read_to_string(path).unwrap())).collect();
    found.retain(|(path, _)| !tidegate::rules::has_test_name(path));
    for page in
        files("docs").chain(files(".")).filter(|path| path.extension().is_some_and(|extension| extension == "md"))
    {
        let text = fs::read_to_string(&page).unwrap();
        let mut lines = text.lines().enumerate();
        while let Some((number, fence)) = lines.find(|(_, line)| line.trim() == "```yaml") {
            let indent = fence.len() - fence.trim_start().len();
            let body = lines
                .by_ref()
                .map(|(_, line)| line.get(indent..).unwrap_or(""))
                .take_while(|line| line.trim() != "```");
            let block = body.collect::<Vec<_>>().join("\n");
            if block.lines().any(|line| line.starts_with("domain:")) && !block.contains("\ntests:") {
                found.push((format!("{}:{}", page.display(), number + 1), block));
            }
        }
    }
    assert!(found.len() > 5, "only {} were found", found.len());
    found
}

fn validator() -> impl Fn(&Value) -> Result<(), String> {
    let mut schemas = boon::Schemas::new();
    let index = boon::Compiler::new().compile(repo_path(SCHEMA).to_str().unwrap(), &mut schemas).unwrap();
    move |file| schemas.validate(file, index).map_err(|error| format!("{error:#}"))
}

#[track_caller]
fn assert_valid(validate: &impl Fn(&Value) -> Result<(), String>, place: &str, text: &str) {
    for document in serde_yaml::Deserializer::from_str(text) {
        let mut document = serde_yaml::Value::deserialize(document).unwrap();
        document.apply_merge().unwrap();
        assert_eq!(validate(&serde_json::to_value(document).unwrap()), Ok(()), "{place}");
    }
}

#[test]
fn every_documented_rule_file_loads_with_no_warning_and_fits_the_schema() {
    let validate = validator();
    for (place, text) in documented_rules() {
        let rules = RuleSet::parse(&text).unwrap_or_else(|error| panic!("{place}\n{error}"));
        assert_eq!(rules.warnings(), [], "{place}");
        assert_valid(&validate, &place, &text);
    }
}

#[test]
#[ignore = "needs the public rule files in TIDEGATE_SHARED"]
fn the_schema_accepts_public_rule_files() {
    let folder = std::path::PathBuf::from(std::env::var_os("TIDEGATE_SHARED").expect("TIDEGATE_SHARED")).join("rules");
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files: Vec<_> = paths.filter(|path| path.extension().is_some_and(|extension| extension == "yaml")).collect();
    assert!(!files.is_empty());
    let validate = validator();
    for file in files {
        assert_valid(&validate, &file.display().to_string(), &fs::read_to_string(&file).unwrap());
    }
}

#[test]
fn the_committed_schema_is_current() {
    let committed: Value = serde_json::from_str(&fs::read_to_string(repo_path(SCHEMA)).unwrap()).unwrap();
    assert!(cli(&["schema"]).json() == committed, "run: cargo run -- schema > {SCHEMA}");
}

/// A valid file with one of each kind of mapping, and for each its name in the schema and where it is.
fn every_mapping() -> (Value, [(&'static str, &'static str); 6]) {
    let file = json!({"domain": "d", "descriptors": [{
        "key": "k",
        "limits": [{"rate": "1/s", "enforce": {"percent": 5}}],
        "rate_limit": {"unit": "Day", "requests_per_unit": 1, "replaces": [{"name": "n"}]},
    }]});
    let places = [
        ("", ""),
        ("/definitions/Descriptor", "/descriptors/0"),
        ("/definitions/Limit", "/descriptors/0/limits/0"),
        ("/definitions/Enforce", "/descriptors/0/limits/0/enforce"),
        ("/definitions/RateLimit", "/descriptors/0/rate_limit"),
        ("/definitions/Replaced", "/descriptors/0/rate_limit/replaces/0"),
    ];
    (file, places)
}

#[test]
fn the_schema_and_the_loader_know_the_same_keys() {
    let (schema, validate, (file, places)) = (tidegate::rules::json_schema(), validator(), every_mapping());
    assert_eq!(validate(&file), Ok(()));
    for (definition, place) in places {
        let with_key = |key: &str| {
            let mut file = file.clone();
            file.pointer_mut(place).unwrap()[key] = json!(1);
            file
        };
        let is_unknown =
            |file: &Value| RuleSet::parse(&file.to_string()).is_err_and(|e| e.to_string().contains("unknown key"));
        for key in schema.pointer(definition).unwrap()["properties"].as_object().unwrap().keys() {
            let misspelt = with_key(&format!("{key}x"));
            assert!(
                !is_unknown(&with_key(key)) && is_unknown(&misspelt) && validate(&misspelt).is_err(),
                "{place}/{key}"
            );
        }
    }
}
