use strum::VariantNames;

use super::data::{self, Fields, Value};
use super::field::words;

/// How the contributions to a shared key are combined.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Reducer {
    Append,
    Concat,
    Merge,
    Sum,
    Last,
}

words!(Reducer);

/// A shared key's value so far.
pub enum Reduction {
    Append(Vec<Value>),
    Concat(Vec<Value>),
    Merge(Fields),
    /// Integers are added exactly for as long as no float has come.
    Integers(i128),
    Floats(f64),
    Last(Value),
}

impl Reduction {
    pub fn new(reducer: Reducer) -> Self {
        match reducer {
            Reducer::Append => Self::Append(Vec::new()),
            Reducer::Concat => Self::Concat(Vec::new()),
            Reducer::Merge => Self::Merge(Fields::new()),
            Reducer::Sum => Self::Integers(0),
            Reducer::Last => Self::Last(data::null()),
        }
    }

    /// The error is what the contribution should have been.
    pub fn add(&mut self, contribution: &Value) -> Result<(), &'static str> {
        let float = || f64::try_from(contribution.clone()).ok().filter(|_| contribution.is_number()).ok_or("a number");
        match self {
            Self::Append(items) => items.push(contribution.clone()),
            Self::Last(last) => *last = contribution.clone(),
            _ if contribution.is_none() => {}
            Self::Concat(items) => items.extend_from_slice(data::as_list(contribution).ok_or("a list")?),
            Self::Merge(fields) => fields.extend(data::as_object(contribution).ok_or("an object")?.clone()),
            Self::Integers(sum) if contribution.is_integer() => {
                let next = i128::try_from(contribution.clone()).ok().and_then(|term| sum.checked_add(term));
                *sum = next.ok_or("a number that keeps the sum in range")?;
            }
            Self::Integers(sum) => {
                *self = Self::Floats(*sum as f64);
                self.add(contribution)?;
            }
            Self::Floats(sum) => {
                *sum = Some(*sum + float()?)
                    .filter(|sum| sum.is_finite())
                    .ok_or("a number that keeps the sum in range")?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Value {
        match self {
            Self::Append(items) | Self::Concat(items) => data::list(items),
            Self::Merge(fields) => data::object(fields),
            Self::Integers(sum) => i64::try_from(sum).map_or(sum.into(), Value::from),
            Self::Floats(sum) => sum.into(),
            Self::Last(last) => last,
        }
    }
}
