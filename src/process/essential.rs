//! Starts the threads and tasks that the service cannot do without.
//!
//! A replica that has lost one would look healthy and do part of its job. So if one panics, the server closes its
//! ports, delivers what it owes and exits with an error, for its supervisor to restart it. Returning is no failure.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, thread};

use futures_util::FutureExt;
use tokio::sync::SetOnce;
use tokio::task::JoinHandle;

/// The name of the first essential thread or task that panicked.
static FIRST_FAILURE: SetOnce<String> = SetOnce::const_new();

/// Runs an essential task on this thread's runtime. `name` completes the sentence "… has failed".
pub fn spawn_local(name: &'static str, task: impl Future + 'static) -> JoinHandle<()> {
    tokio::task::spawn_local(async move {
        if AssertUnwindSafe(task).catch_unwind().await.is_err() {
            report(name.into());
        }
    })
}

/// Runs an essential thread with this name.
pub fn spawn_thread(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let description = format!("the {name} thread");
    let watched = move || {
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            report(description);
        }
    };
    thread::Builder::new().name(name.into()).spawn(watched).map(drop)
}

/// Resolves, with its name, once an essential thread or task has panicked.
pub async fn failure() -> &'static str {
    FIRST_FAILURE.wait().await
}

fn report(name: String) {
    tracing::error!("{name} has failed, so this replica is stopping");
    let _ = FIRST_FAILURE.set(name);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_panic_is_a_failure_and_the_first_is_named() {
        tokio::runtime::LocalRuntime::new().unwrap().block_on(async {
            spawn_local("a task that returns", async {}).await.unwrap();
            let aborted = spawn_local("a task that is stopped", std::future::pending::<()>());
            aborted.abort();
            assert!(aborted.await.is_err());
            assert_eq!(failure().now_or_never(), None);

            spawn_thread("doomed", || panic!("on purpose")).unwrap();
            assert_eq!(failure().await, "the doomed thread");
            spawn_local("a later task", async { panic!("on purpose") }).await.unwrap();
            assert_eq!(failure().await, "the doomed thread");
        });
    }
}
