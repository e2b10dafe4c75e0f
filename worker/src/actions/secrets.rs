use std::borrow::Cow;

use fanfold_common::action::percent_encode;
use fanfold_common::config::{Config, ConfigError, Setting};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use indexmap::IndexMap;
use percent_encoding::percent_decode_str;

/// A shorter value would match ordinary text.
const SHORTEST_SECRET: usize = 4;
const SHORTEST_IN_RESULTS: usize = 8;
const LONGEST_WORD: usize = 12;

/// Every spelling in which a service might echo one of this worker's secrets, longest first.
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of(config: &Config) -> Self {
        let urls = config
            .services
            .values()
            .map(|service| &service.base_url)
            .chain(config.providers.values().map(|provider| &provider.base_url));
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let logins = urls.filter_map(|url| Some((decoded(url.expose().username()), decoded(url.expose().password()?))));
        let passwords =
            logins.flat_map(|(user, password)| [BASE64_STANDARD.encode(format!("{user}:{password}")), password]);
        Self::from_values(config.secret_variables().filter_map(|name| std::env::var(name).ok()).chain(passwords))
    }

    fn from_values(values: impl Iterator<Item = String>) -> Self {
        let mut spellings = Vec::new();
        for value in values {
            // Of `Bearer TOKEN`, the token is what gets echoed.
            for secret in value
                .split_whitespace()
                .last()
                .into_iter()
                .chain([value.trim()])
                .filter(|part| part.len() >= SHORTEST_SECRET)
            {
                let in_url = percent_encode(secret).to_string();
                let in_json = serde_json::Value::from(secret).to_string();
                let in_json = &in_json[1..in_json.len() - 1];
                spellings.extend([secret.to_owned(), in_url, in_json.to_owned(), in_json.replace('/', "\\/")]);
            }
        }
        spellings.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        spellings.dedup();
        Self(spellings)
    }

    /// For errors and output, which lose little by a false match.
    pub fn redact<'t>(&self, text: &'t str) -> Cow<'t, str> {
        self.0.iter().fold(text.into(), replace)
    }

    /// A result has been paid for, so a value that could be a plain word or number, such as `placeholder`, is left.
    pub fn redact_result<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let is_ordinary = |secret: &str| {
            let is_plain = secret.bytes().all(|byte| byte.is_ascii_lowercase())
                || secret.bytes().all(|byte| byte.is_ascii_digit());
            secret.len() < SHORTEST_IN_RESULTS || is_plain && secret.len() <= LONGEST_WORD
        };
        self.0.iter().filter(|secret| !is_ordinary(secret)).fold(text.into(), replace)
    }
}

fn replace<'t>(text: Cow<'t, str>, secret: &String) -> Cow<'t, str> {
    if text.contains(secret) { text.replace(secret, "[secret]").into() } else { text }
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
        let (secrets, text) = (
            Secrets::from_values(["placeholder", "sk-1234", "12345678"].map(String::from).into_iter()),
            "placeholder sk-1234 12345678",
        );
        assert_eq!((&*secrets.redact(text), &*secrets.redact_result(text)), ("[secret] [secret] [secret]", text));
    }

    #[test]
    fn a_secret_is_redacted_in_every_spelling_and_short_values_are_left() {
        let secrets = Secrets::from_values(["Bearer ab/cd+ef=gh".to_owned(), "1".to_owned()].into_iter());
        let echoed = r#"1: Bearer ab/cd+ef=gh, ab/cd+ef=gh, ?key=ab%2Fcd%2Bef%3Dgh, "ab\/cd+ef=gh""#;
        assert_eq!(secrets.redact(echoed), r#"1: [secret], [secret], ?key=[secret], "[secret]""#);
    }
}
