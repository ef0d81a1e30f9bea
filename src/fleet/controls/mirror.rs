//! Follows the log of controls in one Redis, and finds what Redis has lost. It does no I/O.

use crate::controls::format::{self, PART_BYTES};
use crate::controls::{Batch, ControlSet, RETENTION_MICROS};
use crate::fleet::keys::LogPage;

/// The log is rewritten once it has this many small parts, which single changes leave.
const MAX_SMALL_PARTS: usize = 1000;
/// It is also rewritten once the versions that no longer matter outnumber the others by this many.
const MAX_OUTDATED_VERSIONS: usize = 10_000;

/// This replica's copy of one log.
#[derive(Default)]
pub(super) struct Mirror {
    log: LogCopy,
    /// The controls that the replica applies: the log's, and those that the log has lost.
    known: ControlSet,
    /// What `known` has and the log lacks.
    unsaved: Batch,
    /// Whether the log has been read anew since `unsaved` was last found to be empty.
    may_have_lost: bool,
    has_changed: bool,
    needs_compaction: bool,
    /// When the log was last read to its end.
    synced_at: Option<i64>,
}

/// What has been read of the log, from its first part on.
#[derive(Default)]
struct LogCopy {
    set: ControlSet,
    last_part: Option<String>,
    parts: usize,
    small_parts: usize,
    versions: usize,
    has_unreadable_part: bool,
}

/// A batch that would mend or shorten the log.
pub(super) struct Upkeep {
    pub batch: Batch,
    /// The last of the parts that the batch makes redundant.
    pub replaces: Option<String>,
}

impl Mirror {
    pub fn last_part(&self) -> Option<&str> {
        self.log.last_part.as_deref()
    }

    pub fn synced_at(&self) -> Option<i64> {
        self.synced_at
    }

    pub fn has_unreadable_part(&self) -> bool {
        self.log.has_unreadable_part
    }

    /// Takes the page that follows [`Self::last_part`]. Returns whether the copy is now whole.
    pub fn read(&mut self, page: LogPage) -> bool {
        if !page.continues && self.log.last_part.is_some() {
            self.start_over();
        }
        for (name, part) in page.parts {
            let (log, batch) = (&mut self.log, format::decode(&part));
            log.has_unreadable_part |= batch.is_none();
            log.versions += batch.as_ref().map_or(0, |batch| batch.controls.len());
            log.set.merge(batch.unwrap_or_default());
            log.parts += 1;
            log.small_parts += usize::from(part.len() < PART_BYTES / 4);
            (log.last_part, self.has_changed) = (Some(name), true);
        }
        if !page.has_more && self.log.parts != page.parts_in_log {
            // The start of the log has been compacted.
            self.start_over();
            return false;
        }
        !page.has_more
    }

    fn start_over(&mut self) {
        (self.log, self.may_have_lost, self.has_changed) = (LogCopy::default(), true, true);
    }

    /// Returns the controls to apply, if they have changed. Call it only when the copy is whole, so that no call sees
    /// half of an import.
    pub fn settle(&mut self, now: i64) -> Option<ControlSet> {
        let away_for = self.synced_at.replace(now).map_or(0, |then| now - then);
        if !std::mem::take(&mut self.has_changed) {
            return None;
        }
        let before = std::mem::replace(&mut self.known, self.log.set.clone());
        // After so long, a control that the log lacks may be one whose removal has been forgotten.
        let is_outdated = away_for > RETENTION_MICROS && self.log.parts > 0;
        self.unsaved = match self.may_have_lost && !is_outdated {
            true => self.known.merge(before.to_batch(now)),
            false => Batch::default(),
        };
        self.may_have_lost = !self.unsaved.is_empty();

        let kept = || self.log.set.iter().filter(|control| !control.is_obsolete(now)).count();
        let is_wasteful = || self.log.versions > 2 * kept() + MAX_OUTDATED_VERSIONS;
        // Compacting would delete the parts that this release cannot read.
        self.needs_compaction =
            !self.log.has_unreadable_part && (self.log.small_parts > MAX_SMALL_PARTS || is_wasteful());
        Some(self.known.clone())
    }

    pub fn upkeep(&self, now: i64) -> Option<Upkeep> {
        if self.has_changed {
            None
        } else if !self.unsaved.is_empty() {
            Some(Upkeep { batch: self.unsaved.clone(), replaces: None })
        } else {
            let compaction = || Upkeep { batch: self.log.set.to_batch(now), replaces: self.log.last_part.clone() };
            self.needs_compaction.then(compaction)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::controls::{Control, ControlKind, SelectorKey, Subject};

    fn block(user: &str, changed_at: i64) -> Control {
        let keys = vec![SelectorKey { name: "user".into(), hashed: false }];
        let subject = Subject { domain: "api".into(), kind: ControlKind::Block, limit: String::new(), keys };
        Control { subject: Arc::new(subject), values: [user.into()].into(), changed_at, ..Control::default() }
    }

    /// Reads a whole log that has one part for each control, and returns the users who are then blocked.
    fn read_anew(mirror: &mut Mirror, log: &[Control], now: i64) -> Vec<String> {
        let part = |control: &Control| {
            let batch = Batch { controls: vec![Arc::new(control.clone())], audit: Vec::new() };
            (rand::random::<u64>().to_string(), format::encode(&batch).next().unwrap().0.into())
        };
        let (parts_in_log, parts) = (log.len(), log.iter().map(part).collect());
        assert!(mirror.read(LogPage {
            now,
            continues: false,
            parts_in_log,
            has_more: false,
            needs_sweep: false,
            parts
        }));
        let set = mirror.settle(now).unwrap();
        let mut users: Vec<_> = set.in_force("api", now).map(|control| control.values[0].to_string()).collect();
        users.sort();
        users
    }

    #[test]
    fn only_what_a_log_has_lost_is_written_back() {
        let mut mirror = Mirror::default();
        let (kept, lost, removed) = (block("kept", 1), block("lost", 2), block("removed", 3));
        read_anew(&mut mirror, &[kept.clone(), lost.clone(), removed.clone(), removed.removal(4)], 10);
        assert!(mirror.upkeep(10).is_none());

        assert_eq!(read_anew(&mut mirror, &[kept, removed.clone()], 20), ["kept", "lost"]);
        let mut written = mirror.upkeep(20).unwrap().batch.controls;
        written.sort_by_key(|control| control.changed_at);
        assert_eq!(written, [lost, removed.removal(4)].map(Arc::new));
    }

    #[test]
    fn a_replica_that_was_away_for_longer_than_removals_are_kept_takes_the_log_as_it_is() {
        for (away_for, expected) in [(RETENTION_MICROS, &["new", "old"][..]), (RETENTION_MICROS + 1, &["new"])] {
            let mut mirror = Mirror::default();
            read_anew(&mut mirror, &[block("old", 1)], 10);
            assert_eq!(read_anew(&mut mirror, &[block("new", 2)], 10 + away_for), expected);
        }
    }

    #[test]
    fn a_compaction_keeps_a_removal_for_thirty_days() {
        let log: Vec<_> = (0..=MAX_SMALL_PARTS as i64).map(|at| block("a", at).removal(0)).collect();
        for (now, kept) in [(RETENTION_MICROS, 1), (2 * RETENTION_MICROS, 0)] {
            let mut mirror = Mirror::default();
            read_anew(&mut mirror, &log, now);
            let upkeep = mirror.upkeep(now).unwrap();
            assert_eq!((upkeep.batch.len(), upkeep.replaces.as_deref()), (kept, mirror.last_part()));
        }
    }
}
