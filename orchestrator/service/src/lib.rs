//! All that a user can ask of Fanfold. The command line, the HTTP API, the intake and Rust programs all call this.

pub mod catalog;
pub mod client;
pub mod dry_run;
pub mod export;
pub mod fleet;
mod handle;
pub mod history;
pub mod input;
pub mod local;
pub mod output;
pub mod runs;
pub mod sources;
pub mod submit;
pub mod table;

use fanfold_common::report::Report;
use fanfold_common::run::Run;
use fanfold_runtime::clock::Clock;

pub use self::client::Client;
pub use self::handle::RunHandle;

/// A run as users see it now.
pub fn report(run: &Run) -> Report {
    Report::of(run, Clock::system().now())
}

/// Data must not be able to send commands to a terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}
