//! What a dry run has found, in words.

use std::collections::BTreeSet;
use std::time::Duration;

use fanfold_common::action::QueueName;
use fanfold_common::found_limit::FoundLimit;
use fanfold_common::ids::RunId;
use fanfold_common::limits::DEFAULT_QUEUE_CONCURRENCY;
use fanfold_common::money::Money;
use fanfold_common::records::Limits;

use super::stand_ins::LIST_LENGTH;
use super::{Forecast, Load, MODEL_SECONDS, OTHER_SECONDS};
use crate::client::Options;

impl Forecast {
    pub(super) fn findings(&self, options: &Options) -> Vec<(String, String)> {
        let mut lines = vec![("rows".to_owned(), self.rows.to_string()), ("items".into(), self.items().to_string())];
        for (queue, Load { items, usage, .. }) in &self.loads {
            let tokens = match usage.tokens() {
                0 => String::new(),
                _ => format!(", about {} tokens in, and room for {} out", usage.input_tokens, usage.output_tokens),
            };
            lines.push((format!("  {queue}"), format!("{items} calls{tokens}")));
        }
        let assumed = format!(
            "thinking counts against `max_tokens`; {LIST_LENGTH} elements in a model's list; for the time, no retries \
             and, without `estimate`, {MODEL_SECONDS}s a model call and {OTHER_SECONDS}s any other"
        );
        let unplanned = self.first_error.as_ref().map(|error| {
            format!(
                "planning stopped early in {} of the rows, perhaps for want of real results: {error}",
                self.cut_short
            )
        });
        let facts = [
            ("reused", (self.reused > 0).then(|| format!("{} reused, beyond these items", self.reused))),
            ("dedupe", self.dedupe()),
            ("limit", self.found_limits()),
            ("cost", self.cost(options)),
            ("uncounted", self.unpriced()),
            ("time", Some(self.time(options))),
            ("assumed", Some(assumed)),
            ("unplanned", unplanned),
        ];
        lines.extend(facts.into_iter().filter_map(|(label, fact)| Some((label.to_owned(), fact?))));
        lines
    }

    fn dedupe(&self) -> Option<String> {
        let saved = (self.deduped > 0).then(|| format!("saves {} calls, beyond these items", self.deduped));
        let unsaved = (self.repeated > 0).then(|| format!("`dedupe: true` would save {} calls", self.repeated));
        Some(Vec::from_iter(saved.into_iter().chain(unsaved)).join("; ")).filter(|text| !text.is_empty())
    }

    fn found_limit(&self, queue: &QueueName) -> Option<&(FoundLimit, RunId)> {
        self.earlier.as_ref()?.limits.get(&queue.to_string())
    }

    fn found_limits(&self) -> Option<String> {
        let describe = |queue| match self.found_limit(queue) {
            Some((found, run)) => Some(format!("{queue}: {found}, as run {run} found")),
            None => matches!(queue, QueueName::Provider(_)).then(|| format!("{queue}: no run has found it yet")),
        };
        Some(Vec::from_iter(self.loads.keys().filter_map(describe)).join("; ")).filter(|text| !text.is_empty())
    }

    fn items(&self) -> usize {
        self.loads.values().map(|load| load.items).sum()
    }

    /// The figures are called bounds only if every call to a model was planned as it will be made.
    fn cost(&self, options: &Options) -> Option<String> {
        let total = |of: fn(&Load) -> Money| self.loads.values().map(of).fold(Money::ZERO, |sum, cost| sum + cost);
        let usual = total(|load| load.usage.cost);
        let once = total(|load| load.most_without_retries);
        let most = total(|load| load.most);
        let doubt = match self.program.first_uncertain_call() {
            Some(step) => Some(format!("the calls of `{step}` depend on results that only a real run gives")),
            None => self.first_error.as_ref().map(|_| "some rows were not planned to their end".into()),
        };
        let over =
            options.budget.filter(|budget| once > *budget).map(|it| format!("; the budget of {it} may pause it"));
        let over = over.unwrap_or_default();
        let is_priced = |queue: &QueueName| self.limits(queue).price.is_some();
        match doubt {
            Some(doubt) if self.queues().iter().any(|queue| is_priced(queue)) => Some(format!(
                "about {usual} for what could be planned, but it may be far more: {doubt}. Only --budget limits it{over}"
            )),
            None if most > Money::ZERO => Some(format!(
                "up to {once} if no call is retried, and up to {most} if every attempt is used; about {usual} if each \
                 answer fills `max_tokens` once{over}"
            )),
            _ => None,
        }
    }

    /// Those that were planned, and those that the workflow names.
    fn queues(&self) -> BTreeSet<&QueueName> {
        self.loads.keys().chain(&self.program.queues).collect()
    }

    fn unpriced(&self) -> Option<String> {
        let unpriced =
            self.queues().into_iter().filter(|it| **it != QueueName::Sleep && self.limits(it).price.is_none());
        let names = Vec::from_iter(unpriced.map(|queue| match queue {
            QueueName::Provider(_) => format!("{queue} (no `price` is set)"),
            _ => queue.to_string(),
        }));
        (!names.is_empty())
            .then(|| format!("neither this nor --budget counts the cost of calls to {}", names.join(", ")))
    }

    fn time(&self, options: &Options) -> String {
        let global = self.config.cap();
        let cap =
            options.jobs.map_or(global, |jobs| if self.config.redis_url.is_some() { jobs.min(global) } else { jobs });
        let busy: f64 = self.loads.values().map(|load| load.busy_seconds).sum();
        let at_once = f64::from(cap.get()).min(self.items().max(1) as f64);
        let mut limits = vec![(busy / at_once, format!("the cap of {cap} at once"))];
        for (queue, Load { items, usage, busy_seconds, .. }) in &self.loads {
            let Limits { concurrency, rpm, tpm, .. } = self.limits(queue);
            let found = self.found_limit(queue).map(|(found, _)| *found).unwrap_or_default();
            let is_cap_set =
                self.config.concurrency.is_some() || options.jobs.is_some() && self.config.redis_url.is_none();
            let has_default = !is_cap_set && concurrency.is_none() && found.at_once.is_none();
            let default = match queue {
                QueueName::Provider(_) => "starting concurrency",
                _ => "default concurrency",
            };
            let requests = *items as f64 * 60.0;
            let tokens = usage.tokens() as f64 * 60.0;
            for (name, limit, work) in [
                ("`concurrency`", concurrency.map(|most| most.get().into()), *busy_seconds),
                ("`rpm`", rpm.map(|rpm| rpm.get().into()), requests),
                ("`tpm`", tpm.map(|tpm| tpm.get()), tokens),
                (default, has_default.then_some(DEFAULT_QUEUE_CONCURRENCY.into()), *busy_seconds),
                ("found concurrency", found.at_once.filter(|_| !is_cap_set), *busy_seconds),
                ("found rpm", found.rpm, requests),
                ("found tpm", found.tpm, tokens),
            ] {
                limits.extend(limit.map(|limit: u64| (work / limit as f64, format!("{queue}'s {name} of {limit}"))));
            }
        }
        let (seconds, limit) = limits.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
        format!("about {}, bound by {limit}", humantime::format_duration(Duration::from_secs(seconds.ceil() as u64)))
    }
}
