//! Jinja templates, and values that hold them.

mod analysis;
mod conditions;
mod environment;
mod filters;
mod numbers;
mod read;
mod syntax;
mod walk;

use std::collections::BTreeMap;
use std::ops::Add;
use std::sync::Arc;

use fanfold_common::failure::{Code, Failure};
use fanfold_common::limits::{ITEM_BYTES, VALUE_BYTES};
use minijinja::{Environment, Error, ErrorKind, Expression};

pub use self::environment::Quoting;
use self::environment::{BASE_FUEL, CHECKPOINT, MOST_FUEL};
pub use self::read::{Guard, Read};
use super::data::{self, Missing, Value};
use super::problem::suggest;
use super::rules::Rules;

/// An operation that is not charged for may still go through all that the template reads, so a quick one reads little.
const QUICK_BYTES: usize = 128 << 10;
/// A short template has no loop and few operations, so each of them may go through more.
const QUICK_WIDTH: usize = 2 << 20;
const LONGEST_SHORT: usize = 120;

/// How a template's time can grow with what it reads.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    /// It only picks a value out.
    Lookup,
    Short,
    Any,
}

impl Shape {
    fn of(text: &str) -> Self {
        let tags =
            Vec::from_iter(text.split("{{").skip(1).map(|rest| rest.rsplit_once("}}").map_or(rest, |(tag, _)| tag)));
        let is_of_a_path = |c: char| c.is_alphanumeric() || "_.[]'\"".contains(c);
        match tags[..] {
            _ if text.contains("{%") || tags.iter().map(|tag| tag.len()).sum::<usize>() > LONGEST_SHORT => Self::Any,
            [tag] if text.len() == tag.len() + 4 && tag.trim().chars().all(is_of_a_path) => Self::Lookup,
            _ => Self::Short,
        }
    }
}

/// What templates are rendered against.
pub trait Names {
    fn render(&self, template: &Arc<Template>) -> Result<Value, Failure>;
}

impl Names for Value {
    fn render(&self, template: &Arc<Template>) -> Result<Value, Failure> {
        template.render_if_quick(self).map_or_else(|| template.render_watched(self, || true), Ok)
    }
}

/// A value of a workflow file, in which any string may be a template.
#[derive(Clone, Debug)]
pub enum Expr {
    Literal(Value),
    Template(Arc<Template>),
    List(Vec<Expr>),
    Map(Vec<(Arc<str>, Expr)>),
}

impl Expr {
    pub fn render(&self, scope: &dyn Names) -> Result<Value, Failure> {
        self.render_with(&|template| scope.render(template))
    }

    pub fn render_with(&self, render: &impl Fn(&Arc<Template>) -> Result<Value, Failure>) -> Result<Value, Failure> {
        let built = match self {
            Self::Literal(value) => return Ok(value.clone()),
            Self::Template(template) => return render(template),
            Self::List(items) => {
                data::list(items.iter().map(|item| item.render_with(render)).collect::<Result<_, _>>()?)
            }
            Self::Map(fields) => {
                let fields = fields.iter().map(|(key, field)| Ok((key.clone(), field.render_with(render)?)));
                data::object(fields.collect::<Result<_, _>>()?)
            }
        };
        data::within(built, VALUE_BYTES)
    }
}

#[derive(Debug)]
pub struct Template {
    pub reads: Vec<Read>,
    /// The paths whose values a condition inside it takes for true or false.
    pub tests: Vec<Vec<String>>,
    /// If it is one expression, the paths whose values it may give as they are.
    pub sources: Vec<Vec<String>>,
    /// As rewritten by the analysis.
    source: String,
    rules: Rules,
    shape: Shape,
    /// With the fuel of a quick rendering.
    compiled: Compiled,
}

#[derive(Debug)]
enum Compiled {
    /// Exactly one `{{ }}`, which keeps its type.
    Expression(Box<Expression<'static, 'static>>),
    /// An environment that holds this one template.
    Text(Box<Environment<'static>>),
}

const NAME: &str = "template";

impl Template {
    pub fn is_in(text: &str) -> bool {
        ["{{", "{%", "{#"].iter().any(|opening| text.contains(opening))
    }

    /// Errors are a cause and a remedy.
    pub fn compile(text: &str, quoting: Quoting, rules: Rules) -> Result<Self, (String, String)> {
        let analysis::Analysis { source, is_expression, reads, tests, sources } =
            analysis::analyse(text, quoting == Quoting::None, rules)?;
        let environment = environment::get(quoting, rules);
        let compiled = if is_expression {
            environment
                .compile_expression_owned(source.clone())
                .map(|expression| Compiled::Expression(expression.into()))
        } else {
            let mut environment = environment.clone();
            environment.add_template_owned(NAME, source.clone()).map(|()| Compiled::Text(environment.into()))
        };
        Ok(Self {
            reads,
            tests,
            sources,
            source,
            rules,
            shape: Shape::of(text),
            compiled: compiled.map_err(analysis::syntax_error)?,
        })
    }

    pub fn is_expression(&self) -> bool {
        matches!(self.compiled, Compiled::Expression(_))
    }

    pub fn is_function(name: &str) -> bool {
        environment::plain().globals().any(|(global, _)| global == name)
    }

    /// Its result, if that takes some milliseconds at most. A failure gives nothing too, since it may be for want of fuel.
    pub fn render_if_quick(&self, scope: &Value) -> Option<Value> {
        let is_narrow = |read: &Read| data::widest(&read.value(scope)) <= QUICK_WIDTH;
        let limit = match self.shape {
            Shape::Lookup => VALUE_BYTES,
            Shape::Short if self.reads.iter().all(is_narrow) => 2 * QUICK_BYTES,
            Shape::Any if self.bytes_read(scope) <= QUICK_BYTES => 2 * QUICK_BYTES,
            Shape::Short | Shape::Any => return None,
        };
        let value = self.evaluate(scope).and_then(environment::defined).ok()?;
        let normalized = data::normalize(&value, limit).ok()?;
        Some(self.inherit_missing(normalized, scope))
    }

