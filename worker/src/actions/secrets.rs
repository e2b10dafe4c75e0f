use std::borrow::Cow;

use fanfold_common::action::percent_encode;
use fanfold_common::config::{Config, ConfigError, Setting};

use indexmap::IndexMap;

/// A shorter value would match ordinary text, and redacting that would damage results.
const SHORTEST_SECRET: usize = 8;

/// Every spelling in which a service might echo one of this worker's secrets.
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of(config: &Config) -> Self {
        let urls = config
            .services
            .values()
            .map(|service| &service.base_url)
            .chain(config.providers.values().map(|provider| &provider.base_url));
        let passwords = urls.filter_map(|url| url.expose().password().map(str::to_owned));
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

    pub fn redact<'t>(&self, text: &'t str) -> Cow<'t, str> {
        let redact = |text: Cow<'t, str>, secret: &String| {
            if text.contains(secret) { text.replace(secret, "[secret]").into() } else { text }
        };
        self.0.iter().fold(text.into(), redact)
    }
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
    fn a_secret_is_redacted_in_every_spelling_and_short_values_are_left() {
        let secrets = Secrets::from_values(["Bearer ab/cd+ef=gh".to_owned(), "1".to_owned()].into_iter());
        let echoed = r#"1: Bearer ab/cd+ef=gh, ab/cd+ef=gh, ?key=ab%2Fcd%2Bef%3Dgh, "ab\/cd+ef=gh""#;
        assert_eq!(secrets.redact(echoed), r#"1: [secret], [secret], ?key=[secret], "[secret]""#);
    }
}
