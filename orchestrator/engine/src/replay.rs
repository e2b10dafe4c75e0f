//! Plans one row away from any leader, with results that the caller supplies. Rendered actions are not stored, so
//! this is how `show` finds them again, and how `--dry-run` finds them beforehand.

use std::collections::BTreeMap;
use std::sync::Arc;

use fanfold_common::action::QueueName;
use fanfold_common::failure::{Failure, StepFailure};
use fanfold_common::ids::Path;
use fanfold_common::run::Spec;
use fanfold_common::slot::Slot;
use fanfold_common::time::Millis;
use fanfold_language::Program;
use fanfold_language::data::Value;
use fanfold_language::model::Dropped;
use fanfold_language::queued::{Caching, Rendered};

use super::planner::{Effect, Planner};
use super::renderer::Blocking;
use super::verdict::{Verdict, may_be_excused, of_slot};

pub struct PlannedItem {
    pub path: Path,
    pub queue: QueueName,
    pub spares: Arc<[QueueName]>,
    pub rendered: Rendered,
    pub estimate: Millis,
    pub copy: u32,
    pub caching: Caching,
    pub dedupes: bool,
    /// The item, counted in the order planned, whose end made this one ready.
    pub released_by: Option<usize>,
}

impl PlannedItem {
    /// Its own queue, and then the spares.
    pub fn queues(&self) -> impl Iterator<Item = &QueueName> {
        [&self.queue].into_iter().chain(&*self.spares)
    }

    /// Where an attempt went.
    pub fn queue_of(&self, slot: &Slot) -> &QueueName {
        self.queues().nth(slot.attempt.choice as usize).unwrap_or(&self.queue)
    }

    /// The failure in one of its slots, if no further attempt follows from it.
    pub fn final_failure(&self, slot: &Slot, spec: &Spec) -> Option<Failure> {
        match of_slot(slot.clone(), &self.rendered.retry) {
            Verdict::Failed(failure) if !may_be_excused(slot, &self.rendered.retry, spec) => Some(failure),
            _ => None,
        }
    }
}

/// When an item ended, and how.
pub type Answer = (Millis, Result<Value, Failure>);

/// What came of a row, as far as it got.
#[derive(Default)]
pub struct Replayed {
    /// None unless the row ended.
    pub errors: Vec<StepFailure>,
    pub has_fallen_back: bool,
    /// What each plan lost.
    pub dropped: Vec<(Path, Vec<Dropped>)>,
}

pub struct Replay(Planner);

impl Replay {
    pub fn new(program: Arc<Program>) -> Self {
        Self(Planner::new(program, Box::new(Blocking)))
    }

    /// Items are completed in the order of their answers' times, and one without an answer never is.
    pub fn row(
        &mut self,
        row: usize,
        path: Path,
        input: Result<Value, Failure>,
        mut answer: impl FnMut(PlannedItem) -> Option<Answer>,
    ) -> Replayed {
        let planner = &mut self.0;
        planner.start_row(row, path, input);
        let mut planned = 0;
        let mut answers = BTreeMap::new();
        let mut released_by = None;
        let mut replayed = Replayed::default();
        loop {
            match planner.effects.pop_front() {
                Some(Effect::RowEnded(_, ended)) => return Replayed { errors: ended.errors().to_vec(), ..replayed },
                Some(Effect::FellBack(_)) => replayed.has_fallen_back = true,
                Some(Effect::Trimmed(path, dropped)) => replayed.dropped.push((path, dropped)),
                Some(Effect::Dropped(..)) => {}
                Some(Effect::Ready(id)) => {
                    let Some(node) = planner.node(id) else { continue };
                    match node.queues(&Blocking).and_then(|queues| Ok((queues, node.render(&Blocking)?))) {
                        Ok(((queue, spares), rendered)) => {
                            let path = node.place.path.clone();
                            let (step, queued) = node.item();
                            let estimate = node.place.estimate();
                            let item = PlannedItem {
                                path,
                                queue,
                                spares,
                                rendered,
                                estimate,
                                copy: node.place.copy,
                                caching: queued.caching(&step.policy),
                                dedupes: step.policy.dedupes,
                                released_by,
                            };
                            answers.extend(answer(item).map(|(at, result)| ((at, planned), (id, result))));
                            planned += 1;
                        }
                        Err(failure) => planner.fail_later(id, failure),
                    }
                }
                None if planner.is_busy() => planner.advance(),
                None => {
                    let Some(((_, number), (id, result))) = answers.pop_first() else {
                        planner.abandon_row(row);
                        return replayed;
                    };
                    released_by = Some(number);
                    planner.complete_item(id, result, None);
                }
            }
        }
    }
}
