//! Compiles templates, and resolves the names that they read into the waits of their steps.

use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::Compiler;
use crate::data;
use crate::data::Value;
use crate::document::{At, Node, Tree};
use crate::field::{Field, Typed, mismatch};
use crate::form::{FileForm, Key, Templated};
use crate::input::{Declared, Need};
use crate::problem::{Kind, Problem, Span, suggest};
use crate::program::Wait;
use crate::template::{Expr, Guard, Quoting, Read, Template};

/// Suggestions compare a name with every other, so a file with thousands of mistakes gets only the first few.
const MOST_SUGGESTIONS: usize = 100;

/// What is in scope in one file.
#[derive(Default)]
pub struct Names {
    pub levels: Vec<Level>,
    /// What the step or `output` being compiled waits for.
    pub waits: Vec<Wait>,
    pub input_fields: IndexMap<Arc<str>, Need>,
    pub tested_fields: IndexSet<Arc<str>>,
    declared_input: Option<Vec<Arc<str>>>,
    files: Vec<Arc<str>>,
}

pub enum Level {
    Group(Members),
    Element { name: Option<Arc<str>>, is_read: bool },
}

pub struct Members {
    pub names: IndexSet<Arc<str>>,
    pub step_count: usize,
    /// The step being compiled, which waits for whatever is read from this group inside it.
    pub current: Option<usize>,
    pub waits_for: Vec<Vec<usize>>,
}

impl Names {
    pub fn of_file(form: &FileForm, input: Option<&Declared>) -> Self {
        let need = |default: &Option<Value>| if default.is_some() { Need::Optional } else { Need::Required };
        let fields = input.into_iter().flat_map(|declared| &declared.0);
        Self {
            input_fields: fields.map(|(name, field)| (name.clone(), need(&field.default))).collect(),
            declared_input: form
                .input
                .get()
                .map(|fields| fields.0.iter().map(|(name, _)| name.value.clone()).collect()),
            files: form
                .files
                .get()
                .into_iter()
                .flat_map(|files| &files.0)
                .map(|(name, _)| name.value.clone())
                .collect(),
            ..Self::default()
        }
    }

    /// Looks for the nearest meaning of `name`, and notes the wait if it is a member of a group.
    fn resolve(&mut self, name: &str, reading: Reading) -> bool {
        let mut outward = 0;
        for level in self.levels.iter_mut().rev() {
            match level {
                Level::Element { name: element, is_read } => {
                    if reading == Reading::Value && (name == "index" || element.as_deref() == Some(name)) {
                        *is_read = true;
                        return true;
                    }
                }
                Level::Group(members) => {
                    let found = members.names.get_index_of(name);
                    if let Some(member) =
                        found.filter(|member| reading != Reading::Errors || *member < members.step_count)
                    {
                        members.current.into_iter().for_each(|reader| members.waits_for[reader].push(member));
                        self.waits.push(Wait { outward, member, inherits_failure: reading != Reading::Errors });
                        return true;
                    }
                    outward += 1;
                }
            }
        }
        reading == Reading::Value
            && (name == "input" || self.files.iter().any(|file| **file == *name) || Template::is_function(name))
    }

    fn choices(&self, reading: Reading) -> Vec<&str> {
        let mut choices = Vec::new();
        for level in self.levels.iter().rev() {
            match level {
                Level::Group(members) => choices.extend(members.names.iter().map(|name| &**name)),
                Level::Element { name, .. } if reading == Reading::Value => {
                    choices.extend(name.as_deref().into_iter().chain(["index"]))
                }
                Level::Element { .. } => {}
            }
        }
        if reading == Reading::Value {
            choices.extend(self.files.iter().map(|file| &**file).chain(["input"]));
        }
        choices
    }

    pub fn note_test(&mut self, path: &[String]) {
        if let [name, field] = path
            && name == "input"
        {
            self.tested_fields.insert(field.as_str().into());
        }
    }

