//! Several replicas behind one Envoy.

use std::thread;

use super::*;

#[test]
fn three_replicas_under_concurrent_load_admit_exactly_the_burst_and_every_key_expires() {
    let rules = "
domain: api
descriptors:
  - key: tenant
    limits: [{rate: 1/day, burst: 200}]
    descriptors: [{key: route, limits: [{rate: 1000/day}]}]
";
    let (redis, backend) = (RedisServer::start(), Backend::start());
    let builder = on_redis(Tidegate::with_rules(rules), &redis);
    let replicas = [(); 3].map(|()| builder.start());
    let addresses = replicas.each_ref().map(|replica| replica.address("grpc"));
    let envoy =
        Envoy::example(MAIN_EXAMPLE).cluster("tidegate", &addresses).cluster("backend", &[backend.address()]).start();
    assert_eq!(envoy.stat("cluster.tidegate.membership_healthy"), 3);

    let client = || [(); 25].map(|()| envoy.get("/orders/1", &[("x-tenant-id", "acme")]).status);
    let statuses =
        thread::scope(|scope| [(); 24].map(|()| scope.spawn(client)).map(|client| client.join().unwrap())).concat();
    let count = |status| statuses.iter().filter(|&&seen| seen == status).count();
    assert_eq!((count(200), count(429), backend.requests()), (200, 400, 200));
    assert_eq!(envoy.stat("cluster.tidegate.upstream_cx_total"), 3, "one connection to each replica");

    assert_eq!(redis.keys("rl:{acme}:*").len(), 2);
    for key in redis.keys("*") {
        assert!(redis.command(&["PTTL", &key]).integer() > 0, "{key} never expires");
    }
}
