//! Passwords, ACL users and TLS.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;
use tidegate::store::StoreError;

use super::harness::{Store, assert_exact, tenant};
use crate::support::{RedisCluster, RedisServer, eventually, free_port, repo_path};

/// The `ACL SETUSER` line of the manual.
pub fn documented_acl_user(server: &RedisServer, password: &str) {
    let manual = fs::read_to_string(repo_path("docs/redis.md")).unwrap();
    let line = manual.lines().find(|line| line.starts_with("ACL SETUSER tidegate ")).unwrap();
    server.command(&line.replace("PASSWORD", password).split(' ').collect::<Vec<_>>());
}

#[test]
fn a_missing_or_wrong_password_is_named() {
    let server = RedisServer::start_with(&["--requirepass", "right"]);
    for (login, cause) in [("", "NOAUTH"), (":wrong@", "WRONGPASS")] {
        let store = Store::connect(&format!("redis://{login}{}", server.address()));
        store.wait_until_open(cause);
        assert_eq!((store.hit("key"), store.node().address), (Err(StoreError::ErrorReply), server.address()));
    }
    assert_eq!(Store::connect(&format!("redis://:right@{}", server.address())).hit("key"), Ok(1));
}

#[test]
fn a_rotated_password_file_needs_no_restart() {
    let server = RedisServer::start_with(&["--requirepass", "admin"]);
    documented_acl_user(&server, "first");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "tidegate:first\n").unwrap();
    let store = Store::with_flags(&["--redis-url", &server.url(), "--redis-auth-file", file.path().to_str().unwrap()]);
    assert_eq!(store.hit(&tenant(0)), Ok(1));
    assert_eq!(store.partition(&tenant(0)), store.partition(&tenant(1)));

    server.command(&["ACL", "SETUSER", "tidegate", "resetpass", ">second"]);
    server.command(&["CLIENT", "KILL", "USER", "tidegate"]);
    store.wait_until_open("WRONGPASS");
    fs::write(&file, "tidegate:second\n").unwrap();
    assert_eq!(store.used(&tenant(0)), 1);
}

#[test]
fn a_forbidden_key_opens_no_breaker_and_is_not_quoted() {
    let server = RedisServer::start_with(&["--requirepass", "admin"]);
    documented_acl_user(&server, "pw");
    let store = Store::connect(&format!("redis://tidegate:pw@{}", server.address()));
    assert_eq!((store.hit("other:{acme}"), store.hit(&tenant(0))), (Err(StoreError::ErrorReply), Ok(1)));
    let error = store.node().last_error.unwrap();
    assert!(error.contains("NOPERM") && !error.contains("acme"), "{error}");
}

#[test]
fn a_cluster_node_whose_map_is_forbidden_is_named_and_not_half_used() {
    let cluster = RedisCluster::start(2);
    cluster.nodes.iter().for_each(|node| documented_acl_user(node, "pw"));
    let url = format!("redis://tidegate:pw@{}", cluster.nodes[0].address());
    assert_exact(&Store::connect(&url), &[0, 1, 2, 3, 4, 5], 0, 2);
    cluster.nodes[0].command(&["ACL", "SETUSER", "tidegate", "-cluster", "-info"]);
    let store = Store::connect(&url);
    store.wait_until_open("cluster");
    assert!((0..6).all(|number| store.hit(&tenant(number)) == Err(StoreError::ErrorReply)));
}

/// An authority, `ca.pem`, and the certificates that it has signed.
struct Authority {
    folder: TempDir,
    issuer: CertifiedIssuer<'static, KeyPair>,
}

