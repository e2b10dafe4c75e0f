use fanfold_common::event::{Event, EventKind};
use fanfold_common::failure::Failure;
use fanfold_common::ids::{Path, WorkerId};
use fanfold_common::time::Millis;
use fanfold_language::data::Value;

/// Which attempt an event is about.
#[derive(Clone, Copy)]
pub struct Source {
    pub attempt: u32,
    pub worker: Option<WorkerId>,
}

impl Source {
    pub const INLINE: Self = Self { attempt: 1, worker: None };
}

/// A run's events since the last commit. All bear the leader's time, so that they are in order whatever the workers'
/// clocks say.
#[derive(Default)]
pub struct EventLog {
    pub is_on: bool,
    pub now: Millis,
    pub lines: Vec<u8>,
}

impl EventLog {
    pub fn record(
        &mut self,
        event: EventKind,
        path: &Path,
        source: Source,
        value: Option<&Value>,
        error: Option<&Failure>,
    ) {
        if self.is_on {
            let Source { attempt, worker } = source;
            self.lines.extend(fanfold_common::encode(&Event {
                event,
                path,
                attempt,
                at_ms: self.now,
                value,
                error,
                worker,
            }));
            self.lines.push(b'\n');
        }
    }
}
