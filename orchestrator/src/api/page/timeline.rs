//! A bar for each item: when it waited, ran, and failed an attempt.

use fanfold_common::ids::Path;
use fanfold_common::records::Admission;
use fanfold_common::run::Run;
use fanfold_common::slot::Outcome;
use fanfold_common::time::Millis;
use fanfold_service::history::RowHistory;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::{Value, json};

const BARS_PER_WINDOW: usize = 300;
/// A larger run is not drawn again until the reader asks.
const MOST_BARS_REFRESHED: usize = 5000;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Waiting,
    Running,
    Succeeded,
    Retried,
    Failed,
}

struct Bar {
    path: Path,
    /// Each with its start and its end.
    spans: Vec<(Kind, Millis, Millis)>,
    error: Option<String>,
    released_by: Option<usize>,
    is_critical: bool,
}

pub struct Timeline(Vec<Bar>);

impl Bar {
    fn end(&self) -> Millis {
        self.spans.last().map_or(0, |(.., end)| *end)
    }
}

impl Timeline {
    pub fn of(run: &Run, rows: impl Iterator<Item = RowHistory>, admissions: &[&Admission], now: Millis) -> Self {
        let ours = admissions.iter().filter(|admission| admission.slot.run == run.spec.key);
        let running = FxHashMap::from_iter(ours.map(|admission| (&admission.slot.path, admission.at_ms)));
        let mut bars = Vec::<Bar>::new();
        for row in rows {
            let first = bars.len();
            // A row of a batch could have started at any time, so it is drawn from when it did.
            let starts = row.items.iter().filter_map(|(item, attempts)| {
                attempts.first().map(|slot| slot.started_ms).or(running.get(&item.path).copied())
            });
            let row_ready = if run.spec.batch.is_some() { starts.min() } else { Some(run.spec.created_ms) };
            for (item, attempts) in row.items {
                let released_by = item.released_by.map(|number| first + number);
                let mut since = released_by.map(|bar| bars[bar].end()).or(row_ready);
                let mut spans = Vec::new();
                let has_ended = attempts.last().is_some_and(|slot| {
                    matches!(slot.outcome, Outcome::Succeeded(_)) || item.final_failure(slot, &run.spec).is_some()
                });
                let made = attempts.iter().enumerate().map(|(at, slot)| match &slot.outcome {
                    Outcome::Succeeded(_) => (Kind::Succeeded, slot.started_ms, slot.ended_ms),
                    _ => (
                        if has_ended && at + 1 == attempts.len() { Kind::Failed } else { Kind::Retried },
                        slot.started_ms,
                        slot.ended_ms,
                    ),
                });
                let is_open = !has_ended && !run.is_inactive();
                let current = running.get(&item.path).map(|since| (Kind::Running, *since, now)).filter(|_| is_open);
                for (kind, start, end) in made.chain(current) {
                    spans.extend(since.filter(|since| *since < start).map(|since| (Kind::Waiting, since, start)));
                    spans.push((kind, start, end));
                    since = Some(end);
                }
                spans.extend(since.filter(|_| is_open && current.is_none()).map(|since| (Kind::Waiting, since, now)));
                let error = attempts.iter().rev().find_map(|slot| slot.outcome.failure()).map(ToString::to_string);
                bars.push(Bar { path: item.path, spans, error, released_by, is_critical: false });
            }
        }
        // The critical path leads back from the last item to end, through the item that released each.
        let mut critical = (0..bars.len()).max_by_key(|at| bars[*at].end());
        while let Some(at) = critical {
            bars[at].is_critical = true;
            critical = bars[at].released_by;
        }
        Self(bars)
    }

    pub fn is_small(&self) -> bool {
        self.0.len() <= MOST_BARS_REFRESHED
    }

    /// Some of the bars, with places as percentages of the time that they cover.
    pub fn window(&self, from: usize, only_critical: bool) -> Value {
        let chosen = Vec::from_iter(self.0.iter().filter(|bar| bar.is_critical || !only_critical));
        let from = from.min(chosen.len());
        let shown = &chosen[from..chosen.len().min(from + BARS_PER_WINDOW)];
        let spans = || shown.iter().flat_map(|bar| &bar.spans);
        let start = spans().map(|(_, start, _)| *start).min().unwrap_or(0);
        let length = spans().map(|(.., end)| end.saturating_sub(start)).max().unwrap_or(0).max(1);
        let share = |ms: Millis| (ms as f64 * 10_000.0 / length as f64).round() / 100.0;
        let bars = shown.iter().map(|bar| {
            let span = |&(kind, from, to): &(Kind, Millis, Millis)| json!({ "kind": kind, "left": share(from - start), "width": share(to.saturating_sub(from)), "ms": to.saturating_sub(from) });
            json!({ "path": bar.path, "error": bar.error, "is_critical": bar.is_critical, "spans": Vec::from_iter(bar.spans.iter().map(span)) })
        });
        json!({ "bars": Vec::from_iter(bars), "from": from, "count": chosen.len(), "step": BARS_PER_WINDOW, "ms": length, "critical": only_critical })
    }
}
