//! Writes commands and reads replies in RESP2, Redis's wire format.

use std::io;

use bytes::{Bytes, BytesMut};
use redis_protocol::resp2::decode::decode_range;
use redis_protocol::resp2::types::RangeFrame;
use tokio_util::codec::Decoder;

use super::error::RedisError;

/// The room that is kept free for the next read from the socket.
const READ_BYTES: usize = 16 << 10;
const MAX_REPLY_BYTES: usize = 256 << 20;

/// A RESP reply other than an error.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Nil,
    Integer(i64),
    Bytes(Bytes),
    Array(Vec<Value>),
}

impl Value {
    pub(crate) fn text(&self) -> Option<&str> {
        let Self::Bytes(bytes) = self else { return None };
        str::from_utf8(bytes).ok()
    }

    /// An integer, whether it was sent as one or as text.
    pub(crate) fn number<N: TryFrom<i64>>(&self) -> Option<N> {
        let number = if let Self::Integer(number) = self { *number } else { self.text()?.parse().ok()? };
        number.try_into().ok()
    }

    pub(crate) fn items(&self) -> &[Value] {
        if let Self::Array(items) = self { items } else { &[] }
    }

    fn of_frame(frame: RangeFrame, bytes: &Bytes) -> Result<Value, RedisError> {
        match frame {
            RangeFrame::Null => Ok(Value::Nil),
            RangeFrame::Integer(number) => Ok(Value::Integer(number)),
            RangeFrame::SimpleString((start, end)) | RangeFrame::BulkString((start, end)) => {
                Ok(Value::Bytes(bytes.slice(start..end)))
            }
            RangeFrame::Array(items) => {
                items.into_iter().map(|item| Value::of_frame(item, bytes)).collect::<Result<_, _>>().map(Value::Array)
            }
            RangeFrame::Error((start, end)) => Err(RedisError::reply(&String::from_utf8_lossy(&bytes[start..end]))),
        }
    }
}

/// A Redis command, with its words already encoded.
#[derive(Default)]
pub struct Command {
    words: usize,
    encoded: Vec<u8>,
}

impl Command {
    /// `name` may be several words.
    pub fn new(name: &str) -> Command {
        Command::default().args(name.split(' '))
    }

    /// `EVAL` or `EVALSHA`. The script's keys and then its arguments follow.
    pub fn script(name: &str, script: &str, keys: usize) -> Command {
        let command = Command { words: 0, encoded: Vec::with_capacity(512) };
        command.args([name, script, itoa::Buffer::new().format(keys)])
    }

    pub fn arg(self, word: impl AsRef<[u8]>) -> Command {
        self.args([word])
    }

    pub fn args(mut self, words: impl IntoIterator<Item: AsRef<[u8]>>) -> Command {
        for word in words {
            write_length(&mut self.encoded, b'$', word.as_ref().len());
            self.encoded.extend_from_slice(word.as_ref());
            self.encoded.extend_from_slice(b"\r\n");
            self.words += 1;
        }
        self
    }

    pub(super) fn write_to(&self, buffer: &mut Vec<u8>) {
        write_length(buffer, b'*', self.words);
        buffer.extend_from_slice(&self.encoded);
    }
}

fn write_length(buffer: &mut Vec<u8>, kind: u8, length: usize) {
    buffer.push(kind);
    buffer.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    buffer.extend_from_slice(b"\r\n");
}

/// Splits a server's bytes into replies. An error reply is an item, and any other error ends the stream.
pub(super) struct ReplyDecoder;

impl Decoder for ReplyDecoder {
    type Item = Result<Value, RedisError>;
    type Error = RedisError;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Self::Item>, RedisError> {
        match decode_range(buffer).map_err(|_| RedisError::not_resp())? {
            Some((frame, length)) => Ok(Some(Value::of_frame(frame, &buffer.split_to(length).freeze()))),
            None if buffer.len() > MAX_REPLY_BYTES => Err(io::Error::other("a reply is larger than 256 MiB").into()),
            None => {
                buffer.reserve(READ_BYTES);
                Ok(None)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_may_hold_any_bytes() {
        let mut bytes = Vec::new();
        Command::new("SCRIPT LOAD").arg("a b\r\n").arg("").write_to(&mut bytes);
        assert_eq!(bytes, b"*4\r\n$6\r\nSCRIPT\r\n$4\r\nLOAD\r\n$5\r\na b\r\n\r\n$0\r\n\r\n");
    }

    #[test]
    fn replies_are_the_same_wherever_a_read_ends() {
        let bytes = b"*3\r\n:-7\r\n$2\r\n\r\n\r\n$-1\r\n-ERR no\r\n+OK\r\n";
        let array = Value::Array(vec![Value::Integer(-7), Value::Bytes("\r\n".into()), Value::Nil]);
        let expected = [Ok(array), Err(RedisError::reply("ERR no")), Ok(Value::Bytes("OK".into()))];
        for size in 1..=bytes.len() {
            let (mut buffer, mut replies) = (BytesMut::new(), Vec::new());
            for read in bytes.chunks(size) {
                buffer.extend_from_slice(read);
                replies.extend(std::iter::from_fn(|| ReplyDecoder.decode(&mut buffer).unwrap()));
            }
            assert_eq!(replies, expected);
        }
    }
}
