//! The template engine's settings and our filters.

use std::borrow::Cow;
use std::sync::LazyLock;

use fanfold_common::action::percent_encode;
use fanfold_common::failure::Code;
use indexmap::IndexMap;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Kwargs;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, UndefinedBehavior};
use parking_lot::Mutex;
use regex::{Regex, RegexBuilder};
use rustc_hash::FxHashMap;

use crate::language::data::{self, Value};

/// A unit of fuel pays for one instruction or for this many bytes.
const BYTES_PER_FUEL: usize = 64;
pub const BASE_FUEL: u64 = 2_000_000;
pub const MOST_FUEL: u64 = 32_000_000;
const REGEXES_KEPT: usize = 64;

/// What happens to a value as it is placed in text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quoting {
    None,
    Percent,
}

pub fn get(quoting: Quoting) -> &'static Environment<'static> {
    static PLAIN: LazyLock<Environment> = LazyLock::new(|| build(Quoting::None));
    static PERCENT: LazyLock<Environment> = LazyLock::new(|| build(Quoting::Percent));
    match quoting {
        Quoting::None => &PLAIN,
        Quoting::Percent => &PERCENT,
    }
}

pub fn syntax() -> SyntaxConfig {
    SyntaxConfig::builder().keep_trailing_newline(true).build().expect("the default delimiters are valid")
}

fn build(quoting: Quoting) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax());
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(BASE_FUEL));
    environment.set_recursion_limit(100);
    environment.remove_global("debug");
    environment.set_formatter(move |output, state, value| {
        let text = text(state, value)?;
        Ok(match quoting {
            Quoting::None => output.write_str(&text),
            Quoting::Percent => write!(output, "{}", percent_encode(&text)),
        }?)
    });
    environment.add_filter("_defined", defined);
    environment.add_filter("_settled", settled);
    environment.add_filter("_not_text", not_text);
    environment.add_filter("string", string);
    environment.add_filter("join", join);
    environment.add_filter("most_common", most_common);
    environment.add_filter("regex_search", regex_search);
    environment.add_filter("from_json", from_json);
    environment
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}

fn charge_bytes(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(1 + (bytes / BYTES_PER_FUEL) as u64)
}

/// Fails on an undefined value, except for that of `a if b` without an `else`, which becomes null.
pub fn defined(value: Value) -> Result<Value, Error> {
    if !value.is_undefined() {
        return Ok(value);
    }
    get(Quoting::None).empty_state().format(value).map(|_| data::null())
}

fn not_text(value: Value) -> Result<Value, Error> {
    match value.as_str() {
        Some(_) => Err(invalid(
            "text is compared with a number; declare the field's `type` under `input`, or add `| float`".into(),
        )),
        None => Ok(value),
    }
}

fn settled(state: &State, value: &Value) -> Result<Value, Error> {
    let (_, fuel_left) = state.fuel_levels().unwrap_or((0, BASE_FUEL));
    let settled = data::settle(&defined(value.clone())?, fuel_left as usize * BYTES_PER_FUEL);
    let settled = settled.map_err(|failure| match failure.code {
        Code::TooLarge => Error::from(ErrorKind::OutOfFuel),
        _ => invalid(failure.message),
    })?;
    charge_bytes(state, data::bytes(&settled) * 4).map(|()| settled)
}

fn text<'v>(state: &State, value: &'v Value) -> Result<Cow<'v, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        // The formatter sees only the harmless kind of undefined, and `defined` must not be re-entered from it.
        None if value.is_undefined() => Ok("".into()),
        None => Ok(data::text(&settled(state, value)?).into_owned().into()),
    }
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
    let items = settled(state, items)?;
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
    static COMPILED: LazyLock<Mutex<FxHashMap<String, Regex>>> = LazyLock::new(Mutex::default);
    charge_bytes(state, 8 * text.len())?;
    let mut compiled = COMPILED.lock();
    if !compiled.contains_key(pattern) {
        let regex = RegexBuilder::new(pattern).size_limit(4 << 20).build();
        let regex = regex.map_err(|error| invalid(format!("`regex_search` has an invalid pattern: {error}")))?;
        if compiled.len() == REGEXES_KEPT {
            compiled.clear();
        }
        compiled.insert(pattern.into(), regex);
    }
    Ok(compiled[pattern].find(text).map_or_else(data::null, |found| found.as_str().into()))
}

fn from_json(state: &State, text: &str) -> Result<Value, Error> {
    charge_bytes(state, 8 * text.len())?;
    data::parse(text).map_err(|error| invalid(format!("`from_json` was given text that is not JSON: {error}")))
}
