//! Seeded properties, on random trees over a small alphabet so that rules meet often.

use std::collections::{HashMap, HashSet};

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::*;
use crate::bucket::Period;

const KEYS: [&str; 2] = ["tenant", "route"];
const VALUES: [&str; 5] = ["a", "ab", "b", "10.0.0.1", "c"];

fn pick<T: Copy>(rng: &mut StdRng, choices: &[T]) -> T {
    *choices.choose(rng).unwrap()
}

/// Matchers in order of precedence, each with the `VALUES` that it matches.
fn matchers() -> [(&'static str, Value, &'static [&'static str]); 7] {
    [
        ("value", json!("a"), &["a"]),
        ("values", json!(["ab", "b"]), &["ab", "b"]),
        ("value", json!("a*"), &["a", "ab"]),
        ("value", json!("*b"), &["ab", "b"]),
        ("regex", json!("a?b|1.*"), &["ab", "b", "10.0.0.1"]),
        ("cidr", json!("10.0.0.0/8"), &["10.0.0.1"]),
        ("value", Value::Null, &VALUES),
    ]
}

/// Random siblings twice: without trials, and with. Siblings of one key are in order of precedence.
fn tree(rng: &mut StdRng, depth: usize, only_trials: bool) -> (Vec<Value>, Vec<Value>) {
    let (mut plain, mut tried) = (Vec::new(), Vec::new());
    for (key, (kind, matcher, _)) in KEYS.iter().flat_map(|key| matchers().map(|matcher| (key, matcher))) {
        if !rng.random_bool(0.3) {
            continue;
        }
        let is_trial = only_trials || rng.random_bool(0.35);
        let mut node =
            json!({"key": key, kind: matcher, "keyed": rng.random_bool(0.9), "redact": rng.random_bool(0.05)});
        node["share_threshold"] = json!((kind != "value") && rng.random_bool(0.3));
        // A period for each depth, since `keyed: false` would make limits of different depths collide.
        let limit = |rng: &mut StdRng| json!({"rate": format!("{}/{}s", rng.random_range(1..1_000_000), depth + 1)});
        let settings = [
            ("limits", if rng.random_bool(0.2) { json!([]) } else { json!([limit(rng)]) }),
            ("cost", json!(rng.random_range(2..1000))),
            ("on_failure", json!(pick(rng, &["allow", "deny", "share"]))),
            ("rate_limit", json!({"unit": "second", "requests_per_unit": rng.random_range(1..1_000_000)})),
        ];
        for (name, value) in settings.into_iter().filter(|_| rng.random_bool(0.5)).collect::<Vec<_>>() {
            node[name] = value;
        }
        let (below_plain, below_tried) = if depth < 2 { tree(rng, depth + 1, is_trial) } else { Default::default() };
        if is_trial {
            node["limits"] = json!([limit(rng)]);
            // A shadow `rate_limit` does replace the enforced one, as in Go.
            match node["rate_limit"].is_null() && rng.random_bool(0.5) {
                true => node["shadow_mode"] = json!(true),
                false => node["enforce"] = json!({"tenants": ["someone else"]}),
            }
        } else {
            // An empty node stops being a way out of `rate_limit` once it has children, so keep it from being empty.
            if below_plain.is_empty() && !below_tried.is_empty() {
                node["cost"] = json!(7);
            }
            let mut without = node.clone();
            without["descriptors"] = json!(below_plain);
            plain.push(without);
            if let Some(limits) =
                node["limits"].as_array_mut().filter(|limits| !limits.is_empty() && rng.random_bool(0.3))
            {
                limits.push(json!({"rate": limit(rng)["rate"], "shadow_mode": true}));
            }
        }
        node["descriptors"] = json!(below_tried);
        tried.push(node);
    }
    (plain, tried)
}

fn load(nodes: &[Value]) -> RuleSet {
    rules(&format!("  {}", json!(nodes)))
}

fn descriptor(rng: &mut StdRng) -> Vec<Entry<'static>> {
    let length = rng.random_range(1..=3);
    (0..length).map(|_| Entry { key: pick(rng, &KEYS).as_bytes(), value: pick(rng, &VALUES).as_bytes() }).collect()
}

#[test]
fn adding_trials_changes_nothing_that_is_enforced() {
    let mut trials_met = 0;
    for seed in 0..60 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (plain, tried) = tree(rng, 0, false);
        let (plain, tried) = (load(&plain), load(&tried));
        let (mut enforced, mut trial) = (HashSet::new(), HashSet::new());
        for entries in (0..300).map(|_| descriptor(rng)) {
            let outcome = |rules: &RuleSet| {
                let matches = rules.domains()[0].lookup(&entries, None);
                let window = matches.rate_limit.and_then(|limit| limit.rule.as_ref());
                let limits: Vec<_> =
                    matches.enforced.iter().chain(&window).map(|rule| (rule.id.clone(), rule.limit)).collect();
                (limits, matches.cost, matches.on_failure, enforced_keys(rules, &entries))
            };
            assert_eq!(outcome(&plain), outcome(&tried), "seed {seed}, {entries:?}");
            enforced.extend(enforced_keys(&tried, &entries));
            trial.extend(shadow_keys(&tried, &entries));
        }
        assert_eq!(enforced.intersection(&trial).next(), None, "seed {seed}");
        trials_met += trial.len();
    }
    assert!(trials_met > 1000, "{trials_met}");
}

