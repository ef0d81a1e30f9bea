//! Calls are served whatever their `:authority` says.

use std::os::unix::net::UnixStream;

use super::frames::{GOAWAY, Link, RST_STREAM, SHOULD_RATE_LIMIT, connect, field};
use super::service;
use crate::support::{Call, PATIENCE};

const ISTIO: &str = "outbound|8081||ratelimit.default.svc.cluster.local";
/// The newest entry of HPACK's dynamic table.
const NEWEST_ENTRY: [u8; 1] = [0x80 | 62];

/// An `:authority` that is added to the dynamic table.
fn indexed_authority(value: &[u8], huffman: bool) -> Vec<u8> {
    let mut text = value.to_vec();
    if huffman {
        text.clear();
        httlib_huffman::encode(value, &mut text).unwrap();
    }
    [&[0x41, u8::from(huffman) << 7 | text.len() as u8], &text[..]].concat()
}

#[test]
fn any_authority_is_served_whether_it_is_plain_huffman_coded_or_from_the_table() {
    let server = service().start();
    let authorities: [&[u8]; 7] =
        [ISTIO.as_bytes(), b"ratelimit/default/0", b"rate limit", b"tmp%2Frls.sock", b"", b"\xff\x00", b"valid:8081"];
    for (number, authority) in authorities.into_iter().enumerate() {
        for huffman in [false, true] {
            let (mut link, tenant) = (Link::over(connect(server.address("grpc"))), format!("{number}-{huffman}"));
            let first = indexed_authority(authority, huffman);
            let answers = [&first[..], &NEWEST_ENTRY, &first, &NEWEST_ENTRY].map(|it| link.check_with(&tenant, it));
            assert_eq!(answers, [true, true, true, false].map(Some), "{}", authority.escape_ascii());
        }
    }
    assert_eq!(server.metric("tidegate_protocol_errors_total", &[]), Some(0.0));
}

#[test]
fn a_socket_path_is_served_as_an_authority_with_a_large_message() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rls.sock");
    let server = service().env("GRPC_UDS", &path).spawn();
    let socket = server.wait_until_ready(|| UnixStream::connect(&path).ok());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let (mut link, tenant) = (Link::over(socket), "x".repeat(15_000));
    let answers = [(); 4].map(|()| link.check_with(&tenant, &field(":authority", "tmp%2Frls.sock")));
    assert_eq!(answers, [true, true, true, false].map(Some));
}

#[test]
fn a_connection_that_mixes_authorities_is_replaced_by_one_that_serves_both() {
    let server = service().start();
    let (valid, istio) = (field(":authority", "ratelimit"), field(":authority", ISTIO));
    let mut link = Link::over(connect(server.address("grpc")));
    assert_eq!(link.check_with("a", &valid), Some(true));
    let stream = link.open_with(SHOULD_RATE_LIMIT, &istio);
    link.finish(stream, &Call::new("api", "tenant=a").request);
    assert!(link.find(RST_STREAM, stream).is_some() && link.find(GOAWAY, 0).is_some());
    assert_eq!(server.metric("tidegate_protocol_errors_total", &[("cause", "malformed_call")]), Some(1.0));

    let mut link = Link::over(connect(server.address("grpc")));
    assert_eq!([&valid, &istio, &valid].map(|it| link.check_with("a", it)), [true, true, false].map(Some));

    // Every connection is filtered now, and the bound on headers is the same.
    let with_header = |length| Call::new("api", "tenant=b").header("baggage", &"x".repeat(length));
    assert_eq!([60_000, 66_000].map(|length| server.grpc().try_send(&with_header(length)).is_ok()), [true, false]);
}
