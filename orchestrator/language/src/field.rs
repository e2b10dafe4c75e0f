//! The typed values that a workflow's keys hold, whether written in the file or rendered from a template.

use std::num::NonZeroU32;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use fanfold_common::action::{Method, Parse};
use fanfold_common::failure::{Code, Failure};
use minijinja::value::ValueKind;
use schemars::{Schema, json_schema};
use strum::VariantNames;

use super::data::{Missing, Value};
use super::template::{Expr, Names};
use super::{cell, data};

pub trait Typed: Clone {
    /// Completes "it must be …".
    fn expected() -> String;
    fn from_value(value: &Value) -> Option<Self>;
    fn schema() -> Schema;

    /// Refuses a rendered value that has a reading as this type, but surely not the one that was meant.
    fn check(_value: &Value) -> Result<(), Failure> {
        Ok(())
    }
}

/// A key whose value is checked with the workflow if it is written out, and when it is rendered if it is a template.
#[derive(Debug)]
pub enum Field<T> {
    Fixed(T),
    Rendered { key: &'static str, expr: Expr },
}

impl<T: Typed> Field<T> {
    pub fn get(&self, scope: &dyn Names) -> Result<T, Failure> {
        match self {
            Self::Fixed(value) => Ok(value.clone()),
            Self::Rendered { key, expr } => {
                let value = expr.render(scope)?;
                T::check(&value)?;
                T::from_value(&value).ok_or_else(|| Failure::new(Code::InvalidAction, mismatch::<T>(key, &value)))
            }
        }
    }

    pub fn optional(field: &Option<Self>, scope: &dyn Names) -> Result<Option<T>, Failure> {
        field.as_ref().map(|field| field.get(scope)).transpose()
    }

    pub fn fixed(&self) -> Option<&T> {
        match self {
            Self::Fixed(value) => Some(value),
            Self::Rendered { .. } => None,
        }
    }
}

pub fn mismatch<T: Typed>(key: &str, value: &Value) -> String {
    let found = match value.kind() {
        ValueKind::String | ValueKind::Number if data::bytes(value) < 60 => format!("`{}`", data::text(value)),
        _ => data::kind(value).into(),
    };
    format!("`{key}` must be {}, not {found}", T::expected())
}

/// Implements [`Typed`] from its three parts.
macro_rules! typed {
    ($type:ty, $expected:expr, $schema:tt, $from_value:expr) => {
        impl $crate::field::Typed for $type {
            fn expected() -> String {
                $expected.into()
            }

            fn from_value(value: &$crate::data::Value) -> Option<Self> {
                let convert: fn(&$crate::data::Value) -> Option<Self> = $from_value;
                convert(value)
            }

            fn schema() -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}
pub(super) use typed;

/// Implements [`Typed`] for an enum whose variants are words.
macro_rules! words {
    ($($type:ty),*) => {$(
        $crate::field::typed!(
            $type,
            format!("one of `{}`", <$type>::VARIANTS.join("`, `")),
            { "enum": <$type>::VARIANTS },
            |value| value.as_str()?.parse().ok()
        );
    )*};
}
pub(super) use words;

words!(Method, Parse);

/// A number may come as text, since table cells and `--set` hold nothing else.
pub fn number<T: FromStr>(value: &Value) -> Option<T> {
    let text = matches!(value.kind(), ValueKind::Number | ValueKind::String).then(|| data::text(value))?;
    text.trim().trim_end_matches(".0").parse().ok()
}

typed!(Value, "a value", true, |value| Some(value.clone()));
typed!(String, "text", { "type": ["string", "number", "boolean"] }, |value| Some(data::text(value).into()));
typed!(Arc<str>, "a name", { "type": "string" }, |value| value.to_str().filter(|name| !name.is_empty()));
typed!(usize, "a whole number", { "type": "integer", "minimum": 0 }, number);
typed!(NonZeroU32, "a whole number from 1 up", { "type": "integer", "minimum": 1 }, number);
typed!(u16, "an HTTP status", { "type": "integer", "minimum": 100, "maximum": 599 }, |value| {
    number(value).filter(|status| (100..600).contains(status))
});
// To humantime `5M` is five months, which is far more likely a slip for minutes.
typed!(Duration, "a duration with a unit, such as `300ms`, `2s` or `5m`", { "type": "string", "pattern": "^[0-9]" }, |value| {
    humantime::parse_duration(value.as_str().filter(|text| !text.contains('M'))?.trim()).ok()
});

impl Typed for bool {
    fn expected() -> String {
        "true or false".into()
    }

    fn from_value(value: &Value) -> Option<Self> {
        Some(value.is_true())
    }

    fn schema() -> Schema {
        json_schema!({ "type": "boolean" })
    }

    fn check(value: &Value) -> Result<(), Failure> {
        cell::check_test(value).map_err(|cause| Failure::new(Code::Template, cause))
    }
}

/// A list, kept whole and shared.
#[derive(Clone, Debug)]
pub struct Items(Value);

impl Items {
    pub fn as_slice(&self) -> &[Value] {
        data::as_list(&self.0).unwrap_or_default()
    }

    pub fn own_memory(&self) -> usize {
        data::own_memory(&self.0)
    }

    pub fn missing(&self) -> Missing {
        data::missing(&self.0)
    }
}

typed!(Items, "a list", { "type": "array" }, |value| data::as_list(value).map(|_| Items(value.clone())));

/// An object whose values are taken as text, in order.
#[derive(Clone, Debug, Default)]
pub struct Pairs(pub Vec<(String, String)>);

typed!(Pairs, "a map of names to values", { "type": "object" }, |value| {
    let pairs = data::as_object(value)?.iter().map(|(name, value)| (name.to_string(), data::text(value).into()));
    Some(Pairs(pairs.collect()))
});

#[derive(Clone, Debug)]
pub struct Command(pub Vec<String>);

typed!(Command, "a list of a program and its arguments, such as `[wc, -w]`", { "type": "array", "minItems": 1 }, |value| {
    Vec::from_value(value).filter(|words| data::as_list(value).is_some() && !words.is_empty()).map(Command)
});

/// A list, or one value standing for a list of one.
impl<T: Typed> Typed for Vec<T> {
    fn expected() -> String {
        format!("a list, with {} in each place", T::expected())
    }

    fn from_value(value: &Value) -> Option<Self> {
        data::as_list(value).unwrap_or(std::slice::from_ref(value)).iter().map(T::from_value).collect()
    }

    fn schema() -> Schema {
        json_schema!({ "anyOf": [{ "type": "array", "items": T::schema() }, T::schema()] })
    }
}
