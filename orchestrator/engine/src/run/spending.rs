//! Tokens and money: reserved when a call is admitted, and reconciled when it is reported.

use fanfold_common::action::{Demand, QueueName};
use fanfold_common::failure::{Code, Failure};
use fanfold_common::money::{Money, Overruns, Usage};
use fanfold_common::records::Admission;
use fanfold_common::time::Millis;
use fanfold_common::waiting::Obstacle;

use super::LiveRun;
use crate::Context;

pub enum Refusal {
    /// It can never fit.
    Never(Failure),
    NotNow,
}

/// So that a first call which hangs does not hold up a run, a second starts after this long, and each further one after
/// twice as long as the last.
const FIRST_ANSWER_WAIT_MS: Millis = 2000;

impl LiveRun {
    /// The worst that a call could use, if the provider's limit and the run's budget allow it.
    pub(super) fn reserve(
        &mut self,
        queue: &QueueName,
        demand: Demand,
        context: &mut Context,
    ) -> Result<Usage, Refusal> {
        let limits = context.scheduler.queue_state(queue).offered.limits;
        let overruns = match queue {
            QueueName::Provider(provider) => self.overruns.get(provider).copied().unwrap_or_default(),
            _ => Overruns::default(),
        };
        let cost_of_output = |tokens| Usage::at(limits.price, 0, tokens).cost;
        let mut worst = demand.reservation(limits.price);
        worst.cost += cost_of_output(overruns.most_tokens);
        if let Some(tpm) = limits.tpm.filter(|tpm| worst.tokens() > tpm.get()) {
            let message =
                format!("with `max_tokens` it needs about {} tokens, and {queue} has a `tpm` of {tpm}", worst.tokens());
            return Err(Refusal::Never(Failure::new(Code::TooLarge, message)));
        }
        let Some(budget) = self.controls.budget else { return Ok(worst) };
        let reserved = context.scheduler.reserved_by(self.spec.key);
        let committed = self.spent.cost + reserved + worst.cost;
        // Calls overlap only if the budget would also bear their thinking more than any has so far.
        let running = if reserved > Money::ZERO { context.scheduler.permits_of(self.spec.key) as u64 } else { 0 };
        let has_margin = running == 0 || committed + cost_of_output(overruns.margin() * (running + 1)) <= budget;
        let wait_ms = FIRST_ANSWER_WAIT_MS << running.saturating_sub(1).min(16);
        let is_first_answer_late = overruns.answers == 0 && context.now >= self.last_call_ms + wait_ms;
        if limits.price.is_none() {
            self.pause(format!("it has a budget, but {queue} has no `price`; add one to the fleet's configuration"));
        } else if committed > budget {
            context.scheduler.mark_over_budget(self.spec.key, queue, Obstacle::Budget);
        } else if !has_margin && !is_first_answer_late {
            context.scheduler.mark_over_budget(self.spec.key, queue, Obstacle::BudgetMargin);
        } else {
            self.last_call_ms = context.now;
            return Ok(worst);
        }
        Err(Refusal::NotNow)
    }

    pub fn charge(&mut self, admission: &Admission, used: Usage, has_answer: bool) {
        self.spent += used;
        if has_answer
            && let (QueueName::Provider(provider), Some(reserved)) = (&admission.permit.queue, admission.reserved)
        {
            let overruns = self.overruns.entry(provider.clone()).or_default();
            overruns.add_answer(used.output_tokens.saturating_sub(reserved.output_tokens));
        }
    }

    pub(super) fn pause_for_budget(&mut self) {
        let budget = self.controls.budget.unwrap_or_default();
        let id = &self.spec.id;
        let spent = self.spent.cost;
        self.pause(format!("{spent} of its budget of {budget} is spent, and no further call is sure to fit; raise it with `fanfold resume {id} --budget USD`"));
    }
}
