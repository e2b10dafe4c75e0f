//! Finds the names that a template reads, and rewrites it where minijinja's defaults differ from our contract.
//!
//! minijinja's own `undeclared_variables` misses the subject of a slice, and a step that misses a dependency runs too
//! early, so this walks the syntax tree itself.

use std::ops::Range;

use minijinja::machinery::ast::{BinOpKind, CallArg, Expr, Macro, Stmt};
use minijinja::machinery::{Span, Token, parse, tokenize};
use minijinja::{Error, tests};

use super::environment::{self, Quoting};
use crate::language::data::Value;

/// Parsing, compiling and dropping all recurse, so these keep a template from overflowing the stack.
const OPERATORS_PER_TAG: usize = 500;
const BRACKETS_PER_TEMPLATE: usize = 2000;
const TEXT_FILTERS: [&str; 14] = [
    "upper",
    "lower",
    "title",
    "capitalize",
    "trim",
    "replace",
    "indent",
    "split",
    "lines",
    "regex_search",
    "from_json",
    "truncate",
    "striptags",
    "wordcount",
];

/// A name from outside the template, with the fields that are taken from it.
#[derive(Clone, Debug)]
pub struct Read {
    pub path: Vec<String>,
    pub guard: Guard,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guard {
    None,
    /// `default` or `is defined` allows for any part of the path to be missing.
    Optional,
    /// Only one branch of an `if` sets this name, so after it the name may still mean something outside.
    MaybeLocal,
}

impl Read {
    pub fn name(&self) -> &str {
        &self.path[0]
    }

    /// Follows the path as far as it goes, and says how many of its parts were found.
    pub(super) fn lookup(&self, scope: &Value) -> (Value, usize) {
        let mut reached = scope.clone();
        for (found, part) in self.path.iter().enumerate() {
            match reached.get_attr(part) {
                Ok(next) if !next.is_undefined() => reached = next,
                _ => return (reached, found),
            }
        }
        (reached, self.path.len())
    }
}

pub struct Analysis {
    /// Without its braces, if it is an expression.
    pub source: String,
    pub is_expression: bool,
    pub reads: Vec<Read>,
}

type Mistake = (String, String);

pub fn syntax_error(error: Error) -> Mistake {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    (
        format!("this template is malformed: {cause}"),
        "write a field with spaces as `input['a b']`, and literal braces inside `{% raw %}…{% endraw %}`".into(),
    )
}

pub fn analyse(text: &str, may_be_expression: bool) -> Result<Analysis, Mistake> {
    let tokens: Vec<_> =
        tokenize(text, false, environment::syntax()).collect::<Result<_, _>>().map_err(syntax_error)?;
    check_complexity(&tokens)?;
    let tree = parse(text, "", environment::syntax()).map_err(syntax_error)?;
    let mut walk = Walk { tokens: &tokens, locals: Vec::new(), reads: Vec::new(), edits: Vec::new(), mistake: None };
    walk.statement(&tree);
    let Walk { reads, mut edits, mistake: None, .. } = walk else { return Err(walk.mistake.unwrap_or_default()) };

    let is_expression = may_be_expression
        && text.starts_with("{{")
        && text.ends_with("}}")
        && matches!(&tree, Stmt::Template(whole) if matches!(whole.children[..], [Stmt::EmitExpr(_)]));
    if let (true, [(_, open), .., (_, close)]) = (is_expression, &tokens[..]) {
        edits.extend([
            (0..open.end_offset as usize, String::new()),
            (close.start_offset as usize..text.len(), String::new()),
        ]);
    }
    edits.extend(
        tokens.iter().filter(|(token, _)| matches!(token, Token::Tilde)).map(|(_, span)| (range(*span), ",".into())),
    );
    // minijinja takes any text for greater than any number, and table cells are text.
    edits.extend(tokens.windows(2).filter_map(|pair| match pair {
        [
            (Token::Lt | Token::Lte | Token::Gt | Token::Gte, span),
            (Token::Int(_) | Token::Float(_) | Token::Minus, _),
        ] => Some((span.start_offset as usize..span.start_offset as usize, "|_not_text ".into())),
        _ => None,
    }));
    edits.sort_by_key(|(range, _)| (range.start, range.end));
    let (mut source, mut copied) = (String::new(), 0);
    for (range, replacement) in edits {
        source.extend([&text[copied..range.start], &replacement]);
        copied = range.end;
    }
    Ok(Analysis { source: source + &text[copied..], is_expression, reads })
}

fn check_complexity(tokens: &[(Token, Span)]) -> Result<(), Mistake> {
    let (mut operators, mut brackets) = (0, 0);
    for (token, _) in tokens {
        match token {
            Token::VariableEnd | Token::BlockEnd => operators = 0,
            Token::Str(_) | Token::String(_) | Token::Int(_) | Token::Float(_) | Token::Comma | Token::Colon => {}
            Token::BracketOpen | Token::BraceOpen | Token::ParenOpen => {
                (operators, brackets) = (operators + 1, brackets + 1)
            }
            Token::BracketClose | Token::BraceClose | Token::ParenClose => {}
            _ => operators += 1,
        }
        if operators > OPERATORS_PER_TAG || brackets > BRACKETS_PER_TEMPLATE {
            let limits =
                format!("{OPERATORS_PER_TAG} names and operators in a tag, or {BRACKETS_PER_TEMPLATE} brackets");
            return Err((format!("this template is over the limit of {limits}"), "split it over several steps".into()));
        }
    }
    Ok(())
}

fn range(span: Span) -> Range<usize> {
    span.start_offset as usize..span.end_offset as usize
}

struct Walk<'t> {
    tokens: &'t [(Token<'t>, Span)],
    locals: Vec<&'t str>,
    reads: Vec<Read>,
    edits: Vec<(Range<usize>, String)>,
    mistake: Option<Mistake>,
}

