//! Applies YAML's `<<` merge keys, and finds repeated keys.

use std::collections::hash_map::Entry;
use std::rc::Rc;

use super::{Field, Overridden, Reader, Value};

/// A mapping's own keys take precedence over merged ones, and an earlier merged one over a later one.
pub(super) fn apply(written: Vec<Field>, reader: &mut Reader<'_>) -> Rc<[Field]> {
    let (merges, own): (Vec<_>, Vec<_>) = written.into_iter().enumerate().partition(|(_, field)| &*field.name == "<<");
    let mut mapping = Mapping::default();
    for (position, field) in own {
        if mapping.by_name.contains_key(&field.name) {
            let hint = "keep one; a new list item starts with `- `";
            reader.error(field.line, format!("`{}` is repeated", field.name), hint);
        } else {
            mapping.add(field, position);
        }
    }
    for (position, Field { line, value, .. }) in merges {
        let sources = if let Value::List(sources) = &value.value { sources } else { std::slice::from_ref(&value) };
        for source in sources {
            if !source.is_map() {
                reader.error(line, "`<<` merges mappings only", "write `<<: *anchor`");
            }
            for field in source.fields() {
                mapping.add(field.clone(), position);
            }
        }
    }
    mapping.fields.into()
}

impl Field {
    /// The fields of this mapping, followed by those that only the mappings that it overrides have.
    pub fn deep_merged(&self) -> Vec<Field> {
        let mut mapping = Mapping::default();
        for field in self.value.fields() {
            mapping.add(field.clone(), 0);
        }
        for other in self.overridden.iter().take_while(|other| other.field.value.is_map()) {
            for field in other.field.deep_merged() {
                mapping.add(field, other.is_later.into());
            }
        }
        mapping.fields
    }
}

/// Collects fields in order of precedence.
#[derive(Default)]
struct Mapping {
    fields: Vec<Field>,
    /// Each name's index in `fields`, and the position at which it was written.
    by_name: foldhash::HashMap<Rc<str>, (usize, usize)>,
}

impl Mapping {
    fn add(&mut self, field: Field, position: usize) {
        match self.by_name.entry(field.name.clone()) {
            Entry::Occupied(winner) => {
                let (index, winning_position) = *winner.get();
                self.fields[index].overridden.push(Overridden { field, is_later: position > winning_position });
            }
            Entry::Vacant(entry) => {
                entry.insert((self.fields.len(), position));
                self.fields.push(field);
            }
        }
    }
}