#[test]
fn the_walk_agrees_with_a_naive_search() {
    fn matching<'v>(nodes: &'v [Value], entry: &Entry<'_>) -> Vec<&'v Value> {
        let is_match = |node: &&Value| {
            let (_, _, values) =
                matchers().into_iter().find(|(kind, matcher, _)| node.get(kind) == Some(matcher)).unwrap();
            node["key"].as_str().unwrap().as_bytes() == entry.key && values.iter().any(|v| v.as_bytes() == entry.value)
        };
        nodes.iter().filter(is_match).collect()
    }
    fn children(node: &Value) -> &[Value] {
        node["descriptors"].as_array().unwrap()
    }
    for seed in 0..60 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let top = json!({"descriptors": tree(rng, 0, false).0});
        let rules = load(children(&top));
        for entries in (0..200).map(|_| descriptor(rng)) {
            let (mut level, mut chosen, mut limits, mut cost) = (vec![&top], Some(&top), Vec::new(), 1);
            for entry in &entries {
                level = level.iter().flat_map(|node| matching(children(node), entry)).collect();
                chosen = chosen.and_then(|node| matching(children(node), entry).first().copied());
                let own = level.iter().find_map(|node| node["limits"].as_array()).into_iter().flatten();
                limits.extend(
                    own.map(|limit| limit["rate"].as_str().unwrap().split('/').next().unwrap().parse::<u64>().unwrap()),
                );
                cost = level.iter().find_map(|node| node["cost"].as_u64()).unwrap_or(cost);
            }
            let window = chosen.and_then(|node| node["rate_limit"]["requests_per_unit"].as_u64());
            let matches = rules.domains()[0].lookup(&entries, None);
            let found: Vec<_> = matches.enforced.iter().map(|rule| rule.limit.count()).collect();
            let found_window = matches.rate_limit.and_then(|limit| Some(limit.rule.as_ref()?.limit.count()));
            assert_eq!((found, matches.cost, found_window), (limits, cost, window), "seed {seed}, {entries:?}");
        }
    }
}

