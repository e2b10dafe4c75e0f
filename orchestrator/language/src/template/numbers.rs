//! Cells that spell numbers. As text, `"9" * 2` is `"99"`, and `"9"` comes after `"10"`.

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, State, filters, tests};

use super::environment::invalid;
use crate::cell;
use crate::data::Value;

pub fn add_all(environment: &mut Environment<'static>) {
    environment.add_filter("_factor", operand);
    environment.add_filter("_added_to", |right: Value, left: Value| match cell::number(&left) {
        Some(_) => operand(right),
        None => Ok(right),
    });
    environment.add_test("even", |value: Value| operand(value).map(tests::is_even));
    environment.add_test("odd", |value: Value| operand(value).map(tests::is_odd));
    environment.add_test("divisibleby", |a: Value, b: Value| Ok(tests::is_divisibleby(&operand(a)?, &operand(b)?)));
    environment.add_filter("sort", |state: &State, items: Value, named: Kwargs| {
        let is_reversed = named.peek::<Option<bool>>("reverse")?.unwrap_or(false);
        let sorted = sorted_as_numbers(&items, &named, is_reversed);
        sorted.map_or_else(|| filters::sort(state, items, named), |sorted| Ok(sorted.into()))
    });
    for (name, filter) in [("min", filters::min as Extreme), ("max", filters::max)] {
        environment.add_filter(name, move |state: &State, items: Value, named: Kwargs| {
            let first = sorted_as_numbers(&items, &named, name == "max").and_then(|sorted| sorted.into_iter().next());
            first.map_or_else(|| filter(state, items, named), Ok)
        });
    }
}

type Extreme = fn(&State, Value, Kwargs) -> Result<Value, Error>;

fn operand(value: Value) -> Result<Value, Error> {
    match cell::number(&value) {
        Some(_) => Err(invalid(format!(
            "`{value}` is used as a number, but it is text; declare the field's `type` under `input`, add `| float`, \
             or join text with `~`"
        ))),
        None => Ok(value),
    }
}

/// Nothing unless some keys are cells and all are numbers. An empty cell comes first, as it does among text.
fn sorted_as_numbers(items: &Value, named: &Kwargs, is_reversed: bool) -> Option<Vec<Value>> {
    let attribute = named.peek::<Option<&str>>("attribute").ok()?;
    let mut keyed = Vec::new();
    let mut has_cells = false;
    for item in items.try_iter().ok()? {
        let mut path = attribute.into_iter().flat_map(|path| path.split('.'));
        let key = path.try_fold(item.clone(), |holder, name| holder.get_attr(name)).ok()?;
        has_cells |= cell::number(&key).is_some();
        let number = match key.as_str() {
            Some("") => f64::NEG_INFINITY,
            Some(_) => cell::number(&key)?,
            None => f64::try_from(key.clone()).ok()?,
        };
        keyed.push((number, key, item));
    }
    // Long ids that round to one float are told apart by their digits.
    keyed.sort_by(|a, b| {
        let order = a.0.total_cmp(&b.0).then_with(|| a.1.cmp(&b.1));
        if is_reversed { order.reverse() } else { order }
    });
    has_cells.then(|| keyed.into_iter().map(|(.., item)| item).collect())
}
