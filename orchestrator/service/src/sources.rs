//! Going on with a stored run, whose results may come from something other than what would be called now.

use std::sync::Arc;

use anyhow::Result;
use fanfold_common::action::QueueName;
use fanfold_common::records::Offer;
use fanfold_common::run::{Run, Spec};
use fanfold_common::slot::{Outcome, Slot};
use fanfold_language::Program;
use fanfold_runtime::config::Config;
use indexmap::IndexMap;

use crate::RunHandle;
use crate::history::History;

/// A queue whose model, version or address is not the one that a run had.
pub struct ChangedSource {
    pub queue: QueueName,
    pub earlier_version: Option<Arc<str>>,
}

/// Goes by the run's results as well as its submitter's settings.
pub async fn first_changed(handle: &RunHandle, run: &Run, program: &Program) -> Result<Option<ChangedSource>> {
    let answers = first_answers(handle, run, program).await?;
    let serving = match handle.file() {
        Some(_) => Vec::from_iter(handle.config.offers()),
        None => handle.client.snapshot().await?.workers.offers().cloned().collect(),
    };
    for queue in answers.keys().chain(&program.queues) {
        let answer = answers.get(queue);
        let gave_it = |offer: &Offer| answer.is_some_and(|slot| offer.is_source_of(&slot.version, slot.fingerprint));
        let serving = Vec::from_iter(serving.iter().filter(|offer| offer.queue == *queue));
        let is_served_otherwise = answer.is_some() && !serving.is_empty() && !serving.into_iter().any(gave_it);
        // A fleet's workers have settings of their own, so this command's are compared with its submitter's.
        let then = run.spec.offers.iter().find(|offer| offer.queue == *queue);
        let is_asked_otherwise = then
            .zip(handle.config.offer(queue))
            .is_some_and(|(then, now)| !now.is_source_of(&then.version, then.fingerprint) && !gave_it(&now));
        if is_served_otherwise || is_asked_otherwise {
            let version = answer.map(|slot| &slot.version).or(then.map(|offer| &offer.version)).cloned().flatten();
            return Ok(Some(ChangedSource { queue: queue.clone(), earlier_version: version }));
        }
    }
    Ok(None)
}

/// The queues for which `config` differs from the settings of the run's submitter.
pub fn changed_settings<'s>(spec: &'s Spec, config: &Config) -> Vec<&'s QueueName> {
    let has_changed =
        |then: &&Offer| config.offer(&then.queue).is_some_and(|now| !now.is_source_of(&then.version, then.fingerprint));
    spec.offers.iter().filter(has_changed).map(|then| &then.queue).collect()
}

/// For each queue that the run has an answer from, the first.
async fn first_answers(handle: &RunHandle, run: &Run, program: &Program) -> Result<IndexMap<QueueName, Slot>> {
    let history = History::of(&handle.client, &run.spec).await?;
    let mut answers = IndexMap::new();
    for page in run.spec.pages() {
        for (item, mut attempts) in history.page(page).await?.flat_map(|row| row.items) {
            if let Some(slot) = attempts.pop().filter(|slot| matches!(slot.outcome, Outcome::Succeeded(_))) {
                answers.entry(item.queue_of(&slot).clone()).or_insert(slot);
            }
        }
        if program.queues.iter().all(|queue| answers.contains_key(queue)) {
            break;
        }
    }
    Ok(answers)
}
