//! JSON values as templates see them.
//!
//! A value is parsed once and then shared. Lists and objects know their own size and depth, so passing a large result
//! on, or checking it against a limit, costs nothing.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use fanfold_common::failure::{Code, Failure};
use fanfold_common::limits::{MIB, VALUE_DEPTH};
use fanfold_common::to_json;
use indexmap::IndexMap;
pub use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectExt, ObjectRepr, ValueKind};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

pub type Fields = IndexMap<Arc<str>, Value>;

#[derive(Clone, Copy, Debug)]
struct Extent {
    /// Roughly the length of the value's JSON.
    bytes: usize,
    depth: usize,
}

impl Extent {
    fn of(value: &Value) -> Self {
        let known = || {
            let of_list = value.downcast_object_ref::<List>().map(|list| list.extent);
            of_list.or_else(|| value.downcast_object_ref::<Map>().map(|map| map.extent))
        };
        match value.as_str() {
            Some(text) => Self { bytes: text.len() + 2, depth: 0 },
            None => known().unwrap_or(Self { bytes: 4, depth: 0 }),
        }
    }

    fn around<'v>(members: impl Iterator<Item = (usize, &'v Value)>) -> Self {
        members.fold(Self { bytes: 2, depth: 1 }, |whole, (label_bytes, member)| {
            let member = Self::of(member);
            let bytes = whole.bytes.saturating_add(member.bytes).saturating_add(label_bytes + 1);
            Self { bytes, depth: whole.depth.max(member.depth + 1) }
        })
    }
}

#[derive(Debug)]
struct List {
    items: Vec<Value>,
    extent: Extent,
}

#[derive(Debug)]
struct Map {
    fields: Fields,
    extent: Extent,
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        self.items.get(index.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items.len())
    }
}

impl Object for Map {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.fields.get(key).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.mapped_rev_key_value_enumerator(|map| {
            Box::new(map.fields.iter().map(|(key, value)| (Value::from(key.clone()), value.clone())))
        })
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(self.fields.len())
    }
}

pub fn null() -> Value {
    Value::from(())
}

pub fn list(items: Vec<Value>) -> Value {
    let extent = Extent::around(items.iter().map(|item| (0, item)));
    Value::from_object(List { items, extent })
}

pub fn object(fields: Fields) -> Value {
    let extent = Extent::around(fields.iter().map(|(key, value)| (key.len() + 3, value)));
    Value::from_object(Map { fields, extent })
}

pub fn record<const N: usize>(fields: [(&str, Value); N]) -> Value {
    object(fields.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

pub fn as_list(value: &Value) -> Option<&[Value]> {
    value.downcast_object_ref::<List>().map(|list| list.items.as_slice())
}

pub fn as_object(value: &Value) -> Option<&Fields> {
    value.downcast_object_ref::<Map>().map(|map| &map.fields)
}

pub fn bytes(value: &Value) -> usize {
    Extent::of(value).bytes
}

/// Like [`bytes`], for what a template has computed too. It stops counting once it is past `limit`.
pub fn bytes_up_to(value: &Value, limit: usize) -> usize {
    let mut total = bytes(value);
    if value.as_object().is_none() || as_list(value).is_some() || as_object(value).is_some() {
        return total;
    }
    for member in value.try_iter().into_iter().flatten() {
        let field = (value.kind() == ValueKind::Map).then(|| value.get_item(&member).unwrap_or_default());
        for part in [member].into_iter().chain(field) {
            total += size_of::<Value>() + bytes_up_to(&part, limit.saturating_sub(total));
            if total > limit {
                return total;
            }
        }
    }
    total
}

/// A string as itself, null as nothing, and anything else as JSON.
pub fn text(value: &Value) -> Cow<'_, str> {
    match value.as_str() {
        Some(text) => text.into(),
        None if value.is_none() => "".into(),
        None => String::from(Box::<str>::from(to_json(value))).into(),
    }
}

/// Text that two values share exactly when they are the same JSON, whatever the order of their keys.
pub fn identity(value: &Value) -> String {
    let mut json = to_serde(value);
    json.sort_all_objects();
    json.to_string()
}

pub fn to_serde(value: &Value) -> serde_json::Value {
    serde_json::to_value(value).unwrap_or_else(|_integer_past_64_bits| text(value).into())
}

/// What a value is, for an error message.
pub fn kind(value: &Value) -> &'static str {
    match value.kind() {
        ValueKind::None => "null",
        ValueKind::Bool => "a boolean",
        ValueKind::Number => "a number",
        ValueKind::String => "text",
        ValueKind::Map => "an object",
        _ => "a list",
    }
}

