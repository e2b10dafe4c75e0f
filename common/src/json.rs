//! JSON as other programs really write it.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

/// Replaces each escape of half a surrogate pair, which text that was cut inside an emoji has, with U+FFFD. No Rust
/// string can hold one, so the parser would refuse the whole document.
pub fn without_lone_surrogates(json: &str) -> Cow<'_, str> {
    // Whole pairs and escaped backslashes are matched too, so that no part of one is taken for a half.
    static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
        let high = r"\\u[dD][89abAB][[:xdigit:]]{2}";
        let low = r"\\u[dD][c-fC-F][[:xdigit:]]{2}";
        Regex::new(&format!(r"\\\\|{high}{low}|({high}|{low})")).expect("the pattern is valid")
    });
    if !json.contains(r"\ud") && !json.contains(r"\uD") {
        return json.into();
    }
    ESCAPES.replace_all(json, |escape: &Captures| escape.get(1).map_or(&escape[0], |_| r"\ufffd").to_owned())
}

/// Puts each integer that is past 64 bits in quotes, for a reader that would otherwise round it.
pub fn long_integers_as_text(json: &str) -> Cow<'_, str> {
    // Strings and other numbers are matched too, so that no digits inside one are taken for an integer.
    static TOKENS: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|-?[0-9][0-9.eE+-]*"#).expect("the pattern is valid"));
    TOKENS.replace_all(json, |token: &Captures| {
        let text = &token[0];
        let is_integer = text.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
        let is_long = is_integer && text.parse::<i64>().is_err() && text.parse::<u64>().is_err();
        if is_long { format!("\"{text}\"") } else { text.to_owned() }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_halves_of_pairs_are_replaced() {
        let mended = without_lone_surrogates(r#""\ud83d \uDE00 \ud83d\ude00 \\ud83d \ud83d\ud83d\ude00""#);
        assert_eq!(serde_json::from_str::<String>(&mended).unwrap(), "\u{fffd} \u{fffd} 😀 \\ud83d \u{fffd}😀");
    }

    #[test]
    fn only_integers_past_64_bits_become_text() {
        let kept = r#"18446744073709551615, 0.89441000300000000017, "\" 89441000300000000017""#;
        let json = format!("[89441000300000000017, {kept}]");
        assert_eq!(long_integers_as_text(&json), format!("[\"89441000300000000017\", {kept}]"));
    }
}