    /// A field that is guarded anywhere may be missing: `{{ input.a if input.a is defined }}` reads it both ways.
    fn note_input_field(&mut self, field: &str, is_guarded: bool) {
        let need = self.input_fields.entry(field.into()).or_insert(Need::Required);
        if is_guarded {
            *need = Need::Optional;
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Reading {
    Value,
    Errors,
    Needs,
}

impl Compiler<'_> {
    pub(super) fn expect_free_name(&mut self, name: &At<Arc<str>>) {
        let At { value: name, span } = name;
        if matches!(&**name, "input" | "errors") {
            self.invalid(span.clone(), format!("the name `{name}` is reserved"), "choose another name");
        } else if name.is_empty() || name.len() > 100 || !name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
        {
            self.invalid(span.clone(), format!("`{name}` cannot be a name"), "use up to 100 letters, digits and `_`");
        }
    }

    pub(super) fn resolve(&mut self, name: &str, reading: Reading, span: &Span) {
        if self.names.resolve(name, reading) {
            return;
        }
        let remedy = match name {
            "item" | "index" => format!(
                "`{name}` exists only in the action of a step with `for_each`, and not in its `when`; `as` renames `item`"
            ),
            _ if self.names.input_fields.contains_key(name) && reading == Reading::Value => {
                format!("did you mean `input.{name}`?")
            }
            _ if self.problems.len() > MOST_SUGGESTIONS => "check its spelling".into(),
            _ if self
                .names
                .choices(reading)
                .iter()
                .any(|known| known.contains('-') && known.split('-').any(|part| part == name)) =>
            {
                "a template reads `-` as a minus sign, so write `_` in the name instead".into()
            }
            _ => suggest(name, self.names.choices(reading)),
        };
        let what = if reading == Reading::Value { "nothing" } else { "no step" };
        self.report(Problem::new(
            Kind::UnknownName,
            self.narrow(span, name),
            format!("{what} is named `{name}` here"),
            remedy,
        ));
    }

    fn resolve_read(&mut self, read: &Read, span: &Span) {
        match (read.name(), read.path.get(1), &self.names.declared_input) {
            (name, ..) if read.guard == Guard::MaybeLocal => drop(self.names.resolve(name, Reading::Value)),
            ("errors", Some(step), _) => self.resolve(step, Reading::Errors, span),
            ("errors", None, _) => self.invalid(span.clone(), "`errors` must name a step", "write `errors.STEP`"),
            ("input", Some(field), None) => self.names.note_input_field(field, read.guard == Guard::Optional),
            ("input", Some(field), Some(declared)) if !declared.iter().any(|name| **name == **field) => {
                let message = format!("`input` declares no `{field}`");
                let remedy = suggest(field, declared.iter().map(|name| &**name));
                self.report(Problem::new(Kind::UnknownName, self.narrow(span, field), message, remedy));
            }
            (name, ..) => self.resolve(name, Reading::Value, span),
        }
    }

    /// The first whole occurrence of `word` within `span`, or else `span`.
    fn narrow(&self, span: &Span, word: &str) -> Span {
        let text = self.bundle.0[self.file()].get(span.clone()).unwrap_or_default();
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let stands_alone =
            |at: &usize| !text[..*at].ends_with(is_word) && !text[at + word.len()..].starts_with(is_word);
        let first_tag = text.find('{').unwrap_or(0);
        let found = text.match_indices(word).map(|(at, _)| at).filter(|at| *at >= first_tag).find(stands_alone);
        found.map_or(span.clone(), |at| span.start + at..span.start + at + word.len())
    }

    fn template(&mut self, text: &str, span: &Span, quoting: Quoting) -> Option<Expr> {
        let key = (text.to_owned(), quoting);
        let template = match self.templates.get(&key) {
            Some(template) => template.clone(),
            None => {
                let compiled = Template::compile(text, quoting, self.rules)
                    .map_err(|(cause, remedy)| self.invalid(span.clone(), cause, remedy));
                self.templates.entry(key).or_insert(compiled.ok()?.into()).clone()
            }
        };
        template.reads.iter().for_each(|read| self.resolve_read(read, span));
        template.tests.iter().for_each(|path| self.names.note_test(path));
        Some(Expr::Template(template))
    }

    fn expr_quoted(&mut self, node: &Node, quoting: Quoting) -> Option<Expr> {
        let is_literal = |expr: &Expr| matches!(expr, Expr::Literal(_));
        let expr = match &node.value {
            Tree::Scalar(value) => match value.as_str().filter(|text| Template::is_in(text)) {
                Some(text) => return self.template(text, &node.span, quoting),
                None => return Some(Expr::Literal(value.clone())),
            },
            // Each part is compiled before any failure is returned, so that all of the mistakes are reported.
            Tree::List(items) => {
                let items = Vec::from_iter(items.iter().map(|item| self.expr(item)));
                Expr::List(items.into_iter().collect::<Option<_>>()?)
            }
            Tree::Map(entries) => {
                let fields =
                    Vec::from_iter(entries.iter().map(|(key, field)| Some((key.value.clone(), self.expr(field)?))));
                Expr::Map(fields.into_iter().collect::<Option<_>>()?)
            }
        };
        let is_constant = match &expr {
            Expr::List(items) => items.iter().all(is_literal),
            Expr::Map(fields) => fields.iter().all(|(_, field)| is_literal(field)),
            _ => false,
        };
        Some(if is_constant { expr.render(&data::null()).map_or(expr, Expr::Literal) } else { expr })
    }

    pub(super) fn expr(&mut self, node: &Node) -> Option<Expr> {
        self.expr_quoted(node, Quoting::None)
    }

    /// Nothing is returned if the key is absent, or after reporting a mistake.
    pub(super) fn value(&mut self, key: &Key<Templated<Value>>) -> Option<Expr> {
        self.expr(&key.get()?.0)
    }

    pub(super) fn field<T: Typed>(&mut self, key: &Key<Templated<T>>) -> Option<Field<T>> {
        self.field_quoted(key, Quoting::None)
    }

    pub(super) fn field_quoted<T: Typed>(&mut self, key: &Key<Templated<T>>, quoting: Quoting) -> Option<Field<T>> {
        let node = &key.get()?.0;
        let expr = self.expr_quoted(node, quoting)?;
        self.typed(key.name, expr, &node.span)
    }

    /// For keys that hold no text, where a template can only be meant as one expression.
    pub(super) fn expression_field<T: Typed>(&mut self, key: &Key<Templated<T>>) -> Option<Field<T>> {
        let node = &key.get()?.0;
        let Some(text) = node.value.as_str().map(str::trim) else { return self.field(key) };
        let expr = if Template::is_in(text) { Some(self.template(text, &node.span, Quoting::None)?) } else { None };
        match expr {
            Some(Expr::Template(template)) if template.is_expression() => {
                self.typed(key.name, Expr::Template(template), &node.span)
            }
            _ => {
                let example = if Template::is_in(text) || text.len() > 60 { "…" } else { text };
                let message =
                    format!("`{}` must be {} or exactly one `{{{{ }}}}`, but this is text", key.name, T::expected());
                self.invalid(node.span.clone(), message, format!("write `{}: \"{{{{ {example} }}}}\"`", key.name));
                None
            }
        }
    }

    fn typed<T: Typed>(&mut self, key: &'static str, expr: Expr, span: &Span) -> Option<Field<T>> {
        let Expr::Literal(value) = &expr else { return Some(Field::Rendered { key, expr }) };
        let fixed = T::from_value(value);
        if fixed.is_none() {
            self.invalid(
                span.clone(),
                mismatch::<T>(key, value),
                format!("write {}, or a template that gives one", T::expected()),
            );
        }
        fixed.map(Field::Fixed)
    }
}
