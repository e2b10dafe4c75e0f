//! Walks a template's syntax tree, noting the names that it reads and the edits that it needs.
//!
//! minijinja's own `undeclared_variables` misses the subject of a slice, and a step that misses a dependency runs too
//! early.

use std::ops::Range;

use minijinja::machinery::ast::{BinOpKind, Expr, Macro, Stmt, UnaryOpKind};
use minijinja::machinery::{Span, Token};
use minijinja::tests;

use super::analysis::Mistake;
use super::read::{Guard, Read};
use super::syntax::{operator, path_of, range, required_fields, root_of, sources_of, values};
use super::{Template, environment};
use crate::rules::Rules;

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
/// These take no longer for a larger subject.
const SURFACE_FILTERS: [&str; 6] = ["length", "count", "first", "last", "attr", "bool"];

pub struct Walk<'t> {
    tokens: &'t [(Token<'t>, Span)],
    rules: Rules,
    locals: Vec<&'t str>,
    pub reads: Vec<Read>,
    /// The paths whose values are taken for true or false.
    pub tests: Vec<Vec<String>>,
    pub edits: Vec<(Range<usize>, String)>,
    pub mistake: Option<Mistake>,
}

impl<'t> Walk<'t> {
    pub fn over(tree: &Stmt<'t>, tokens: &'t [(Token<'t>, Span)], rules: Rules) -> Self {
        let mut walk = Self {
            tokens,
            rules,
            locals: Vec::new(),
            reads: Vec::new(),
            tests: Vec::new(),
            edits: Vec::new(),
            mistake: None,
        };
        walk.statement(tree);
        walk
    }

    fn insert(&mut self, at: u32, text: impl Into<String>) {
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
                each.filter_expr.iter().for_each(|filter| self.condition(filter));
                self.block(&["loop"], &each.body);
                self.locals.truncate(outer);
                self.block(&[], &each.else_body);
            }
            // An `if` is no scope: what it sets stays set.
            Stmt::IfCond(branch) => {
                self.condition(&branch.expr);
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
                    self.normalize_assignment(set.span());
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
                self.expressions(values(&call.call.args));
                self.macro_body(&call.macro_decl);
            }
            Stmt::Do(call) => {
                self.expression(&call.call.expr);
                self.expressions(values(&call.call.args));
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

    /// A namespace's field outlives a loop's turn, so a loop could nest it without end. Normalizing bounds its depth.
    fn normalize_assignment(&mut self, set: Span) {
        let from_here = &self.tokens[self.tokens.partition_point(|(_, span)| span.start_offset < set.start_offset)..];
        if let Some((_, equals)) = from_here.iter().find(|(token, _)| matches!(token, Token::Assign)) {
            self.edits.push((range(*equals), "=(".into()));
            self.insert(set.end_offset, ")|_normalized");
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

    /// Walks values that are compared, hashed, printed or put in a list. minijinja charges nothing for their depth, and
    /// a list that holds another twice can double at every step.
    fn operands<'e>(&mut self, operands: impl IntoIterator<Item = &'e Expr<'t>>)
    where
        't: 'e,
    {
        for operand in operands {
            self.expression(operand);
            self.pass_through(operand, "|_charged");
        }
    }

    /// Walks a value that is taken for true or false.
    fn condition(&mut self, condition: &Expr<'t>) {
        self.expression(condition);
        self.pass_through(condition, "|_tested");
        self.tests.extend(sources_of(condition).into_iter().filter(|path| !self.locals.contains(&path[0].as_str())));
    }

    /// Turns `a < b` into `_compare(a, "<", b)`, because an operator cannot be given another meaning.
    fn comparison(&mut self, whole: Span, operands: &[&Expr<'t>]) {
        let is_written_number = |operand: &&Expr| match operand {
            Expr::Const(constant) => constant.value.is_number(),
            other => matches!(other, Expr::UnaryOp(_)),
        };
        if self.rules == Rules::Format1 && !operands[1..].iter().any(is_written_number) {
            self.operands(operands[..operands.len() - 1].iter().copied());
            self.expression(operands[operands.len() - 1]);
            return self.pass_through(operands[operands.len() - 1], "|_searched");
        }
        let tokens = self.tokens;
        let from = |offset| &tokens[tokens.partition_point(|(_, span)| span.start_offset < offset)..];
        // The parser starts a comparison's span at the token before it.
        self.insert(from(whole.start_offset + 1)[0].1.start_offset, "_compare(");
        let mut is_searched = false;
        for (at, operand) in operands.iter().enumerate() {
            self.expression(operand);
            self.pass_through(operand, if is_searched { "|_searched" } else { "|_charged" });
            let next = from(operand.span().end_offset).windows(2).find_map(operator);
            if let Some((operator, place)) = next.filter(|_| at + 1 < operands.len()) {
                is_searched = operator.ends_with("in");
                self.edits.push((place, format!(",\"{operator}\",")));
            }
        }
        self.insert(whole.end_offset, ")");
    }

    /// A filter binds to the last term before it, so this finds each term that the value can come from.
    fn pass_through(&mut self, value: &Expr<'t>, filter: &str) {
        match value {
            Expr::IfExpr(choice) => [&choice.true_expr]
                .into_iter()
                .chain(&choice.false_expr)
                .for_each(|branch| self.pass_through(branch, filter)),
            Expr::BinOp(either) if matches!(either.op, BinOpKind::ScAnd | BinOpKind::ScOr) => {
                [&either.left, &either.right].into_iter().for_each(|branch| self.pass_through(branch, filter))
            }
            Expr::Var(_) | Expr::GetAttr(_) | Expr::GetItem(_) | Expr::Slice(_) | Expr::Call(_) | Expr::Filter(_) => {
                self.insert(value.span().end_offset, filter)
            }
            _scalar_or_paid_for_as_it_was_built => {}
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
            Expr::UnaryOp(negation) if matches!(negation.op, UnaryOpKind::Not) => self.condition(&negation.expr),
            Expr::UnaryOp(unary) => self.expression(&unary.expr),
            // `a ~ b ~ c` becomes `([a, b, c]|join)`, because `~` prints `True` and `None` whatever the formatter.
            Expr::BinOp(chain) if matches!(chain.op, BinOpKind::Concat) => {
                self.insert(chain.span().start_offset, "([");
                self.concatenated(expression, chain.span().start_offset);
                self.insert(chain.span().end_offset, "]|join)");
            }
            Expr::BinOp(binary) => match binary.op {
                BinOpKind::ScAnd | BinOpKind::ScOr => {
                    self.condition(&binary.left);
                    self.expression(&binary.right);
                }
                BinOpKind::Mul => {
                    self.insert(binary.span().start_offset, "(");
                    for factor in [&binary.left, &binary.right] {
                        self.expression(factor);
                        self.pass_through(factor, "|_factor");
                    }
                    self.insert(binary.span().end_offset, ")|_charged");
                }
                BinOpKind::Add if let Some(left) = path_of(&binary.left) => {
                    self.operands([&binary.left, &binary.right]);
                    let fields = serde_json::Value::from(&left[1..]);
                    self.pass_through(&binary.right, &format!("|_added_to({}|_dig(*{fields}))", left[0]));
                }
                BinOpKind::Eq
                | BinOpKind::Ne
                | BinOpKind::Lt
                | BinOpKind::Lte
                | BinOpKind::Gt
                | BinOpKind::Gte
                | BinOpKind::In => self.comparison(binary.span(), &[&binary.left, &binary.right]),
                _ => self.operands([&binary.left, &binary.right]),
            },
            Expr::Compare(chain) => {
                let operands = [&chain.expr].into_iter().chain(chain.ops.iter().map(|op| &op.expr));
                self.comparison(chain.span(), &Vec::from_iter(operands));
            }
            Expr::IfExpr(choice) => {
                self.expression(&choice.true_expr);
                self.condition(&choice.test_expr);
                self.expressions(&choice.false_expr);
            }
            Expr::Filter(filter) => {
                self.expect_known("filter", filter.name, tests::is_filter);
                let is_guard = matches!(filter.name, "default" | "d");
                filter.expr.iter().for_each(|subject| self.subject(subject, is_guard));
                // Several filters take an undefined subject for an empty one, and print null as `None`.
                let before = match filter.name {
                    _ if is_guard => return self.expressions(values(&filter.args)),
                    name if TEXT_FILTERS.contains(&name) => "string|",
                    name if SURFACE_FILTERS.contains(&name) => "_defined|",
                    _ => "_defined|_charged|",
                };
                self.insert(filter.span().start_offset, before);
                if let Some(fields) = required_fields(filter) {
                    self.insert(filter.span().start_offset, format!("_having({})|", serde_json::Value::from(fields)));
                }
                self.operands(values(&filter.args));
            }
            Expr::Test(test) => {
                self.expect_known("test", test.name, tests::is_test);
                self.subject(&test.expr, matches!(test.name, "defined" | "undefined"));
                if !test.args.is_empty() {
                    self.pass_through(&test.expr, "|_charged");
                }
                self.operands(values(&test.args));
            }
            Expr::GetAttr(attribute) => self.expression(&attribute.expr),
            Expr::GetItem(item) => {
                self.expression(&item.expr);
                self.operands([&item.subscript_expr]);
            }
            Expr::Call(call) => {
                match &call.expr {
                    Expr::GetAttr(method) if !matches!(&method.expr, Expr::Var(owner) if owner.id == "loop") => {
                        let remedy = format!("use a filter, such as `value | {}`", method.name);
                        self.mistake = Some((format!("values have no methods such as `.{}()`", method.name), remedy));
                    }
                    callee => self.expression(callee),
                }
                match &call.expr {
                    Expr::Var(a_macro) if !Template::is_function(a_macro.id) => self.expressions(values(&call.args)),
                    _ => self.operands(values(&call.args)),
                }
            }
            Expr::List(list) => self.operands(&list.items),
            Expr::Tuple(tuple) => self.operands(&tuple.items),
            Expr::Map(map) => self.operands(map.keys.iter().chain(&map.values)),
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
        if !exists(&environment::plain().empty_state(), name) {
            self.mistake = Some((format!("there is no {kind} `{name}`"), "docs/workflows.md lists the filters".into()));
        }
    }
}
