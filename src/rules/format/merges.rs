//! Reconciles YAML's `<<` with envoyproxy/ratelimit, whose parser applies keys and merges in file order.
//!
//! There, a later `<<` overwrites a key, and a second `rate_limit` or `metadata` adds to the first. Here a key always
//! takes precedence over `<<`, with a warning if that differs, and those two mappings are combined in the same way.

use crate::rules::yaml::{Field, Reader, Value, Yaml};

/// The keys whose mappings are combined with merged ones.
pub const DEEP_MERGED_KEYS: [&str; 2] = ["rate_limit", "metadata"];
/// The keys of a node that envoyproxy/ratelimit lacks, so that it has no other reading of them.
const TIDEGATE_KEYS: [&str; 9] =
    ["values", "regex", "cidr", "limits", "cost", "on_failure", "keyed", "redact", "enforce"];

pub fn warn_if_go_differs(reader: &mut Reader<'_>, field: &Field) {
    let Some(Field { value, line, .. }) =
        field.overridden.iter().find(|other| other.is_later).map(|other| &other.field)
    else {
        return;
    };
    let is_combined = DEEP_MERGED_KEYS.contains(&&*field.name) && field.value.is_map() && value.is_map();
    if !is_combined && !TIDEGATE_KEYS.contains(&&*field.name) && value.to_json() != field.value.to_json() {
        let taken = value.text().map_or("the one".into(), |text| format!("`{text}`"));
        let (name, line) = (&field.name, reader.line(*line));
        let message = format!("this `{name}` applies, but envoyproxy/ratelimit takes {taken} from line {line}");
        reader.warn(field.line, message, "it lets a later `<<` overwrite a key; put `<<` first, and both agree");
    }
}

/// The field with its mapping completed from those that it overrides, without the keys that `keep` rejects.
pub fn deep_merged(reader: &mut Reader<'_>, field: &Field, keep: impl Fn(&Field) -> bool) -> Field {
    if !field.value.is_map() {
        return field.clone();
    }
    let mut fields = field.deep_merged();
    fields.retain(|merged| field.overridden.is_empty() || keep(merged));
    for field in &fields {
        warn_if_go_differs(reader, field);
    }
    let value = Yaml { line: field.value.line, value: Value::Map(fields.into()) };
    Field { name: field.name.clone(), line: field.line, value, overridden: Vec::new() }
}

/// Whether a merged key would make a `rate_limit` invalid that is valid as written.
pub fn contradicts(merged: &Field, written: &Yaml) -> bool {
    let replaces = |list: Option<&Yaml>, name: Option<&Yaml>| {
        let mut replaced = list.into_iter().flat_map(Yaml::items).filter_map(|item| item.get("name")?.text());
        replaced.any(|replaced| Some(replaced) == name.and_then(Yaml::text))
    };
    written.get(&merged.name).is_none()
        && match &*merged.name {
            "unit" => written.get("unlimited").and_then(Yaml::flag) == Some(true),
            "unlimited" => written.get("unit").is_some(),
            "name" => replaces(written.get("replaces"), Some(&merged.value)),
            "replaces" => replaces(Some(&merged.value), written.get("name")),
            _ => false,
        }
}
