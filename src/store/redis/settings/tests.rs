use clap::{CommandFactory, Parser};

use super::*;

#[derive(Parser)]
struct Line {
    #[command(flatten)]
    redis: RedisSettings,
}

fn read(args: &[&str]) -> Result<Option<Deployment>> {
    Line::parse_from(["tidegate"].iter().chain(args)).redis.deployment()
}

/// RedisType, addresses, database, user and password.
fn summary(args: &[&str]) -> String {
    let deployment = read(args).unwrap().unwrap();
    let seeds: Vec<String> = deployment.seeds.iter().map(Address::to_string).collect();
    let Credentials { user, password } = deployment.login.credentials().unwrap();
    let (user, password) = (user.unwrap_or_default(), password.unwrap_or_default());
    format!("{:?} {} /{} {user}:{password}", deployment.kind, seeds.join(","), deployment.database)
}

fn error(args: &[&str]) -> String {
    format!("{:#}", read(args).err().expect("an error"))
}

#[test]
fn urls_describe_a_deployment() {
    for (url, expected) in [
        ("redis:6380", "Single redis:6380 /0 :"),
        (" redis\n", "Single redis:6379 /0 :"),
        (":6380", "Single localhost:6380 /0 :"),
        ("[::1]", "Single [::1]:6379 /0 :"),
        ("REDIS://[fd00::1]:7/", "Single [fd00::1]:7 /0 :"),
        ("redis://me:p%40ss@host/3", "Single host:6379 /3 me:p@ss"),
        ("redis://:a/b,c@d#e@host", "Single host:6379 /0 :a/b,c@d#e"),
        ("valkey://secret@host?db=2", "Single host:6379 /2 :secret"),
        ("redis://host?username=me&password=pw", "Single host:6379 /0 me:pw"),
        ("/run/redis.sock", "Single /run/redis.sock /0 :"),
        ("unix://:pw@/run/redis.sock?db=1", "Single /run/redis.sock /1 :pw"),
        ("redis-cluster://:pw@a:1,b?node=c:3", "Cluster a:1,b:6379,c:3 /0 :pw"),
        ("redis-sentinel://a,b:2/4?sentinelServiceName=m", "Sentinel { name: \"m\" } a:26379,b:2 /4 :"),
    ] {
        assert_eq!(summary(&["--redis-url", url]), expected);
    }
}

#[test]
fn the_go_services_variables_keep_their_meaning() {
    let with = |url, more: &[&str]| summary(&[&["--redis-url", url], more].concat());
    assert_eq!(with("a:1", &["--redis-type=SINGLE", "--redis-socket-type=tcp"]), "Single a:1 /0 :");
    assert_eq!(with("redis.sock", &["--redis-socket-type=unix"]), "Single redis.sock /0 :");
    assert_eq!(with("a:1, b:2,", &["--redis-type=Cluster"]), "Cluster a:1,b:2 /0 :");
    assert_eq!(with("redis://a:1,redis://b:2", &["--redis-type=cluster"]), "Cluster a:1,b:2 /0 :");
    assert_eq!(with("m,a:1,b:2", &["--redis-type=sentinel"]), "Sentinel { name: \"m\" } a:1,b:2 /0 :");
    assert_eq!(with("redis://:old@a:1", &["--redis-auth=me:p:w\n"]), "Single a:1 /0 me:p:w");
    assert_eq!(with("a:1", &["--redis-auth=", "--redis-type=", "--redis-tls-cacert="]), "Single a:1 /0 :");
}

#[test]
fn a_password_file_is_read_as_editors_save_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let args = ["--redis-url=a", "--redis-auth=other", "--redis-auth-file", file.path().to_str().unwrap()];
    assert!(error(&args).contains("is empty"));
    std::fs::write(&file, "\u{feff}me:secret\r\n").unwrap();
    assert_eq!(summary(&args), "Single a:6379 /0 me:secret");
}

#[test]
fn settings_without_a_url_are_an_error() {
    assert!(read(&[]).unwrap().is_none());
    assert!(read(&["--redis-url=", "--redis-auth=", "--redis-tls=false"]).unwrap().is_none());
    for arg in ["--redis-auth=x", "--redis-socket-type=tcp", "--redis-tls", "--redis-tls-cacert=ca.pem"] {
        assert!(error(&[arg]).contains("REDIS_URL is not"), "{arg}");
    }
}

#[test]
fn mistakes_are_named_and_passwords_are_not() {
    for (args, cause) in [
        (&["http://:hunter2@host"][..], "must start with"),
        (&["redis://:hunter2"], "port"),
        (&["redis://me:hunter2?x@host"], "%3F"),
        (&["redis://host?secret=hunter2"], "parameter"),
        (&["redis://host/hunter2"], "database"),
        (&["redis://:hunter2@"], "must name"),
        (&["fd00::1:6379"], "brackets"),
        (&["a:1,b:2"], "REDIS_TYPE"),
        (&["a:1,b:2", "--redis-type=sentinel"], "name the primary"),
        (&["redis-cluster://a/1"], "database 0"),
        (&["redis-cluster://a", "--redis-type=single"], "scheme"),
        (&["a", "--redis-type=ring"], "single, cluster or sentinel"),
        (&["a:1", "--redis-socket-type=unix"], "not a socket's path"),
        (&["/a", "--redis-tls"], "Unix socket"),
        (&["a", "--redis-auth-file=/missing"], "REDIS_AUTH_FILE /missing"),
        (&["rediss://a", "--redis-tls-cacert=/missing"], "REDIS_TLS_CACERT /missing"),
        (&["rediss://a", "--redis-tls-cacert=Cargo.toml"], "no PEM certificate"),
    ] {
        let error = error(&[&["--redis-url"], args].concat());
        assert!(error.contains(cause) && !error.contains("hunter2"), "{args:?}: {error}");
    }
}

#[test]
fn help_hides_the_values_that_may_be_secret() {
    let command = Line::command();
    let hidden = command.get_arguments().filter(|arg| arg.is_hide_env_values_set()).filter_map(|arg| arg.get_env());
    assert_eq!(hidden.collect::<Vec<_>>(), ["REDIS_URL", "REDIS_AUTH", "REDIS_SENTINEL_AUTH"]);
}
