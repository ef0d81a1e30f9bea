//! One bounded table of buckets.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::{HashMap, HashTable};

use super::MemoryStats;
use crate::bucket::{Bucket, Limit, Log, Outcome, RECORD_SECONDS, Shape, Stored};

const LARGE_TABLE_BYTES: usize = 128 << 10;

/// A key's hash. 96 bits tell buckets apart within a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    hash: u64,
    check: u32,
    shard: u32,
}

impl Name {
    pub fn new((low, high): (u64, u64), shards: usize) -> Name {
        Name { hash: low, check: high as u32, shard: (high >> 32) as u32 & (shards as u32 - 1) }
    }

    pub fn shard(&self) -> usize {
        self.shard as usize
    }
}

/// 48 bytes.
struct Entry {
    hash: u64,
    check: u32,
    stamp: u32,
    used: i64,
    written_at: i64,
    extra: i64,
    /// In seconds since the Unix epoch.
    expires: u32,
    /// The share of the capacity in use when it was written.
    depth: f32,
}

impl Entry {
    fn is(&self, name: Name) -> bool {
        self.hash == name.hash && self.check == name.check
    }

    fn expired(&self, now: i64) -> bool {
        i64::from(self.expires) * 1_000_000 <= now
    }

    /// About what share of the capacity is still in use.
    fn depth_at(&self, now: i64) -> f32 {
        let expires = i64::from(self.expires) * 1_000_000;
        self.depth * (expires - now) as f32 / (expires - self.written_at).max(1) as f32
    }
}

/// What does not fit in an entry.
enum Attachment {
    Log(Log),
    Record(Outcome),
}

impl Attachment {
    /// Its size, counted in entries.
    fn weight(&self) -> usize {
        match self {
            Self::Log(log) => 1 + log.capacity() / 4,
            Self::Record(outcome) => 1 + outcome.readings.len(),
        }
    }
}

#[derive(Default)]
struct Attachments {
    by_name: HashMap<(u64, u32), Attachment>,
    weight: usize,
}

impl Attachments {
    fn put(&mut self, name: Name, attachment: Attachment) {
        self.weight += attachment.weight();
        self.weight -= self.by_name.insert((name.hash, name.check), attachment).map_or(0, |old| old.weight());
    }

    fn take(&mut self, hash: u64, check: u32) -> Option<Attachment> {
        if self.weight == 0 {
            return None;
        }
        self.by_name.remove(&(hash, check)).inspect(|attachment| self.weight -= attachment.weight())
    }
}

/// A few long logs in one shard are no reason to evict while the others have room.
pub struct AllShards {
    pub count: usize,
    pub attached: AtomicUsize,
}

pub struct Shard {
    entries: HashTable<Entry>,
    attachments: Attachments,
    max_weight: usize,
    all: Arc<AllShards>,
    /// This shard's part of `all.attached`.
    published: usize,
    evicted: u64,
}

impl Shard {
    pub fn new(max_buckets: usize, all: Arc<AllShards>) -> Shard {
        Shard {
            all,
            published: 0,
            entries: HashTable::new(),
            attachments: Attachments::default(),
            max_weight: max_buckets.max(1),
            evicted: 0,
        }
    }

    /// The bucket takes its log along, so [`Shard::store`] must follow.
    pub fn load(&mut self, name: Name, limit: &Limit, now: i64) -> Bucket {
        let stored = self.entries.find(name.hash, |entry| entry.is(name)).map(|entry| {
            let Entry { stamp, used, written_at, extra, .. } = *entry;
            Stored { stamp, used, written_at, extra }
        });
        let is_log = matches!(limit.shape(), Shape::Log { .. });
        let log = match is_log.then(|| self.attachments.take(name.hash, name.check)) {
            Some(Some(Attachment::Log(log))) if stored.is_some() => log,
            _ => Log::new(),
        };
        Bucket::load(limit, stored, log, now)
    }

    pub fn store(&mut self, name: Name, bucket: &mut Bucket, limit: &Limit, now: i64) {
        if bucket.changed {
            let (stored, lifetime) = bucket.store(now);
            self.put(name, stored, lifetime, stored.used as f32 / limit.capacity().max(1) as f32);
        }
        // Making room for another bucket of the same decision may have evicted this one.
        if !bucket.log.is_empty() && self.entries.find(name.hash, |entry| entry.is(name)).is_some() {
            if bucket.log.len() < bucket.log.capacity() / 4 {
                bucket.log.shrink_to_fit();
            }
            self.attachments.put(name, Attachment::Log(std::mem::take(&mut bucket.log)));
        }
    }

