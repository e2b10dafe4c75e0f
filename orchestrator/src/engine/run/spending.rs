//! Tokens and money: reserved when a call is admitted, and settled when it lands.

use fanfold_common::action::{Demand, QueueName};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::money::Usage;

use super::LiveRun;
use crate::engine::Desk;

pub enum Refusal {
    /// It can never fit.
    Never(Failure),
    NotNow,
}

impl LiveRun {
    /// The worst that a call could use, if the provider's limit and the run's budget allow it.
    pub(super) fn reserve(&mut self, queue: &QueueName, demand: Demand, desk: &mut Desk) -> Result<Usage, Refusal> {
        let limits = desk.scheduler.supply(queue).limits;
        let worst = demand.reservation(limits.price);
        if let Some(tpm) = limits.tpm.filter(|tpm| worst.tokens() > tpm.get()) {
            let message =
                format!("with `max_tokens` it needs about {} tokens, and {queue} has a `tpm` of {tpm}", worst.tokens());
            return Err(Refusal::Never(Failure::new(Code::TooLarge, message)));
        }
        match self.controls.budget {
            Some(_) if limits.price.is_none() => self
                .pause(format!("it has a budget, but {queue} has no `price`; add one to the workers' configuration")),
            Some(budget) if self.spent.cost + desk.scheduler.reserved_by(self.spec.key) + worst.cost > budget => {
                desk.scheduler.bar(self.spec.key, queue);
            }
            _ => return Ok(worst),
        }
        Err(Refusal::NotNow)
    }

    pub(super) fn pause_for_budget(&mut self) {
        let (budget, id) = (self.controls.budget.unwrap_or_default(), &self.spec.id);
        let spent = self.spent.cost;
        self.pause(format!("{spent} of its budget of {budget} is spent, and no further call is sure to fit; raise it with `fanfold resume {id} --budget USD`"));
    }
}
