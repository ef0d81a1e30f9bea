//! Writes protobuf fields straight into one buffer, with no message built first.

use prost::encoding::{WireType, encode_key, encode_varint};

/// The bytes of a message so far.
pub struct Writer(pub Vec<u8>);

impl Writer {
    /// 0 is left out, as proto3 does.
    pub fn number(&mut self, tag: u32, number: u64) {
        if number != 0 {
            encode_key(tag, WireType::Varint, &mut self.0);
            encode_varint(number, &mut self.0);
        }
    }

    pub fn text(&mut self, tag: u32, text: &str) {
        self.nested(tag, |writer| writer.0.extend_from_slice(text.as_bytes()));
    }

    /// Writes a length-delimited field. One byte is reserved for the length, and a longer length is spliced in.
    pub fn nested(&mut self, tag: u32, write: impl FnOnce(&mut Writer)) {
        encode_key(tag, WireType::LengthDelimited, &mut self.0);
        let at = self.0.len();
        self.0.push(0);
        write(self);
        match self.0.len() - at - 1 {
            short @ ..0x80 => self.0[at] = short as u8,
            long => {
                let mut length = Vec::new();
                encode_varint(long as u64, &mut length);
                self.0.splice(at..=at, length);
            }
        }
    }
}
