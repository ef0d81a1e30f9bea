//! Tests frames that a server may send, but that the servers in the integration tests never do.

use super::*;

const ALLOWED: &[u8] = &[0, 0, 0, 0, 2, 0x08, 1];
/// `grpc-status: 0` as a literal that enters the table.
const STATUS_OK: &[u8] = b"\x40\x0bgrpc-status\x010";

fn now() -> CallTimes {
    CallTimes { planned: Instant::now(), sent: Instant::now() }
}

/// Opens `calls` streams, and feeds the frames in byte by byte. Gives the outcomes and what was sent back.
fn exchange(calls: usize, frames: &[(u8, u8, u32, &[u8])]) -> (Vec<CallOutcome>, Vec<u8>) {
    let mut http = Http2::new("test", Duration::from_secs(1), &mut Vec::new());
    (0..calls).for_each(|_| http.send(b"request", now(), &mut Vec::new()));
    let (mut wire, mut input, mut out, mut ended) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    frames.iter().for_each(|&(kind, flags, id, payload)| frame(&mut wire, kind, flags, id, payload));
    for byte in wire {
        input.push(byte);
        input.drain(..http.receive(&input, &mut out, &mut ended).expect("the frames are valid"));
    }
    (ended.iter().map(|ended| ended.outcome).collect(), out)
}

#[test]
fn padding_priority_and_continuation_change_nothing() {
    let frames: &[(_, _, _, &[u8])] = &[
        (HEADERS, END_HEADERS | PADDED | PRIORITY, 1, &[2, 0, 0, 0, 0, 16, 0x88, 0, 0]),
        (DATA, PADDED, 1, &[1, 0, 0, 0, 0]),
        (DATA, 0, 1, &ALLOWED[3..]),
        (DATA, 0, 1, &[]),
        (HEADERS, END_STREAM, 1, &STATUS_OK[..4]),
        (CONTINUATION, END_HEADERS, 1, &STATUS_OK[4..]),
    ];
    assert_eq!(exchange(1, frames).0, [CallOutcome::Allowed]);
}

#[test]
fn only_a_message_with_status_zero_is_an_answer() {
    let last = END_STREAM | END_HEADERS;
    let frames: &[(_, _, _, &[u8])] = &[
        (HEADERS, last, 1, STATUS_OK),
        (DATA, END_STREAM, 3, ALLOWED),
        (DATA, 0, 5, ALLOWED),
        (HEADERS, last, 5, b"\x7e\x0214"),
        (DATA, 0, 7, ALLOWED),
        (HEADERS, last, 7, &[0x80 | 63]),
    ];
    let [unreadable, unavailable] = [CallError::Unreadable, CallError::Grpc(14)].map(CallOutcome::Failed);
    assert_eq!(exchange(4, frames).0, [unreadable, unreadable, unavailable, CallOutcome::Allowed]);
}

#[test]
fn calls_that_the_server_never_saw_can_go_again() {
    let frames: &[(_, _, _, &[u8])] = &[
        (RST_STREAM, 0, 3, &REFUSED_STREAM.to_be_bytes()),
        (GOAWAY, 0, 0, &[0, 0, 0, 5, 0, 0, 0, 0]),
        (RST_STREAM, 0, 1, &CANCEL.to_be_bytes()),
    ];
    assert_eq!(
        exchange(4, frames).0,
        [CallOutcome::Unprocessed, CallOutcome::Unprocessed, CallOutcome::Failed(CallError::Reset)]
    );
}

#[test]
fn a_ping_is_echoed_and_its_echo_is_not() {
    let mut echo = Vec::new();
    frame(&mut echo, PING, ACK, 0, b"12345678");
    assert_eq!(exchange(0, &[(PING, 0, 0, b"12345678"), (PING, ACK, 0, b"87654321")]).1, echo);
}

#[test]
fn a_server_with_no_header_table_gets_the_headers_in_full_each_time() {
    let mut encoder = hpack::Encoder::new("test", Duration::from_secs(1));
    let next = |encoder: &mut hpack::Encoder| {
        let mut block = Vec::new();
        encoder.encode(&mut block);
        block
    };
    next(&mut encoder);
    assert_eq!(next(&mut encoder), [0x83, 0x86, 0xc2, 0xc1, 0xc0, 0xbf, 0xbe]);
    encoder.limit_table(0);
    let (resizing, later) = (next(&mut encoder), next(&mut encoder));
    assert_eq!(resizing, [&[0x20], &later[..]].concat());
    assert!(later.starts_with(b"\x83\x86\x00\x05:path") && later.ends_with(b"\x00\x0cgrpc-timeout\x081000000u"));
}

#[test]
fn a_larger_initial_window_releases_what_was_held_back() {
    let mut http = Http2::new("test", Duration::from_secs(1), &mut Vec::new());
    let allow = |http: &mut Http2, bytes: u8| {
        let (mut settings, mut out) = (Vec::new(), Vec::new());
        frame(&mut settings, SETTINGS, 0, 0, &[0, 4, 0, 0, 0, bytes]);
        http.receive(&settings, &mut out, &mut Vec::new());
        out.split_off(FRAME_HEADER_BYTES)
    };
    allow(&mut http, 3);
    let mut sent = Vec::new();
    http.send(b"request", now(), &mut sent);
    assert!(sent.ends_with(&[&[0, 0, 3, DATA, 0, 0, 0, 0, 1][..], b"req"].concat()));
    assert!(allow(&mut http, 2).is_empty());
    assert_eq!(allow(&mut http, 7), [&[0, 0, 4, DATA, END_STREAM, 0, 0, 0, 1][..], b"uest"].concat());
}
