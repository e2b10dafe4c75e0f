//! The template engine's settings, and how it prints and pays for values.

use std::borrow::Cow;
use std::sync::OnceLock;

use fanfold_common::action::percent_encode;
use fanfold_common::failure::Code;
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, UndefinedBehavior};

use crate::data;
use crate::data::Value;
use crate::rules::Rules;

/// A unit of fuel pays for one instruction or for this many bytes.
const BYTES_PER_FUEL: usize = 64;
/// Every template is first tried with this little.
const QUICK_FUEL: u64 = 2000;
pub const BASE_FUEL: u64 = 2_000_000;
pub const MOST_FUEL: u64 = 32_000_000;

/// The function that is called at each turn of a loop, and at each call of a macro.
pub const CHECKPOINT: &str = "_checkpoint";

/// What happens to a value as it is placed in text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Quoting {
    None,
    Percent,
}

pub fn get(quoting: Quoting, rules: Rules) -> &'static Environment<'static> {
    static BUILT: [[OnceLock<Environment>; 2]; 2] = [const { [const { OnceLock::new() }; 2] }; 2];
    BUILT[quoting as usize][rules as usize].get_or_init(|| build(quoting, rules))
}

pub fn plain() -> &'static Environment<'static> {
    get(Quoting::None, Rules::Current)
}

pub fn syntax() -> SyntaxConfig {
    SyntaxConfig::builder().keep_trailing_newline(true).build().expect("the default delimiters are valid")
}

fn build(quoting: Quoting, rules: Rules) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax());
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(QUICK_FUEL));
    environment.add_function(CHECKPOINT, || false);
    environment.set_recursion_limit(100);
    environment.remove_global("debug");
    environment.set_formatter(move |output, state, value| {
        let text = text(state, value)?;
        Ok(match quoting {
            Quoting::None => output.write_str(&text),
            Quoting::Percent => write!(output, "{}", percent_encode(&text)),
        }?)
    });
    super::filters::add_all(&mut environment, quoting);
    super::conditions::add_all(&mut environment, rules);
    super::numbers::add_all(&mut environment);
    environment
}

pub fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause)
}

pub fn charge_bytes(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(1 + (bytes / BYTES_PER_FUEL) as u64)
}

/// For work whose time cannot be told from the size of its arguments.
pub fn refuse_if_quick(state: &State) -> Result<(), Error> {
    match state.env().fuel() {
        Some(QUICK_FUEL) => Err(ErrorKind::OutOfFuel.into()),
        _ => Ok(()),
    }
}

/// Fails on an undefined value, except for that of `a if b` without an `else`, which becomes null.
pub fn defined(value: Value) -> Result<Value, Error> {
    if !value.is_undefined() {
        return Ok(value);
    }
    plain().empty_state().format(value).map(|_| data::null())
}

/// Pays for going through all of a value.
pub fn charged(state: &State, value: Value) -> Result<Value, Error> {
    charge_bytes(state, data::bytes_up_to(&value, affordable_bytes(state))).map(|()| value)
}

fn affordable_bytes(state: &State) -> usize {
    state.fuel_levels().map_or(BASE_FUEL, |(_, left)| left) as usize * BYTES_PER_FUEL
}

pub fn normalized(state: &State, value: &Value) -> Result<Value, Error> {
    let normalized = data::normalize(&defined(value.clone())?, affordable_bytes(state));
    let normalized = normalized.map_err(|failure| match failure.code {
        Code::TooLarge => Error::from(ErrorKind::OutOfFuel),
        _ => invalid(failure.message),
    })?;
    charge_bytes(state, data::bytes(&normalized) * 4).map(|()| normalized)
}

pub fn text<'v>(state: &State, value: &'v Value) -> Result<Cow<'v, str>, Error> {
    match value.as_str() {
        Some(text) => Ok(text.into()),
        // The formatter sees only the harmless kind of undefined, and `defined` must not be re-entered from it.
        None if value.is_undefined() => Ok("".into()),
        None => Ok(data::text(&normalized(state, value)?).into_owned().into()),
    }
}
