//! The stream that h2 reads and writes. It filters authorities on the way in, and reports resets on the way out.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use h2::Reason;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::authority::{AuthorityFilter, Step};
use super::resets::ResetFinder;
use crate::process::protocol_errors::ProtocolError;

const READ_BYTES: usize = 8 << 10;

/// Set once a call is reset on a connection that was not filtered. Two of Envoy's filters can share a connection and
/// send different authorities, so from then on a valid first call exempts no connection.
static FILTER_EVERY_CONNECTION: AtomicBool = AtomicBool::new(false);

/// What a socket tells the task that drives its connection.
#[derive(Default)]
pub struct SocketSignals {
    /// It tells which protocol a client spoke in place of HTTP/2.
    pub first_byte: Cell<Option<u8>>,
    /// The connection should send GOAWAY and finish its calls.
    pub go_away: Cell<bool>,
}

/// It offers no vectored writes. With them, h2 makes a system call for each response over 256 bytes, which every
/// refusal is. Without them, it buffers responses of up to 1 KiB.
pub struct Socket<'a, S> {
    stream: S,
    signals: &'a SocketSignals,
    /// This is `None` once the filter has stepped aside.
    filter: Option<Box<AuthorityFilter>>,
    unfiltered: BytesMut,
    filtered: BytesMut,
    resets: ResetFinder,
}

impl<'a, S> Socket<'a, S> {
    pub fn new(stream: S, signals: &'a SocketSignals) -> Self {
        Socket {
            stream,
            signals,
            filter: Some(Box::new(AuthorityFilter::new(FILTER_EVERY_CONNECTION.load(Relaxed)))),
            unfiltered: BytesMut::new(),
            filtered: BytesMut::new(),
            resets: ResetFinder::default(),
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Socket<'_, S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while let Some(filter) = this.filter.as_mut().filter(|_| this.filtered.len() < buffer.remaining()) {
            match filter.step(&mut this.unfiltered, &mut this.filtered) {
                Step::Advanced => {}
                Step::Finished => {
                    this.filtered.extend_from_slice(&std::mem::take(&mut this.unfiltered));
                    this.filter = None;
                }
                _ if !this.filtered.is_empty() => break,
                Step::Failed => {
                    let error = io::Error::new(io::ErrorKind::InvalidData, "a frame is malformed or too large");
                    return Poll::Ready(Err(error));
                }
                Step::NeedsInput => {
                    this.unfiltered.reserve(READ_BYTES);
                    let stream = Pin::new(&mut this.stream);
                    if ready!(tokio_util::io::poll_read_buf(stream, context, &mut this.unfiltered))? == 0 {
                        return Poll::Ready(Ok(()));
                    }
                    this.signals.first_byte.update(|first| first.or(Some(this.unfiltered[0])));
                }
            }
        }
        if this.filtered.is_empty() {
            return Pin::new(&mut this.stream).poll_read(context, buffer);
        }
        let length = this.filtered.len().min(buffer.remaining());
        buffer.put_slice(&this.filtered[..length]);
        this.filtered.advance(length);
        if this.filter.is_none() && this.filtered.is_empty() {
            this.filtered = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Socket<'_, S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let written = ready!(Pin::new(&mut this.stream).poll_write(context, bytes))?;
        this.resets.scan(&bytes[..written], |reason| match reason {
            // These end a call that was answered or cancelled.
            Reason::NO_ERROR | Reason::CANCEL | Reason::STREAM_CLOSED => {}
            Reason::REFUSED_STREAM => ProtocolError::TooManyCalls.report(reason),
            _ => {
                ProtocolError::MalformedCall.report(reason);
                if this.filter.is_none() {
                    FILTER_EVERY_CONNECTION.store(true, Relaxed);
                    this.signals.go_away.set(true);
                    context.waker().wake_by_ref();
                }
            }
        });
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
