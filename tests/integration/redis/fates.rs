//! What the store says became of a decision whose caller got an error.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::mpsc;
use std::time::Duration;

use futures_util::future::join_all;
use tidegate::store::{ApplyBy, Fate};

use super::harness::{BRIEF, Later, Store, deadline, take};
use crate::support::{PATIENCE, RedisServer, TcpProxy, eventually};

/// Takes a token `count` times, and returns once every caller has got an error.
fn fail(store: &Store, count: usize, wait: Duration, apply_by: ApplyBy) -> Later<Vec<Fate>> {
    let (failed, has_failed) = mpsc::channel();
    let fates = store.spawn(async move |store| {
        let decide = |_| store.decide(Rc::new(take(&["key"], 1)), deadline(wait, apply_by));
        let mut pending: Vec<_> = (0..count).map(decide).collect();
        assert!(join_all(&mut pending).await.iter().all(Result::is_err));
        failed.send(()).unwrap();
        join_all(pending.iter_mut().map(|pending| poll_fn(|context| pending.poll_fate(context)))).await
    });
    has_failed.recv_timeout(PATIENCE).expect("every caller gets an error");
    fates
}

#[test]
fn a_freeze_and_a_thaw_leave_no_fate_unknown() {
    let server = RedisServer::start();
    let store = Store::connect(&server.url());
    server.freeze();
    let checks = fail(&store, 10, BRIEF, ApplyBy::CallerTimeout);
    let reports = fail(&store, 5000, BRIEF, ApplyBy::AnyTime);
    store.wait_until_open("stopped answering");
    assert_eq!(fail(&store, 1, PATIENCE, ApplyBy::AnyTime).wait(), [Fate::NotApplied]);
    server.thaw();
    assert_eq!(checks.wait(), vec![Fate::NotApplied; 10]);
    let reports = reports.wait();
    assert!(!reports.contains(&Fate::Unknown));
    assert_eq!(store.used("key"), reports.iter().filter(|fate| matches!(fate, Fate::Applied(_))).count() as i64);
}

#[test]
fn a_late_reply_gives_the_outcome_and_a_lost_one_gives_none() {
    let server = RedisServer::start();
    let proxy = TcpProxy::start(server.port());
    let store = Store::connect(&proxy.url());
    server.freeze();
    let late = fail(&store, 1, BRIEF, ApplyBy::AnyTime);
    server.thaw();
    assert!(matches!(&late.wait()[..], [Fate::Applied(outcome)] if outcome.readings[0].used == 1));

    store.wait_until_closed();
    let before = server.calls("evalsha");
    proxy.lose_replies();
    let lost = fail(&store, 1, BRIEF, ApplyBy::AnyTime);
    eventually("the script has run", || server.calls("evalsha") > before);
    proxy.cut();
    assert_eq!(lost.wait(), [Fate::Unknown]);
}

#[test]
fn a_refused_write_is_not_applied() {
    let server = RedisServer::start();
    let store = Store::connect(&server.url());
    server.command(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_eq!(fail(&store, 1, PATIENCE, ApplyBy::AnyTime).wait(), [Fate::NotApplied]);
}
