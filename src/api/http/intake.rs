//! Reads request bodies for both ports, within bounds on size, time and the memory of all calls in flight.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http_body::Body;

use crate::api::wire::MAX_MESSAGE_BYTES;
use crate::limiter::Rejection;

/// For each thread. It is more calls than a queue to Redis takes, so that a slow Redis meets the failure policy first.
const MAX_BYTES_IN_FLIGHT: usize = 192 << 20;
/// About what a call holds besides its body.
const CALL_BYTES: usize = 4 << 10;

/// One thread's account of its calls in flight.
pub struct Intake {
    in_flight: Cell<usize>,
    read_timeout: Duration,
}

/// A call's part of the account, until it is answered or cancelled.
pub struct Held<'a> {
    in_flight: &'a Cell<usize>,
    bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IntakeError {
    #[error("a request may be at most {} MiB", MAX_MESSAGE_BYTES >> 20)]
    TooLarge,
    #[error("overloaded: a thread's calls in flight may hold at most {} MiB", MAX_BYTES_IN_FLIGHT >> 20)]
    Overloaded,
    #[error("a request's body must arrive within {0:?}")]
    TooSlow(Duration),
    #[error("the request's body broke off")]
    Broken,
}

impl From<IntakeError> for Rejection {
    fn from(error: IntakeError) -> Rejection {
        match error {
            IntakeError::TooLarge => Rejection::TooLarge,
            IntakeError::Overloaded => Rejection::Overloaded,
            IntakeError::TooSlow(_) => Rejection::TooSlow,
            IntakeError::Broken => Rejection::Broken,
        }
    }
}

impl Intake {
    pub fn new(read_timeout: Duration) -> Intake {
        Intake { in_flight: Cell::new(0), read_timeout }
    }

    /// The whole body, which may exceed the bound on a message by `framing` bytes. The usual one, which has arrived
    /// in one piece, costs no copy and no timer.
    pub fn read(
        &self,
        mut body: impl Body<Data = Bytes> + Unpin,
        framing: usize,
    ) -> impl Future<Output = Result<(Bytes, Held<'_>), IntakeError>> {
        let most = MAX_MESSAGE_BYTES + framing;
        let mut held = Held { in_flight: &self.in_flight, bytes: 0 };
        let mut read = Bytes::new();
        let mut timer = None;
        poll_fn(move |context| {
            if held.bytes == 0 {
                held.add(CALL_BYTES)?;
            }
            while !body.is_end_stream() {
                if body.size_hint().lower() > most as u64 {
                    return Poll::Ready(Err(IntakeError::TooLarge));
                }
                let Poll::Ready(frame) = Pin::new(&mut body).poll_frame(context) else {
                    let timer = timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.read_timeout)));
                    ready!(timer.as_mut().poll(context));
                    return Poll::Ready(Err(IntakeError::TooSlow(self.read_timeout)));
                };
                let Some(frame) = frame else { break };
                let Ok(piece) = frame.map_err(|_| IntakeError::Broken)?.into_data() else { break };
                if read.len() + piece.len() > most {
                    return Poll::Ready(Err(IntakeError::TooLarge));
                }
                held.add(piece.len())?;
                read = join(std::mem::take(&mut read), piece);
            }
            let held = Held { in_flight: held.in_flight, bytes: std::mem::take(&mut held.bytes) };
            Poll::Ready(Ok((std::mem::take(&mut read), held)))
        })
    }
}

/// After the first join the buffer has one owner, so it grows in place.
fn join(start: Bytes, piece: Bytes) -> Bytes {
    if start.is_empty() {
        return piece;
    }
    let mut joined = BytesMut::from(start);
    joined.extend_from_slice(&piece);
    joined.freeze()
}

impl Held<'_> {
    fn add(&mut self, bytes: usize) -> Result<(), IntakeError> {
        let total = self.in_flight.get() + bytes;
        if total > MAX_BYTES_IN_FLIGHT {
            return Err(IntakeError::Overloaded);
        }
        self.in_flight.set(total);
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.in_flight.set(self.in_flight.get() - self.bytes);
    }
}
