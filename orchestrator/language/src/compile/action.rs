//! A step's action.

use std::num::NonZeroU32;
use std::sync::Arc;

use fanfold_common::action::{Method, Parse, QueueName};

use super::Compiler;
use super::group::GroupForm;
use crate::data;
use crate::document::{At, Tree};
use crate::field::{Field, Pairs};
use crate::form::{HttpForm, Key, RouteForm, StepForm, Templated, WorkflowForm};
use crate::input::Declared;
use crate::model::{CHAT_REMEDY, ModelCall, Params, Prompt, Providers, Question, chat_as_prompt, is_chat};
use crate::policy::Policy;
use crate::problem::{Kind, Problem, suggest};
use crate::program::{Action, Step, Tolerance};
use crate::queued::{HttpCall, Queued};
use crate::rules::Rules;
use crate::template::{Expr, Quoting};
use crate::vote::{Threshold, Vote};

impl Compiler<'_> {
    /// Each arm compiles all of its keys before it gives up on any, so that every mistake is reported.
    pub(super) fn action(
        &mut self,
        name: &At<Arc<str>>,
        form: &StepForm,
        policy: &Policy,
        tolerance: Tolerance,
    ) -> Option<Action> {
        self.expect_one_action(name, form);
        if let Some(llm) = form.llm.get() {
            let prompt = self.prompt(&llm.prompt);
            let system = self.prompt(&llm.system);
            let schema = self.field(&llm.schema);
            self.model_call(
                prompt.map(|prompt| Question::Prompt { prompt, system, schema }),
                &llm.provider,
                &llm.max_tokens,
                &llm.params,
            )
        } else if let Some(plan) = form.plan.get() {
            let goal = self.prompt(&plan.goal);
            let instructions = self.prompt(&plan.instructions);
            let padding = self.field(&plan.padding);
            self.model_call(
                goal.map(|goal| Question::Plan { goal, instructions, padding }),
                &plan.provider,
                &plan.max_tokens,
                &plan.params,
            )
        } else if let Some(call) = form.call.get() {
            let handler = self.field(&call.handler);
            let with = self.value(&call.with).unwrap_or(Expr::Literal(data::null()));
            self.queues.extend(handler.as_ref().and_then(Field::fixed).cloned().map(QueueName::Handler));
            Some(Action::Queued(Queued::Call { handler: handler?, with }))
        } else if let Some(http) = form.http.get() {
            self.http(http).map(Action::Queued)
        } else if let Some(exec) = form.exec.get() {
            let command = self.field(&exec.command);
            let stdin = self.value(&exec.stdin);
            let parse = self.field(&exec.parse);
            Some(Action::Queued(Queued::Exec {
                command: command?,
                stdin,
                parse: parse.unwrap_or(Field::Fixed(Parse::Text)),
            }))
        } else if let Some(sleep) = form.sleep.get() {
            let duration = self.field(&sleep.duration);
            let then = self.value(&sleep.then);
            Some(Action::Queued(Queued::Sleep {
                duration: duration?,
                then: then.unwrap_or(Expr::Literal(data::null())),
            }))
        } else if let Some(vote) = form.vote.get() {
            let ballots = self.expression_field(&vote.ballots);
            let distinct = self.field(&vote.distinct);
            let threshold = self.field(&vote.threshold).unwrap_or(Field::Fixed(Threshold::Majority));
            Some(Action::Vote(Vote { ballots: ballots?, threshold, distinct, rules: self.rules }))
        } else if let Some(route) = form.route.get() {
            self.nested(name.span.clone(), |compiler| compiler.route(route, policy))
        } else if let Some(workflow) = form.workflow.get() {
            self.use_workflow(workflow, policy)
        } else if form.steps.is_written() {
            let StepForm { steps, output, reducers, .. } = form;
            self.group(GroupForm { steps, output, reducers, tolerance }, policy).map(Action::Group)
        } else {
            self.value(&form.value).map(Action::Value)
        }
    }

    fn expect_one_action(&mut self, name: &At<Arc<str>>, form: &StepForm) {
        macro_rules! keys {
            ($($action:ident),*) => { [$((form.$action.name, form.$action.span())),*] };
        }
        let actions = keys![llm, plan, http, call, exec, sleep, value, steps, workflow, route, vote];
        let written = Vec::from_iter(actions.iter().filter_map(|(action, span)| Some((*action, span.clone()?))));
        match &written[..] {
            [] if !form.has_strays => {
                let remedy = format!("add one; {}", suggest("", actions.map(|(action, _)| action)));
                self.invalid(name.span.clone(), format!("`{}` has no action", name.value), remedy);
            }
            [(first, _), (second, span), ..] => {
                let message = format!("`{}` has two actions, `{first}` and `{second}`", name.value);
                self.invalid(span.clone(), message, "make each a step of its own");
            }
            _ => {}
        }
    }

    fn prompt(&mut self, key: &Key<Templated<Prompt>>) -> Option<Field<Prompt>> {
        let node = &key.get()?.0;
        if self.rules == Rules::Current && is_chat(&node.value.literal()) {
            self.invalid(node.span.clone(), chat_as_prompt(key.name), CHAT_REMEDY);
        }
        self.field(key)
    }

    fn model_call(
        &mut self,
        question: Option<Question>,
        provider: &Key<Templated<Providers>>,
        max_tokens: &Key<Templated<NonZeroU32>>,
        params: &Key<Templated<Params>>,
    ) -> Option<Action> {
        let providers = self.field(provider).unwrap_or(Field::Fixed(Providers::only("default".into())));
        self.queues.extend(providers.fixed().into_iter().flat_map(Providers::queues));
        let max_tokens = self.field(max_tokens);
        let params = self.field(params);
        Some(Action::Queued(Queued::Model(Box::new(ModelCall {
            providers,
            max_tokens,
            params,
            question: question?,
            rules: self.rules,
        }))))
    }

    fn http(&mut self, form: &HttpForm) -> Option<Queued> {
        let service = self.field(&form.service);
        self.queues.extend(service.as_ref().and_then(Field::fixed).cloned().map(QueueName::Service));
        let usual_method = if form.json.is_written() { Method::Post } else { Method::Get };
        Some(Queued::Http(Box::new(HttpCall {
            method: self.field(&form.method).unwrap_or(Field::Fixed(usual_method)),
            path: self.field_quoted(&form.path, Quoting::Percent).unwrap_or(Field::Fixed(String::new())),
            query: self.field(&form.query).unwrap_or(Field::Fixed(Pairs::default())),
            headers: self.field(&form.headers).unwrap_or(Field::Fixed(Pairs::default())),
            json: self.value(&form.json),
            accept: self.field(&form.accept).unwrap_or(Field::Fixed(Vec::new())),
            service: service?,
        })))
    }

    fn route(&mut self, form: &RouteForm, policy: &Policy) -> Option<Action> {
        let by = self.field(&form.by);
        let default = form.default.get().and_then(|At { value: step, span }| {
            self.case(&At { value: "default".into(), span: span.clone() }, step, policy)
        });
        let cases = form
            .cases
            .get()?
            .0
            .iter()
            .map(|(name, step)| Some((name.value.clone(), self.case(name, step.as_ref()?, policy)?)));
        let cases = Vec::from_iter(cases).into_iter().collect::<Option<_>>();
        Some(Action::Route { by: by?, cases: cases?, default })
    }

    fn case(&mut self, name: &At<Arc<str>>, form: &StepForm, policy: &Policy) -> Option<Arc<Step>> {
        if let Some(span) = form.into.span() {
            self.invalid(span, "a case cannot have `into`", "put `into` beside `route`");
        }
        self.step(name, form, None, policy)
    }

    fn use_workflow(&mut self, form: &WorkflowForm, policy: &Policy) -> Option<Action> {
        let with = self.value(&form.with).unwrap_or(Expr::Literal(data::record([])));
        let file = form.file.get()?;
        let workflow = self.subworkflow(file, policy)?;
        if let Some(declared) = &workflow.input {
            self.check_with(form, file, declared);
        }
        Some(Action::Workflow { workflow, with })
    }

    fn check_with(&mut self, form: &WorkflowForm, file: &At<Arc<str>>, Declared(declared): &Declared) {
        let given = match form.with.get().map(|with| &with.0.value) {
            Some(Tree::Map(entries)) => Vec::from_iter(entries.iter().map(|(name, _)| name)),
            Some(_) => return,
            None => Vec::new(),
        };
        let known_problems = self.problems.len();
        for name in given.iter().filter(|name| !declared.contains_key(&name.value)) {
            let message = format!("{} declares no input `{}`", file.value, name.value);
            let remedy = suggest(&name.value, declared.keys().map(|field| &**field));
            self.report(Problem::new(Kind::UnknownName, name.span.clone(), message, remedy));
        }
        let missing = declared
            .iter()
            .find(|(field, declared)| declared.default.is_none() && given.iter().all(|name| name.value != **field));
        if let Some((field, _)) = missing.filter(|_| self.problems.len() == known_problems) {
            self.invalid(
                file.span.clone(),
                format!("{} requires the input `{field}`", file.value),
                format!("add `with: {{{field}: …}}`"),
            );
        }
    }
}
