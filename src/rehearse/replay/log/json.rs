//! Picks named fields out of a line of JSON, and builds nothing for the others.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

/// Sets `found[i]` to the field called `names[i]`. A dot in a name leads into an object, or is part of a key.
pub fn find<'l>(line: &'l [u8], names: &[String], found: &mut [Option<&'l RawValue>]) -> serde_json::Result<()> {
    Object { keys: Keys { names, prefix: b"" }, found }.read(line)
}

/// Adds the name of each field in `value`, as [`find`] takes it.
pub fn list_names(value: &Value, prefix: &str, names: &mut BTreeSet<String>) {
    for (key, value) in value.as_object().into_iter().flatten() {
        match value {
            Value::Object(_) => list_names(value, &format!("{prefix}{key}."), names),
            _ => drop(names.insert(format!("{prefix}{key}"))),
        }
    }
}

/// Reads one object.
struct Object<'a, 'l> {
    keys: Keys<'a>,
    found: &'a mut [Option<&'l RawValue>],
}

/// Tells the role of each key of one object.
#[derive(Clone, Copy)]
struct Keys<'a> {
    names: &'a [String],
    /// The keys that lead to the object, each with a dot after it.
    prefix: &'a [u8],
}

/// What a key has to do with the wanted fields.
enum Role<'a> {
    Unwanted,
    /// It ends the name with this number.
    Field(usize),
    /// Some name goes on inside its value, whose fields have this prefix.
    Parent(&'a [u8]),
}

impl<'l> Object<'_, 'l> {
    fn read(self, text: &'l [u8]) -> serde_json::Result<()> {
        let mut parser = serde_json::Deserializer::from_slice(text);
        parser.deserialize_map(self)?;
        parser.end()
    }
}

impl<'l> Visitor<'l> for Object<'_, 'l> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'l>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(role) = map.next_key_seed(self.keys)? {
            match role {
                Role::Unwanted => drop(map.next_value::<IgnoredAny>()?),
                Role::Field(number) => self.found[number] = Some(map.next_value()?),
                Role::Parent(prefix) => {
                    let inner = map.next_value::<&RawValue>()?.get();
                    if inner.starts_with('{') {
                        let object = Object { keys: Keys { prefix, ..self.keys }, found: &mut *self.found };
                        object.read(inner.as_bytes()).map_err(M::Error::custom)?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl<'a, 'l> DeserializeSeed<'l> for Keys<'a> {
    type Value = Role<'a>;

    fn deserialize<D: Deserializer<'l>>(self, key: D) -> Result<Role<'a>, D::Error> {
        key.deserialize_bytes(self)
    }
}

impl<'a> Visitor<'_> for Keys<'a> {
    type Value = Role<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_bytes<E>(self, key: &[u8]) -> Result<Role<'a>, E> {
        let (start, end) = (self.prefix.len(), self.prefix.len() + key.len());
        for (number, name) in self.names.iter().map(String::as_bytes).enumerate() {
            let is_whole = name.len() == end;
            // Comparing an empty slice reads an unmapped address under a mask, which is very slow with AVX-512.
            let has_prefix = || start == 0 || name[..start] == *self.prefix;
            if (is_whole || name.get(end) == Some(&b'.')) && name[start..end] == *key && has_prefix() {
                return Ok(if is_whole { Role::Field(number) } else { Role::Parent(&name[..=end]) });
            }
        }
        Ok(Role::Unwanted)
    }
}
