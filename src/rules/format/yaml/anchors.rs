//! Works around a fault of the parser: an alias to an anchor whose name was used before gets the next anchor's value.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// A comment, which is passed over, or an anchor or alias.
static MENTION: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?m-u:(?:^|\s)#)[^\n]*|(?m-u:(?:^|[\s\[{,])(?<sign>[&*])(?<name>[\w-]+))").expect("a valid regex")
});

/// Renames each later definition of an anchor that has aliases, and the aliases to it. Lines stay where they were.
pub fn with_distinct_anchors(text: &str) -> Cow<'_, str> {
    if !text.contains('&') {
        return text.into();
    }
    let mention =
        |found: &Captures<'_>| Some((found.name("sign")?.as_str() == "&", &text[found.name("name")?.range()]));
    let mentions = MENTION.captures_iter(text).filter_map(|found| mention(&found));
    let aliased: HashSet<_> = mentions.filter(|&(is_anchor, _)| !is_anchor).map(|(_, name)| name).collect();
    let mut definitions = HashMap::new();
    MENTION.replace_all(text, |found: &Captures<'_>| {
        let count = mention(found).filter(|(_, name)| aliased.contains(name)).map_or(0, |(is_anchor, name)| {
            *definitions
                .entry(name)
                .and_modify(|count| *count += usize::from(is_anchor))
                .or_insert(usize::from(is_anchor))
        });
        if count > 1 { format!("{}--{count}", &found[0]) } else { found[0].to_owned() }
    })
}
