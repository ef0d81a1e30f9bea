//! A replica whose settings keep it from Redis is not ready, and one whose Redis is merely down is.

use super::{call, service, used, wait_for_breaker};
use crate::redis::security::documented_acl_user;
use crate::support::{RedisServer, TcpProxy, Tidegate, eventually, http};

fn is_ready(replica: &Tidegate) -> bool {
    http::get(&replica.http_url("/healthcheck")).status == 200
}

#[track_caller]
fn assert_unready(replica: &Tidegate, advice: &[&str]) {
    let line = replica.wait_for_log(advice[0]);
    assert!(advice.iter().all(|part| line.contains(part)) && !is_ready(replica), "{line}");
}

#[test]
fn each_mistake_in_the_settings_fails_health_checks_and_is_explained() {
    let (open, locked) = (RedisServer::start(), RedisServer::start_with(&["--requirepass", "right"]));
    let scriptless = RedisServer::start_with(&["--rename-command", "EVAL", ""]);
    for (url, advice) in [
        (locked.url(), "asks for a password"),
        (format!("redis://:wrong@{}", locked.address()), "refuses the user or the password"),
        (format!("redis://:spare@{}", open.address()), "has no password"),
        (format!("{}/200", open.url()), "no such database"),
        (format!("redis-cluster://{}", open.address()), "set REDIS_TYPE=single"),
        (format!("redis-sentinel://{}?sentinelServiceName=main", open.address()), "REDIS_TYPE suits"),
        (scriptless.url(), "turn on Lua scripts"),
    ] {
        assert_unready(&service(&url).start(), &[advice]);
    }
    let in_a_region = service(&open.url()).env("REGION", "east").env("GLOBAL_REDIS_URL", locked.url());
    assert_unready(&in_a_region.start(), &["asks for a password"]);
}

#[test]
fn an_acl_that_lacks_something_fails_health_checks_until_it_is_granted() {
    let redis = RedisServer::start();
    let builder = service(&format!("redis://tidegate:pw@{}", redis.address())).env("THREADS", "1");
    for (rule, named) in [
        ("-eval", "eval"),
        ("-evalsha", "evalsha"),
        ("-time", "TIME"),
        ("-psetex", "PSETEX"),
        ("-append", "APPEND"),
        ("resetkeys", "key"),
    ] {
        documented_acl_user(&redis, "pw");
        redis.command(&["ACL", "SETUSER", "tidegate", rule]);
        let replica = builder.start();
        assert_unready(&replica, &["ACL forbids", named]);
        documented_acl_user(&redis, "pw");
        eventually("the replica is ready", || is_ready(&replica));
    }
    assert_eq!(redis.keys("*#probe"), [""; 0]);
}

#[test]
fn an_acl_for_prefixed_keys_is_enough_with_or_without_client_id() {
    let redis = RedisServer::start();
    documented_acl_user(&redis, "pw");
    redis.command(&["ACL", "SETUSER", "tidegate", "resetkeys", "~prod_rl:*", "-client"]);
    let replica = service(&format!("redis://tidegate:pw@{}", redis.address())).env("CACHE_KEY_PREFIX", "prod_").start();
    let client = replica.grpc();
    assert_eq!((client.admitted(&call("tenant", "acme"), 3), used(&client, "acme")), (3, 3));
    assert!(is_ready(&replica));
}

#[test]
fn a_redis_that_is_down_or_was_once_reached_leaves_the_replica_ready() {
    let redis = RedisServer::start();
    // It accepts a connection and hangs up, as a sidecar does while Redis is down.
    let sidecar = TcpProxy::start(redis.port());
    sidecar.cut();
    let replica = service(&sidecar.url()).start();
    wait_for_breaker(&replica, true);
    assert!(is_ready(&replica));

    sidecar.heal();
    wait_for_breaker(&replica, false);
    redis.command(&["CONFIG", "SET", "requirepass", "new"]);
    sidecar.cut();
    sidecar.heal();
    replica.wait_for_log("asks for a password");
    assert!(is_ready(&replica));
}
