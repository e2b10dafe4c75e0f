//! The orchestrator process. The [`leader`] connects an engine to the store and the queue, and the [`api`] and the
//! [`intake`] take other programs' requests.

pub mod api;
pub mod intake;
pub mod leader;
mod metrics;

pub use self::leader::Orchestrator;
pub use self::metrics::Metrics;
