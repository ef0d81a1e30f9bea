//! Queues log lines for a thread that writes them to standard error, so that a full pipe blocks no other thread.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::essential;

/// A line that finds this much waiting is dropped.
const MAX_QUEUED_BYTES: usize = 1 << 20;

static QUEUE: Mutex<Queue> = Mutex::new(Queue { lines: Vec::new(), bytes: 0 });
static QUEUE_CHANGED: Condvar = Condvar::new();
static DROPPED_LINES: AtomicU64 = AtomicU64::new(0);

/// The lines that wait to be written.
struct Queue {
    lines: Vec<Vec<u8>>,
    /// This includes the lines that the writing thread has taken and not yet written.
    bytes: usize,
}

/// A writer that never blocks. Each write must be one whole line, which is queued or dropped.
pub struct QueuedStderr;

impl Write for QueuedStderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = QUEUE.lock();
        if queue.bytes < MAX_QUEUED_BYTES {
            queue.bytes += line.len();
            queue.lines.push(line.to_vec());
            QUEUE_CHANGED.notify_all();
        } else {
            DROPPED_LINES.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Starts the thread that writes the queued lines.
pub fn start() -> io::Result<()> {
    essential::spawn_thread("log", write_lines)
}

/// Waits until every queued line is written, and returns false if `patience` runs out first.
pub fn flush(patience: Duration) -> bool {
    !QUEUE_CHANGED.wait_while_for(&mut QUEUE.lock(), |queue| queue.bytes > 0, patience).timed_out()
}

/// How many lines have been dropped since the start.
pub fn dropped_lines() -> u64 {
    DROPPED_LINES.load(Relaxed)
}

fn write_lines() {
    let mut reported = 0;
    loop {
        let lines = {
            let mut queue = QUEUE.lock();
            QUEUE_CHANGED.wait_while(&mut queue, |queue| queue.lines.is_empty());
            std::mem::take(&mut queue.lines)
        };
        // One write for each line keeps it whole in a pipe that other processes share.
        let failed = lines.iter().filter(|line| io::stderr().write_all(line).is_err()).count();
        let dropped = DROPPED_LINES.fetch_add(failed as u64, Relaxed);
        QUEUE.lock().bytes -= lines.iter().map(Vec::len).sum::<usize>();
        if failed == 0 && dropped > reported {
            tracing::warn!(lines = dropped - reported, "dropped log lines, as standard error was not being read");
            reported = dropped;
        }
        QUEUE_CHANGED.notify_all();
    }
}
