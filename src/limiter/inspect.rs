//! Reading and refilling a descriptor's buckets, for operators.

use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};

use super::plan::Note;
use super::standing::Standing;
use super::{BucketReport, Limiter, report};
use crate::bucket::{Charge, Decision};
use crate::rules::{Domain, Entry, Mode, Rule};
use crate::store::StoreError;
use crate::store::redis::RedisStore;

const PATIENCE: Duration = Duration::from_secs(2);

impl Limiter {
    /// A descriptor's buckets, shadow ones included, read without spending.
    pub async fn inspect<'r>(
        &self,
        domain: &'r Domain,
        entries: &[Entry<'_>],
    ) -> Result<Vec<BucketReport<'r>>, StoreError> {
        let mut reports = Vec::new();
        for (probe, note) in self.probes(domain, entries) {
            let decision = Decision { charges: vec![probe.clone()], record: None };
            let standings = match self.home_of(note.rule) {
                Some(redis) => self.ask(redis, Rc::new(decision), Instant::now() + PATIENCE).await?,
                None => Standing::all(
                    &decision.charges,
                    &self.engine.stores().memory().decide(&decision, || self.engine.stores().clock().now()),
                ),
            };
            reports.push(report::bucket(probe, &note, &standings[0], Mode::Enforce));
        }
        Ok(reports)
    }

    /// Refills a descriptor's buckets, and reports them as they then are.
    pub async fn reset<'r>(
        &self,
        domain: &'r Domain,
        entries: &[Entry<'_>],
    ) -> Result<Vec<BucketReport<'r>>, StoreError> {
        for (Charge { key, .. }, note) in self.probes(domain, entries) {
            self.engine.stores().memory().remove(&key);
            if let Some(redis) = self.home_of(note.rule) {
                redis.command(&key, vec![Bytes::from_static(b"DEL"), key.0.clone()], PATIENCE).await?;
            }
        }
        self.inspect(domain, entries).await
    }

    fn probes<'r>(&self, domain: &'r Domain, entries: &[Entry<'_>]) -> Vec<(Charge, Note<'r>)> {
        let matches = domain.lookup(entries, None);
        let policy = matches.on_failure.unwrap_or(self.engine.settings.on_failure);
        // Each asks what a request of one hit would need.
        let probe = |(rule, trial, cost): (&'r Rule, bool, u64)| {
            let need = if rule.limit.allows_debt() { 1 } else { cost as i64 };
            let charge =
                Charge { take: 0, ..Charge::new(rule.key(entries, trial, &mut BytesMut::new()), rule.limit, need) };
            (charge, Note::new(rule, 0, policy, trial || rule.shadow))
        };
        matches.reached().map(probe).collect()
    }

    fn home_of(&self, rule: &Rule) -> Option<&RedisStore> {
        if rule.global { self.global_redis.as_ref() } else { self.redis.as_ref() }
    }
}
