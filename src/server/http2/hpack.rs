//! Reads and writes the fields of a header block (RFC 7541, section 6), on httlib's tables and Huffman code.
//!
//! httlib's own decoder is not used, because it panics on a truncated field.

use httlib_hpack::table::Table;
use httlib_huffman::DecoderSpeed;
use prost::encoding::{decode_varint, encode_varint};

/// The protocol's default, which this server never raises.
const MAX_TABLE_BYTES: u32 = 4096;

/// Decodes the header blocks of one connection, in order.
#[derive(Default)]
pub struct Decoder {
    table: Table<'static>,
    name: Vec<u8>,
    value: Vec<u8>,
}

impl Decoder {
    /// Calls `visit` with each name and value. It returns `None` if the block is malformed, or if `visit` does.
    pub fn decode(&mut self, mut block: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> Option<()>) -> Option<()> {
        while let Some(&first) = block.first() {
            match first {
                // A field from the table.
                0x80.. => {
                    let (name, value) = self.table.get(read_integer(&mut block, 7)?)?;
                    visit(name, value)?;
                }
                // A literal field that is added to the table.
                0x40.. => {
                    self.read_literal(&mut block, 6)?;
                    visit(&self.name, &self.value)?;
                    self.table.insert(self.name.clone(), self.value.clone());
                }
                // A new size for the table.
                0x20.. => {
                    let size = read_integer(&mut block, 5).filter(|&size| size <= MAX_TABLE_BYTES)?;
                    self.table.update_max_dynamic_size(size);
                }
                // A literal field that is not kept.
                _ => {
                    self.read_literal(&mut block, 4)?;
                    visit(&self.name, &self.value)?;
                }
            }
        }
        Some(())
    }

    fn read_literal(&mut self, block: &mut &[u8], prefix_bits: u32) -> Option<()> {
        match read_integer(block, prefix_bits)? {
            0 => read_string(block, &mut self.name)?,
            index => self.table.get(index)?.0.clone_into(&mut self.name),
        }
        read_string(block, &mut self.value)
    }
}

/// Appends a field in the form that needs no table.
pub fn write_literal(name: &[u8], value: &[u8], out: &mut Vec<u8>) {
    out.push(0);
    for text in [name, value] {
        out.push(text.len().min(0x7f) as u8);
        if let Some(rest) = text.len().checked_sub(0x7f) {
            encode_varint(rest as u64, out);
        }
        out.extend_from_slice(text);
    }
}

/// What does not fit in the first byte follows in the form of a protobuf varint.
fn read_integer(block: &mut &[u8], prefix_bits: u32) -> Option<u32> {
    let full = (1 << prefix_bits) - 1;
    match u32::from(*block.split_off_first()?) & full {
        small if small < full => Some(small),
        _ => full.checked_add(decode_varint(block).ok()?.try_into().ok()?),
    }
}

fn read_string(block: &mut &[u8], out: &mut Vec<u8>) -> Option<()> {
    let is_huffman = *block.first()? >= 0x80;
    let length = read_integer(block, 7)? as usize;
    let text = block.split_off(..length)?;
    out.clear();
    if is_huffman {
        return httlib_huffman::decode(text, out, DecoderSpeed::FiveBits).ok();
    }
    out.extend_from_slice(text);
    Some(())
}
