//! Lets a client send any `:authority`, by taking that header out of its calls before h2 reads them.
//!
//! h2 resets a call whose authority is not that of a URI. Envoy sends its cluster's name there, such as Istio's
//! `outbound|8081||ratelimit`, and gRPC's own clients send a Unix socket's path. A connection's first call decides
//! whether it is filtered. If that call's authority is valid, the filter steps aside.

use bytes::{Buf, BytesMut};
use http::uri::Authority;

use super::frame::{self, FrameHeader};
use super::hpack;

const PREFACE_BYTES: usize = 24;
/// The bound on a header block, as it is sent and once it is decoded. It leaves room above the bound on a call's
/// headers, for h2 to answer 431.
pub const MAX_BLOCK_BYTES: usize = 96 << 10;
const MAX_BLOCK_FRAMES: usize = 16;

/// What one step of the filter did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It moved some input to the output.
    Advanced,
    NeedsInput,
    /// The remaining input, and all that follows it, should go to h2 unchanged.
    Finished,
    /// A frame is malformed or too large, so the connection cannot go on.
    Failed,
}

/// Filters the bytes that one client sends. It does no I/O.
pub struct AuthorityFilter {
    preface_left: usize,
    /// Once a block is rewritten, h2's HPACK table no longer follows the client's, so every block must be.
    is_rewriting: bool,
    decoder: hpack::Decoder,
    block: Vec<u8>,
    rewritten: Vec<u8>,
}

impl AuthorityFilter {
    /// With `always`, it rewrites even a connection whose first authority is valid.
    pub fn new(always: bool) -> AuthorityFilter {
        AuthorityFilter {
            preface_left: PREFACE_BYTES,
            is_rewriting: always,
            decoder: hpack::Decoder::default(),
            block: Vec::new(),
            rewritten: Vec::new(),
        }
    }

    /// Moves at most one frame, or one header block, from `input` to `output`.
    pub fn step(&mut self, input: &mut BytesMut, output: &mut BytesMut) -> Step {
        match self.advance(input, output) {
            Ok(used) => {
                input.advance(used);
                Step::Advanced
            }
            // h2 can still see the bytes as they were sent, and it answers with the right error.
            Err(Step::Failed) if !self.is_rewriting => Step::Finished,
            Err(step) => step,
        }
    }

    /// Returns how much of the input it has used.
    fn advance(&mut self, input: &[u8], output: &mut BytesMut) -> Result<usize, Step> {
        if self.preface_left > 0 && !input.is_empty() {
            let used = self.preface_left.min(input.len());
            self.preface_left -= used;
            output.extend_from_slice(&input[..used]);
            return Ok(used);
        }
        let mut rest = input;
        let (header, payload) = read_frame(&mut rest)?;
        if header.kind == frame::HEADERS {
            self.gather_block(header, payload, &mut rest)?;
            self.rewrite_block()?;
            write_block(header, &self.rewritten, output);
        } else {
            output.extend_from_slice(&input[..input.len() - rest.len()]);
        }
        Ok(input.len() - rest.len())
    }

    /// Joins the fragment in a HEADERS frame to those in the CONTINUATION frames after it.
    fn gather_block(&mut self, first: FrameHeader, payload: &[u8], rest: &mut &[u8]) -> Result<(), Step> {
        first_fragment(first, payload).ok_or(Step::Failed)?.clone_into(&mut self.block);
        let (mut last, mut frames) = (first, 1);
        while !last.has(frame::END_HEADERS) {
            let (header, fragment) = read_frame(rest)?;
            self.block.extend_from_slice(fragment);
            (last, frames) = (header, frames + 1);
            let continues = header.kind == frame::CONTINUATION && header.stream == first.stream;
            if !continues || frames > MAX_BLOCK_FRAMES || self.block.len() > MAX_BLOCK_BYTES {
                return Err(Step::Failed);
            }
        }
        Ok(())
    }

    fn rewrite_block(&mut self) -> Result<(), Step> {
        self.rewritten.clear();
        let decoded = self.decoder.decode(&self.block, |name, value| {
            match name {
                b":authority" => self.is_rewriting = self.is_rewriting || Authority::try_from(value).is_err(),
                _ => hpack::write_literal(name, value, &mut self.rewritten),
            }
            (self.rewritten.len() <= MAX_BLOCK_BYTES).then_some(())
        });
        decoded.ok_or(Step::Failed)?;
        if self.is_rewriting { Ok(()) } else { Err(Step::Finished) }
    }
}

fn read_frame<'a>(input: &mut &'a [u8]) -> Result<(FrameHeader, &'a [u8]), Step> {
    let header = FrameHeader::parse(input).ok_or(Step::NeedsInput)?;
    if header.length > frame::MAX_PAYLOAD_BYTES {
        return Err(Step::Failed);
    }
    let whole = input.split_off(..frame::HEADER_BYTES + header.length).ok_or(Step::NeedsInput)?;
    Ok((header, &whole[frame::HEADER_BYTES..]))
}

/// A HEADERS frame's payload without its padding and priority, neither of which h2 uses.
fn first_fragment(header: FrameHeader, mut payload: &[u8]) -> Option<&[u8]> {
    let padding = if header.has(frame::PADDED) { *payload.split_off_first()? } else { 0 };
    let start = if header.has(frame::PRIORITY) { 5 } else { 0 };
    payload.get(start..payload.len().checked_sub(padding.into())?)
}

fn write_block(original: FrameHeader, mut block: &[u8], output: &mut BytesMut) {
    let (mut kind, mut flags) = (frame::HEADERS, original.flags & frame::END_STREAM);
    while flags & frame::END_HEADERS == 0 {
        let (fragment, rest) = block.split_at(block.len().min(frame::MAX_PAYLOAD_BYTES));
        let end = if rest.is_empty() { frame::END_HEADERS } else { 0 };
        FrameHeader { length: fragment.len(), kind, flags: flags | end, stream: original.stream }.write(output);
        output.extend_from_slice(fragment);
        (kind, flags, block) = (frame::CONTINUATION, end, rest);
    }
}
