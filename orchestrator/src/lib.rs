//! Decides what runs, and when. The [`language`] turns a workflow file into a program, the [`engine`] runs programs
//! without any I/O, and the [`leader`] connects an engine to the store and the queue.

pub mod api;
pub mod catalog;
pub mod engine;
pub mod history;
pub mod intake;
pub mod language;
pub mod leader;
mod metrics;

pub use self::leader::Orchestrator;
pub use self::metrics::Metrics;
