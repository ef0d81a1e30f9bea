//! TLS and client certificates on the gRPC port.

use std::path::Path;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::frames::{Link, connect, field};
use super::service;
use crate::support::{Tidegate, TidegateBuilder, eventually};

struct Authority(CertifiedIssuer<'static, KeyPair>);

struct Identity(rcgen::Certificate, KeyPair);

impl Authority {
    fn new(name: &str) -> Authority {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Authority(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn issue(&self, name: &str) -> Identity {
        let key = KeyPair::generate().unwrap();
        Identity(CertificateParams::new([name.to_owned()]).unwrap().signed_by(&key, &self.0).unwrap(), key)
    }
}

impl Identity {
    fn save(&self, folder: &Path) {
        std::fs::write(folder.join("tls.crt"), self.0.pem()).unwrap();
        std::fs::write(folder.join("tls.key"), self.1.serialize_pem()).unwrap();
    }
}

fn with_tls(folder: &Path) -> TidegateBuilder {
    let builder = service().env("GRPC_SERVER_USE_TLS", "true").env("GRPC_SERVER_TLS_CERT", folder.join("tls.crt"));
    builder.env("GRPC_SERVER_TLS_KEY", folder.join("tls.key"))
}

fn is_served(server: &Tidegate, trusted: &Authority, identity: Option<Identity>) -> bool {
    let mut roots = RootCertStore::empty();
    roots.add(trusted.0.der().clone()).unwrap();
    let config = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let mut config = match identity {
        None => config.with_no_client_auth(),
        Some(Identity(certificate, key)) => {
            let key = PrivateKeyDer::try_from(key.serialize_der()).unwrap();
            config.with_client_auth_cert(vec![certificate.der().clone()], key).unwrap()
        }
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    let client = ClientConnection::new(Arc::new(config), "tidegate.test".try_into().unwrap()).unwrap();
    let mut link = Link::over(StreamOwned::new(client, connect(server.address("grpc"))));
    link.check_with("a", &field(":authority", "outbound|8081||tidegate")).is_some()
}

#[test]
fn certificates_are_reloaded_and_broken_ones_are_not() {
    let (folder, old, new) = (tempfile::tempdir().unwrap(), Authority::new("old"), Authority::new("new"));
    old.issue("tidegate.test").save(folder.path());
    let server = with_tls(folder.path()).start();
    assert!(is_served(&server, &old, None) && !is_served(&server, &new, None));
    assert_eq!(Link::over(connect(server.address("grpc"))).check("a"), None, "plain text is refused");

    let renewed = new.issue("tidegate.test");
    std::fs::write(folder.path().join("tls.crt"), renewed.0.pem()).unwrap();
    server.wait_for_log("keeping the last good gRPC certificates");
    assert!(is_served(&server, &old, None));
    renewed.save(folder.path());
    eventually("the new certificate is served", || is_served(&server, &new, None));
}

#[test]
fn a_client_needs_a_certificate_from_the_given_ca_for_the_given_name() {
    let (folder, ours, public) = (tempfile::tempdir().unwrap(), Authority::new("ours"), Authority::new("public"));
    let file = |name, authority: &Authority| {
        std::fs::write(folder.path().join(name), authority.0.pem()).unwrap();
        folder.path().join(name)
    };
    ours.issue("tidegate.test").save(folder.path());
    let builder = with_tls(folder.path()).env("GRPC_CLIENT_TLS_CACERT", file("ca.crt", &ours));
    let builder = builder.env("SSL_CERT_FILE", file("system-roots.crt", &public));

    let any_name = builder.start();
    assert!(is_served(&any_name, &ours, Some(ours.issue("other.test"))));
    assert!(!is_served(&any_name, &ours, None));
    assert!(!is_served(&any_name, &ours, Some(public.issue("envoy.test"))));

    let one_name = builder.env("GRPC_CLIENT_TLS_SAN", "envoy.test").start();
    assert!(is_served(&one_name, &ours, Some(ours.issue("envoy.test"))));
    assert!(!is_served(&one_name, &ours, Some(ours.issue("other.test"))));
    one_name.wait_for_log("refused a TLS handshake");
}

#[test]
fn unusable_settings_stop_the_start_and_name_the_variable() {
    let folder = tempfile::tempdir().unwrap();
    Authority::new("ours").issue("tidegate.test").save(folder.path());
    std::fs::write(folder.path().join("other.key"), KeyPair::generate().unwrap().serialize_pem()).unwrap();
    let files = [
        ("GRPC_SERVER_TLS_CERT", "missing.crt"),
        ("GRPC_SERVER_TLS_KEY", "tls.crt"),
        ("GRPC_SERVER_TLS_KEY", "other.key"),
        ("GRPC_CLIENT_TLS_CACERT", "tls.key"),
    ];
    let files = files.map(|(name, file)| (name, folder.path().join(file)));
    let others = [("GRPC_SERVER_TLS_KEY", "".into()), ("GRPC_CLIENT_TLS_SAN", "envoy.test".into())];
    for (name, value) in files.into_iter().chain(others) {
        let server = with_tls(folder.path()).env(name, value).spawn();
        assert_eq!(server.wait_for_exit().code(), Some(1));
        assert!(server.logs().contains(name), "{}", server.logs());
    }
}
