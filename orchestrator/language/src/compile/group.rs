//! Groups: their members, shared keys and order.

use std::sync::Arc;

use fanfold_common::limits::WORKFLOW_DEPTH;
use indexmap::{IndexMap, IndexSet};
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;

use super::Compiler;
use super::names::{Level, Members};
use crate::data::Value;
use crate::document::At;
use crate::form::{Key, Named, StepForm, Templated};
use crate::policy::Policy;
use crate::problem::{Kind, Problem, Span, suggest};
use crate::program::{FailureLimit, Group, OnError, SharedKey, Tolerance};
use crate::reducer::Reducer;

/// The keys that a file and a step with `steps` have in common.
pub struct GroupForm<'f> {
    pub steps: &'f Key<Named<Box<StepForm>>>,
    pub output: &'f Key<Templated<Value>>,
    pub reducers: &'f Key<Named<Reducer>>,
    pub tolerance: Tolerance,
}

type Steps = [(At<Arc<str>>, Option<Box<StepForm>>)];

impl Compiler<'_> {
    /// Compiles something that holds steps, one level further in.
    pub(super) fn nested<T>(&mut self, span: Span, compile: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        if self.depth == WORKFLOW_DEPTH {
            let message = format!("steps are nested deeper than the limit of {WORKFLOW_DEPTH} levels");
            self.invalid(span, message, "flatten the groups, routes or workflows around this");
            return None;
        }
        self.depth += 1;
        let compiled = compile(self);
        self.depth -= 1;
        compiled
    }

    pub(super) fn tolerance(&mut self, on_error: &Key<OnError>, max_failures: &Key<FailureLimit>) -> Tolerance {
        if on_error.copied() == Some(OnError::Continue) {
            return Tolerance::UpTo(max_failures.copied().unwrap_or(FailureLimit::Percent(100.0)));
        }
        if let Some(span) = max_failures.span() {
            self.invalid(
                span,
                "`max_failures` has no effect, as the first failure stops everything",
                "add `on_error: continue`",
            );
        }
        Tolerance::None
    }

    pub(super) fn group(&mut self, form: GroupForm, policy: &Policy) -> Option<Arc<Group>> {
        let span = form.steps.span()?;
        let steps = &form.steps.get()?.0;
        if steps.is_empty() {
            self.invalid(span.clone(), "`steps` is empty", "add a step, such as `hello: {value: 1}`");
        }
        self.nested(span, |compiler| compiler.members(&form, steps, policy).map(Arc::new))
    }

    fn members(&mut self, form: &GroupForm, steps: &Steps, policy: &Policy) -> Option<Group> {
        steps.iter().for_each(|(name, _)| self.expect_free_name(name));
        let mut names: IndexSet<Arc<str>> = steps.iter().map(|(name, _)| name.value.clone()).collect();
        let shared = self.shared_keys(steps, &names, form.reducers);
        names.extend(shared.keys().cloned());
        let keys = Vec::from_iter(shared.into_values());
        let waits_for = steps.iter().map(|_| Vec::new()).chain(keys.iter().map(|key| key.writers.clone())).collect();
        self.names.levels.push(Level::Group(Members { names, step_count: steps.len(), current: None, waits_for }));

        let tolerates = form.tolerance != Tolerance::None;
        let policy = Policy {
            falls_back: policy.falls_back && !tolerates,
            hides_failure: policy.hides_failure || tolerates,
            ..policy.clone()
        };
        let mut compiled = Vec::new();
        let label = self.label.clone();
        for (member, (name, step)) in steps.iter().enumerate() {
            let members = self.innermost();
            members.current = Some(member);
            let into = step.as_ref().and_then(|step| members.names.get_index_of(&step.into.get()?.value));
            self.label = label.step(&name.value);
            compiled.push(step.as_ref().and_then(|step| self.step(name, step, into, &policy)));
        }
        self.innermost().current = None;
        self.label = label;
        let (output, mut output_waits) = self.with_waits(|compiler| compiler.value(form.output));
        let read_by_output =
            Vec::from_iter(output_waits.iter().filter(|wait| wait.outward == 0).map(|wait| wait.member));
        output_waits.retain(|wait| wait.outward > 0);

        let Some(Level::Group(Members { names, mut waits_for, .. })) = self.names.levels.pop() else { return None };
        for waits in &mut waits_for {
            waits.sort_unstable();
            waits.dedup();
        }
        if compiled.iter().all(Option::is_some) && output.is_some() == form.output.is_written() {
            self.refuse_unread_plans(steps, &waits_for, &read_by_output, form.output.is_written());
        }
        let order = self.order(&waits_for, &names, steps);
        let steps = compiled.into_iter().collect::<Option<_>>()?;
        Some(Group { names, steps, keys, output, output_waits, tolerance: form.tolerance, waits_for, order })
    }

    /// Without an `output`, a group of nothing but a plan has that plan as its result, and so does read it.
    fn refuse_unread_plans(
        &mut self,
        steps: &Steps,
        waits_for: &[Vec<usize>],
        read_by_output: &[usize],
        has_output: bool,
    ) {
        let is_plan = |step: &Option<Box<StepForm>>| step.as_ref().is_some_and(|step| step.plan.is_written());
        for (member, (name, _)) in
            steps.iter().enumerate().filter(|(_, (_, step))| is_plan(step) && (has_output || steps.len() > 1))
        {
            if !read_by_output.contains(&member) && !waits_for.iter().any(|waits| waits.binary_search(&member).is_ok())
            {
                let message = format!("nothing reads the plan `{}`", name.value);
                let remedy =
                    format!("add `for_each: \"{{{{ {} }}}}\"` to the step that works on its sections", name.value);
                self.report(Problem::new(Kind::DecorativePlan, name.span.clone(), message, remedy));
            }
        }
    }

    fn innermost(&mut self) -> &mut Members {
        match self.names.levels.last_mut() {
            Some(Level::Group(members)) => members,
            _ => unreachable!("a step leaves the scope as it found it"),
        }
    }

    fn shared_keys(
        &mut self,
        steps: &Steps,
        step_names: &IndexSet<Arc<str>>,
        reducers: &Key<Named<Reducer>>,
    ) -> IndexMap<Arc<str>, SharedKey> {
        let reducers = reducers.get().map_or(&[][..], |reducers| &reducers.0);
        let declared: IndexMap<_, _> = reducers.iter().map(|(key, reducer)| (&key.value, *reducer)).collect();
        let mut keys = IndexMap::<Arc<str>, SharedKey>::new();
        for (member, (name, step)) in steps.iter().enumerate() {
            let Some((step, into)) = step.as_ref().and_then(|step| Some((step, step.into.get()?))) else { continue };
            let key = &into.value;
            let writer = &name.value;
            let collision = |message: String, remedy: String| {
                Problem::new(Kind::CollidingWrites, into.span.clone(), message, remedy)
            };
            if step_names.contains(key) {
                self.report(collision(
                    format!("`{writer}` writes into `{key}`, which is also a step"),
                    "rename the key or the step".into(),
                ));
                continue;
            }
            self.expect_free_name(into);
            let shared = keys
                .entry(key.clone())
                .or_insert(SharedKey { reducer: declared.get(key).copied().flatten(), writers: Vec::new() });
            shared.writers.push(member);
            let writers = match shared.writers[..] {
                _ if declared.contains_key(key) => continue,
                [first, _, ..] => format!("`{}` and `{writer}` both write", step_names[first]),
                _ if step.for_each.is_written() || step.repeat.is_written() => {
                    format!("every element of `{writer}` writes")
                }
                _ => continue,
            };
            let remedy = format!(
                "add `reducers: {{{key}: append}}` beside `steps`, or choose `concat`, `merge`, `sum` or `last`"
            );
            self.report(collision(format!("{writers} `{key}`, which has no reducer"), remedy));
        }
        for (key, _) in
            reducers.iter().filter(|(key, _)| !keys.contains_key(&key.value) && !step_names.contains(&key.value))
        {
            let remedy = match keys.is_empty() {
                true => format!("add `into: {}` to a step of this group", key.value),
                false => suggest(&key.value, keys.keys().map(|key| &**key)),
            };
            self.report(Problem::new(
                Kind::UnknownName,
                key.span.clone(),
                format!("no step writes into `{}`", key.value),
                remedy,
            ));
        }
        keys
    }

    /// Sorts the members so that each follows what it waits for, and reports every cycle.
    fn order(&mut self, waits_for: &[Vec<usize>], names: &IndexSet<Arc<str>>, steps: &Steps) -> Vec<usize> {
        let mut graph = DiGraphMap::<usize, ()>::new();
        for (member, waits) in waits_for.iter().enumerate() {
            graph.add_node(member);
            graph.extend(waits.iter().map(|awaited| (member, *awaited)));
        }
        let mut components = kosaraju_scc(&graph);
        for ring in components.iter_mut().filter(|ring| ring.len() > 1 || graph.contains_edge(ring[0], ring[0])) {
            ring.sort_unstable();
            let listed = Vec::from_iter(ring.iter().take(20).map(|member| &*names[*member])).join("`, `");
            let message = match ring.len() {
                1 => format!("`{listed}` waits for itself"),
                _ => format!("`{listed}` wait for each other"),
            };
            let remedy =
                "a step waits for every step that its templates or `needs` name; remove one of those references";
            self.report(Problem::new(Kind::Cycle, steps[ring[0]].0.span.clone(), message, remedy));
        }
        components.concat()
    }
}
