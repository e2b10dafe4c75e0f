//! A step's modifiers.

use std::sync::Arc;

use fanfold_common::limits::{ITEMS, WORKFLOW_STEPS};

use super::Compiler;
use super::names::{Level, Reading};
use crate::document::{At, Tree};
use crate::field::Field;
use crate::form::{StepForm, written_action};
use crate::policy::Policy;
use crate::problem::{Kind, Problem, Span};
use crate::program::{Action, FanOut, Source, Step, Tolerance, Wait};
use crate::queued::Caching;
use crate::rules::Rules;
use crate::template::Expr;

const DEFAULT_MAX_ITEMS: usize = 100;

impl Compiler<'_> {
    /// Compiles something, and returns the waits of the templates in it.
    pub(super) fn with_waits<T>(&mut self, compile: impl FnOnce(&mut Self) -> T) -> (T, Vec<Wait>) {
        let outer = std::mem::take(&mut self.names.waits);
        let compiled = compile(self);
        let mut waits = std::mem::replace(&mut self.names.waits, outer);
        waits.sort_unstable();
        waits.dedup();
        (compiled, waits)
    }

    pub(super) fn step(
        &mut self,
        name: &At<Arc<str>>,
        form: &StepForm,
        into: Option<usize>,
        outer: &Policy,
    ) -> Option<Arc<Step>> {
        self.steps += 1;
        let number = self.steps;
        if self.steps > WORKFLOW_STEPS {
            if self.steps == WORKFLOW_STEPS + 1 {
                let message = format!(
                    "with each use of a file counted, the workflow is over the limit of {WORKFLOW_STEPS} steps"
                );
                self.invalid(name.span.clone(), message, "use `for_each` in place of repeated steps");
            }
            return None;
        }
        self.refuse_misplaced(form);
        let (step, waits) = self.with_waits(|compiler| compiler.step_without_waits(name, form, outer));
        step.map(|step| Arc::new(Step { number, waits, into, ..step }))
    }

    fn step_without_waits(&mut self, name: &At<Arc<str>>, form: &StepForm, outer: &Policy) -> Option<Step> {
        if let Some(At { value: needs, span }) = form.needs.get() {
            needs.iter().for_each(|needed| self.resolve(needed, Reading::Needs, span));
        }
        let when = self.when(form);
        let tolerance = self.tolerance(&form.on_error, &form.max_failures);
        let fans_out = form.for_each.is_written() || form.repeat.is_written();
        let element =
            form.for_each.is_written().then(|| form.alias.get().map_or("item".into(), |alias| alias.value.clone()));
        let fan_out = self.fan_out(form, element.clone(), tolerance);

        let policy = self.policy(form, outer, fans_out && tolerance != Tolerance::None);
        let known_problems = self.problems.len();
        if fans_out {
            self.names.levels.push(Level::Element { name: element.clone(), is_read: false });
        }
        let action = self.action(name, form, &policy, if fans_out { Tolerance::None } else { tolerance });
        if let Some(Action::Queued(queued)) = &action {
            self.features.has_findable_answers |= queued.is_findable(&policy);
            self.features.has_cached_steps |= !matches!(queued.caching(&policy), Caching::Never);
        }
        let is_sound = action.is_some() && self.problems.len() == known_problems && !form.has_strays;
        if let (Some(element), Some(Level::Element { is_read: false, .. }), true) =
            (element, self.names.levels.last(), is_sound)
        {
            let message = format!(
                "`{}` never reads `{element}` or `index`, so every element would do the same thing",
                name.value
            );
            let remedy = format!("use `{{{{ {element} }}}}` in the action, or `repeat` if identical copies are meant");
            self.report(Problem::new(Kind::DecorativePlan, form.for_each.span()?, message, remedy));
        }
        self.refuse_action_as_fallback(form);
        let estimate = self.field(&form.estimate);
        let fallback = self.value(&form.fallback);
        self.features.has_estimates |= estimate.is_some();
        self.names.levels.pop_if(|_| fans_out);
        Some(Step {
            label: self.label.as_str().into(),
            number: 0,
            waits: Vec::new(),
            when,
            fan_out,
            estimate,
            fallback,
            into: None,
            policy,
            action: action?,
        })
    }

    fn when(&mut self, form: &StepForm) -> Option<Field<bool>> {
        let node = &form.when.get()?.0;
        match &node.value {
            Tree::Scalar(value) if value.as_str().is_some() || value.kind() == minijinja::value::ValueKind::Bool => {
                let when = self.expression_field(&form.when)?;
                if let Field::Rendered { expr: Expr::Template(template), .. } = &when {
                    template.sources.iter().for_each(|path| self.names.note_test(path));
                }
                Some(when)
            }
            _ => {
                self.invalid(
                    node.span.clone(),
                    "`when` must be a boolean or exactly one `{{ }}`",
                    "write `when: \"{{ … }}\"`, with the quotes",
                );
                None
            }
        }
    }

    fn refuse_action_as_fallback(&mut self, form: &StepForm) {
        let Some(fallback) = form.fallback.get().filter(|_| self.rules == Rules::Current) else { return };
        if let Some(At { value: action, span }) = written_action(&fallback.0.value) {
            let remedy = "write the result itself. To run an action after a failure, add `on_error: continue` beside \
                          `steps`, and a step with `when: \"{{ errors.STEP }}\"`";
            self.invalid(span.clone(), format!("`fallback` is a value, so this `{action}` would never run"), remedy);
        }
    }

    fn fan_out(&mut self, form: &StepForm, element: Option<Arc<str>>, tolerance: Tolerance) -> Option<FanOut> {
        form.alias.get().into_iter().for_each(|alias| self.expect_free_name(alias));
        if let Some(At { span, .. }) = form.max_items.get().filter(|most| !(1..=ITEMS).contains(&most.value)) {
            self.invalid(
                span.clone(),
                format!("`max_items` is outside the limits of 1 to {ITEMS}"),
                "for more, make the elements rows and use --each",
            );
        }
        let source = match element {
            Some(name) => Source::ForEach { list: self.expression_field(&form.for_each)?, name },
            None => Source::Repeat(self.field(&form.repeat)?),
        };
        // The default guards against a runaway plan. A count that is written out is not one.
        let usual = if matches!(source, Source::Repeat(Field::Fixed(_))) { ITEMS } else { DEFAULT_MAX_ITEMS };
        let max_items = form.max_items.get().map_or(usual, |most| most.value);
        Some(FanOut { source, max_items, on_empty: form.on_empty.copied().unwrap_or_default(), tolerance })
    }

    fn policy(&mut self, form: &StepForm, outer: &Policy, tolerates_elements: bool) -> Policy {
        self.features.has_deadlines |= form.deadline.is_written();
        let mut gates = outer.gates.clone();
        if let Some(most) = form.concurrency.copied() {
            gates = gates.iter().copied().chain([self.gates.len() as u32]).collect();
            self.gates.push(most);
        }
        Policy {
            timeout: form.timeout.copied().or(outer.timeout),
            deadline: form.deadline.copied().or(outer.deadline),
            retry: form.retry.copied().or(outer.retry),
            cache: form.cache.copied().or(outer.cache),
            dedupes: form.dedupe.copied().unwrap_or(outer.dedupes),
            gates,
            falls_back: form.fallback.is_written() || (outer.falls_back && !tolerates_elements),
            hides_failure: form.fallback.is_written() || tolerates_elements || outer.hides_failure,
        }
    }

    fn refuse_misplaced(&mut self, form: &StepForm) {
        if form.has_strays {
            return;
        }
        let for_each = form.for_each.is_written();
        let group = form.steps.is_written();
        let fans_out = for_each || form.repeat.is_written();
        let mut refuse = |span: Option<Span>, is_in_place: bool, message: &str, remedy: &str| {
            span.filter(|_| !is_in_place).into_iter().for_each(|span| self.invalid(span, message, remedy));
        };
        let add_for_each = "add `for_each`, or remove this";
        refuse(
            form.repeat.span(),
            !for_each,
            "a step cannot have both `for_each` and `repeat`",
            "nest one of them under `steps`",
        );
        refuse(form.alias.span(), for_each, "`as` renames the element of a `for_each`", add_for_each);
        refuse(form.max_items.span(), fans_out, "`max_items` applies to a `for_each` or `repeat`", add_for_each);
        refuse(form.on_empty.span(), fans_out, "`on_empty` applies to a `for_each` or `repeat`", add_for_each);
        refuse(
            form.output.span(),
            group,
            "`output` belongs beside `steps`",
            "move it there, or shape this result in a `value` step",
        );
        refuse(
            form.reducers.span(),
            group,
            "`reducers` belongs beside `steps`",
            "move it to the group whose steps have `into`",
        );
        let remedy = "use `fallback` here, or put `on_error` beside the `steps` that hold this step";
        refuse(form.on_error.span(), fans_out || group, "`on_error` applies to a fan-out or a group", remedy);
    }
}
