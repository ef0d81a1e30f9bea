//! Any `rate` gives a message, or a limit within the stated range whose shape can be computed.
#![no_main]

use tidegate::bucket::MAX_COUNT;
use tidegate::rules::RuleSet;

const ALGORITHMS: [&str; 5] = ["token_bucket", "leaky_bucket", "fixed_window", "sliding_window", "sliding_log"];

libfuzzer_sys::fuzz_target!(|rate: &str| {
    let (rate, algorithm) = (serde_json::Value::from(rate), ALGORITHMS[rate.len() % ALGORITHMS.len()]);
    let text = format!("{{domain: d, descriptors: [{{key: k, limits: [{{rate: {rate}, algorithm: {algorithm}}}]}}]}}");
    let rules = match RuleSet::parse(&text) {
        Ok(rules) => rules,
        Err(error) => return assert!(!error.to_string().is_empty()),
    };
    let limit = rules.domains()[0].rules().next().expect("the one rule").limit;
    assert!(limit.count() <= MAX_COUNT);
    let longest = 366 * 86_400_000_000;
    assert!((1_000..=longest).contains(&limit.period().micros()));
    limit.shape();
});
