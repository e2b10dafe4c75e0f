//! Finds the names that a template reads, and rewrites it where minijinja's defaults differ from our contract.
//!
//! MiniJinja cannot give an operator another meaning, so each rewrite calls a filter or a function of ours instead.
//!
//! | Rewrite | What it is for |
//! |---|---|
//! | `a < b` to `_compare(a, "<", b)` | Text that is ordered against a number is an error, and not always greater |
//! | `\|_tested` on a condition | A cell that spells `false` is an error, and not true |
//! | `\|_factor`, `\|_added_to` | Arithmetic on a cell that spells a number is an error, and not a longer text |
//! | `a ~ b` to `[a, b]\|join`; `string\|` before a text filter | Null and booleans print as in JSON |
//! | `_defined\|`, `_having(…)\|` before a filter | A missing value or field is an error, and not empty |
//! | `a.b.c` to `a\|_dig(…)` under `default` | One guard covers the whole path |
//! | `\|_charged`, `\|_searched` | Work on a large value uses fuel in proportion to its size |
//! | `\|_normalized` in `set ns.field` | A loop cannot nest a value until the stack overflows |
//! | `_checkpoint()` in each loop and macro | A slow template can be stopped |

use minijinja::Error;
use minijinja::machinery::ast::Stmt;
use minijinja::machinery::{Span, Token, parse, tokenize};

use super::environment;
use super::read::Read;
use super::syntax::{range, sources_of};
use super::walk::Walk;
use crate::rules::Rules;

/// Parsing, compiling and dropping all recurse, so these keep a template from overflowing the stack.
const OPERATORS_PER_TAG: usize = 500;
const BRACKETS_PER_TEMPLATE: usize = 2000;

pub struct Analysis {
    /// Without its braces, if it is an expression.
    pub source: String,
    pub is_expression: bool,
    pub reads: Vec<Read>,
    pub tests: Vec<Vec<String>>,
    pub sources: Vec<Vec<String>>,
}

/// A cause and a remedy.
pub type Mistake = (String, String);

pub fn syntax_error(error: Error) -> Mistake {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    (
        format!("this template is malformed: {cause}"),
        "write a field with spaces as `input['a b']`, and literal braces inside `{% raw %}…{% endraw %}`".into(),
    )
}

pub fn analyse(text: &str, may_be_expression: bool, rules: Rules) -> Result<Analysis, Mistake> {
    let tokens: Vec<_> =
        tokenize(text, false, environment::syntax()).collect::<Result<_, _>>().map_err(syntax_error)?;
    check_complexity(&tokens)?;
    let tree = parse(text, "", environment::syntax()).map_err(syntax_error)?;
    let Walk { reads, tests, mut edits, mistake, .. } = Walk::over(&tree, &tokens, rules);
    mistake.map_or(Ok(()), Err)?;

    let only_expression = match &tree {
        Stmt::Template(whole) if let [Stmt::EmitExpr(emit)] = &whole.children[..] => Some(&emit.expr),
        _ => None,
    };
    let is_expression =
        may_be_expression && text.starts_with("{{") && text.ends_with("}}") && only_expression.is_some();
    let sources = only_expression.map(sources_of).unwrap_or_default();
    if let (true, [(_, open), .., (_, close)]) = (is_expression, &tokens[..]) {
        edits.extend([
            (0..open.end_offset as usize, String::new()),
            (close.start_offset as usize..text.len(), String::new()),
        ]);
    }
    edits.extend(
        tokens.iter().filter(|(token, _)| matches!(token, Token::Tilde)).map(|(_, span)| (range(*span), ",".into())),
    );
    for tag in tokens.split_inclusive(|(token, _)| matches!(token, Token::BlockEnd)) {
        let opens_a_body = |pair: &[(Token, Span)]| {
            matches!(pair, [(Token::BlockStart, _), (Token::Ident("for" | "macro" | "call"), _)])
        };
        if let Some((_, end)) = tag.last().filter(|_| tag.windows(2).any(opens_a_body)) {
            let at = end.start_offset as usize;
            edits.push((at..at, format!(" %}}{{% if {}() %}}{{% endif ", environment::CHECKPOINT)));
        }
    }
    edits.sort_by_key(|(range, _)| (range.start, range.end));
    let mut source = String::new();
    let mut copied = 0;
    for (range, replacement) in edits {
        source.extend([&text[copied..range.start], &replacement]);
        copied = range.end;
    }
    Ok(Analysis { source: source + &text[copied..], is_expression, reads, tests, sources })
}

fn check_complexity(tokens: &[(Token, Span)]) -> Result<(), Mistake> {
    let mut operators = 0;
    let mut brackets = 0;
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
