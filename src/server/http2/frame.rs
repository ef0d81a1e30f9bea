//! The header of an HTTP/2 frame (RFC 9113, section 4.1).

use bytes::{BufMut, BytesMut};

pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 0x01;
pub const END_HEADERS: u8 = 0x04;
pub const PADDED: u8 = 0x08;
pub const PRIORITY: u8 = 0x20;

pub const HEADER_BYTES: usize = 9;
/// The protocol's default, which this server never raises.
pub const MAX_PAYLOAD_BYTES: usize = 16_384;

#[derive(Clone, Copy)]
pub struct FrameHeader {
    pub length: usize,
    pub kind: u8,
    pub flags: u8,
    pub stream: [u8; 4],
}

impl FrameHeader {
    /// Returns `None` if `bytes` is shorter than a header.
    pub fn parse(bytes: &[u8]) -> Option<FrameHeader> {
        let &[high, middle, low, kind, flags, stream @ ..] = bytes.first_chunk::<HEADER_BYTES>()?;
        Some(FrameHeader { length: u32::from_be_bytes([0, high, middle, low]) as usize, kind, flags, stream })
    }

    pub fn write(self, out: &mut BytesMut) {
        out.put_uint(self.length as u64, 3);
        out.put_slice(&[self.kind, self.flags]);
        out.put_slice(&self.stream);
    }

    pub fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}
