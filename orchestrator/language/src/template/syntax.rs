//! Questions about a piece of a template's syntax, which need nothing from the rest of it.

use std::ops::Range;

use minijinja::machinery::ast::{BinOpKind, CallArg, Expr, Filter};
use minijinja::machinery::{Span, Token};

/// The comparison that starts at the first of two tokens, and its place.
pub fn operator(tokens: &[(Token, Span)]) -> Option<(&'static str, Range<usize>)> {
    let name = match tokens[0].0 {
        Token::Eq => "==",
        Token::Ne => "!=",
        Token::Lt => "<",
        Token::Lte => "<=",
        Token::Gt => ">",
        Token::Gte => ">=",
        Token::Ident("in") => "in",
        Token::Ident("not") => return Some(("not in", range(tokens[0].1).start..range(tokens[1].1).end)),
        _ => return None,
    };
    Some((name, range(tokens[0].1)))
}

/// The paths whose values an expression may give, with at most their case or spaces changed.
pub fn sources_of(expression: &Expr) -> Vec<Vec<String>> {
    match expression {
        Expr::BinOp(either) if matches!(either.op, BinOpKind::ScAnd | BinOpKind::ScOr) => {
            [&either.left, &either.right].into_iter().flat_map(sources_of).collect()
        }
        Expr::Filter(filter) if matches!(filter.name, "default" | "d" | "trim" | "lower" | "upper" | "bool") => {
            filter.expr.iter().flat_map(sources_of).collect()
        }
        other => path_of(other).into_iter().collect(),
    }
}

/// The fields that a filter takes from every element, unguarded. minijinja passes over those that are missing.
pub fn required_fields<'e>(filter: &'e Filter) -> Option<&'e str> {
    let text = |value: &'e Expr| if let Expr::Const(constant) = value { constant.value.as_str() } else { None };
    let named = |wanted| {
        filter.args.iter().find_map(|argument| match argument {
            CallArg::Kwarg(name, value) if *name == wanted => Some(value),
            _ => None,
        })
    };
    let given = |at| values(&filter.args).nth(at).and_then(text);
    match filter.name {
        "selectattr" | "rejectattr" if !matches!(given(1), Some("defined" | "undefined")) => given(0),
        "groupby" if named("default").is_none() => given(0),
        "sort" | "unique" | "min" | "max" | "sum" => text(named("attribute")?),
        _ => None,
    }
}

pub fn values<'e, 't>(arguments: &'e [CallArg<'t>]) -> impl Iterator<Item = &'e Expr<'t>> {
    arguments.iter().map(
        |(CallArg::Pos(value) | CallArg::Kwarg(_, value) | CallArg::PosSplat(value) | CallArg::KwargSplat(value))| {
            value
        },
    )
}

pub fn root_of<'e, 't>(path: &'e Expr<'t>) -> &'e Expr<'t> {
    match path {
        Expr::GetAttr(attribute) => root_of(&attribute.expr),
        Expr::GetItem(item) => root_of(&item.expr),
        root => root,
    }
}

/// The parts of `name.field['field']`, if the expression is nothing more.
pub fn path_of(expression: &Expr) -> Option<Vec<String>> {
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

pub fn range(span: Span) -> Range<usize> {
    span.start_offset as usize..span.end_offset as usize
}
