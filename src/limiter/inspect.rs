//! Reads and refills a descriptor's buckets, for operators.

use std::time::Duration;

use bytes::BytesMut;
use tokio::time::Instant;

use super::answer::{self, BucketReport};
use super::dispatch::Dispatcher;
use super::plan::ChargeMeta;
use crate::bucket::Charge;
use crate::rules::{Domain, Entry, Mode, Policy, Rule};
use crate::store::StoreError;

const TIMEOUT: Duration = Duration::from_secs(2);

pub async fn read<'r>(
    dispatcher: &Dispatcher,
    domain: &'r Domain,
    entries: &[Entry<'_>],
) -> Result<Vec<BucketReport<'r>>, StoreError> {
    let mut reports = Vec::new();
    for (probe, meta) in probes(domain, entries) {
        let store = dispatcher.stores.get(meta.rule.global);
        let result = store.charge(vec![probe.clone()], None, Instant::now() + TIMEOUT).await?;
        reports.push(answer::bucket_report(probe, &meta, &result, Mode::Enforce));
    }
    Ok(reports)
}

pub async fn reset(dispatcher: &Dispatcher, domain: &Domain, entries: &[Entry<'_>]) -> Result<(), StoreError> {
    for (probe, meta) in probes(domain, entries) {
        dispatcher.fallback.forget(&probe.key);
        dispatcher.stores.get(meta.rule.global).store.delete(&probe.key).await?;
    }
    Ok(())
}

/// One charge for each bucket that the descriptor reaches. Each needs what one hit would need, and takes nothing.
fn probes<'r>(domain: &'r Domain, entries: &[Entry<'_>]) -> Vec<(Charge, ChargeMeta<'r>)> {
    let probe = |(rule, unenforced, cost): (&'r Rule, bool, u64)| {
        let need = if rule.limit.allows_debt() { 1 } else { cost as i64 };
        let key = rule.key(entries, unenforced, &mut BytesMut::new());
        let meta = ChargeMeta::new(rule, 0, Policy::Error, unenforced || rule.shadow);
        (Charge { take: 0, ..Charge::new(key, rule.limit, need) }, meta)
    };
    domain.lookup(entries, None).reached().map(probe).collect()
}
