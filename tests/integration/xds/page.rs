//! The status page, on a replica whose rules come and go.

use super::*;
use crate::operate::browser::Browser;
use crate::support::Call;

#[test]
fn it_follows_the_controller_from_no_rules_to_a_refused_snapshot() {
    let (browser, (controller, server)) = (Browser::start(), start_with(&[]));
    assert_eq!(server.cli(&["status"]).code, Some(0));
    browser.open(&server.admin_url("/"));
    browser.wait_for("#health", "no rules");

    let (listener, route) = ("default/eg/http", "httproute/default/app/rule/0/match/0/*");
    let entries = [format!("{route}={route}"), "rule-0-match-0".into()];
    controller.apply(&[domain(listener, vec![chain(&entries, 1, Unit::Year)])]);
    server.grpc().admitted(&Call::new(listener, &format!("{route}={route},rule-0-match-0=ann")), 3);
    browser.wait_for("#rules", route);
    browser.wait_for("#refused", "rule-0-match-0=ann");

    controller.set(&[users("", 1)]);
    browser.wait_for("#problems", "`domain` is missing");
    assert_eq!(browser.errors(), json!([]));
}
