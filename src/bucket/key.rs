//! Defines the key under which a bucket is stored.

use std::fmt;

use bytes::Bytes;

/// A bucket's name in the store: printable ASCII with one `{hash tag}`.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(pub Bytes);

impl Key {
    /// The part that Redis Cluster and sharding proxies route by.
    pub fn tag(&self) -> &[u8] {
        let tagged = memchr::memchr(b'{', &self.0).and_then(|open| {
            let rest = &self.0[open + 1..];
            memchr::memchr(b'}', rest).map(|close| &rest[..close])
        });
        tagged.filter(|tag| !tag.is_empty()).unwrap_or(&self.0)
    }

    /// A copy that does not keep the request's buffer alive, for keys that are held long.
    pub fn detached(&self) -> Key {
        Key(Bytes::copy_from_slice(&self.0))
    }

    /// This key with `neighbour`'s hash tag, which puts it in the same slot, and with `number` appended.
    pub fn moved_beside(&self, neighbour: &Key, number: usize) -> Key {
        let open = memchr::memchr(b'{', &self.0).map_or(0, |open| open + 1);
        let rest = self.0.get(open + self.tag().len()..).unwrap_or_default();
        Key([&self.0[..open], neighbour.tag(), rest, format!(".{number}").as_bytes()].concat().into())
    }

    /// Another key in the same slot.
    pub fn with_suffix(&self, suffix: &str) -> Key {
        Key([&self.0, suffix.as_bytes()].concat().into())
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Key {
        Key(Bytes::copy_from_slice(text.as_bytes()))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&String::from_utf8_lossy(&self.0))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
