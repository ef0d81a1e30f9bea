//! A tonic codec that leaves messages as bytes, for `api::wire` to decode and encode.
//!
//! The generated codec would fail a call whose descriptor values are not UTF-8.

use bytes::{Buf, BufMut, Bytes};
use tonic::codec::{BufferSettings, Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::server::{Grpc, UnaryService};
use tonic::{Request, Response, Status};

use crate::api::wire::MAX_MESSAGE_BYTES;

/// The size of the compression flag and length that gRPC puts before each message.
pub const PREFIX_BYTES: usize = 5;
/// Room for a usual message; tonic's default allocates 8 KiB twice for each call.
const BUFFER_BYTES: usize = 256;

pub fn server() -> Grpc<PassThrough> {
    Grpc::new(PassThrough).max_decoding_message_size(MAX_MESSAGE_BYTES)
}

/// Copies each message unchanged.
pub struct PassThrough;

impl Codec for PassThrough {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        PassThrough
    }

    fn decoder(&mut self) -> Self {
        PassThrough
    }
}

impl Encoder for PassThrough {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }

    fn buffer_settings(&self) -> BufferSettings {
        // With no threshold the message is yielded at once, without first asking for another.
        BufferSettings::new(BUFFER_BYTES, 0)
    }
}

impl Decoder for PassThrough {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }

    fn buffer_settings(&self) -> BufferSettings {
        BufferSettings::new(BUFFER_BYTES, 0)
    }
}

/// Adapts a closure to a unary gRPC method, without boxing its future or requiring `Send`.
pub struct Unary<F>(pub F);

impl<F, A> UnaryService<Bytes> for Unary<F>
where
    F: FnMut(Request<Bytes>) -> A,
    A: Future<Output = Result<Response<Bytes>, Status>>,
{
    type Response = Bytes;
    type Future = A;

    fn call(&mut self, request: Request<Bytes>) -> A {
        (self.0)(request)
    }
}
