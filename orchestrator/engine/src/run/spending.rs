//! Tokens and money: reserved when a call is admitted, and settled when it lands.

use fanfold_common::action::{Demand, QueueName};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::money::{Money, Usage};
use fanfold_common::time::Millis;

use super::LiveRun;
use crate::Desk;
use crate::scheduler::Obstacle;

pub enum Refusal {
    /// It can never fit.
    Never(Failure),
    NotNow,
}

/// Until a provider has answered once, nobody knows whether it keeps to `max_tokens`. Under a budget, its calls overlap
/// only if they start this far apart.
const FIRST_CALLS_APART_MS: Millis = 2000;

impl LiveRun {
    /// The worst that a call could use, if the provider's limit and the run's budget allow it.
    pub(super) fn reserve(&mut self, queue: &QueueName, demand: Demand, desk: &mut Desk) -> Result<Usage, Refusal> {
        let supply = desk.scheduler.supply(queue);
        let (limits, overrun) = (supply.limits, supply.overrun);
        let is_too_soon = overrun.is_none()
            && supply.last_start_if_busy().is_some_and(|started| desk.now < started + FIRST_CALLS_APART_MS);
        let mut worst = demand.reservation(limits.price);
        worst.cost += Usage::at(limits.price, 0, overrun.unwrap_or(0)).cost;
        if let Some(tpm) = limits.tpm.filter(|tpm| worst.tokens() > tpm.get()) {
            let message =
                format!("with `max_tokens` it needs about {} tokens, and {queue} has a `tpm` of {tpm}", worst.tokens());
            return Err(Refusal::Never(Failure::new(Code::TooLarge, message)));
        }
        let Some(budget) = self.controls.budget else { return Ok(worst) };
        let reserved = desk.scheduler.reserved_by(self.spec.key);
        if limits.price.is_none() {
            self.pause(format!("it has a budget, but {queue} has no `price`; add one to the fleet's configuration"));
        } else if self.spent.cost + reserved + worst.cost > budget {
            desk.scheduler.bar(self.spec.key, queue, Obstacle::Budget);
        } else if is_too_soon && reserved > Money::ZERO {
            desk.scheduler.bar(self.spec.key, queue, Obstacle::FirstAnswer);
        } else {
            return Ok(worst);
        }
        Err(Refusal::NotNow)
    }

    pub(super) fn pause_for_budget(&mut self) {
        let (budget, id) = (self.controls.budget.unwrap_or_default(), &self.spec.id);
        let spent = self.spent.cost;
        self.pause(format!("{spent} of its budget of {budget} is spent, and no further call is sure to fit; raise it with `fanfold resume {id} --budget USD`"));
    }
}