    /// A template's bounds on work and output grow with the data that it reads, so that merging a large fan-out
    /// succeeds while a runaway loop fails. Each turn of a loop and each call of a macro first asks `may_go_on`.
    pub fn render_watched(
        &self,
        scope: &Value,
        may_go_on: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Result<Value, Failure> {
        let read = self.bytes_read(scope);
        let limit = read.saturating_mul(4).saturating_add(ITEM_BYTES).min(VALUE_BYTES);
        let mut environment = match &self.compiled {
            Compiled::Expression(_) => environment::get(Quoting::None, self.rules).clone(),
            Compiled::Text(environment) => (**environment).clone(),
        };
        environment.set_fuel(Some(BASE_FUEL + (read as u64).saturating_mul(4).min(MOST_FUEL)));
        environment
            .add_function(CHECKPOINT, move || may_go_on().then_some(false).ok_or(Error::from(ErrorKind::OutOfFuel)));
        let computed = self.evaluate_in(&environment, scope);
        let value = computed.and_then(environment::defined).map_err(|error| self.explain(&error, scope))?;
        let normalized = data::normalize(&value, limit).map_err(|failure| match failure.code {
            Code::Template => self.undefined_read(scope).unwrap_or(failure),
            _ => failure,
        })?;
        Ok(self.inherit_missing(normalized, scope))
    }

    fn bytes_read(&self, scope: &Value) -> usize {
        self.reads.iter().map(|read| data::bytes(&read.value(scope))).fold(0, usize::saturating_add)
    }

    /// A list that is made from gathered lists lacks what they lack.
    fn inherit_missing(&self, value: Value, scope: &Value) -> Value {
        if data::as_list(&value).is_none() || data::missing(&value) != Missing::default() {
            return value;
        }
        let by_path = self.reads.iter().map(|read| (&read.path, data::missing(&read.lookup(scope).0)));
        data::with_missing(value, BTreeMap::from_iter(by_path).into_values().fold(Missing::default(), Missing::add))
    }

    fn evaluate(&self, scope: &Value) -> Result<Value, Error> {
        match &self.compiled {
            Compiled::Expression(expression) => expression.eval(scope.clone()),
            Compiled::Text(environment) => environment.get_template(NAME)?.render(scope.clone()).map(Value::from),
        }
    }

    fn evaluate_in(&self, environment: &Environment, scope: &Value) -> Result<Value, Error> {
        match &self.compiled {
            Compiled::Expression(_) => environment.compile_expression_owned(self.source.clone())?.eval(scope.clone()),
            Compiled::Text(_) => environment.get_template(NAME)?.render(scope.clone()).map(Value::from),
        }
    }

    /// MiniJinja gives one kind, `InvalidOperation`, to its own limits, to an undefined operand and to other mistakes,
    /// so only its message tells them apart.
    fn explain(&self, error: &Error, scope: &Value) -> Failure {
        let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
        match error.kind() {
            ErrorKind::OutOfFuel => Failure::new(
                Code::TooLarge,
                "a template is over the limit of work and output; move that work to a step",
            ),
            _ if ["too large", "too many elements", "recursion limit"].iter().any(|words| cause.contains(words)) => {
                Failure::new(Code::TooLarge, format!("a template is over a limit: {cause}"))
            }
            _ if error.to_string().contains("undefined") => {
                self.undefined_read(scope).unwrap_or(Failure::new(Code::Template, cause))
            }
            _ => Failure::new(Code::Template, cause),
        }
    }

    /// Names the first unguarded field that is not there, since the engine's own error does not.
    fn undefined_read(&self, scope: &Value) -> Option<Failure> {
        self.reads.iter().filter(|read| read.guard == Guard::None).find_map(|read| {
            let (holder, found) = read.lookup(scope);
            let missing = read.path.get(found)?;
            let whole = read.path[..=found].join(".");
            let known = read.path[..found].join(".");
            let hint = match data::as_object(&holder) {
                Some(fields) if fields.is_empty() => format!("`{known}` has no fields"),
                Some(fields) => suggest(missing, fields.keys().map(|key| &**key)),
                None => format!("`{known}` is {}", data::kind(&holder)),
            };
            let message = format!("`{whole}` is undefined ({hint}); if it may be absent, add `| default(…)`");
            (found > 0).then(|| Failure::new(Code::Template, message))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_surely_quick_is_rendered_at_once() {
        let rows = data::list((0..100_000).map(|row| format!("row number {row}").into()).collect());
        let scope = data::record([("text", "é".repeat(2_000_000).into()), ("rows", rows), ("n", 7.into())]);
        for (text, is_quick) in [
            ("{{ text }}", true),
            ("{{ rows[n] }}", true),
            ("Say {{ rows[n] | upper }} of {{ rows | length }}", true),
            ("{% for i in range(9) %}{{ n }}{% endfor %}", true),
            ("{{ text[1:2] }}", false),
            ("{{ rows | sort | first }}", false),
            ("{{ range(100000) | list | length }}", false),
            ("{{ rows[n] | regex_search('7') }}", false),
            ("{% for i in range(9) %}{{ rows[i] }}{% endfor %}", false),
            ("{% for i in range(9000) %}{% endfor %}", false),
        ] {
            let template = Template::compile(text, Quoting::None, Rules::Current).unwrap();
            let whole = template.render_watched(&scope, || true).unwrap();
            assert!(template.render_if_quick(&scope) == is_quick.then_some(whole), "{text}");
        }
    }
}
