//! An edited limit applies at once and resets nobody.

use super::*;
use crate::support::eventually;

fn reload(tidegate: &Tidegate, grpc: &Grpc, rules: &str, version: u32) {
    tidegate.write_rules(&format!("{rules}\nversion: {version}"));
    eventually("the edit applies", || grpc.check("api", "unknown=a").metadata()["rule_version"] == version);
}

fn tenant_limits(limits: &str) -> String {
    format!("domain: api\ndescriptors: [{{key: tenant, limits: [{limits}]}}]")
}

#[test]
fn a_changed_count_keeps_what_was_used() {
    on_both_stores_with(&rule_per_algorithm(10), &[], |tidegate, grpc| {
        let assert_left = |expected| {
            algorithm_descriptors("x")
                .for_each(|descriptor| assert_eq!(left(grpc, &descriptor), expected, "{descriptor}"));
        };
        algorithm_descriptors("x").for_each(|descriptor| assert!(grpc.send(&call(&descriptor).hits(6)).allowed()));
        for (count, expected) in [(20, 14), (8, 2), (3, 0)] {
            reload(tidegate, grpc, &rule_per_algorithm(count), count);
            assert_left(expected);
        }
    });
}

#[test]
fn a_lowered_limit_leaves_a_bucket_empty_and_not_in_debt() {
    on_both_stores_with(&tenant_limits("{rate: 1000/day}"), &[], |tidegate, grpc| {
        grpc.send(&call("tenant=a").hits(900));
        reload(tidegate, grpc, &tenant_limits("{rate: 4/day}"), 1);
        assert_wait(grpc.send(&call("tenant=a")).header("retry-after").unwrap().parse().unwrap(), DAY / 4);
        assert_eq!(grpc.send(&call("tenant=a").refund(1)).remaining(), 1);
    });
}

#[test]
fn a_typo_that_is_rolled_back_forgives_nobody() {
    on_both_stores_with(&tenant_limits("{rate: 1000000/month}"), &[], |tidegate, grpc| {
        grpc.send(&call("tenant=a").hits(900_000));
        reload(tidegate, grpc, &tenant_limits("{rate: 1000/month}"), 1);
        assert!(!grpc.send(&call("tenant=a")).allowed());
        reload(tidegate, grpc, &tenant_limits("{rate: 1000000/month}"), 2);
        let left = left(grpc, "tenant=a");
        assert!((100_000..100_050).contains(&left), "{left} left");
    });
}

#[test]
fn a_new_burst_or_position_keeps_the_bucket() {
    on_both_stores_with(&tenant_limits("{rate: 10/day}"), &[], |tidegate, grpc| {
        grpc.send(&call("tenant=a").hits(6));
        reload(tidegate, grpc, &tenant_limits("{rate: 500/year}, {rate: 10/day, burst: 30}"), 1);
        assert_eq!(left(grpc, "tenant=a"), 24);
    });
}

#[test]
fn a_named_limit_keeps_its_usage_over_a_change_of_period() {
    on_both_stores_with(&tenant_limits("{name: plan, rate: 10/day}"), &[], |tidegate, grpc| {
        grpc.send(&call("tenant=a").hits(6));
        reload(tidegate, grpc, &tenant_limits("{name: plan, rate: 20/week}"), 1);
        assert_eq!(left(grpc, "tenant=a"), 14);
    });
}

#[test]
fn a_lowered_limits_key_lives_as_long_as_the_new_limit_needs() {
    let redis = RedisServer::start();
    let tidegate = Tidegate::with_rules(&tenant_limits("{rate: 1000/day}")).env("REDIS_URL", redis.url()).start();
    let grpc = tidegate.grpc();
    grpc.send(&call("tenant=acme").hits(10));
    reload(&tidegate, &grpc, &tenant_limits("{rate: 4/day}"), 1);
    assert!(!grpc.send(&call("tenant=acme")).allowed());
    let seconds = redis.command(&["TTL", &redis.keys("rl:{acme}*")[0]]).integer();
    assert!(seconds > DAY - 120, "{seconds} s");
}
