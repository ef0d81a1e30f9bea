//! The rule files that are measured.

pub const DOMAIN: &str = "bench";

/// A limit for each tenant and one for each of its routes, given as a node's keys.
pub fn tenant_and_route(tenant: &str, route: &str) -> String {
    format!("domain: {DOMAIN}\ndescriptors:\n  - {{key: tenant, {tenant}, descriptors: [{{key: route, {route}}}]}}\n")
}

fn limits(tenant: &str, route: &str) -> String {
    tenant_and_route(&format!("limits: [{{{tenant}}}]"), &format!("limits: [{{{route}}}]"))
}

/// The same limit at both levels.
pub fn both(limit: &str) -> String {
    limits(limit, limit)
}

/// Far above what one of 100,000 tenants sends.
pub fn ordinary() -> String {
    limits("rate: 1000/s, burst: 2000", "rate: 100/s")
}

/// Above what one core can send.
pub fn generous(more: &str) -> String {
    both(&format!("rate: 1000000/s, {more}"))
}

pub fn algorithm(name: &str) -> String {
    match name {
        "concurrent" => limits("concurrent: 1000, timeout: 1s", "concurrent: 100, timeout: 1s"),
        "leaky_bucket" => limits(
            "algorithm: leaky_bucket, rate: 1000/s, burst: 2000",
            "algorithm: leaky_bucket, rate: 100/s, burst: 100",
        ),
        _ => limits(&format!("algorithm: {name}, rate: 1000/s"), &format!("algorithm: {name}, rate: 100/s")),
    }
}

/// In envoyproxy/ratelimit's format.
pub fn rate_limit() -> String {
    let each_second = |count: u32| format!("rate_limit: {{unit: second, requests_per_unit: {count}}}");
    tenant_and_route(&each_second(1000), &each_second(100))
}

/// One call empties a tenant's bucket for an hour.
pub fn exhausted() -> String {
    limits("rate: 1/hour", "rate: 100/s")
}

/// The ordinary limits, with ten route rules that `matcher` writes, of which each call matches one.
pub fn matched_routes(matcher: fn(usize) -> String) -> String {
    let routes = Vec::from_iter((0..10).map(|route| format!("{{{}, limits: [{{rate: 100/s}}]}}", matcher(route))));
    let tenant = "key: tenant, limits: [{rate: 1000/s, burst: 2000}]";
    format!("domain: {DOMAIN}\ndescriptors:\n  - {{{tenant}, descriptors: [{}]}}\n", routes.join(", "))
}

/// `count` rules: the two ordinary ones, and the rest each for one of 100,000 tenants.
pub fn many(count: usize) -> String {
    let rule = |tenant| format!("  - key: tenant\n    value: tenant-{tenant:05}\n    limits: [{{rate: 2000/s}}]\n");
    ordinary() + &String::from_iter((2..count).map(rule))
}
