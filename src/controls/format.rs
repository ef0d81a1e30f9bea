//! Writes a batch as parts of a bounded size, and reads a part back. docs/storage.md describes the format.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::selector::MAX_SELECTOR_ENTRIES;
use super::{AuditEntry, Batch, Control, Subject};

const VERSION: u32 = 1;
/// Roughly the size of a full part. Storing or reading one then takes Redis well under a millisecond.
pub const PART_BYTES: usize = 64 << 10;
/// Roughly what a control's field names and numbers take.
const CONTROL_BYTES: usize = 80;
const AUDIT_ENTRIES_A_PART: usize = 100;

/// One stored value. Writing borrows its contents, and reading owns them.
#[derive(Serialize, Deserialize)]
struct Part<S, C, A> {
    format: u32,
    groups: Vec<StoredGroup<S, C>>,
    audit: Vec<A>,
}

#[derive(Serialize, Deserialize)]
struct StoredGroup<S, C> {
    subject: S,
    controls: Vec<C>,
}

/// Each part is encoded only when it is asked for, and comes with the number of controls in it.
pub fn encode(batch: &Batch) -> impl Iterator<Item = (String, usize)> {
    let (mut controls, mut audit) = (&batch.controls[..], batch.audit.chunks(AUDIT_ENTRIES_A_PART));
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fits = |control: &&Arc<Control>| {
            let has_room = bytes < PART_BYTES;
            let texts = control.values.iter().chain(&control.id).chain(&control.reason);
            bytes += CONTROL_BYTES + texts.map(|text| text.len()).sum::<usize>();
            has_room
        };
        let taken;
        (taken, controls) = controls.split_at(controls.iter().take_while(fits).count());
        let entries = if controls.is_empty() { audit.next().unwrap_or_default() } else { &[] };
        (!taken.is_empty() || !entries.is_empty()).then(|| (encode_part(taken, entries), taken.len()))
    })
}

fn encode_part(controls: &[Arc<Control>], audit: &[Arc<AuditEntry>]) -> String {
    let mut groups = BTreeMap::<&Subject, Vec<&Control>>::new();
    controls.iter().for_each(|control| groups.entry(&control.subject).or_default().push(control));
    let groups = groups.into_iter().map(|(subject, controls)| StoredGroup { subject, controls }).collect();
    let part = Part { format: VERSION, groups, audit: audit.iter().map(Arc::as_ref).collect() };
    serde_json::to_string(&part).expect("every key is a string")
}

/// It is `None` if the part is damaged, or has another version of the format.
pub fn decode(part: &[u8]) -> Option<Batch> {
    let part: Part<Subject, Control, AuditEntry> = serde_json::from_slice(part).ok()?;
    let mut batch = Batch { controls: Vec::new(), audit: part.audit.into_iter().map(Arc::new).collect() };
    for StoredGroup { subject, controls } in part.groups {
        let (keys, subject) = (subject.keys.len(), Arc::new(subject));
        // A selector with no entries would cover every descriptor.
        if !(1..=MAX_SELECTOR_ENTRIES).contains(&keys) || controls.iter().any(|it| it.values.len() != keys) {
            return None;
        }
        batch.controls.extend(controls.into_iter().map(|it| Arc::new(Control { subject: subject.clone(), ..it })));
    }
    (part.format == VERSION).then_some(batch)
}
