//! Comparisons and tests of truth. MiniJinja takes any text for true, for greater than any number, and for equal to
//! none. A table's cells are text, so these refuse what it would get wrong.

use std::borrow::Cow;

use minijinja::tests::{is_false, is_in, is_true};
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, filters};

use super::environment::{defined, invalid};
use crate::cell;
use crate::data::Value;
use crate::rules::Rules;

/// Each operator, with the names of the tests that mean the same.
const COMPARISONS: [(&str, &[&str]); 7] = [
    ("==", &["==", "eq", "equalto"]),
    ("!=", &["!=", "ne"]),
    ("<", &["<", "lt", "lessthan"]),
    ("<=", &["<=", "le"]),
    (">", &[">", "gt", "greaterthan"]),
    (">=", &[">=", "ge"]),
    ("in", &["in"]),
];

type TestName<'a> = Option<Cow<'a, str>>;

pub fn add_all(environment: &mut Environment<'static>, rules: Rules) {
    environment.add_function("_compare", chain);
    for (operator, names) in COMPARISONS.into_iter().filter(|_| rules == Rules::Current) {
        for name in names {
            environment.add_test(*name, move |state: &State, a: &Value, b: &Value| compare(state, a, operator, b));
        }
    }
    environment.add_filter("_tested", tested);
    environment.add_test("_true", |value: Value| Ok(tested(value)?.is_true()));
    environment.add_test("true", |value: Value| Ok(is_true(&tested(value)?)));
    environment.add_test("false", |value: Value| Ok(is_false(&tested(value)?)));
    environment.add_filter("bool", |state: &State, value: Value| filters::bool(state, &tested(value)?));
    for name in ["default", "d"] {
        environment.add_filter(name, |state: &State, value: Value, arguments: Rest<Value>| {
            let replaces_false = arguments.get(1).is_some_and(Value::is_true);
            filters::default(state, &if replaces_false { tested(value)? } else { value }, arguments)
        });
    }
    for (name, filter) in [("select", filters::select as Choose), ("reject", filters::reject)] {
        environment.add_filter(name, move |state: &mut State, items: Value, test: TestName, arguments: Arguments| {
            filter(state, items, test.or(Some("_true".into())), arguments)
        });
    }
    for (name, filter) in [("selectattr", filters::selectattr as ChooseBy), ("rejectattr", filters::rejectattr)] {
        let choose = move |state: &mut State, items: Value, field: Cow<str>, test: TestName, arguments: Arguments| {
            filter(state, items, field, test.or(Some("_true".into())), arguments)
        };
        environment.add_filter(name, choose);
    }
}

type Arguments = Rest<ValueOrKwargs>;
type Choose = fn(&mut State, Value, TestName, Arguments) -> Result<Vec<Value>, Error>;
type ChooseBy = fn(&mut State, Value, Cow<str>, TestName, Arguments) -> Result<Vec<Value>, Error>;

fn tested(value: Value) -> Result<Value, Error> {
    cell::check_test(&value).map(|()| value).map_err(invalid)
}

/// The analysis turns `a < b <= c` into `_compare(a, "<", b, "<=", c)`.
fn chain(state: &State, Rest(terms): Rest<Value>) -> Result<bool, Error> {
    for link in terms.windows(3).step_by(2) {
        let a = defined(link[0].clone())?;
        let b = defined(link[2].clone())?;
        if !compare(state, &a, link[1].as_str().unwrap_or_default(), &b)? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn compare(state: &State, a: &Value, operator: &str, b: &Value) -> Result<bool, Error> {
    match operator {
        "==" | "!=" => check_equality(a, b).map(|()| (a == b) == (operator == "==")),
        "in" | "not in" => {
            let is_found = is_in(state, a, b)?;
            if !is_found && b.kind() == ValueKind::Seq && (a.as_str().is_none() || a.is_safe()) {
                b.try_iter()?.try_for_each(|element| check_equality(a, &element))?;
            }
            Ok(is_found == (operator == "in"))
        }
        _ => check_order(a, b).map(|()| match operator {
            "<" => a < b,
            "<=" => a <= b,
            ">" => a > b,
            _ => a >= b,
        }),
    }
}

fn check_equality(a: &Value, b: &Value) -> Result<(), Error> {
    for (one, other) in [(a, b), (b, a)] {
        match cell::marked_text(one) {
            Some(text) if other.is_number() && cell::float(text).is_some() => return Err(text_for_number()),
            Some(_) if other.kind() == ValueKind::Bool => cell::check_test(one).map_err(invalid)?,
            _ => {}
        }
    }
    Ok(())
}

fn check_order(a: &Value, b: &Value) -> Result<(), Error> {
    let is_mixed = a.as_str().is_some() && b.is_number() || a.is_number() && b.as_str().is_some();
    // As text, "9" comes after "10".
    let is_misordered = cell::number(a).zip(cell::number(b)).is_some_and(|(x, y)| x.total_cmp(&y) != a.cmp(b));
    if is_mixed || is_misordered { Err(text_for_number()) } else { Ok(()) }
}

fn text_for_number() -> Error {
    invalid("text is compared with a number; declare the field's `type` under `input`, or add `| float`".into())
}

#[cfg(test)]
mod tests {
    use super::super::{Quoting, Template};
    use crate::data;
    use crate::rules::Rules;

    #[test]
    fn a_rewritten_condition_means_what_it_does_to_plain_minijinja() {
        let scope = data::parse(r#"{"a": 1, "b": 2.5, "t": "x", "l": [1, "x", 0], "m": {"k": {"n": 0}}}"#).unwrap();
        for expression in [
            "a<b",
            "(a) >= (b)",
            "-a < 0 < b <= 2.5",
            "(a < b) == (b < a)",
            "a + 1 > b * 2 or t ~ a == 'x1'",
            "t not in l",
            "not a in l",
            "'k' in m and m.k.n != 0",
            "l | length > 2 if a == 1 else t",
            "[a == 1, {'k': b != 1}]",
            "m.k.n | default(3) == 0",
            "m.k.z.y | default(false) or t",
            "a is odd == true",
            "l[a == 1 and 1:] == ['x', 0]",
            "l | select | list",
            "l | reject('eq', 1) | list",
            "[m.k] | rejectattr('n') | list",
            "m.k.n | default(7, true)",
            "a is gt 0 and not b is in l",
        ] {
            let ours = Template::compile(
                &format!("{{{{{expression}}}}}").replace("{{-", "{{ -"),
                Quoting::None,
                Rules::Current,
            )
            .unwrap();
            let plain = expression.replace("m.k.z.y", "m.k.z");
            let plain = minijinja::Environment::new().compile_expression_owned(plain).unwrap().eval(scope.clone());
            assert_eq!(ours.render_watched(&scope, || true).unwrap(), plain.unwrap(), "{expression}");
        }
    }
}
