//! A bounded set of named tallies, and a thread's own view of it.

use std::sync::Arc;
use std::time::Instant;

use hashbrown::{Equivalent, HashMap};
use parking_lot::Mutex;

use super::tally::{Shard, Tally};

/// Every label of the series that stands for all those past a table's bound.
pub const OVERFLOW: &str = "_overflow";

/// The widest row, a rule's, has this many counters.
pub const SLOTS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name<Text = String> {
    pub domain: Text,
    pub rule: Text,
    pub path: Text,
}

impl Name<&str> {
    fn owned(self) -> Name {
        Name { domain: self.domain.into(), rule: self.rule.into(), path: self.path.into() }
    }
}

impl Equivalent<Arc<Name>> for Name<&str> {
    fn equivalent(&self, name: &Arc<Name>) -> bool {
        self.domain == name.domain && self.rule == name.rule && self.path == name.path
    }
}

pub struct Row {
    pub name: Arc<Name>,
    pub tally: Tally<SLOTS>,
    /// The totals when they were last found changed, and that time.
    changed: Mutex<([u64; SLOTS], Instant)>,
}

impl Row {
    fn new(name: Name<&str>) -> Arc<Row> {
        let changed = Mutex::new(([0; SLOTS], Instant::now()));
        Arc::new(Row { name: Arc::new(name.owned()), tally: Tally::default(), changed })
    }

    /// When a call of this last found the counts changed.
    pub fn last_active(&self, now: Instant) -> Instant {
        let (totals, mut changed) = (self.tally.totals(), self.changed.lock());
        if changed.0 != totals {
            *changed = (totals, now);
        }
        changed.1
    }
}

pub struct Table {
    pub bound: usize,
    rows: Mutex<HashMap<Arc<Name>, Arc<Row>>>,
    overflow: Arc<Row>,
}

impl Table {
    pub fn new(bound: usize) -> Arc<Table> {
        let overflow = Row::new(Name { domain: OVERFLOW, rule: OVERFLOW, path: OVERFLOW });
        Arc::new(Table { bound, rows: Mutex::default(), overflow })
    }

    /// A copy, so that serving threads never wait for a scrape.
    pub fn rows(&self) -> Vec<Arc<Row>> {
        self.rows.lock().values().cloned().collect()
    }

    pub fn rows_and_overflow(&self) -> impl Iterator<Item = Arc<Row>> {
        self.rows().into_iter().chain([self.overflow.clone()])
    }

    pub fn is_full(&self) -> bool {
        self.rows.lock().len() >= self.bound
    }

    /// Says whether any row went. Views must then be cleared.
    pub fn remove_if(&self, unwanted: impl Fn(&Row) -> bool) -> bool {
        let mut gone = self.rows();
        gone.retain(|row| unwanted(row));
        let mut rows = self.rows.lock();
        for row in &gone {
            rows.remove(&row.name);
        }
        !gone.is_empty()
    }

    fn find_or_add(&self, name: Name<&str>) -> Option<Arc<Row>> {
        let mut rows = self.rows.lock();
        if let Some(row) = rows.get(&name) {
            return Some(row.clone());
        }
        (rows.len() < self.bound).then(|| {
            let row = Row::new(name);
            rows.insert(row.name.clone(), row.clone());
            row
        })
    }
}

/// One thread's shards of a table. It takes the table's lock once for each row, and never for names past the bound.
pub struct View {
    table: Arc<Table>,
    thread: usize,
    shards: HashMap<Arc<Name>, Arc<Shard<SLOTS>>>,
    /// Whether the table is full and all its rows are here.
    complete: bool,
    pub overflow: Arc<Shard<SLOTS>>,
}

impl View {
    pub fn new(table: &Arc<Table>, thread: usize) -> View {
        let overflow = table.overflow.tally.shard(thread);
        View { table: table.clone(), thread, shards: HashMap::new(), complete: false, overflow }
    }

    /// `None` if the table has no room for the name.
    pub fn find(&mut self, name: Name<&str>) -> Option<Arc<Shard<SLOTS>>> {
        let known = self.shards.get(&name);
        if known.is_some() || self.complete {
            return known.cloned();
        }
        let row = self.table.find_or_add(name);
        self.complete = row.is_none();
        let rows = row.map_or_else(|| self.table.rows(), |row| vec![row]);
        self.shards.extend(rows.iter().map(|row| (row.name.clone(), row.tally.shard(self.thread))));
        self.shards.get(&name).cloned()
    }

    pub fn clear(&mut self) {
        self.shards.clear();
        self.complete = false;
    }
}
