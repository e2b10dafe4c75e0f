//! JSON values as templates see them.
//!
//! A value is parsed once and then shared. Lists and objects know their own size and depth, so passing a large result
//! on, or checking it against a limit, costs nothing.

mod memory;
mod parse;

use std::borrow::Cow;
use std::sync::Arc;

use fanfold_common::failure::{Code, Failure};
use fanfold_common::limits::{MIB, VALUE_DEPTH};
use fanfold_common::to_json;
use indexmap::IndexMap;
pub use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectExt, ObjectRepr, ValueKind};

pub use self::memory::{memory_to_parse, own_memory};
pub(super) use self::parse::{Parsed, visit_scalars};
pub use self::parse::{parse, parse_stored};

pub type Fields = IndexMap<Arc<str>, Value>;

#[derive(Clone, Copy, Debug)]
struct Extent {
    /// Roughly the length of the value's JSON.
    bytes: usize,
    depth: usize,
    /// What it costs to go once through its longest text, list or object, in bytes of text.
    widest: usize,
}

/// A member of a list or an object takes about as long to visit as this much text.
const MEMBER_COST: usize = 10;

impl Extent {
    fn of(value: &Value) -> Self {
        let known = || {
            let of_list = value.downcast_object_ref::<List>().map(|list| list.extent);
            of_list.or_else(|| value.downcast_object_ref::<Map>().map(|map| map.extent))
        };
        match value.as_str() {
            Some(text) => Self { bytes: text.len() + 2, depth: 0, widest: text.len() },
            None => known().unwrap_or(Self { bytes: 4, depth: 0, widest: 0 }),
        }
    }

    fn around<'v>(members: impl Iterator<Item = (usize, &'v Value)>) -> Self {
        members.zip(1..).fold(Self { bytes: 2, depth: 1, widest: 0 }, |whole, ((label_bytes, member), count)| {
            let member = Self::of(member);
            let bytes = whole.bytes.saturating_add(member.bytes).saturating_add(label_bytes + 1);
            let widest = whole.widest.max(member.widest).max(count * MEMBER_COST);
            Self { bytes, depth: whole.depth.max(member.depth + 1), widest }
        })
    }
}

#[derive(Debug)]
struct List {
    items: Vec<Value>,
    extent: Extent,
    missing: Missing,
}

/// The elements that a list or object would also have, had the steps that were to give them not failed. A vote counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Missing {
    pub count: usize,
    /// Whether there may be more than `count`, as when a fan-out failed as a whole.
    pub is_uncounted: bool,
}

impl std::ops::Add for Missing {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { count: self.count.saturating_add(other.count), is_uncounted: self.is_uncounted || other.is_uncounted }
    }
}

#[derive(Debug)]
struct Map {
    fields: Fields,
    extent: Extent,
    missing: Missing,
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
    Value::from_object(List { items, extent, missing: Missing::default() })
}

pub fn missing(value: &Value) -> Missing {
    let of_map = || value.downcast_object_ref::<Map>().map(|map| map.missing);
    value.downcast_object_ref::<List>().map(|list| list.missing).or_else(of_map).unwrap_or_default()
}

/// Anything but a list or an object is left as it is.
pub fn with_missing(value: Value, missing: Missing) -> Value {
    if let Some(map) = value.downcast_object_ref::<Map>().filter(|map| map.missing != missing) {
        return Value::from_object(Map { fields: map.fields.clone(), extent: map.extent, missing });
    }
    match value.downcast_object_ref::<List>().filter(|list| list.missing != missing) {
        Some(list) => Value::from_object(List { items: list.items.clone(), extent: list.extent, missing }),
        None => value,
    }
}

pub fn object(fields: Fields) -> Value {
    let extent = Extent::around(fields.iter().map(|(key, value)| (key.len() + 3, value)));
    Value::from_object(Map { fields, extent, missing: Missing::default() })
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

pub(crate) fn widest(value: &Value) -> usize {
    Extent::of(value).widest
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
    if let Some(items) = as_list(value) {
        return format!("[{}]", Vec::from_iter(items.iter().map(identity)).join(","));
    }
    let Some(fields) = as_object(value) else { return to_json(value).get().into() };
    let mut fields = Vec::from_iter(fields.iter().map(|(key, field)| format!("{key:?}:{}", identity(field))));
    fields.sort_unstable();
    format!("{{{}}}", fields.join(","))
}

/// For checking against a schema. An integer past 64 bits becomes the nearest float.
pub fn to_serde(value: &Value) -> serde_json::Value {
    serde_json::to_value(value).or_else(|_| serde_json::from_str(to_json(value).get())).unwrap_or_default()
}

/// The integer that some digits spell, if 128 bits can hold it.
pub fn integer(digits: &str) -> Option<Value> {
    (digits.parse::<i64>().map(Value::from))
        .or_else(|_| digits.parse::<u64>().map(Value::from))
        .or_else(|_| digits.parse::<i128>().map(Value::from))
        .or_else(|_| digits.parse::<u128>().map(Value::from))
        .ok()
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
pub fn normalize(value: &Value, limit: usize) -> Result<Value, Failure> {
    within(Normalizer { limit, spent: 0 }.normalize(value, 0)?, limit)
}

struct Normalizer {
    limit: usize,
    spent: usize,
}

impl Normalizer {
    fn normalize(&mut self, value: &Value, depth: usize) -> Result<Value, Failure> {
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
                members()?.map(|item| self.normalize(&item, depth + 1)).collect::<Result<_, _>>().map(list)
            }
            ValueKind::Map => {
                let field = |key: Value| {
                    let member = self.normalize(&value.get_item(&key).unwrap_or_default(), depth + 1)?;
                    Ok((text(&self.normalize(&key, depth + 1)?).into(), member))
                };
                members()?.map(field).collect::<Result<_, _>>().map(object)
            }
            ValueKind::Undefined => Err(not_json("an undefined value")),
            ValueKind::Invalid => Err(not_json(&value.to_string())),
            _ => Err(not_json("something that is not JSON")),
        }
    }
}
