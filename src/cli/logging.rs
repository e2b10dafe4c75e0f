use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// A command that runs the orchestrator and the worker itself shows only their warnings.
pub fn start(is_daemon: bool) {
    let asked = std::env::var("FANFOLD_LOG").ok().and_then(|level| level.parse::<Level>().ok());
    let parts = asked.unwrap_or(if is_daemon { Level::INFO } else { Level::WARN });
    // Other crates stay silent: their failures reach us as errors, and their logs could hold inputs or secrets.
    let own = asked.unwrap_or(Level::INFO);
    let targets = Targets::new().with_targets([("fanfold", own), ("fanfold_service", own), ("fanfold_", parts)]);
    let text = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(super::uses_colour())
        .with_target(false);
    let layer = match std::env::var("FANFOLD_LOG_FORMAT") {
        Ok(format) if format == "json" => text.json().flatten_event(true).boxed(),
        _ if is_daemon => text.boxed(),
        _ => text.without_time().boxed(),
    };
    tracing_subscriber::registry().with(layer).with(targets).init();
}
