//! A bounded table of counters, and each thread's cache of its rows.

use std::sync::Arc;
use std::time::Instant;

use hashbrown::{Equivalent, HashMap};
use parking_lot::Mutex;

use super::counter::{PerThread, ThreadCopy};

/// The value of every label of the overflow row.
pub const OVERFLOW: &str = "_overflow";

/// The labels that identify a row. A domain's row leaves `rule` and `path` empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowKey<Text = String> {
    pub domain: Text,
    pub rule: Text,
    pub path: Text,
}

impl RowKey<&str> {
    fn owned(self) -> RowKey {
        RowKey { domain: self.domain.into(), rule: self.rule.into(), path: self.path.into() }
    }
}

impl Equivalent<Arc<RowKey>> for RowKey<&str> {
    fn equivalent(&self, key: &Arc<RowKey>) -> bool {
        self.domain == key.domain && self.rule == key.rule && self.path == key.path
    }
}

/// The counters of one domain, rule or request value.
pub struct Row<C> {
    pub key: Arc<RowKey>,
    pub counters: PerThread<C>,
    /// The total that [`Row::last_active`] last saw, and when it first saw it.
    last_change: Mutex<(u64, Instant)>,
}

impl<C: Default> Row<C> {
    fn new(key: RowKey<&str>) -> Arc<Row<C>> {
        let last_change = Mutex::new((0, Instant::now()));
        Arc::new(Row { key: Arc::new(key.owned()), counters: PerThread::default(), last_change })
    }

    /// Returns when `total` was last found to have changed, so that serving threads need not record a time.
    pub fn last_active(&self, total: u64, now: Instant) -> Instant {
        let mut last_change = self.last_change.lock();
        if last_change.0 != total {
            *last_change = (total, now);
        }
        last_change.1
    }
}

/// At most `bound` rows, and an overflow row that counts for every key that does not fit.
pub struct Table<C> {
    pub bound: usize,
    rows: Mutex<HashMap<Arc<RowKey>, Arc<Row<C>>>>,
    overflow: Arc<Row<C>>,
}

impl<C: Default> Table<C> {
    pub fn new(bound: usize) -> Arc<Table<C>> {
        let overflow = Row::new(RowKey { domain: OVERFLOW, rule: OVERFLOW, path: OVERFLOW });
        Arc::new(Table { bound, rows: Mutex::default(), overflow })
    }

    /// Returns a copy of the list, so that serving threads never wait for a scrape.
    pub fn rows(&self) -> Vec<Arc<Row<C>>> {
        self.rows.lock().values().cloned().collect()
    }

    pub fn rows_and_overflow(&self) -> impl Iterator<Item = Arc<Row<C>>> {
        self.rows().into_iter().chain([self.overflow.clone()])
    }

    pub fn is_full(&self) -> bool {
        self.rows.lock().len() >= self.bound
    }

    /// Returns whether any row was removed. If so, every [`ThreadTable`] must be cleared.
    pub fn remove_if(&self, unwanted: impl Fn(&Row<C>) -> bool) -> bool {
        let mut gone = self.rows();
        gone.retain(|row| unwanted(row));
        let mut rows = self.rows.lock();
        for row in &gone {
            rows.remove(&row.key);
        }
        !gone.is_empty()
    }

    fn find_or_add(&self, key: RowKey<&str>) -> Option<Arc<Row<C>>> {
        let mut rows = self.rows.lock();
        if let Some(row) = rows.get(&key) {
            return Some(row.clone());
        }
        (rows.len() < self.bound).then(|| {
            let row = Row::new(key);
            rows.insert(row.key.clone(), row.clone());
            row
        })
    }
}

/// One thread's cache of a table. It takes the table's lock once for each row, and never for keys that do not fit.
pub struct ThreadTable<C> {
    table: Arc<Table<C>>,
    thread: usize,
    copies: HashMap<Arc<RowKey>, Arc<ThreadCopy<C>>>,
    /// Whether the table is full and all its rows are here.
    complete: bool,
    pub overflow: Arc<ThreadCopy<C>>,
}

impl<C: Default> ThreadTable<C> {
    pub fn new(table: &Arc<Table<C>>, thread: usize) -> ThreadTable<C> {
        let overflow = table.overflow.counters.for_thread(thread);
        ThreadTable { table: table.clone(), thread, copies: HashMap::new(), complete: false, overflow }
    }

    /// `None` if the table has no room for the key.
    pub fn find(&mut self, key: RowKey<&str>) -> Option<Arc<ThreadCopy<C>>> {
        let known = self.copies.get(&key);
        if known.is_some() || self.complete {
            return known.cloned();
        }
        let row = self.table.find_or_add(key);
        self.complete = row.is_none();
        let rows = row.map_or_else(|| self.table.rows(), |row| vec![row]);
        self.copies.extend(rows.iter().map(|row| (row.key.clone(), row.counters.for_thread(self.thread))));
        self.copies.get(&key).cloned()
    }

    pub fn clear(&mut self) {
        self.copies.clear();
        self.complete = false;
    }
}
