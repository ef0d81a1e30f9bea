use clap::Parser;

use super::*;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    telemetry: TelemetrySettings,
}

fn rules(keys: &[&str]) -> RuleSet {
    let nodes = keys.iter().map(|key| format!("  - {{key: {key}, limits: [{{rate: 1/s}}]}}\n"));
    RuleSet::parse(&format!("domain: api\ndescriptors:\n{}", nodes.collect::<String>())).unwrap()
}

fn counts(keys: &[&str], flags: &[&str]) -> (Arc<Counts>, Arc<RuleSet>) {
    let live = LiveRules::fixed(rules(keys));
    let current = Arc::clone(&live.current());
    (Arc::new(Counts::new(live, &Flags::parse_from([&["tidegate"], flags].concat()).telemetry)), current)
}

fn hit(thread: &mut ThreadCounts, rules: &Arc<RuleSet>, key: &str) {
    let domain = &rules.domains()[0];
    thread.use_rules(rules);
    thread.rule(domain, domain.rules().find(|rule| rule.stat_path() == [key]).unwrap()).decisions[0].add(1);
}

/// Each row as `path=count`.
fn totals(table: &Table<RuleCounters>) -> Vec<String> {
    let rows =
        table.rows_and_overflow().map(|row| format!("{}={}", row.key.path, row.counters.sum_all(|it| &it.decisions)));
    let mut totals: Vec<_> = rows.collect();
    totals.sort();
    totals
}

#[test]
fn threads_lose_no_count() {
    let (counts, rules) = counts(&["a"], &[]);
    std::thread::scope(|scope| {
        for number in 0..4 {
            let (mut thread, rules) = (counts.for_thread(number), &rules);
            scope.spawn(move || (0..10_000).for_each(|_| hit(&mut thread, rules, "a")));
        }
    });
    assert_eq!(totals(&counts.rules), ["_overflow=0", "a=40000"]);
}

#[test]
fn calls_that_outlast_a_reload_count_for_their_own_rule_and_leave_nothing_behind() {
    let (counts, new) = counts(&["kept"], &[]);
    let old = Arc::new(rules(&["gone", "kept"]));
    let mut thread = counts.for_thread(0);
    counts.prune(Instant::now());
    for (rules, key) in [(&new, "kept"), (&old, "gone"), (&new, "kept"), (&old, "kept")] {
        hit(&mut thread, rules, key);
    }
    assert_eq!(totals(&counts.rules), ["_overflow=0", "gone=1", "kept=3"]);

    counts.prune(Instant::now());
    assert_eq!(totals(&counts.rules), ["_overflow=0", "kept=3"]);
    assert_eq!(Arc::strong_count(&old), 1);
}

#[test]
fn an_idle_value_gives_its_row_to_a_busy_one() {
    let (counts, rules) = counts(&["user"], &["--metrics-max-values", "2"]);
    let (domain, mut thread) = (&rules.domains()[0], counts.for_thread(0));
    let mut hit = |value: &str| {
        thread.use_rules(&rules);
        match thread.value(domain, domain.rules().next().unwrap(), &[value.into()]) {
            Ok(row) => row.decisions[0].add(1),
            Err(overflow) => overflow.decisions[0].add(1),
        }
    };
    let start = Instant::now();
    ["idle", "busy", "late"].into_iter().for_each(&mut hit);
    counts.prune(start);
    hit("busy");
    counts.prune(start + VALUE_IDLE_TIME / 2);
    assert_eq!(totals(&counts.values), ["_overflow=1", "busy=2", "idle=1"]);

    counts.prune(start + VALUE_IDLE_TIME);
    ["busy", "late"].into_iter().for_each(&mut hit);
    assert_eq!(totals(&counts.values), ["_overflow=1", "busy=3", "late=1"]);
}