pub fn too_large(what: &str, limit: usize) -> Failure {
    Failure::new(Code::TooLarge, format!("{what} is over the limit of {} MiB", limit / MIB))
}

fn too_deep() -> Failure {
    Failure::new(Code::TooLarge, format!("a value is nested deeper than the limit of {VALUE_DEPTH} levels"))
}

pub fn within(value: Value, limit: usize) -> Result<Value, Failure> {
    match Extent::of(&value) {
        extent if extent.depth > VALUE_DEPTH => Err(too_deep()),
        extent if extent.bytes > limit => Err(too_large("a value", limit)),
        _ => Ok(value),
    }
}

/// Turns what a template computed, which may be lazy, endless or not JSON at all, into a value of this module.
pub fn settle(value: &Value, limit: usize) -> Result<Value, Failure> {
    within(Settler { limit, spent: 0 }.settle(value, 0)?, limit)
}

struct Settler {
    limit: usize,
    spent: usize,
}

impl Settler {
    fn settle(&mut self, value: &Value, depth: usize) -> Result<Value, Failure> {
        let not_json = |what: &str| Failure::new(Code::Template, format!("the result holds {what}"));
        self.spent = self.spent.saturating_add(bytes(value));
        if self.spent > self.limit {
            return Err(too_large("a template's result", self.limit));
        }
        if depth > VALUE_DEPTH {
            return Err(too_deep());
        }
        let members = || value.try_iter().map_err(|error| not_json(&error.to_string()));
        match value.kind() {
            _ if as_list(value).is_some() || as_object(value).is_some() => Ok(value.clone()),
            ValueKind::Number if !value.is_integer() && !f64::try_from(value.clone()).is_ok_and(f64::is_finite) => {
                Err(not_json("a number that is not finite, as from a division by zero"))
            }
            ValueKind::None | ValueKind::Bool | ValueKind::Number | ValueKind::String => Ok(value.clone()),
            ValueKind::Seq | ValueKind::Iterable => {
                members()?.map(|item| self.settle(&item, depth + 1)).collect::<Result<_, _>>().map(list)
            }
            ValueKind::Map => {
                let field = |key: Value| {
                    let member = self.settle(&value.get_item(&key).unwrap_or_default(), depth + 1)?;
                    Ok((text(&self.settle(&key, depth + 1)?).into(), member))
                };
                members()?.map(field).collect::<Result<_, _>>().map(object)
            }
            ValueKind::Undefined => Err(not_json("an undefined value")),
            ValueKind::Invalid => Err(not_json(&value.to_string())),
            _ => Err(not_json("something that is not JSON")),
        }
    }
}

pub fn parse(json: &str) -> serde_json::Result<Value> {
    serde_json::from_str(json).map(|Parsed(value)| value)
}

/// Parses stored JSON. It is well formed, but may be too deep, or hold a number or an escape that is out of range.
pub fn parse_stored(json: &str) -> Result<Value, Failure> {
    let unusable = |error: serde_json::Error| match error.to_string() {
        cause if cause.starts_with("recursion limit") => too_deep(),
        cause => Failure::new(Code::InvalidOutput, format!("the JSON cannot be used: {cause}")),
    };
    within(parse(json).map_err(unusable)?, usize::MAX)
}

pub(super) struct Parsed(pub Value);

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Builder).map(Self)
    }
}

struct Builder;

/// Implements a visitor's methods for scalars, by passing each as a [`Value`] to `$wrap`.
macro_rules! visit_scalars {
    ($wrap:expr) => {
        $crate::language::data::visit_scalars!($wrap; visit_bool bool, visit_i64 i64, visit_u64 u64, visit_f64 f64, visit_str &str);

        fn visit_unit<E>(self) -> Result<Self::Value, E> {
            Ok($wrap($crate::language::data::null()))
        }
    };
    ($wrap:expr; $($method:ident $scalar:ty),*) => {$(
        fn $method<E>(self, scalar: $scalar) -> Result<Self::Value, E> {
            Ok($wrap(minijinja::Value::from(scalar)))
        }
    )*};
}
pub(super) use visit_scalars;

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
