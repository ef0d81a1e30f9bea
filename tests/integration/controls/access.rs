//! `ADMIN_READ_TOKEN`.

use super::*;

#[test]
fn the_read_token_opens_only_what_reads() {
    let builder = Tidegate::with_rules(RULES).env("ADMIN_READ_TOKEN", "look\n").fixed_ports();
    let replica = builder.clone().env("ADMIN_TOKEN", "change").start();
    run(&replica, "block tenant=a");
    run(&replica, "override set tenant=b --limit monthly --count 5");
    assert_eq!(admitted(&replica, "tenant=b", 2), 2);

    let reader = |command: &str| builder.cli(&command.split(' ').collect::<Vec<_>>());
    for command in ["status", "top", "audit", "override list", "inspect tenant=b", "reset tenant=b --dry-run"] {
        succeeded(reader(command));
    }
    for command in [
        "mode off",
        "reset tenant=b",
        "unblock tenant=a",
        "block tenant=b",
        "grant tenant=b --limit monthly --count 1",
        "override set tenant=b --limit monthly --count 1",
        "override remove tenant=b --limit monthly",
        "override import /dev/null --replace",
    ] {
        assert_fails(reader(command), "ADMIN_READ_TOKEN only reads");
    }
    assert_eq!((admitted(&replica, "tenant=b", 9), audit(&replica).len()), (3, 2));

    let status = |path, token| http::get_with(&replica.admin_url(path), &[("authorization", token)]).status;
    for path in ["/api/rules", "/api/audit", "/rlconfig"] {
        assert_eq!(["Bearer look", "Bearer change", "Bearer other"].map(|token| status(path, token)), [200, 200, 401]);
    }
}

#[test]
fn the_read_token_stops_the_start_without_another_admin_token() {
    let builder = Tidegate::with_rules(RULES).env("ADMIN_READ_TOKEN", "look");
    assert_fails(builder.cli(&["serve"]), "ADMIN_READ_TOKEN needs ADMIN_TOKEN");
    assert_fails(builder.env("ADMIN_TOKEN", "look").cli(&["serve"]), "must differ from ADMIN_TOKEN");
}
