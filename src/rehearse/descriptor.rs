//! Reads a descriptor that is written as `tenant=acme,route=/login`.

use crate::limiter::MAX_ENTRIES;

/// The keys and values in order. Spaces around them are dropped, and `\,` and `\=` stand for those characters.
pub fn parse(text: &str) -> Result<Vec<(String, String)>, &'static str> {
    let entries = split(text, ',').into_iter().map(entry).collect::<Result<Vec<_>, _>>()?;
    if entries.len() > MAX_ENTRIES { Err("a descriptor has at most 1280 entries") } else { Ok(entries) }
}

fn entry(text: &str) -> Result<(String, String), &'static str> {
    let unescape = |text: &str| text.trim().replace("\\,", ",").replace("\\=", "=");
    let is_separator = |character: char| character == ';' || character.is_whitespace();
    match split(text, '=').as_slice() {
        [_, value @ .., _] if value.iter().any(|part| part.trim().contains(is_separator)) => {
            Err("put a comma between entries, or write \\= for an equals sign in a value")
        }
        [key, _, ..] if !key.trim().is_empty() => Ok((unescape(key), unescape(&text[key.len() + 1..]))),
        _ => Err("write a descriptor as key=value,key=value, with \\, for a comma in a value"),
    }
}

/// Splits at each `separator` that has no backslash before it.
fn split(text: &str, separator: char) -> Vec<&str> {
    let mut previous = ' ';
    text.split(|character| std::mem::replace(&mut previous, character) != '\\' && character == separator).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_trimmed_and_unescaped() {
        let entries = parse(r" tenant = acme inc, path=/a?b=c\,d,agent=x y\=z,empty=").unwrap();
        let entries: Vec<_> = entries.iter().map(|(key, value)| (&**key, &**value)).collect();
        assert_eq!(entries, [("tenant", "acme inc"), ("path", "/a?b=c,d"), ("agent", "x y=z"), ("empty", "")]);
    }

    #[test]
    fn another_separator_is_not_taken_for_part_of_a_value() {
        for text in
            ["tenant=acme route=/a", "tenant=acme;route=/a", "a=b\u{a0}c=d", "tenant: acme", "tenant=a,", "=a", ""]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
