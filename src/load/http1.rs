//! HTTP/1.1 with one call at a time, as bytes in and bytes out.

use std::time::Instant;

use memchr::memmem;

use super::Failure;
use super::connection::{Ended, Outcome, Protocol, Times};

const MAX_LINE_BYTES: usize = 1 << 20;

/// The part of a response that comes next.
#[derive(Clone, Copy, Default)]
enum Expecting {
    #[default]
    Head,
    Body(usize),
    ChunkSize,
    /// With its line end.
    Chunk(usize),
    Trailer,
}

#[derive(Default)]
pub struct Http1 {
    call: Option<Times>,
    expecting: Expecting,
    status: u16,
    closing: bool,
}

impl Http1 {
    fn read_head(&mut self, head: &[u8]) -> Option<Expecting> {
        self.status = str::from_utf8(head.strip_prefix(b"HTTP/1.")?.get(2..5)?).ok()?.parse().ok()?;
        if self.status < 200 {
            return Some(Expecting::Head);
        }
        let mut body = matches!(self.status, 204 | 304).then_some(Expecting::Body(0));
        for line in head.split(|&byte| byte == b'\n') {
            let Some(colon) = memchr::memchr(b':', line) else { continue };
            let (name, value) = (&line[..colon], line[colon + 1..].trim_ascii());
            if name.eq_ignore_ascii_case(b"content-length") {
                body = body.or(Some(Expecting::Body(str::from_utf8(value).ok()?.parse().ok()?)));
            } else if name.eq_ignore_ascii_case(b"transfer-encoding") {
                body = Some(Expecting::ChunkSize);
            } else if name.eq_ignore_ascii_case(b"connection") {
                self.closing |= value.eq_ignore_ascii_case(b"close");
            }
        }
        // A body of no stated length lasts as long as the connection, and need not be read.
        self.closing |= body.is_none() || head.starts_with(b"HTTP/1.0");
        body.or(Some(Expecting::Body(0)))
    }

    fn conclude(&mut self, ended: &mut Vec<Ended>) -> Expecting {
        let outcome = match self.status {
            200..300 => Outcome::Allowed,
            429 => Outcome::Refused,
            status => Outcome::Failed(Failure::Http(status)),
        };
        ended.extend(self.call.take().map(|call| Ended { planned: call.planned, outcome }));
        Expecting::Head
    }
}

/// Takes what comes before `end`, if `end` is there.
fn take_until<'a>(input: &mut &'a [u8], end: &[u8]) -> Option<&'a [u8]> {
    let length = memmem::find(input, end)?;
    input.split_off(..length + end.len()).map(|taken| &taken[..length])
}

impl Protocol for Http1 {
    fn has_room(&self) -> bool {
        self.call.is_none() && !self.closing
    }

    fn open_calls(&self) -> usize {
        self.call.iter().len()
    }

    fn is_closing(&self) -> bool {
        self.closing
    }

    fn send(&mut self, request: &[u8], times: Times, out: &mut Vec<u8>) {
        out.extend_from_slice(request);
        self.call = Some(times);
    }

    fn receive(&mut self, input: &[u8], _out: &mut Vec<u8>, ended: &mut Vec<Ended>) -> Option<usize> {
        let mut rest = input;
        while self.call.is_some() {
            self.expecting = match self.expecting {
                Expecting::Head => {
                    if !b"HTTP/".starts_with(&rest[..rest.len().min(5)]) {
                        return None;
                    }
                    let Some(head) = take_until(&mut rest, b"\r\n\r\n") else { break };
                    self.read_head(head)?
                }
                Expecting::Body(0) => self.conclude(ended),
                Expecting::Chunk(0) => Expecting::ChunkSize,
                Expecting::Body(_) | Expecting::Chunk(_) if rest.is_empty() => break,
                Expecting::Body(left) => Expecting::Body(left - rest.split_off(..left.min(rest.len()))?.len()),
                Expecting::Chunk(left) => Expecting::Chunk(left - rest.split_off(..left.min(rest.len()))?.len()),
                Expecting::ChunkSize => {
                    let Some(line) = take_until(&mut rest, b"\r\n") else { break };
                    match usize::from_str_radix(str::from_utf8(line).ok()?.split(';').next()?.trim(), 16).ok()? {
                        0 => Expecting::Trailer,
                        size => Expecting::Chunk(size.checked_add(2)?),
                    }
                }
                Expecting::Trailer => match take_until(&mut rest, b"\r\n") {
                    Some([]) => self.conclude(ended),
                    Some(_) => Expecting::Trailer,
                    None => break,
                },
            };
        }
        (rest.len() <= MAX_LINE_BYTES).then_some(input.len() - rest.len())
    }

    fn give_up(&mut self, sent_by: Instant, failure: Failure, _out: &mut Vec<u8>, ended: &mut Vec<Ended>) {
        if let Some(Times { planned, .. }) = self.call.take_if(|call| call.sent <= sent_by) {
            ended.push(Ended { planned, outcome: Outcome::Failed(failure) });
            self.closing = true;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_reads_the_same_however_it_is_cut() {
        let cases = [
            ("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello", Outcome::Allowed, false),
            ("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n", Outcome::Allowed, false),
            (
                "HTTP/1.1 429 No\r\ntransfer-encoding: chunked\r\n\r\n4;x\r\n\r\n\r\n\r\n0\r\na: b\r\n\r\n",
                Outcome::Refused,
                false,
            ),
            (
                "HTTP/1.1 503 \r\nconnection: close\r\ncontent-length: 0\r\n\r\n",
                Outcome::Failed(Failure::Http(503)),
                true,
            ),
            ("HTTP/1.1 200 OK\r\n\r\n", Outcome::Allowed, true),
        ];
        for (response, outcome, closing) in cases {
            for size in 1..=response.len() {
                let (mut http, mut input, mut ended) = (Http1::default(), Vec::new(), Vec::new());
                http.send(b"", Times { planned: Instant::now(), sent: Instant::now() }, &mut Vec::new());
                for piece in response.as_bytes().chunks(size) {
                    assert!(ended.is_empty(), "{response:?} ended early");
                    input.extend_from_slice(piece);
                    input.drain(..http.receive(&input, &mut Vec::new(), &mut ended).unwrap());
                }
                assert_eq!((ended[0].outcome, http.is_closing(), input.len()), (outcome, closing, 0), "{response:?}");
            }
        }
    }
}
