//! Going on with a stored run, whose results may come from something other than what would be called now.

use anyhow::{Result, bail};
use fanfold_common::action::QueueName;
use fanfold_common::records::Offer;
use fanfold_common::run::{Run, Spec};
use fanfold_common::slot::{Outcome, Slot};
use fanfold_language::Program;
use fanfold_service::history::History;
use indexmap::IndexMap;

use super::inspect::time;
use super::note;
use super::session::Session;

/// Says that the command joins the run, unless its results come from something other than what would be called now.
pub async fn join(session: &Session, run: &Run, program: &Program) -> Result<()> {
    let (id, answers) = (&run.spec.id, first_answers(session, run, program).await?);
    let serving = match session.file() {
        Some(_) => Vec::from_iter(session.config.offers()),
        None => session.client.survey().await?.roster.workers.into_iter().flat_map(|(_, offers)| offers).collect(),
    };
    for queue in answers.keys().chain(&program.queues) {
        let answer = answers.get(queue);
        let gave_it = |offer: &Offer| answer.is_some_and(|slot| offer.is_source_of(&slot.version, slot.fingerprint));
        let serving = Vec::from_iter(serving.iter().filter(|offer| offer.queue == *queue));
        let is_served_otherwise = answer.is_some() && !serving.is_empty() && !serving.into_iter().any(gave_it);
        // A fleet's workers have settings of their own, so this command's are compared with its submitter's.
        let then = run.spec.offers.iter().find(|offer| offer.queue == *queue);
        let is_asked_otherwise = then
            .zip(session.config.offer(queue))
            .is_some_and(|(then, now)| !now.is_source_of(&then.version, then.fingerprint) && !gave_it(&now));
        if is_served_otherwise || is_asked_otherwise {
            let version = answer.map(|slot| &slot.version).or(then.map(|offer| &offer.version)).cloned().flatten();
            let was = version.map(|version| format!(" (it was `{version}`)")).unwrap_or_default();
            bail!(
                "the id `{id}` belongs to a run with another model, version or address for {queue}{was}; choose \
                 another id, or read that run's results with {}",
                session.command("result", None)
            );
        }
    }
    note(format!(
        "joining run {id}, which was submitted at {} with the same workflow and input; it keeps its own options",
        time(run.spec.created_ms)
    ));
    Ok(())
}

/// A new model may be the very repair that a run was paused for, so `resume` takes it, and says so.
pub fn note_changed_sources(session: &Session, spec: &Spec) {
    for then in &spec.offers {
        if session.config.offer(&then.queue).is_some_and(|now| !now.is_source_of(&then.version, then.fingerprint)) {
            note(format!(
                "the run was submitted with another model, version or address for {}; its results so far are kept, \
                 so run it under a new id if all must come from the same",
                then.queue
            ));
        }
    }
}

/// For each queue that the run has an answer from, the first.
async fn first_answers(session: &Session, run: &Run, program: &Program) -> Result<IndexMap<QueueName, Slot>> {
    let (history, mut answers) = (History::of(&session.client, &run.spec).await?, IndexMap::new());
    for page in run.spec.pages() {
        for (item, mut attempts) in history.page(page).await?.flat_map(|row| row.items) {
            if let Some(slot) = attempts.pop().filter(|slot| matches!(slot.outcome, Outcome::Succeeded(_))) {
                answers.entry(item.queue).or_insert(slot);
            }
        }
        if program.queues.iter().all(|queue| answers.contains_key(queue)) {
            break;
        }
    }
    Ok(answers)
}
