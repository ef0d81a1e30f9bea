//! Each policy, in each kind of outage.

use std::time::Duration;

use super::{BURST, call, service, under_load, used, wait_for_breaker};
use crate::redis::security::documented_acl_user;
use crate::support::{Grpc, RedisServer, Signal, Tidegate, eventually, free_port, http};

/// `round` names buckets that no earlier round has used. `share` is what one replica should admit.
#[track_caller]
fn assert_policies(replicas: &[Tidegate], round: &str, share: usize) {
    for replica in replicas {
        wait_for_breaker(replica, true);
        let client = replica.grpc();
        // This core's breaker may open later than another's.
        let admitted = |policy| client.admitted(&call(policy, round).timeout(Duration::from_millis(200)), BURST + 2);
        assert_eq!(["local", "share", "allow"].map(admitted), [BURST, share, BURST + 2], "{round}");
        assert_eq!(client.send(&call("scarce", round)).problem()["reason"], "store_unavailable");
        assert_eq!(client.try_send(&call("error", round)).unwrap_err().code(), tonic::Code::Unavailable);
    }
}

#[track_caller]
fn assert_shared(replicas: &[Tidegate], round: &str) {
    replicas.iter().for_each(|replica| wait_for_breaker(replica, false));
    let admitted = |replica: &Tidegate| replica.grpc().admitted(&call("local", format!("after-{round}")), BURST / 2);
    assert_eq!(replicas.iter().map(admitted).sum::<usize>(), BURST, "after {round}");
}

fn wait_until_counted(replicas: &[Tidegate], clients: &[Grpc]) {
    eventually("each replica has counted the others", || {
        clients.iter().for_each(|client| _ = client.send(&call("allow", "warm")));
        replicas.iter().all(|replica| replica.metric("tidegate_replicas", &[]) == Some(replicas.len() as f64))
    });
}

#[test]
fn three_replicas_answer_by_policy_through_every_outage_and_resume() {
    let mut redis = RedisServer::start();
    let builder = service(&redis.url());
    let replicas = [builder.start(), builder.start(), builder.start()];
    wait_until_counted(&replicas, &replicas.each_ref().map(Tidegate::grpc));
    let nowhere = free_port().to_string();
    type Step<'a> = &'a dyn Fn(&mut RedisServer);
    let outages: [(&str, Step, Step); 4] = [
        ("killed", &|redis| redis.kill(), &|redis| redis.restart()),
        ("frozen", &|redis| redis.freeze(), &|redis| redis.thaw()),
        ("full", &|redis| _ = redis.command(&["CONFIG", "SET", "maxmemory", "1"]), &|redis| {
            redis.command(&["CONFIG", "SET", "maxmemory", "0"]);
        }),
        ("read-only", &|redis| _ = redis.command(&["REPLICAOF", "127.0.0.1", &nowhere]), &|redis| {
            redis.command(&["REPLICAOF", "NO", "ONE"]);
        }),
    ];
    under_load(&replicas, 2, |load| {
        for (round, begin, end) in outages {
            begin(&mut redis);
            assert_policies(&replicas, round, BURST / 3);
            end(&mut redis);
            assert_shared(&replicas, round);
            load.wait_for_progress();
        }
    });
    replicas[0].signal(Signal::INT);
    assert!(replicas[0].wait_for_exit().success());
    // One line for each change, however many calls and threads saw it, and none for the shutdown.
    let logs = replicas[0].logs();
    assert_eq!(["Redis is unavailable", "available again"].map(|line| logs.matches(line).count()), [4, 4], "{logs}");
}

#[test]
fn replicas_that_start_without_redis_answer_by_policy_until_it_comes() {
    let mut redis = RedisServer::start();
    redis.kill();
    let builder = service(&redis.url());
    let replicas = [builder.start(), builder.start(), builder.start()];
    // They have never met, so each takes itself for the only one.
    assert_policies(&replicas, "absent", BURST);
    redis.restart();
    assert_shared(&replicas, "absent");
    wait_until_counted(&replicas, &replicas.each_ref().map(Tidegate::grpc));
}

#[test]
fn a_bucket_last_seen_empty_stays_empty_in_an_outage() {
    let mut redis = RedisServer::start();
    let replica = service(&redis.url()).start();
    assert_eq!(replica.grpc().admitted(&call("local", "spent"), BURST + 1), BURST);
    redis.kill();
    wait_for_breaker(&replica, true);
    assert_eq!(["spent", "new"].map(|name| replica.grpc().admitted(&call("local", name), 5)), [0, 5]);
}

#[test]
fn the_documented_acl_is_enough_and_its_password_is_shown_nowhere() {
    const PASSWORD: &str = "correct-horse";
    let redis = RedisServer::start_with(&["--requirepass", "admin"]);
    let url = format!("redis://tidegate:{PASSWORD}@{}/2", redis.address());
    let builder = service(&url).env("LOG_LEVEL", "trace").env("REDIS_SENTINEL_AUTH", PASSWORD);
    let replica = builder.start();
    replica.wait_for_log("WRONGPASS");
    documented_acl_user(&redis, PASSWORD);
    redis.command(&["ACL", "LOG", "RESET"]);
    wait_for_breaker(&replica, false);
    let client = replica.grpc();
    assert_eq!((client.admitted(&call("tenant", "acme"), 3), used(&client, "acme")), (3, 3));
    eventually("a heartbeat is written", || redis.calls("zadd") > 0);

    let commands = [&["status"][..], &["serve", "--help"], &["reset", "tenant=acme"]].map(|args| replica.cli(args));
    assert!(commands.iter().all(|output| output.code == Some(0)), "{commands:?}");
    assert_eq!(used(&client, "acme"), 0);
    assert_eq!(redis.command(&["ACL", "LOG"]).list(), []);
    let metrics = http::get(&replica.http_url("/metrics")).body;
    for text in [replica.logs(), metrics, format!("{commands:?}")] {
        assert!(!text.contains(PASSWORD), "{text}");
    }
}

#[test]
fn an_evicting_policy_shows_in_the_log_and_the_metrics() {
    let redis = RedisServer::start_with(&["--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru"]);
    let replica = service(&redis.url()).start();
    assert!(replica.wait_for_log("may evict buckets").contains("volatile-lru"));
    assert_eq!(replica.metric("tidegate_redis_evicting_policy", &[]), Some(1.0));
    assert!(replica.grpc().send(&call("tenant", "acme")).allowed());
    redis.command(&["CONFIG", "SET", "maxmemory", "1"]);
    replica.wait_for_log("is evicting keys");
    assert!(replica.metric("tidegate_redis_evicted_keys_total", &[]) > Some(0.0));
}
