//! Settings, from `fanfold.toml` and from `FANFOLD_` variables. `docs/configuration.md` describes each.

mod address;
mod service;

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use config::{Environment, File, FileFormat};
use indexmap::IndexMap;
use serde::Deserialize;

pub use self::address::Address;
pub use self::service::{Provider, Service, Setting};
use crate::ids::check_name;

const DEFAULT_FILE: &str = "fanfold.toml";
/// Variables with our prefix that are not settings of this file.
const OTHER_VARIABLES: [&str; 4] = ["FANFOLD_CONFIG", "FANFOLD_LOG", "FANFOLD_ITEM_KEY", "FANFOLD_API_TOKEN"];
const SHORTEST_LEASE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub redis_url: Option<Address>,
    /// With these, the host in `redis_url` is the name of the primary that they watch.
    pub redis_sentinels: Vec<Address>,
    pub amqp_url: Option<Address>,
    /// A PEM file of the certificate authorities that sign the two servers' certificates.
    pub tls_ca_file: Option<PathBuf>,
    pub namespace: String,
    pub concurrency: NonZeroU32,
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
    #[serde(with = "humantime_serde")]
    pub retention: Duration,
    pub state_dir: PathBuf,
    pub services: IndexMap<String, Service>,
    pub providers: IndexMap<String, Provider>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            redis_url: None,
            redis_sentinels: Vec::new(),
            amqp_url: None,
            tls_ca_file: None,
            namespace: "default".into(),
            concurrency: NonZeroU32::new(32).expect("not zero"),
            lease: Duration::from_secs(15),
            retention: Duration::from_secs(7 * 24 * 3600),
            state_dir: ".fanfold".into(),
            services: IndexMap::new(),
            providers: IndexMap::new(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("invalid configuration: {0}")]
pub struct ConfigError(pub String);

impl Config {
    /// Reads `file`, or else `fanfold.toml` if there is one, and then the environment.
    pub fn load(file: Option<&Path>) -> Result<Self, ConfigError> {
        let variables =
            std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self::from_sources(file, variables)
    }

    fn from_sources(
        file: Option<&Path>,
        variables: impl Iterator<Item = (String, String)>,
    ) -> Result<Self, ConfigError> {
        let path = file.unwrap_or(Path::new(DEFAULT_FILE));
        let text = match std::fs::read_to_string(path) {
            Err(error) if file.is_some() || error.kind() != std::io::ErrorKind::NotFound => {
                return Err(ConfigError(format!("cannot read {}: {error}", path.display())));
            }
            text => text.unwrap_or_default(),
        };
        let environment = Environment::with_prefix("FANFOLD").prefix_separator("_").separator("__").ignore_empty(true);
        let config: Self = config::Config::builder()
            .add_source(File::from_str(&text, FileFormat::Toml))
            .add_source(environment.source(Some(variables.filter(|(name, _)| names_a_setting(name)).collect())))
            .build()
            .and_then(config::Config::try_deserialize)
            .map_err(|error| {
                let cause = without_values(&error.to_string());
                ConfigError(format!("{cause}. Correct it in {} or in its FANFOLD_ variable", path.display()))
            })?;
        config.check().map_err(ConfigError)?;
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        check_name(&self.namespace).map_err(|remedy| format!("`namespace`: {remedy}"))?;
        if self.lease < SHORTEST_LEASE {
            return Err(format!("`lease` must be at least {SHORTEST_LEASE:?}; the default is 15s"));
        }
        for address in self.redis_url.iter().chain(&self.redis_sentinels) {
            address.expect_scheme("redis_url", &["redis", "rediss", "valkey", "valkeys"])?;
        }
        if let Some(address) = &self.amqp_url {
            address.expect_scheme("amqp_url", &["amqp", "amqps"])?;
        }
        for (name, service) in &self.services {
            check_name(name).map_err(|remedy| format!("the name of service `{name}`: {remedy}"))?;
            service.base_url.expect_scheme(&format!("services.{name}.base_url"), &["http", "https"])?;
        }
        Ok(())
    }