impl<'t> Walk<'t> {
    fn insert(&mut self, at: u32, text: &'static str) {
        self.edits.push((at as usize..at as usize, text.into()));
    }

    /// Walks `body` with `names` bound, and forgets whatever it binds.
    fn block(&mut self, names: &[&'t str], body: &[Stmt<'t>]) {
        let outer = self.locals.len();
        self.locals.extend(names);
        body.iter().for_each(|statement| self.statement(statement));
        self.locals.truncate(outer);
    }

    fn statement(&mut self, statement: &Stmt<'t>) {
        let outer = self.locals.len();
        match statement {
            Stmt::Template(whole) => self.block(&[], &whole.children),
            Stmt::EmitExpr(emit) => self.expression(&emit.expr),
            Stmt::ForLoop(each) => {
                self.expression(&each.iter);
                self.bind(&each.target);
                self.expressions(&each.filter_expr);
                self.block(&["loop"], &each.body);
                self.locals.truncate(outer);
                self.block(&[], &each.else_body);
            }
            // An `if` is no scope: what it sets stays set.
            Stmt::IfCond(branch) => {
                self.expression(&branch.expr);
                branch.true_body.iter().for_each(|statement| self.statement(statement));
                let set_if_true = self.locals.split_off(outer);
                branch.false_body.iter().for_each(|statement| self.statement(statement));
                let set_if_false = self.locals.split_off(outer);
                for name in set_if_true.iter().chain(&set_if_false) {
                    if !(set_if_true.contains(name) && set_if_false.contains(name)) {
                        self.read(vec![name.to_string()], Guard::MaybeLocal);
                    }
                }
                self.locals.extend(set_if_true.into_iter().chain(set_if_false));
            }
            Stmt::WithBlock(with) => {
                for (target, value) in &with.assignments {
                    self.expression(value);
                    self.bind(target);
                }
                self.block(&[], &with.body);
                self.locals.truncate(outer);
            }
            Stmt::Set(set) => {
                self.expression(&set.expr);
                if let Expr::GetAttr(_) = set.target {
                    self.settle_assignment(set.span());
                }
                self.bind(&set.target);
            }
            Stmt::SetBlock(set) => {
                self.block(&[], &set.body);
                self.expressions(&set.filter);
                self.bind(&set.target);
            }
            Stmt::AutoEscape(escape) => {
                self.expression(&escape.enabled);
                self.block(&[], &escape.body);
            }
            Stmt::FilterBlock(filter) => {
                self.expression(&filter.filter);
                self.block(&[], &filter.body);
            }
            Stmt::Macro(definition) => {
                self.locals.push(definition.name);
                self.macro_body(definition);
            }
            Stmt::CallBlock(call) => {
                self.expression(&call.call.expr);
                self.arguments(&call.call.args);
                self.macro_body(&call.macro_decl);
            }
            Stmt::Do(call) => {
                self.expression(&call.call.expr);
                self.arguments(&call.call.args);
            }
            Stmt::EmitRaw(_) | Stmt::Continue(_) | Stmt::Break(_) => {}
        }
    }

