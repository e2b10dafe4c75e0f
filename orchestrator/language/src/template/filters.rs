//! Our filters, and those of minijinja's that need a bound. Names that start with `_` are inserted by the analysis.

use std::sync::{Arc, LazyLock};

use indexmap::IndexMap;
use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, State, filters};
use quick_cache::sync::Cache;
use regex::{Regex, RegexBuilder};

use super::environment::{Quoting, charge_bytes, charged, defined, invalid, normalized, refuse_if_quick, text};
use crate::data;
use crate::data::Value;

const REGEXES_KEPT: usize = 64;
const WIDEST_INDENT: usize = 16;

pub fn add_all(environment: &mut Environment<'static>, quoting: Quoting) {
    environment.add_filter("_defined", defined);
    environment.add_filter("_normalized", normalized);
    environment.add_filter("_charged", charged);
    environment.add_filter("_searched", searched);
    environment.add_filter("_dig", dig);
    environment.add_filter("_having", having);
    environment.add_filter("string", string);
    environment.add_filter("join", join);
    environment.add_filter("most_common", most_common);
    environment.add_filter("regex_search", regex_search);
    environment.add_filter("from_json", from_json);
    environment.add_filter("truncate", truncate);
    environment.add_filter("striptags", minijinja_contrib::filters::striptags);
    environment.add_filter("wordcount", minijinja_contrib::filters::wordcount);

    // These go through the whole of each argument, and a list that repeats one value can be far larger than it cost.
    let whole = [
        ("tojson", Value::from_function(to_json)),
        ("pprint", Value::from_function(filters::pprint)),
        ("format", Value::from_function(format)),
        ("sum", Value::from_function(filters::sum)),
        ("safe", Value::from_function(filters::safe)),
        ("e", Value::from_function(filters::escape)),
        ("escape", Value::from_function(filters::escape)),
        // In a path the result is encoded as it is placed, and must not be encoded twice.
        (
            "urlencode",
            if quoting == Quoting::Percent {
                Value::from_function(string)
            } else {
                Value::from_function(filters::urlencode)
            },
        ),
    ];
    for (name, filter) in whole {
        environment.add_filter(name, move |state: &mut State, arguments: Rest<minijinja::value::ValueOrKwargs>| {
            let arguments = arguments.into_values();
            arguments.iter().try_for_each(|argument| normalized(state, argument).map(drop))?;
            let result = filter.call(state, &arguments)?;
            charge_bytes(state, data::bytes(&result)).map(|()| result)
        });
    }
}

fn to_json(value: &Value, indent: Option<Value>, named: Kwargs) -> Result<Value, Error> {
    let width = indent.clone().or(named.peek("indent")?).and_then(|indent: Value| indent.as_usize());
    if width > Some(WIDEST_INDENT) {
        return Err(invalid(format!("an indent over {WIDEST_INDENT} is too large")));
    }
    filters::tojson(value, indent, named)
}

/// Prints its arguments as they would be printed in text. An object may also name its fields, as in `%(name)s`.
fn format(
    state: &mut State,
    pattern: Value,
    Rest(arguments): Rest<minijinja::value::ValueOrKwargs>,
) -> Result<Value, Error> {
    let names_fields = pattern.as_str().is_some_and(|pattern| pattern.contains("%("));
    let printable = |value: Value| if value.is_number() || names_fields { Ok(value) } else { string(state, value) };
    let arguments =
        [pattern].into_iter().chain(Rest(arguments).into_values()).map(printable).collect::<Result<Vec<_>, _>>()?;
    Value::from_function(filters::format).call(state, &arguments)
}

/// Takes its length first, as Jinja's does.
fn truncate(state: &mut State, value: &Value, length: Option<usize>, named: Kwargs) -> Result<Value, Error> {
    let given = named.args().map(|name| Ok((name, named.get::<Value>(name)?))).collect::<Result<Vec<_>, Error>>()?;
    let all = Kwargs::from_iter(given.into_iter().chain(length.map(|length| ("length", length.into()))));
    minijinja_contrib::filters::truncate(state, value, all)
}

