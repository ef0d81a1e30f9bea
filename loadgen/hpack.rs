//! Implements as much of HPACK (RFC 7541) as this client needs. It sends the same headers on every call, and reads only
//! `grpc-status`.

use std::collections::VecDeque;
use std::time::Duration;

const DEFAULT_TABLE_BYTES: usize = 4096;
const ENTRY_OVERHEAD: usize = 32;
const STATIC_ENTRIES: usize = 61;
/// `:method: POST` and `:scheme: http`, from the static table.
const POST_HTTP: [u8; 2] = [0x83, 0x86];
const GRPC_STATUS_HUFFMAN: &[u8] = &[0x9a, 0xca, 0xc8, 0xb2, 0x12, 0x34, 0xda, 0x8f];
const UNKNOWN_STATUS: u8 = 2;

/// Adds the request headers to the dynamic table with the first call, as Envoy does, and sends their indexes after.
pub struct Encoder {
    headers: [(&'static str, String); 5],
    table_bytes: usize,
    resized: bool,
    indexed: bool,
}

impl Encoder {
    pub fn new(authority: &str, timeout: Duration) -> Encoder {
        let headers = [
            (":path", "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit".into()),
            (":authority", authority.into()),
            ("te", "trailers".into()),
            ("content-type", "application/grpc".into()),
            // The protocol allows eight digits.
            (
                "grpc-timeout",
                match timeout.as_micros() {
                    micros @ ..100_000_000 => format!("{micros}u"),
                    _ => format!("{}S", timeout.as_secs().min(99_999_999)),
                },
            ),
        ];
        Encoder { headers, table_bytes: DEFAULT_TABLE_BYTES, resized: false, indexed: false }
    }

    pub fn limit_table(&mut self, bytes: usize) {
        if bytes < self.table_bytes {
            (self.table_bytes, self.resized, self.indexed) = (bytes, true, false);
        }
    }

    pub fn encode(&mut self, out: &mut Vec<u8>) {
        if std::mem::take(&mut self.resized) {
            put_integer(out, 0x20, 5, self.table_bytes);
        }
        out.extend_from_slice(&POST_HTTP);
        if self.indexed {
            out.extend((1..=self.headers.len()).rev().map(|age| 0x80 | (STATIC_ENTRIES + age) as u8));
            return;
        }
        let bytes: usize = self.headers.iter().map(|(name, value)| name.len() + value.len() + ENTRY_OVERHEAD).sum();
        self.indexed = bytes <= self.table_bytes;
        for (name, value) in &self.headers {
            out.push(if self.indexed { 0x40 } else { 0x00 });
            for text in [name, value.as_str()] {
                put_integer(out, 0, 7, text.len());
                out.extend_from_slice(text.as_bytes());
            }
        }
    }
}

fn put_integer(out: &mut Vec<u8>, flags: u8, bits: u32, value: usize) {
    let full = (1 << bits) - 1;
    out.push(flags | value.min(full) as u8);
    if value >= full {
        prost::encoding::encode_varint((value - full) as u64, out);
    }
}

/// Mirrors the server's dynamic table, but keeps only the values of `grpc-status` entries. Indexes count from the
/// newest entry, so evictions can be ignored.
#[derive(Default)]
pub struct Decoder {
    table: VecDeque<Option<u8>>,
}

/// The error for a header block that cannot be decoded.
#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// A header name or value as it was sent.
struct StringLiteral<'a> {
    huffman: bool,
    bytes: &'a [u8],
}

impl Decoder {
    /// Reads one header block, and gives its `grpc-status`.
    pub fn status(&mut self, mut block: &[u8]) -> Result<Option<u8>, Malformed> {
        let mut found = None;
        while let Some(&first) = block.first() {
            let status = match first {
                0x80.. => self.entry(integer(&mut block, 7)?)?,
                0x40.. => {
                    let status = self.literal(&mut block, 6)?;
                    self.table.truncate(DEFAULT_TABLE_BYTES / ENTRY_OVERHEAD);
                    self.table.push_front(status);
                    status
                }
                0x20.. => integer(&mut block, 5).map(|_table_size| None)?,
                _ => self.literal(&mut block, 4)?,
            };
            found = status.or(found);
        }
        Ok(found)
    }

    fn entry(&self, index: usize) -> Result<Option<u8>, Malformed> {
        match index.checked_sub(STATIC_ENTRIES + 1) {
            Some(age) => self.table.get(age).copied().ok_or(Malformed),
            None => Ok(None),
        }
    }

    fn literal(&self, block: &mut &[u8], bits: u32) -> Result<Option<u8>, Malformed> {
        let is_status = match integer(block, bits)? {
            0 => {
                text(block).map(|name| name.bytes == if name.huffman { GRPC_STATUS_HUFFMAN } else { b"grpc-status" })?
            }
            index => self.entry(index)?.is_some(),
        };
        let value = text(block)?;
        Ok(is_status.then(|| value.small_number().unwrap_or(UNKNOWN_STATUS)))
    }
}

fn integer(block: &mut &[u8], bits: u32) -> Result<usize, Malformed> {
    let full = (1 << bits) - 1;
    let value = usize::from(*block.split_off_first().ok_or(Malformed)?) & full;
    let rest = if value == full { prost::encoding::decode_varint(block).map_err(|_| Malformed)? } else { 0 };
    Ok(value.saturating_add(rest as usize))
}

fn text<'a>(block: &mut &'a [u8]) -> Result<StringLiteral<'a>, Malformed> {
    let huffman = block.first().is_some_and(|first| first & 0x80 != 0);
    let length = integer(block, 7)?;
    Ok(StringLiteral { huffman, bytes: block.split_off(..length).ok_or(Malformed)? })
}

impl StringLiteral<'_> {
    /// Decodes a number of one or two digits, which covers every gRPC status.
    fn small_number(&self) -> Option<u8> {
        if !self.huffman {
            return str::from_utf8(self.bytes).ok()?.parse().ok();
        }
        // The codes of 0 to 2 are five bits, from 0; those of 3 to 9 are six, from 0x19. Ones pad the end.
        let digit = |bits: u16| match (bits >> 11, bits >> 10) {
            (code @ 0..=2, _) => Some((code as u8, bits << 5 | 0x1f)),
            (_, code @ 0x19..=0x1f) => Some((code as u8 - 0x19 + 3, bits << 6 | 0x3f)),
            _ => None,
        };
        let (first, rest) = digit(match *self.bytes {
            [high] => u16::from_be_bytes([high, 0xff]),
            [high, low] => u16::from_be_bytes([high, low]),
            _ => return None,
        })?;
        if rest == u16::MAX {
            return Some(first);
        }
        digit(rest).filter(|(_, rest)| *rest == u16::MAX).map(|(second, _)| first * 10 + second)
    }
}