    pub fn tls_ca(&self) -> Result<Option<String>, ConfigError> {
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path)
                .map_err(|error| ConfigError(format!("cannot read `tls_ca_file` {}: {error}", path.display())))
        };
        self.tls_ca_file.as_ref().map(read).transpose()
    }

    /// The environment variables that hold keys and tokens.
    pub fn secret_variables(&self) -> impl Iterator<Item = &str> {
        let of_services =
            self.services.values().flat_map(|service| service.headers.values().chain(service.query.values()));
        let of_providers =
            self.providers.values().flat_map(|provider| provider.headers.values().chain(provider.query.values()));
        let keys = self.providers.values().filter_map(|provider| provider.api_key_env.as_deref());
        of_services.chain(of_providers).filter_map(Setting::variable).chain(keys).chain(["OPENAI_API_KEY"])
    }
}

/// Other programs may share our prefix, so only a variable that is close to a setting's name is taken for one. A
/// misspelt `FANFOLD_REDIS_ULR` is then an error rather than a silent switch to local mode.
fn names_a_setting(variable: &str) -> bool {
    const SETTINGS: [&str; 11] = [
        "redis_url",
        "redis_sentinels",
        "amqp_url",
        "tls_ca_file",
        "namespace",
        "concurrency",
        "lease",
        "retention",
        "state_dir",
        "services",
        "providers",
    ];
    let Some(name) = variable.strip_prefix("FANFOLD_").filter(|_| !OTHER_VARIABLES.contains(&variable)) else {
        return false;
    };
    let head = name.split("__").next().unwrap_or(name).to_lowercase();
    SETTINGS.iter().any(|setting| strsim::damerau_levenshtein(setting, &head) <= 1)
}

/// The parsers quote the offending line or value, and it may be a password.
fn without_values(message: &str) -> String {
    let is_quoted_source =
        |line: &&str| line.split_once('|').is_some_and(|(margin, _)| margin.trim().chars().all(|c| c.is_ascii_digit()));
    let message =
        message.lines().filter(|line| !line.is_empty() && !is_quoted_source(line)).collect::<Vec<_>>().join(": ");
    match message.split_once('"').zip(message.rsplit_once('"')) {
        Some(((before, _), (_, after))) if before.ends_with("string ") => format!("{}{after}", before.trim_end()),
        _ => message,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(toml: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, toml).unwrap();
        let variables = variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        Config::from_sources(Some(file.path()), variables).map_err(|error| error.to_string())
    }

    #[test]
    fn variables_override_the_file() {
        let variables = [("FANFOLD_CONCURRENCY", "7"), ("FANFOLD_SERVICES__CRM__RPM", "60"), ("FANFOLD_BIN", "x")];
        let config =
            load("concurrency = 3\nlease = '2s'\n[services.crm]\nbase_url = 'http://crm'", &variables).unwrap();
        assert_eq!((config.concurrency.get(), config.lease.as_secs()), (7, 2));
        assert_eq!(config.services["crm"].rpm, NonZeroU32::new(60));
    }

    #[test]
    fn mistakes_are_named() {
        assert!(load("concurency = 3", &[]).unwrap_err().contains("concurency"));
        assert!(load("concurrency = 0", &[]).unwrap_err().contains("concurrency"));
        assert!(load("lease = '1ms'", &[]).unwrap_err().contains("lease"));
        assert!(load("", &[("FANFOLD_REDIS_ULR", "redis://h")]).unwrap_err().contains("redis_ulr"));
    }

    #[test]
    fn no_error_shows_a_password() {
        for toml in [
            "redis_url = redis://:hunter2@host",
            "redis_url = 'redis://:hunter2@host",
            "redis_url = 'redis://:hunter2@host:port'",
            "redis_url = 'http://:hunter2@host'",
            "redis_url = 'user:hunter2@host'",
            "amqp_url = 'amqp://user:12/hunter2@host'",
            "redis_sentinels = 5\nconcurrency = 'hunter2'",
            "[services.crm]\nbase_url = 'http://crm'\nheaders = 'Bearer hunter2'",
        ] {
            let error = load(toml, &[]).unwrap_err();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