    fn macro_body(&mut self, definition: &Macro<'t>) {
        let outer = self.locals.len();
        definition.args.iter().for_each(|argument| self.bind(argument));
        self.expressions(&definition.defaults);
        self.block(&["caller", "varargs", "kwargs"], &definition.body);
        self.locals.truncate(outer);
    }

    /// A namespace's field outlives a loop's turn, so a loop could nest it without end. Settling bounds its depth.
    fn settle_assignment(&mut self, set: Span) {
        let from_here = &self.tokens[self.tokens.partition_point(|(_, span)| span.start_offset < set.start_offset)..];
        if let Some((_, equals)) = from_here.iter().find(|(token, _)| matches!(token, Token::Assign)) {
            self.edits.push((range(*equals), "=(".into()));
            self.insert(set.end_offset, ")|_settled");
        }
    }

    fn bind(&mut self, target: &Expr<'t>) {
        match target {
            Expr::Var(variable) => self.locals.push(variable.id),
            Expr::List(list) => list.items.iter().for_each(|item| self.bind(item)),
            Expr::Tuple(tuple) => tuple.items.iter().for_each(|item| self.bind(item)),
            other => self.expression(other),
        }
    }

    fn expressions<'e>(&mut self, expressions: impl IntoIterator<Item = &'e Expr<'t>>)
    where
        't: 'e,
    {
        expressions.into_iter().for_each(|expression| self.expression(expression));
    }

