use std::path::Path;

use super::browser::Browser;
use super::*;
use crate::support::{Backend, Call, RedisServer};

const MARKUP: &str = "<script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">";
const RULES: &str = "
domain: api
version: 7
descriptors:
  - key: tenant
    limits: [{rate: 3/day}]
  - key: search
    shadow_mode: true
    limits: [{rate: 1/day}]
---
domain: web
descriptors:
  - key: visitor
    limits: [{rate: 9/s}]
";

#[test]
fn it_shows_live_traffic_as_text_and_then_what_goes_wrong() {
    let browser = Browser::start();
    let mut redis = RedisServer::start();
    let [shown, other] = start(&with_redis(RULES, &redis.url()));
    browser.open(&shown.admin_url("/"));
    browser.wait_for("#hottest", "No request");
    browser.wait_for("#health", "healthy");
    assert_eq!(browser.text("#replicas").matches("version 7").count(), 2);
    assert!(browser.text("#store").contains(&redis.address()));

    let client = other.grpc();
    client.admitted(&Call::new("api", "tenant=acme"), 20);
    client.admitted(&Call::new("api", &format!("tenant={}", "w".repeat(500))), 4);
    for key in ["tenant", "search"] {
        let mut call = Call::new("api", &format!("{key}=_"));
        call.request.descriptors[0].entries[0].value = MARKUP.into();
        client.admitted(&call, 5);
    }
    browser.wait_for("#shadow", &format!("search={MARKUP}"));
    browser.wait_for("#refused", &format!("tenant={MARKUP}"));
    assert!(browser.text("#refused li").starts_with("tenant=acme") && browser.text("#refused li").ends_with("17"));
    assert_eq!(browser.evaluate("document.querySelectorAll('body script, main img').length"), 0);
    assert_eq!(browser.evaluate("document.title"), "api · tidegate");
    eventually("both rules are plotted", || {
        browser.evaluate("document.querySelectorAll('.plot g.requests').length") == 2
    });

    let mut backgrounds = Vec::new();
    for (width, scheme) in [(1280, "light"), (360, "dark")] {
        browser.emulate(width, scheme);
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth"), width, "it scrolls sideways");
        backgrounds.push(browser.evaluate("getComputedStyle(document.body).backgroundColor"));
        std::fs::write(
            Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("status-{width}.png")),
            browser.screenshot(),
        )
        .unwrap();
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    assert_eq!(browser.errors(), serde_json::json!([]));

    browser.click("#domain option[value=web]");
    browser.wait_for("#rules", "visitor");
    shown.write_rules(&RULES.replace("rate: 9/s", "<b>rate</b>: 9/s"));
    browser.wait_for("#problems", "<b>rate</b>");
    redis.kill();
    browser.wait_for("#store", "failing");
    drop(shown);
    browser.wait_for("#health", "offline");
}

#[test]
fn it_asks_for_the_token_and_another_site_gets_nothing() {
    let browser = Browser::start();
    let guarded = Tidegate::with_rules(RULES).env("ADMIN_TOKEN", "sesame").start();
    browser.open(&guarded.admin_url("/#domain=web"));
    browser.wait_for("#login", "ADMIN_TOKEN");
    for (token, selector, outcome) in [("guess", "#health", "wrong token"), ("sesame", "#rules", "visitor")] {
        browser.type_in("#token", token);
        browser.click("#login button");
        browser.wait_for(selector, outcome);
    }

    let (open, site) = (Tidegate::with_rules(RULES).start(), Backend::start());
    browser.open(&format!("http://{}/", site.address()));
    let attempt = |path, options: &str| {
        browser.evaluate(&format!("fetch('{}', {options}).then(r => r.text(), () => 'blocked')", open.admin_url(path)))
    };
    let turn = r#"method: 'POST', body: '{"domain": "api", "mode": "off"}'"#;
    assert_eq!(attempt("/api/status", "{}"), "blocked");
    assert_eq!(
        attempt("/api/mode", &format!("{{{turn}, headers: {{'content-type': 'application/json'}}}}")),
        "blocked"
    );
    attempt("/api/mode", &format!("{{{turn}, mode: 'no-cors'}}"));
    assert_eq!(domain(&open)["switch"], "clear");
}