    pub fn record(&self, name: Name, now: i64) -> Option<&Outcome> {
        match self.attachments.by_name.get(&(name.hash, name.check))? {
            Attachment::Record(outcome) if now < outcome.now + RECORD_SECONDS * 1_000_000 => Some(outcome),
            _ => None,
        }
    }

    pub fn keep_record(&mut self, name: Name, outcome: Outcome) {
        // Losing a record charges one request twice at worst, so records are evicted before buckets.
        self.put(name, Stored { written_at: outcome.now, ..Stored::default() }, RECORD_SECONDS * 1_000_000, 0.0);
        self.attachments.put(name, Attachment::Record(outcome));
    }

    pub fn remove(&mut self, name: Name) {
        if let Ok(entry) = self.entries.find_entry(name.hash, |entry| entry.is(name)) {
            entry.remove();
        }
        self.attachments.take(name.hash, name.check);
    }

    /// Returns whether there was anything to look at.
    pub fn sweep(&mut self, now: i64) -> bool {
        let occupied = !self.entries.is_empty();
        self.drop_where(|entry| entry.expired(now));
        if self.entries.len() < self.entries.capacity() / 8 {
            self.rebuild();
            self.attachments.by_name.shrink_to_fit();
        }
        self.publish();
        occupied
    }

    pub fn stats(&self) -> MemoryStats {
        MemoryStats { buckets: self.entries.len() as u64, evicted: self.evicted }
    }

    fn put(&mut self, name: Name, stored: Stored, lifetime: i64, depth: f32) {
        let Stored { stamp, used, written_at, extra } = stored;
        let expires = u32::try_from((written_at + lifetime) / 1_000_000 + 1).unwrap_or(u32::MAX);
        let entry = Entry { hash: name.hash, check: name.check, stamp, used, written_at, extra, expires, depth };
        // Logs grow in place, so with any of them the bound is checked on every write.
        if self.attachments.weight > 0 && self.is_full() {
            self.make_room(written_at);
        }
        if let Some(existing) = self.entries.find_mut(name.hash, |entry| entry.is(name)) {
            *existing = entry;
            return;
        }
        if self.is_full() {
            self.make_room(written_at);
        }
        if self.entries.len() == self.entries.capacity() {
            self.rebuild();
        }
        self.entries.insert_unique(name.hash, entry, |entry| entry.hash);
    }

    fn is_full(&mut self) -> bool {
        self.publish();
        let attached = self.attachments.weight.min(self.all.attached.load(Relaxed) / self.all.count);
        self.entries.len() + attached >= self.max_weight
    }

    /// Only larger changes, so that the cores seldom write to one counter.
    fn publish(&mut self) {
        let weight = self.attachments.weight;
        if weight.abs_diff(self.published) > self.max_weight / 64 {
            self.all.attached.fetch_add(weight.wrapping_sub(self.published), Relaxed);
            self.published = weight;
        }
    }

    /// Drops a sixteenth of the buckets, those nearest to full, so that the scan is paid for once in many writes.
    fn make_room(&mut self, now: i64) {
        let mut depths: Vec<(f32, u64)> = self.entries.iter().map(|entry| (entry.depth_at(now), entry.hash)).collect();
        let order = |a: &(f32, u64), b: &(f32, u64)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
        if depths.is_empty() {
            return;
        }
        let cut = depths.len() / 16;
        let last = *depths.select_nth_unstable_by(cut, order).1;
        self.drop_where(|entry| entry.expired(now));
        self.evicted += self.drop_where(|entry| order(&(entry.depth_at(now), entry.hash), &last).is_le());
    }

    fn drop_where(&mut self, doomed: impl Fn(&Entry) -> bool) -> u64 {
        let dropped = self.entries.extract_if(|entry| doomed(entry));
        dropped.map(|entry| self.attachments.take(entry.hash, entry.check)).count() as u64
    }

    /// Sizes the table by its live entries. Left to itself, it would double when removals fill it with tombstones.
    fn rebuild(&mut self) {
        let mut rebuilt = HashTable::with_capacity(self.entries.len() + self.entries.len().div_ceil(8));
        for entry in self.entries.drain() {
            rebuilt.insert_unique(entry.hash, entry, |entry| entry.hash);
        }
        let freed = std::mem::replace(&mut self.entries, rebuilt).allocation_size();
        if freed >= LARGE_TABLE_BYTES {
            // Shards grow and shrink together. The allocator would hand all their old tables back to the system in
            // one go, a second later, and stall a core for tens of milliseconds.
            mimalloc::collect(true);
        }
    }
}
