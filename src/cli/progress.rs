//! A progress bar on a terminal, and plain lines elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use fanfold_common::money::Money;
use fanfold_common::report::Report;
use indicatif::{ProgressBar, ProgressStyle};

use super::note;

const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// A run that ends sooner shows no bar, and one that stands still this long says why.
const FIRST_REPORT: Duration = Duration::from_millis(700);
const BAR_INTERVAL: Duration = Duration::from_millis(100);

pub struct Progress {
    /// Absent when standard error is not a terminal, or rows are being printed to the same one.
    bar: Option<ProgressBar>,
    due: Instant,
}

impl Progress {
    pub fn new(prints_rows: bool) -> Self {
        let has_terminal = std::io::stderr().is_terminal() && !(prints_rows && std::io::stdout().is_terminal());
        let style = ProgressStyle::with_template("{bar:24} {wide_msg}").expect("the template is valid");
        Self {
            bar: has_terminal.then(|| ProgressBar::no_length().with_style(style)),
            due: Instant::now() + FIRST_REPORT,
        }
    }

    pub fn is_due(&self) -> bool {
        Instant::now() >= self.due
    }

    pub fn show(&mut self, report: &Report) {
        let top_error = report.errors.first().map(|top| format!("top error: {} in {}", top.code, top.step));
        let line =
            Vec::from_iter([summary(report)].into_iter().chain(top_error).chain(report.reason.clone())).join("; ");
        match &self.bar {
            Some(bar) => {
                let (done, total) = report.progress();
                bar.set_length(total.max(1) as u64);
                bar.set_position(done as u64);
                bar.set_message(line);
            }
            None => note(format!("run {}: {line}", report.id)),
        }
        self.due = Instant::now() + if self.bar.is_some() { BAR_INTERVAL } else { LINE_INTERVAL };
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}

/// How far a run has come, in a few words.
pub fn summary(report: &Report) -> String {
    let (done, total) = report.progress();
    let items = &report.items;
    let mut parts = vec![format!("{done}/{total} {}", if report.rows.is_some() { "rows" } else { "items" })];
    let failed = report.rows.as_ref().map_or(items.failed, |rows| rows.failed + rows.partial);
    if failed > 0 {
        parts.push(format!("{failed} failed"));
    }
    if report.fell_back > 0 {
        parts.push(format!("{} fell back", report.fell_back));
    }
    if report.reused > 0 {
        parts.push(format!("{} reused", report.reused));
    }
    if items.running > 0 {
        parts.push(format!("{} running", items.running));
    }
    parts.extend(report.per_second.map(|rate| format!("{rate:.*}/s", if rate < 10.0 { 2 } else { 0 })));
    parts.extend(
        report.seconds_left.map(|left| format!("{} left", humantime::format_duration(Duration::from_secs(left)))),
    );
    if report.spent.dollars > 0.0 {
        parts.push(format!("{} spent", Money::from_dollars(report.spent.dollars)));
    }
    parts.join(", ")
}