/// Follows fields for as long as they exist, so that one guard covers a whole path.
fn dig(value: Value, fields: Rest<String>) -> Value {
    fields.iter().fold(value, |holder, field| holder.get_attr(field).unwrap_or_default())
}

/// Requires each element to have each of some paths, such as `a.b,c`. Null, as a failure leaves it, is let through.
fn having(items: Value, paths: &str) -> Result<Value, Error> {
    let field = |holder: Value, name: &str| match name.parse() {
        _ if holder.is_none() => Some(holder),
        Ok(index) => holder.get_item_by_index(index).ok().filter(|found| !found.is_undefined()),
        Err(_) => holder.get_attr(name).ok().filter(|found| !found.is_undefined()),
    };
    for (index, item) in items.try_iter()?.enumerate() {
        if let Some(path) =
            paths.split(',').map(str::trim).find(|path| path.split('.').try_fold(item.clone(), field).is_none())
        {
            let remedy = format!("if it may be absent, first add `| selectattr('{path}', 'defined')`");
            return Err(invalid(format!("element {index} has no field `{path}`; {remedy}")));
        }
    }
    Ok(items)
}

/// A key is found without going through the object.
fn searched(state: &State, value: Value) -> Result<Value, Error> {
    if value.kind() == ValueKind::Map { Ok(value) } else { charged(state, value) }
}

fn string(state: &State, value: Value) -> Result<Value, Error> {
    if value.as_str().is_some() {
        return Ok(value);
    }
    Ok(text(state, &defined(value)?)?.into_owned().into())
}

fn join(
    state: &State,
    items: &Value,
    joiner: Option<&str>,
    attribute: Option<&str>,
    named: Kwargs,
) -> Result<String, Error> {
    let joiner = joiner.or(named.get("d")?).unwrap_or_default();
    let attribute = attribute.or(named.get("attribute")?);
    named.assert_all_used()?;
    let mut joined = String::new();
    for (position, item) in items.try_iter()?.checked().enumerate() {
        let mut path = attribute.into_iter().flat_map(|path| path.split('.'));
        let item = defined(path.try_fold(item?, |holder, name| holder.get_attr(name))?)?;
        let pieces = [if position == 0 { "" } else { joiner }, &text(state, &item)?];
        charge_bytes(state, pieces[0].len() + pieces[1].len())?;
        joined.extend(pieces);
    }
    Ok(joined)
}

fn most_common(state: &State, items: &Value) -> Result<Value, Error> {
    let items = normalized(state, items)?;
    let items = data::as_list(&items)
        .ok_or_else(|| invalid(format!("`most_common` needs a list, not {}", data::kind(&items))))?;
    let mut counts = IndexMap::new();
    for item in items.iter().filter(|item| !item.is_none()) {
        counts.entry(data::identity(item)).or_insert((item, 0)).1 += 1;
    }
    // Of equal counts `max_by_key` takes the last, which in reverse is the earliest.
    Ok(counts.values().rev().max_by_key(|(_, count)| *count).map_or_else(data::null, |(item, _)| (*item).clone()))
}

fn regex_search(state: &State, text: &str, pattern: &str) -> Result<Value, Error> {
    static COMPILED: LazyLock<Cache<String, Arc<Regex>>> = LazyLock::new(|| Cache::new(REGEXES_KEPT));
    refuse_if_quick(state)?;
    charge_bytes(state, 8 * text.len())?;
    let regex = COMPILED
        .get_or_insert_with(pattern, || RegexBuilder::new(pattern).size_limit(4 << 20).build().map(Arc::new))
        .map_err(|error| invalid(format!("`regex_search` has an invalid pattern: {error}")))?;
    Ok(regex.find(text).map_or_else(data::null, |found| found.as_str().into()))
}

fn from_json(state: &State, text: &str) -> Result<Value, Error> {
    charge_bytes(state, 8 * text.len())?;
    data::parse(text).map_err(|error| invalid(format!("`from_json` was given text that is not JSON: {error}")))
}
