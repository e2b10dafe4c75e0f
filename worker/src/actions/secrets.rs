use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fanfold_runtime::config::{Config, ConfigError, Setting, names_a_secret};
use indexmap::IndexMap;
use percent_encoding::percent_decode_str;
use regex::{Regex, RegexBuilder};

/// A shorter value would match ordinary text.
const SHORTEST_SECRET: usize = 4;
const SHORTEST_IN_RESULTS: usize = 8;
const LONGEST_WORD: usize = 12;
/// A value that is written out under the name of a secret is one only if it is long: `project_key = "PLATFORM"` is none.
const SHORTEST_WRITTEN: usize = 20;

/// Finds this worker's secrets, in any spelling in which a service might echo them.
pub struct Secrets {
    all: Option<Regex>,
    /// Those that cannot be taken for a plain word or number.
    distinctive: Option<Regex>,
}

impl Secrets {
    pub fn of(config: &Config) -> Self {
        let services = config.services.values().map(|service| (&service.base_url, &service.headers, &service.query));
        let providers =
            config.providers.values().map(|provider| (&provider.base_url, &provider.headers, &provider.query));
        let mut values = Vec::from_iter(config.secret_variables().filter_map(|name| std::env::var(name).ok()));
        for (address, headers, query) in services.chain(providers) {
            let url = address.expose();
            let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
            if let Some(password) = url.password().map(decoded) {
                values.extend([BASE64_STANDARD.encode(format!("{}:{password}", decoded(url.username()))), password]);
            }
            let written = headers.iter().chain(query).filter_map(|(name, setting)| match setting {
                Setting::Text(text) => Some((name.into(), text.into())),
                Setting::Secret { .. } => None,
            });
            let is_secret =
                |(name, text): &(Cow<str>, Cow<str>)| text.len() >= SHORTEST_WRITTEN && names_a_secret(name);
            values.extend(url.query_pairs().chain(written).filter(is_secret).map(|(_, text)| text.into()));
        }
        Self::from_values(&values)
    }

    fn from_values(values: &[String]) -> Self {
        // Of `Bearer TOKEN`, the token is what gets echoed.
        let parts = values.iter().flat_map(|value| value.split_whitespace().last().into_iter().chain([value.trim()]));
        let mut secrets = Vec::from_iter(parts.filter(|part| part.len() >= SHORTEST_SECRET));
        secrets.sort_by_key(|secret| (std::cmp::Reverse(secret.len()), *secret));
        secrets.dedup();
        let all = finder(&secrets);
        secrets.retain(|secret| !is_ordinary(secret));
        Self { all, distinctive: finder(&secrets) }
    }

    /// For errors and output, which lose little by a false match.
    pub fn redact<'t>(&self, text: &'t str) -> Cow<'t, str> {
        replace(self.all.as_ref(), text)
    }

    /// A result has been paid for, so a value that could be a plain word or number, such as `placeholder`, is left.
    pub fn redact_result<'t>(&self, text: &'t str) -> Cow<'t, str> {
        replace(self.distinctive.as_ref(), text)
    }
}

fn is_ordinary(secret: &str) -> bool {
    let is_plain =
        secret.bytes().all(|byte| byte.is_ascii_lowercase()) || secret.bytes().all(|byte| byte.is_ascii_digit());
    secret.len() < SHORTEST_IN_RESULTS || is_plain && secret.len() <= LONGEST_WORD
}

fn finder(secrets: &[&str]) -> Option<Regex> {
    let patterns = Vec::from_iter(secrets.iter().map(|secret| String::from_iter(secret.chars().map(spellings))));
    let build = || RegexBuilder::new(&patterns.join("|")).size_limit(usize::MAX).build().expect("all is escaped");
    (!patterns.is_empty()).then(build)
}

/// Encoders differ in which characters they escape, so each may be as it is, or as JSON, a URL or HTML would have it.
fn spellings(character: char) -> String {
    let plain = regex::escape(&character.to_string());
    if character.is_ascii_alphanumeric() {
        return plain;
    }
    let in_json = String::from_iter(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!(r"\\+u{unit:04x}")));
    let in_url = String::from_iter(character.to_string().bytes().map(|byte| format!("%{byte:02x}")));
    let code = u32::from(character);
    let other = match character {
        '\n' => r"|\\+n",
        '\r' => r"|\\+r",
        '\t' => r"|\\+t",
        ' ' => r"|\+",
        '&' => "|&amp;",
        _ => "",
    };
    format!(r"(?:(?i:{in_json}|{in_url}|&#x{code:x};|&#{code};{other})|\\*{plain})")
}

fn replace<'t>(secrets: Option<&Regex>, text: &'t str) -> Cow<'t, str> {
    secrets.map_or(text.into(), |secrets| secrets.replace_all(text, "[secret]"))
}

/// The values of some settings of the section `owner`.
pub fn resolve_all(settings: &IndexMap<String, Setting>, owner: &str) -> Result<Vec<(String, String)>, ConfigError> {
    let resolve = |(name, setting): (&String, &Setting)| match setting {
        Setting::Text(text) => Ok((name.clone(), text.clone())),
        Setting::Secret { env } => Ok((name.clone(), variable(env, owner)?)),
    };
    settings.iter().map(resolve).collect()
}

pub fn variable(name: &str, owner: &str) -> Result<String, ConfigError> {
    let value = std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
    value.ok_or_else(|| ConfigError(format!("[{owner}] needs the environment variable {name}; set it")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weak_secret_is_kept_out_of_errors_but_damages_no_result() {
        let secrets = Secrets::from_values(&["placeholder", "sk-1234", "12345678"].map(String::from));
        let text = "placeholder sk-1234 12345678";
        assert_eq!((&*secrets.redact(text), &*secrets.redact_result(text)), ("[secret] [secret] [secret]", text));
    }

    #[test]
    fn a_secret_is_redacted_in_every_spelling_and_short_values_are_left() {
        let secrets = Secrets::from_values(&["Bearer ab/cd+ef=gh", "1"].map(String::from));
        let echoed = r#"1: Bearer ab/cd+ef=gh, ab/cd+ef=gh, ?key=ab%2Fcd%2Bef%3Dgh, "ab\/cd+ef=gh""#;
        assert_eq!(secrets.redact(echoed), r#"1: [secret], [secret], ?key=[secret], "[secret]""#);
        for spelling in [r"ab/cd\u002Bef\u003dgh", r"ab\\/cd\\u002bef=gh", "ab/cd%2bef%3Dgh", "ab&#x2F;cd&#43;ef=gh"] {
            assert_eq!(secrets.redact_result(spelling), "[secret]");
        }
    }

    #[test]
    fn a_secret_of_several_lines_is_redacted_in_json() {
        let secrets = Secrets::from_values(&["Line-1\r\n\tLine-2".into()]);
        assert_eq!(secrets.redact_result(r"Line-1\r\n\tLine-2"), "[secret]");
    }

    #[test]
    fn a_key_that_is_written_into_the_settings_is_a_secret_too() {
        let service = serde_json::json!({
            "base_url": "http://host/?api_key=k-0123456789-0123456789&project_key=PLATFORM",
            "headers": {"Authorization": "Bearer t-0123456789-0123456789"},
        });
        let services = [("s".into(), serde_json::from_value(service).unwrap())].into();
        let secrets = Secrets::of(&Config { services, ..Config::default() });
        assert_eq!(
            secrets.redact("k-0123456789-0123456789 PLATFORM t-0123456789-0123456789"),
            "[secret] PLATFORM [secret]"
        );
    }
}
