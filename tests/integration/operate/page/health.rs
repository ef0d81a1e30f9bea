use super::*;
use crate::support::{RedisCluster, RedisServer, Signal};

#[test]
fn it_says_when_nothing_is_enforced_in_this_domain_or_another() {
    let (browser, replica) = (Browser::start(), Tidegate::with_rules(RULES).start());
    browser.open(&replica.admin_url("/"));
    browser.wait_for("#rules", "enforced");
    let assert_not_enforced = |mode| {
        browser.wait_for("#rules", &format!("domain {mode}"));
        assert!(browser.text("#problems").contains("Nothing is enforced in api"));
        assert!(!browser.text("#rules").contains("enforced") && browser.text("#health") != "healthy");
    };
    for mode in ["off", "shadow"] {
        replica.write_rules(&RULES.replace("version: 7", &format!("mode: {mode}")));
        assert_not_enforced(mode);
    }
    replica.write_rules(RULES);
    browser.wait_for("#health", "healthy");
    expect(0, replica.cli(&["mode", "off", "--domain", "api"]));
    assert_not_enforced("off");
    assert_eq!(browser.text("#problems .command"), "tidegate mode clear --domain api");

    browser.click("#domain option[value=web]");
    browser.wait_for("#rules", "visitor");
    replica.grpc().check("web", "visitor=a");
    browser.wait_for("#hottest", "visitor=a");
    assert!(browser.text("#problems").contains("The kill switch of api is set to off"));
    assert_eq!(browser.text("#health"), "1 problem");

    let folder = tempfile::tempdir().unwrap();
    let empty = Tidegate::with_rules_at(&folder).env("FORCE_START_WITHOUT_INITIAL_CONFIG", "true").start();
    browser.open(&empty.admin_url("/"));
    browser.wait_for("#notices", "This replica has no rules");
    std::fs::write(folder.path().join("rules.yaml"), RULES).unwrap();
    browser.wait_for("#rules", "/login");
}

#[test]
fn it_names_replicas_that_lag_differ_fail_to_reload_or_stop() {
    let (browser, redis) = (Browser::start(), RedisServer::start());
    let [shown, other] = [(); 2].map(|()| with_redis(RULES, &redis.url()).start());
    let newer = format!("{}---\n{{domain: new, descriptors: []}}", RULES.replace("9/s", "8/s"));
    shown.write_rules(&newer);
    browser.open(&shown.admin_url("/#domain=new"));
    browser.wait_for("#replicas", "lagging");
    browser.wait_for("#summary", "1 of 2");
    browser.click("#domain option[value=web]");
    eventually("neither is blamed", || browser.text("#replicas").matches("rules differ").count() == 2);

    // Each error is whole, and goes once it is mended although its text is selected.
    let mistakes: String = (0..9).map(|number| format!("  - {{key: k{number}, <b>limitz{number}</b>: 1}}\n")).collect();
    other.write_rules(&format!("{RULES}{mistakes}"));
    shown.write_rules(&RULES.replace("rate: 9/s", "rate: fast"));
    browser.wait_for("#problems", "<b>limitz8</b>");
    browser.wait_for("#problems", "fast");
    assert_eq!(browser.count("#problems pre"), 2);
    assert_eq!(browser.text("#problems").matches("would make a restart fail").count(), 1);
    check_appearance(&browser, "problems");
    browser.evaluate("getSelection().selectAllChildren(document.querySelector('#problems pre'))");
    [&shown, &other].into_iter().for_each(|replica| replica.write_rules(&newer));
    eventually("the problems go", || browser.text("#problems").is_empty() && browser.text("#health") == "healthy");

    other.signal(Signal::STOP);
    browser.wait_for("#replicas", "missing");
    browser.wait_for("#summary", "1 of 2");
    assert_eq!(browser.text("#health"), "1 problem");
    other.signal(Signal::CONT);
    browser.wait_for("#health", "healthy");

    // The page does not wait for its request to time out, which would say "offline".
    shown.signal(Signal::STOP);
    browser.wait_for("#health", "stale");
    assert!(browser.text("#notices").ends_with(" s old."), "{}", browser.text("#notices"));
    drop(shown);
    browser.wait_for("#health", "offline");
}

#[test]
fn it_lists_a_clusters_nodes_and_counts_an_outages_refusals_once() {
    let (browser, mut cluster) = (Browser::start(), RedisCluster::start(3));
    let replica = with_redis(RULES, &cluster.url()).start();
    let client = replica.grpc();
    (0..30).for_each(|number| _ = client.check("api", &format!("tenant=t{number}")));
    browser.open(&replica.admin_url("/"));
    let decisions = "[...document.querySelectorAll('#store td[data-label=Decisions]')].map(cell => +cell.innerText)";
    eventually("each node has decided some", || {
        let counts: Vec<_> = list(&browser.evaluate(decisions)).iter().filter_map(Value::as_u64).collect();
        counts.len() == 3 && !counts.contains(&0) && counts.iter().sum::<u64>() >= 30
    });
    assert!(cluster.nodes.iter().all(|node| browser.text("#store").contains(&node.address())));

    let owner = cluster.owner("{acme}");
    cluster.nodes[owner].kill();
    browser.wait_for("#store tbody tr", "failing");
    assert!(browser.text("#store tbody tr").contains(&cluster.nodes[owner].address()));
    assert_eq!(client.admitted(&login("acme"), 3), 0);
    browser.wait_for("#summary", "3 in the last minute, 3 in an outage");
    assert_eq!(
        words(&browser, "#refused"),
        "tenant=acme route=/login 5/1d sliding log · 3 by the failure policy, in an outage 3"
    );
    browser.wait_for("#problems", "answered by the failure policy");
    browser.wait_for("#outages td[data-label='Calls refused']", "3");
    browser.click("#refused a");
    browser.wait_for("#lookup", "The buckets cannot be read");
    check_appearance(&browser, "outage");
}
