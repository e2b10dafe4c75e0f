//! From JSON or YAML to a value.

use std::fmt;
use std::sync::Arc;

use fanfold_common::failure::{Code, Failure};
use indexmap::IndexMap;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{Fields, Value, as_list, as_object, integer, list, object, too_deep, within};

pub fn parse(json: &str) -> serde_json::Result<Value> {
    let Parsed(value) = serde_json::from_str(json)?;
    // `serde_json` rounds an integer that is past 64 bits to a float, so such a document is read again, more slowly.
    if has_huge_float(&value) { parse_exactly(serde_json::from_str(json)?) } else { Ok(value) }
}

fn has_huge_float(value: &Value) -> bool {
    match (as_list(value), as_object(value)) {
        (Some(items), _) => items.iter().any(has_huge_float),
        (_, Some(fields)) => fields.values().any(has_huge_float),
        _ if !value.is_number() || value.is_integer() => false,
        _ => f64::try_from(value.clone()).is_ok_and(|float| float.abs() >= i64::MAX as f64),
    }
}

/// An integer that is past even 128 bits keeps its digits as text.
fn parse_exactly(json: &RawValue) -> serde_json::Result<Value> {
    let text = json.get();
    if text.starts_with('[') {
        let items: Vec<&RawValue> = serde_json::from_str(text)?;
        items.into_iter().map(parse_exactly).collect::<Result<_, _>>().map(list)
    } else if text.starts_with('{') {
        let fields: IndexMap<Arc<str>, &RawValue> = serde_json::from_str(text)?;
        fields.into_iter().map(|(key, field)| Ok((key, parse_exactly(field)?))).collect::<Result<_, _>>().map(object)
    } else if text.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit()) {
        Ok(integer(text).unwrap_or_else(|| text.into()))
    } else {
        serde_json::from_str(text).map(|Parsed(value)| value)
    }
}

/// Parses stored JSON. It is well formed, but may be too deep, or hold a number or an escape that is out of range.
pub fn parse_stored(json: &str) -> Result<Value, Failure> {
    let unusable = |error: serde_json::Error| match error.to_string() {
        cause if cause.starts_with("recursion limit") => too_deep(),
        cause => Failure::new(Code::InvalidOutput, format!("the JSON cannot be used: {cause}")),
    };
    within(parse(json).map_err(unusable)?, usize::MAX)
}

pub struct Parsed(pub Value);

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder).map(Self)
    }
}

struct Builder;

/// Implements a visitor's methods for scalars, by passing each as a [`Value`] to `$wrap`.
macro_rules! visit_scalars {
    ($wrap:expr) => {
        $crate::data::visit_scalars!($wrap; visit_bool bool, visit_i64 i64, visit_u64 u64, visit_i128 i128, visit_u128 u128, visit_f64 f64, visit_str &str);

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok($wrap($crate::data::null()))
        }
    };
    ($wrap:expr; $($method:ident $scalar:ty),*) => {$(
        fn $method<E>(self, scalar: $scalar) -> Result<Self::Value, E> {
            Ok($wrap(minijinja::Value::from(scalar)))
        }
    )*};
}
pub(crate) use visit_scalars;

impl<'de> Visitor<'de> for Builder {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    visit_scalars!(std::convert::identity);

    fn visit_seq<A: SeqAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut items = Vec::new();
        while let Some(Parsed(item)) = source.next_element()? {
            items.push(item);
        }
        Ok(list(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut source: A) -> Result<Value, A::Error> {
        let mut fields = Fields::new();
        while let Some((key, Parsed(value))) = source.next_entry()? {
            fields.insert(key, value);
        }
        Ok(object(fields))
    }
}