#[test]
fn different_buckets_never_share_a_key() {
    const PIECES: [&[u8]; 16] = [
        b"a",
        b"tenant",
        b":",
        b"=",
        b"{",
        b"}",
        b"%",
        b"%3A",
        b"~",
        b"#",
        b"*",
        b"\xff",
        b" ",
        b"rl/1s",
        b"!shadow",
        &[b'x'; 40],
    ];
    let names = ["a", "a:a", "a=a", "a}:a", "tenant"];
    let window = json!({"unit": "second", "requests_per_unit": 1});
    let limits = json!([{"rate": "1/s"}, {"rate": "1/s", "name": "a"}, {"rate": "1/s", "name": "a:tb@a"}]);
    let nodes = |below: Value| -> Vec<_> {
        let node = |key, value: Option<&str>| {
            json!({"key": key, "value": value, "share_threshold": value.is_some(), "limits": limits,
                "rate_limit": window, "descriptors": below})
        };
        names.iter().flat_map(|key| [node(key, None), node(key, Some("~*"))]).collect()
    };
    let descriptors = nodes(json!(nodes(Value::Null)));
    let files = names.map(|domain| json!({"domain": domain, "descriptors": descriptors}).to_string());
    let rules = RuleSet::parse(&files.join("\n---\n")).unwrap();

    let rng = &mut StdRng::seed_from_u64(1);
    let text =
        |rng: &mut StdRng| (0..rng.random_range(0..3)).flat_map(|_| pick(rng, &PIECES)).copied().collect::<Vec<u8>>();
    let mut owners = HashMap::new();
    for _ in 0..20_000 {
        let domain = &rules.domains()[rng.random_range(0..names.len())];
        let is_override = rng.random_bool(0.4);
        let key =
            |rng: &mut StdRng| if is_override && rng.random_bool(0.5) { text(rng) } else { pick(rng, &names).into() };
        let owned: Vec<_> = (0..rng.random_range(0..3)).map(|_| (key(rng), text(rng))).collect();
        let entries: Vec<_> = owned.iter().map(|(key, value)| Entry { key, value }).collect();
        let mut claim = |key: crate::bucket::Key, depth: usize, limit: Option<Option<String>>| {
            let is_shared = |value: &[u8]| !is_override && value.starts_with(b"~");
            let path: Vec<_> = owned[..depth]
                .iter()
                .map(|(key, value)| (key.clone(), (!is_shared(value)).then(|| value.clone())))
                .collect();
            let braces: Vec<_> = key.0.iter().filter(|byte| b"{}".contains(byte)).collect();
            assert!(braces == [&b'{', &b'}'] && key.tag() != key.0 && key.0.iter().all(u8::is_ascii_graphic), "{key}");
            let bucket = (domain.index, path, limit);
            assert_eq!(*owners.entry(key.clone()).or_insert_with(|| bucket.clone()), bucket, "{key}");
        };
        let arena = &mut BytesMut::new();
        if is_override {
            claim(domain.override_bucket(&entries, 1, Period::Micros(1_000_000), arena).1, entries.len(), None);
            continue;
        }
        let matches = domain.lookup(&entries, None);
        for rule in matches.enforced.iter().copied().chain(matches.rate_limit.and_then(|limit| limit.rule.as_ref())) {
            claim(rule.key(&entries, false, arena), rule.depth(), (!rule.is_rate_limit).then(|| rule.name.clone()));
        }
    }
    assert!(owners.len() > 20_000, "{}", owners.len());
}

#[test]
fn an_indexed_regex_matches_what_the_plain_one_does() {
    let atoms = [
        "a", "b", "/", "é", ".", "\\.", "\\d", "\\b", "\\\\", "\\$", "[ab]", "[^/]", "[]a]", "[(|]", "(a|b)", "(?:ab)",
        "(?i)", "(", ")", "|", "^", "$", "*", "+", "?", "{2}", "{0,1}", "\\x61", "\u{fffd}",
    ];
    let bytes: [&[u8]; 11] = [b"a", b"a", b"b", b"A", b"/", b".", b"1", b"$", b"\\", b"\xc3", "é".as_bytes()];
    let rng = &mut StdRng::seed_from_u64(2);
    let mut hits = 0;
    for _ in 0..1200 {
        let pattern: String = (0..rng.random_range(1..5)).map(|_| pick(rng, &atoms)).collect();
        let file = json!({"domain": "d", "descriptors": [{"key": "k", "regex": pattern, "limits": [{"rate": "1/s"}]}]});
        let loaded = RuleSet::parse(&file.to_string());
        assert_eq!(loaded.is_ok(), regex::Regex::new(&pattern).is_ok(), "{pattern}");
        let Ok(rules) = loaded else { continue };
        let whole = regex::Regex::new(&format!("^(?:{pattern})$")).unwrap();
        for _ in 0..60 {
            let value: Vec<u8> = (0..rng.random_range(0..4)).flat_map(|_| pick(rng, &bytes)).copied().collect();
            let found = !rules.domains()[0].lookup(&[Entry { key: b"k", value: &value }], None).enforced.is_empty();
            assert_eq!(found, whole.is_match(&String::from_utf8_lossy(&value)), "{pattern} on {value:?}");
            hits += usize::from(found);
        }
    }
    assert!(hits > 1000, "{hits}");
}