    fn arguments(&mut self, arguments: &[CallArg<'t>]) {
        for CallArg::Pos(value) | CallArg::Kwarg(_, value) | CallArg::PosSplat(value) | CallArg::KwargSplat(value) in
            arguments
        {
            self.expression(value);
        }
    }

    fn read(&mut self, path: Vec<String>, guard: Guard) {
        if !self.locals.contains(&path[0].as_str()) {
            self.reads.push(Read { path, guard });
        }
    }

    fn is_unbracketed(&self, path: &Expr) -> bool {
        let before_its_end =
            &self.tokens[..self.tokens.partition_point(|(_, span)| span.end_offset <= path.span().end_offset)];
        let its_own =
            before_its_end.iter().rev().take_while(|(_, span)| span.start_offset >= root_of(path).span().start_offset);
        its_own.into_iter().all(|(token, _)| !matches!(token, Token::ParenClose))
    }

    fn subject(&mut self, subject: &Expr<'t>, is_guarded: bool) {
        match path_of(subject) {
            // Brackets around a part of the path would be cut in two.
            Some(path) if is_guarded && path.len() > 2 && self.is_unbracketed(subject) => {
                let fields = serde_json::Value::from(&path[1..]);
                self.edits.push((
                    root_of(subject).span().end_offset as usize..subject.span().end_offset as usize,
                    format!("|_dig(*{fields})"),
                ));
                self.read(path, Guard::Optional);
            }
            Some(path) => self.read(path, if is_guarded { Guard::Optional } else { Guard::None }),
            None => self.expression(subject),
        }
    }

    fn expression(&mut self, expression: &Expr<'t>) {
        if let Some(path) = path_of(expression) {
            return self.read(path, Guard::None);
        }
        match expression {
            Expr::Var(_) | Expr::Const(_) => {}
            Expr::Slice(slice) => {
                self.expressions([&slice.expr].into_iter().chain(&slice.start).chain(&slice.stop).chain(&slice.step))
            }
            Expr::UnaryOp(unary) => self.expression(&unary.expr),
            // `a ~ b ~ c` becomes `([a, b, c]|join)`, because `~` prints `True` and `None` whatever the formatter.
            Expr::BinOp(chain) if matches!(chain.op, BinOpKind::Concat) => {
                self.insert(chain.span().start_offset, "([");
                self.concatenated(expression, chain.span().start_offset);
                self.insert(chain.span().end_offset, "]|join)");
            }
            Expr::BinOp(binary) => self.expressions([&binary.left, &binary.right]),
            Expr::Compare(chain) => {
                self.expressions([&chain.expr].into_iter().chain(chain.ops.iter().map(|op| &op.expr)))
            }
            Expr::IfExpr(choice) => {
                self.expressions([&choice.test_expr, &choice.true_expr].into_iter().chain(&choice.false_expr))
            }
            Expr::Filter(filter) => {
                self.expect_known("filter", filter.name, tests::is_filter);
                let is_guard = matches!(filter.name, "default" | "d");
                filter.expr.iter().for_each(|subject| self.subject(subject, is_guard));
                // Several filters take an undefined subject for an empty one, and print null as `None`.
                if !is_guard {
                    let before = if TEXT_FILTERS.contains(&filter.name) { "string|" } else { "_defined|" };
                    self.insert(filter.span().start_offset, before);
                }
                self.arguments(&filter.args);
            }
            Expr::Test(test) => {
                self.expect_known("test", test.name, tests::is_test);
                self.subject(&test.expr, matches!(test.name, "defined" | "undefined"));
                self.arguments(&test.args);
            }
            Expr::GetAttr(attribute) => self.expression(&attribute.expr),
            Expr::GetItem(item) => self.expressions([&item.expr, &item.subscript_expr]),
            Expr::Call(call) => {
                match &call.expr {
                    Expr::GetAttr(method) if !matches!(&method.expr, Expr::Var(owner) if owner.id == "loop") => {
                        let remedy = format!("use a filter, such as `value | {}`", method.name);
                        self.mistake = Some((format!("values have no methods such as `.{}()`", method.name), remedy));
                    }
                    callee => self.expression(callee),
                }
                self.arguments(&call.args);
            }
            Expr::List(list) => self.expressions(&list.items),
            Expr::Tuple(tuple) => self.expressions(&tuple.items),
            Expr::Map(map) => self.expressions(map.keys.iter().chain(&map.values)),
        }
    }

    fn concatenated(&mut self, operand: &Expr<'t>, chain_start: u32) {
        match operand {
            Expr::BinOp(link) if matches!(link.op, BinOpKind::Concat) && link.span().start_offset == chain_start => {
                self.concatenated(&link.left, chain_start);
                self.expression(&link.right);
            }
            first => self.expression(first),
        }
    }

    fn expect_known(&mut self, kind: &str, name: &str, exists: fn(&minijinja::State, &str) -> bool) {
        if !exists(&environment::get(Quoting::None).empty_state(), name) {
            self.mistake = Some((format!("there is no {kind} `{name}`"), "docs/workflows.md lists the filters".into()));
        }
    }
}

fn root_of<'e, 't>(path: &'e Expr<'t>) -> &'e Expr<'t> {
    match path {
        Expr::GetAttr(attribute) => root_of(&attribute.expr),
        Expr::GetItem(item) => root_of(&item.expr),
        root => root,
    }
}

/// The parts of `name.field['field']`, if the expression is nothing more.
fn path_of(expression: &Expr) -> Option<Vec<String>> {
    let (holder, field) = match expression {
        Expr::Var(variable) => return Some(vec![variable.id.into()]),
        Expr::GetAttr(attribute) => (&attribute.expr, attribute.name),
        Expr::GetItem(item) => match &item.subscript_expr {
            Expr::Const(key) => (&item.expr, key.value.as_str()?),
            _ => return None,
        },
        _ => return None,
    };
    let mut path = path_of(holder)?;
    path.push(field.into());
    Some(path)
}