impl Authority {
    fn new() -> Authority {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "authority");
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Authority { folder: TempDir::new().unwrap(), issuer };
        fs::write(authority.path("ca.pem"), authority.issuer.pem()).unwrap();
        authority
    }

    fn path(&self, file: &str) -> String {
        self.folder.path().join(file).to_str().unwrap().into()
    }

    /// The paths of a certificate for `name` and of its key.
    fn issue(&self, name: &str) -> [String; 2] {
        let key = KeyPair::generate().unwrap();
        let certificate = CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.issuer).unwrap();
        let paths = ["pem", "key"].map(|extension| self.path(&format!("{name}.{extension}")));
        fs::write(&paths[0], certificate.pem()).unwrap();
        fs::write(&paths[1], key.serialize_pem()).unwrap();
        paths
    }

    /// A server whose certificate names `localhost`, and its TLS port.
    fn server(&self, more: &[&str]) -> (RedisServer, u16) {
        let (port, [certificate, key], authority) = (free_port(), self.issue("localhost"), self.path("ca.pem"));
        let files = ["--tls-cert-file", &certificate, "--tls-key-file", &key, "--tls-ca-cert-file", &authority];
        let server = RedisServer::start_with(&[&["--tls-port", &port.to_string()], &files[..], more].concat());
        server.command(&["PING"]);
        (server, port)
    }
}

#[test]
fn tls_checks_the_authority_and_the_name() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let (_server, port) = authority.server(&["--tls-auth-clients", "no"]);
    let connect = |url: &str, authority: &Authority, more: &[&str]| {
        let (url, trusted) = (format!("{url}:{port}"), authority.path("ca.pem"));
        Store::with_flags(&[&["--redis-url", &url, "--redis-tls-cacert", &trusted], more].concat())
    };
    let any_name = ["--redis-tls-skip-hostname-verification"];
    assert_eq!(connect("rediss://localhost", &authority, &[]).hit("key"), Ok(1));
    assert_eq!(connect("localhost", &authority, &["--redis-tls"]).hit("key"), Ok(2));
    assert_eq!(connect("rediss://127.0.0.1", &authority, &any_name).hit("key"), Ok(3));
    connect("rediss://127.0.0.1", &authority, &[]).wait_until_open("NotValidForName");
    connect("rediss://localhost", &stranger, &any_name).wait_until_open("InvalidCertificate");
    connect("redis://localhost", &authority, &[]).wait_until_open("expect TLS");
}

#[test]
fn tls_never_falls_back_to_plain_text() {
    let (server, trusted) = (RedisServer::start(), Authority::new());
    let url = format!("rediss://{}", server.address());
    let store = Store::with_flags(&["--redis-url", &url, "--redis-tls-cacert", &trusted.path("ca.pem")]);
    assert_eq!((store.hit("key"), server.calls("evalsha")), (Err(StoreError::Unreachable), 0));
}

#[test]
fn a_client_certificate_is_shown_and_a_renewed_one_is_picked_up() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    let (_server, port) = authority.server(&[]);
    let (url, trusted) = (format!("rediss://localhost:{port}"), authority.path("ca.pem"));
    let flags = ["--redis-url", &url, "--redis-tls-cacert", &trusted];
    assert_eq!(Store::with_flags(&flags).hit("key"), Err(StoreError::Unreachable));

    let [certificate, key] = stranger.issue("client");
    let identity = ["--redis-tls-client-cert", &certificate, "--redis-tls-client-key", &key];
    let store = Store::with_flags(&[flags, identity].concat());
    assert_eq!(store.hit("key"), Err(StoreError::Unreachable));
    for (renewed, path) in authority.issue("client").iter().zip([&certificate, &key]) {
        fs::rename(renewed, path).unwrap();
    }
    store.wait_until_closed();
    assert_eq!(store.hit("key"), Ok(1));
}

#[test]
fn a_node_that_the_cluster_names_by_address_may_show_the_seeds_name() {
    let authority = Authority::new();
    let cluster_flags = ["--cluster-enabled", "yes", "--tls-cluster", "yes", "--cluster-announce-ip", "127.0.0.1"];
    let (server, port) = authority.server(&[&cluster_flags[..], &["--tls-auth-clients", "no"]].concat());
    let slots: Vec<String> = (0..16_384).map(|slot| slot.to_string()).collect();
    server.command(&["CLUSTER", "ADDSLOTS"].into_iter().chain(slots.iter().map(String::as_str)).collect::<Vec<_>>());
    eventually("the cluster is up", || server.command(&["CLUSTER", "INFO"]).text().contains("cluster_state:ok"));
    let url = format!("rediss-cluster://localhost:{port}");
    let store = Store::with_flags(&["--redis-url", &url, "--redis-tls-cacert", &authority.path("ca.pem")]);
    assert_eq!((store.hit("key"), store.node().address), (Ok(1), format!("127.0.0.1:{port}")));
}
