//! Text that stands for a value: a table's cell, or what `--set` gives.
//!
//! Until a workflow declares its type, a cell is text. One that spells a boolean or a number is marked, so that a
//! template which takes it for one is refused rather than quietly wrong. The mark is MiniJinja's "safe" flag: it
//! follows the text through lists, steps and filters, and such a cell has nothing to escape.

use std::sync::LazyLock;

use fanfold_common::run::DecimalMark;
use regex::Regex;

use super::data::Value;

const TRUE: [&str; 7] = ["true", "yes", "1", "t", "y", "on", "1.0"];
const FALSE: [&str; 7] = ["false", "no", "0", "f", "n", "off", "0.0"];
/// What databases, pandas and R write for a missing value.
const NULL: [&str; 4] = ["null", "nan", "na", r"\N"];
/// These may part the thousands, whatever the decimal mark.
const SPACERS: &str = " \u{a0}\u{202f}'";

fn is_one_of(text: &str, spellings: &[&str]) -> bool {
    spellings.iter().any(|spelling| text.trim().eq_ignore_ascii_case(spelling))
}

pub fn boolean(text: &str) -> Option<bool> {
    [(TRUE, true), (FALSE, false)].into_iter().find(|(spellings, _)| is_one_of(text, spellings)).map(|(_, truth)| truth)
}

pub fn is_null(text: &str) -> bool {
    is_one_of(text, &NULL)
}

pub fn float(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|float: &f64| float.is_finite())
}

pub fn marked(cell: &Value) -> Value {
    match cell.as_str().filter(|text| float(text).is_some() || boolean(text).is_some()) {
        Some(text) => Value::from_safe_string(text.into()),
        None => cell.clone(),
    }
}

/// The text of a value, if it is a marked cell.
pub fn marked_text(value: &Value) -> Option<&str> {
    value.as_str().filter(|_| value.is_safe())
}

/// The number that a marked cell spells.
pub fn number(value: &Value) -> Option<f64> {
    marked_text(value).and_then(float)
}

/// Refuses to take a cell for true or false by whether it is empty, when it spells one of the two.
pub fn check_test(value: &Value) -> Result<(), String> {
    match marked_text(value).filter(|text| boolean(text).is_some()) {
        Some(text) => Err(format!(
            "`{text}` is tested, but it is text, and all text counts as true; declare its field under `input` with \
             `type: boolean`, or with `type: string` if it is only text, or compare it, as in `== '{text}'`"
        )),
        None => Ok(()),
    }
}

/// A number with a decimal comma or with its thousands parted, as JSON would write it under each decimal mark.
pub struct Readings {
    with_point: Option<String>,
    with_comma: Option<String>,
    has_comma: bool,
}

impl Readings {
    pub fn of(text: &str) -> Self {
        static WITH_POINT: LazyLock<Regex> = LazyLock::new(|| pattern('.', ','));
        static WITH_COMMA: LazyLock<Regex> = LazyLock::new(|| pattern(',', '.'));
        let text = text.trim();
        let read = |pattern: &Regex, decimal: char, thousands: char| {
            let is_kept = |c: &char| *c != thousands && !SPACERS.contains(*c);
            let rewritten = text.chars().filter(is_kept).map(|c| if c == decimal { '.' } else { c });
            pattern.is_match(text).then(|| rewritten.collect())
        };
        Self {
            with_point: read(&WITH_POINT, '.', ','),
            with_comma: read(&WITH_COMMA, ',', '.'),
            has_comma: text.contains(','),
        }
    }

    pub fn is_number(&self) -> bool {
        self.with_point.is_some() || self.with_comma.is_some()
    }

    /// The decimal mark of its column, if it can be read with only one.
    pub fn evidence(&self) -> Option<DecimalMark> {
        match (&self.with_point, &self.with_comma) {
            (Some(_), None) => Some(DecimalMark::Point),
            (None, Some(_)) => Some(DecimalMark::Comma),
            _ => None,
        }
    }

    /// Nothing if it is no number. The error says how it is ambiguous.
    pub fn under(self, mark: DecimalMark) -> Result<Option<String>, String> {
        match (self.with_point, self.with_comma, mark) {
            (Some(point), Some(comma), DecimalMark::Unknown) if point != comma => {
                Err(format!("could be {point} or {comma}; say which with --decimal point or --decimal comma"))
            }
            (point, comma, DecimalMark::Comma) => Ok(comma.or(point)),
            (point, comma, DecimalMark::CommaOrPoint) if self.has_comma => Ok(comma.or(point)),
            (point, comma, _) => Ok(point.or(comma)),
        }
    }
}

fn pattern(decimal: char, thousands: char) -> Regex {
    let whole = format!("[0-9]*|[1-9][0-9]{{0,2}}(?:(?:[{thousands}][0-9]{{3}})+|(?:[{SPACERS}][0-9]{{3}})+)");
    Regex::new(&format!("^[+-]?(?:{whole})(?:[{decimal}][0-9]+)?(?:[eE][+-]?[0-9]+)?$")).expect("the pattern is valid")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lone_mark_before_three_digits_is_ambiguous() {
        for (text, number) in [
            ("12,5", "12.5"),
            ("-12.5", "-12.5"),
            ("0,125", "0.125"),
            ("1234,567", "1234.567"),
            ("1.234,5", "1234.5"),
            ("1,234.5", "1234.5"),
            ("1.234.567", "1234567"),
            ("1 234,567", "1234.567"),
            ("1,5E-3", "1.5E-3"),
        ] {
            assert_eq!(Readings::of(text).under(DecimalMark::Unknown), Ok(Some(number.into())));
        }
        assert!(["1,234", "1.000"].iter().all(|text| Readings::of(text).under(DecimalMark::Unknown).is_err()));
        assert_eq!(Readings::of("1.234").under(DecimalMark::Comma), Ok(Some("1234".into())));
        assert_eq!(Readings::of("1,2,3").under(DecimalMark::Comma), Ok(None));
    }
}
