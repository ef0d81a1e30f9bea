//! Names that every replica derives alike from a request: concurrency slots and idempotency records.

use sha2::{Digest, Sha256};

use crate::bucket::Key;
use crate::limiter::Request;
use crate::rules::RuleSet;

/// The number of the slot that a caller names with `id`. It is never 0, which names no slot.
pub fn slot_number(id: &[u8]) -> u64 {
    Sha256::digest(id).first_chunk().map_or(1, |&bytes| u64::from_le_bytes(bytes) | 1)
}

/// The key of a check's record, in `neighbour`'s partition. It hashes the whole request, so that the same id on
/// another request is no repeat.
pub fn record_key(rules: &RuleSet, request: &Request<'_>, id: &[u8], neighbour: &Key) -> Key {
    let mut hash = Sha256::new();
    let mut add = |part: &[u8]| {
        hash.update(part.len().to_le_bytes());
        hash.update(part);
    };
    add(id);
    add(request.domain);
    for descriptor in &request.descriptors {
        add(&descriptor.entries.len().to_le_bytes());
        add(&descriptor.hits.unwrap_or(request.hits.into()).to_le_bytes());
        add(&[descriptor.hits.is_some().into(), descriptor.refund.into()]);
        descriptor.entries.iter().flat_map(|entry| [entry.key, entry.value]).for_each(&mut add);
    }
    let digest = hash.finalize().first_chunk().map_or(0, |&bytes| u128::from_be_bytes(bytes));
    Key::from(format!("{}{{{}}}#{digest:032x}", rules.key_prefix(), String::from_utf8_lossy(neighbour.tag())).as_str())
}
