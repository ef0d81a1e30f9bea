//! Threads, listeners, TLS and shutdown.
