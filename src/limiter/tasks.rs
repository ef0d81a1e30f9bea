//! Work that outlives the call which started it.

use std::time::Duration;

use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, timeout_at};

/// When to stop waiting for a store on behalf of work that no caller waits for.
pub fn background_deadline() -> Instant {
    Instant::now() + Duration::from_secs(1)
}

/// One thread's background tasks, which shutdown waits for.
#[derive(Clone, Default)]
pub struct Tasks {
    /// It turns true at shutdown. Each task holds a receiver until it is done.
    closing: watch::Sender<bool>,
}

impl Tasks {
    /// Runs `work` to its end, even if the call that started it is cancelled.
    pub fn spawn<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> JoinHandle<T> {
        let unfinished = self.closing.subscribe();
        spawn_local(async move {
            let result = work.await;
            drop(unfinished);
            result
        })
    }

    /// Runs `work` to its end, and returns its result if that comes soon. A reply on a connection that has gone silent
    /// is awaited for a minute, and must not hold up work that a new connection can do.
    pub async fn wait_briefly<T: 'static>(&self, work: impl Future<Output = T> + 'static) -> Option<T> {
        timeout_at(background_deadline(), self.spawn(work)).await.ok()?.ok()
    }

    /// Lets a long task see the shutdown.
    pub fn closing(&self) -> watch::Receiver<bool> {
        self.closing.subscribe()
    }

    /// Tells the tasks of the shutdown, and resolves when all have ended.
    pub async fn close(&self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }
}
