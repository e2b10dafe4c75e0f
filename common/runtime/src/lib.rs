//! What each process takes from its machine: its settings, the clock, TLS, and waits between attempts to reach a server.

pub mod backoff;
pub mod clock;
pub mod config;
pub mod memory;
pub mod tls;
