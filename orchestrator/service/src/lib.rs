//! All that a user can ask of Fanfold. The command line, the HTTP API, the intake and Rust programs all call this.

pub mod catalog;
pub mod client;
pub mod history;
pub mod table;

use fanfold_common::report::Report;
use fanfold_common::run::Run;
use fanfold_runtime::clock::Clock;

pub use self::client::Client;

/// A run as users see it now.
pub fn report(run: &Run) -> Report {
    Report::of(run, Clock::system().now())
}
