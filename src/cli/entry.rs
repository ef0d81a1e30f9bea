//! Reads a descriptor's entry from the command line.

use crate::rules::Entry;

/// A `key=value` argument.
#[derive(Clone, Debug)]
pub struct EntryArgument {
    pub key: String,
    pub value: String,
}

impl EntryArgument {
    pub fn entry(&self) -> Entry<'_> {
        Entry { key: self.key.as_bytes(), value: self.value.as_bytes() }
    }
}

impl std::str::FromStr for EntryArgument {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text.split_once('=').ok_or("write each entry as key=value, such as tenant=acme")?;
        Ok(EntryArgument { key: key.into(), value: value.into() })
    }
}
