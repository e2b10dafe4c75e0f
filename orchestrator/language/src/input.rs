//! A workflow's `input` section: the types, defaults and checks of its fields.

use std::sync::Arc;

use fanfold_common::failure::{Code, Failure};
use fanfold_common::run::DecimalMark;
use indexmap::IndexMap;
use jsonschema::Validator;
use jsonschema::error::ValidationErrorKind;

use super::cell::Readings;
use super::data::Value;
use super::rules::Rules;
use super::{cell, data};

/// Up to here a float that has no fraction is exactly the integer that was written.
const LARGEST_EXACT: f64 = (1_u64 << 53) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Required,
    Optional,
}

/// A workflow's `input` section.
#[derive(Debug, Default)]
pub struct Declared(pub IndexMap<Arc<str>, DeclaredField>);

#[derive(Debug)]
pub struct DeclaredField {
    validator: Validator,
    pub default: Option<Value>,
    /// Whether its type is integer, so that `1.0` is read as 1.
    wants_integers: bool,
    /// Whether it allows booleans beside text, and so does not say which of the two `no` is.
    is_open: bool,
}

impl DeclaredField {
    pub fn new(schema: &Value, rules: Rules) -> Result<Self, String> {
        let validator = jsonschema::validator_for(&data::to_serde(schema)).map_err(|error| error.to_string())?;
        let default = data::as_object(schema).and_then(|schema| schema.get("default")).cloned();
        let field = Self { validator, default, wants_integers: false, is_open: false };
        let wants_integers = rules == Rules::Current && field.has_type(&1.into()) && !field.has_type(&0.5.into());
        Ok(Self { wants_integers, is_open: field.fits(&true.into()), ..field })
    }

    fn fits(&self, value: &Value) -> bool {
        self.validator.is_valid(&data::to_serde(value))
    }

    fn has_type(&self, value: &Value) -> bool {
        !self.validator.iter_errors(&data::to_serde(value)).any(|error| is_wrong_type(error.kind()))
    }

    /// Whether its cells are read as numbers.
    pub fn is_number(&self) -> bool {
        self.has_type(&1.into()) && !self.has_type(&"1".into())
    }

    /// With a `mark`, a number may have a decimal comma, and its thousands parted. The error says what is in doubt.
    pub fn read_cell(&self, text: &str, mark: Option<DecimalMark>) -> Result<Option<Value>, String> {
        if let Some(mark) = mark {
            return Ok(self.read_text(Readings::of(text).under(mark)?.as_deref().unwrap_or(text)));
        }
        let value = self.read_text(text);
        let stays_text = value.as_ref().is_some_and(|value| value.as_str().is_some());
        if stays_text && text.contains(',') && self.is_number() && Readings::of(text).is_number() {
            return Err("has a comma; if that is its decimal mark add --decimal comma, or else --decimal point".into());
        }
        Ok(value)
    }

    /// Text stays text wherever the schema allows that. Otherwise it becomes what it spells. Empty means absent.
    pub fn read_text(&self, text: &str) -> Option<Value> {
        let trimmed = text.trim();
        let as_text = Value::from(text);
        if trimmed.is_empty() && self.default.is_some() {
            return None;
        }
        if self.fits(&as_text) {
            return Some(as_text);
        }
        let spellings = || {
            let whole =
                trimmed.split_once('.').filter(|(_, zeros)| self.wants_integers && zeros.bytes().all(|b| b == b'0'));
            let integer = data::integer(whole.map_or(trimmed, |(whole, _)| whole));
            // Digits alone that no integer can hold would be rounded.
            let float = cell::float(trimmed).filter(|_| trimmed.contains(['.', 'e', 'E']));
            let null = (trimmed.is_empty() || cell::is_null(trimmed)).then(data::null);
            [integer, float.map(Value::from), cell::boolean(trimmed).map(Value::from), null]
                .into_iter()
                .flatten()
                .chain(std::iter::once_with(|| data::parse(trimmed).ok()).flatten())
        };
        if let Some(value) = spellings().find(|value| self.fits(value)) {
            return Some(value);
        }
        if cell::is_null(trimmed) && self.default.is_some() && !self.has_type(&as_text) {
            return None;
        }
        // A number that is out of range should be reported as such, rather than as text.
        let mut readings = std::iter::once(as_text.clone()).chain(spellings());
        Some(readings.find(|value| self.has_type(value)).unwrap_or(as_text))
    }

    /// Nothing if the field should take its default.
    fn accept(&self, name: &str, value: &Value) -> Result<Option<Value>, Failure> {
        if let Err(error) = self.validator.validate(&data::to_serde(value)) {
            if value.is_none() && self.default.is_some() {
                return Ok(None);
            }
            let cause = if data::bytes(value) < 100 { error.to_string() } else { error.masked().to_string() };
            return Err(invalid(format!(
                "the input's `{name}{}` does not fit its schema: {cause}",
                error.instance_path()
            )));
        }
        let float = || f64::try_from(value.clone()).ok().filter(|_| value.is_number() && !value.is_integer());
        let whole = float().filter(|float| self.wants_integers && float.fract() == 0.0);
        if whole.is_some_and(|whole| whole.abs() >= LARGEST_EXACT) {
            return Err(invalid(format!("the input's `{name}` may have lost digits as a float; write all of them")));
        }
        Ok(Some(match (whole, cell::marked_text(value)) {
            (Some(whole), _) => (whole as i64).into(),
            (_, Some(text)) if !self.is_open => text.into(),
            _ => value.clone(),
        }))
    }
}

/// `anyOf` is how Pydantic writes a type that may be null.
fn is_wrong_type(kind: &ValidationErrorKind) -> bool {
    match kind {
        ValidationErrorKind::Type { .. } => true,
        ValidationErrorKind::AnyOf { context } => {
            context.iter().all(|errors| errors.iter().any(|error| is_wrong_type(error.kind())))
        }
        _ => false,
    }
}

pub(super) fn invalid(message: String) -> Failure {
    Failure::new(Code::InvalidInput, message)
}

impl Declared {
    /// Fills in defaults, and checks every declared field.
    pub fn accept(&self, input: &Value) -> Result<Value, Failure> {
        let given = data::as_object(input);
        let mut fields =
            given.ok_or_else(|| invalid(format!("the input must be an object, not {}", data::kind(input))))?.clone();
        for (name, declared) in &self.0 {
            let accepted = fields.get(name).map(|value| declared.accept(name, value)).transpose()?.flatten();
            let missing = || invalid(format!("the input has no `{name}`, which the workflow requires"));
            fields.insert(name.clone(), accepted.or_else(|| declared.default.clone()).ok_or_else(missing)?);
        }
        Ok(data::object(fields))
    }
}

/// Whether two column names are the same to a person.
pub fn same_column(a: &str, b: &str) -> bool {
    a.trim().chars().flat_map(char::to_lowercase).eq(b.trim().chars().flat_map(char::to_lowercase))
}
