//! Settings, from `fanfold.toml` and from `FANFOLD_` variables. `docs/configuration.md` describes each.

mod address;
mod fingerprint;
mod service;

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use config::{Environment, File, FileFormat};
use fanfold_common::action::QueueName;
use fanfold_common::ids::check_name;
use fanfold_common::limits::DEFAULT_CAP;
use fanfold_common::records::Offer;
use indexmap::IndexMap;
use serde::Deserialize;

pub use self::address::{Address, Addresses};
pub use self::service::{Handler, Provider, Service, Setting, names_a_secret};

const DEFAULT_FILE: &str = "fanfold.toml";
/// Variables with our prefix that are not settings of this file.
const OTHER_VARIABLES: [&str; 4] = ["FANFOLD_CONFIG", "FANFOLD_LOG", "FANFOLD_ITEM_KEY", "FANFOLD_API_TOKEN"];
const FLEET_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
const SHORTEST_LEASE: Duration = Duration::from_millis(500);
const LEAST_MEMORY_LIMIT: ByteSize = ByteSize::mb(32);
const LEAST_USUAL_BACKLOG: usize = 1000;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The file that was named in place of `fanfold.toml`.
    #[serde(skip)]
    pub file: Option<PathBuf>,
    pub redis_url: Option<Addresses>,
    /// With these, the host in `redis_url` is the name of the primary that they watch.
    pub redis_sentinels: Vec<Address>,
    pub amqp_url: Option<Addresses>,
    /// A PEM file of the certificate authorities that sign the two servers' certificates.
    pub tls_ca_file: Option<PathBuf>,
    pub namespace: String,
    /// The cap, if one is set.
    pub concurrency: Option<NonZeroU32>,
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
    /// Read it with [`Config::retention`], since its default depends on the mode.
    pub retention: Option<Retention>,
    /// Read it with [`Config::memory_limit`], since its default depends on the machine.
    pub memory_limit: Option<ByteSize>,
    /// Read it with [`Config::backlog`].
    pub backlog: Option<NonZeroU32>,
    pub state_dir: PathBuf,
    pub services: IndexMap<String, Service>,
    pub providers: IndexMap<String, Provider>,
    pub handlers: IndexMap<String, Handler>,
    pub workflows: IndexMap<String, Workflow>,
}

/// How long a run is kept after it ends.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub enum Retention {
    For(Duration),
    UntilDeleted,
}

impl TryFrom<String> for Retention {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.eq_ignore_ascii_case("never") {
            return Ok(Self::UntilDeleted);
        }
        let duration = humantime_serde::re::humantime::parse_duration(&text);
        duration.map(Self::For).map_err(|_| "expected `never`, or a time with a unit such as `7d`")
    }
}

/// A workflow that the orchestrator offers by name.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workflow {
    /// Written relative to the configuration file.
    pub file: PathBuf,
    /// Every message on it is one input.
    pub queue: Option<String>,
    /// Where replies go when a message has no `reply_to`.
    pub results: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            file: None,
            redis_url: None,
            redis_sentinels: Vec::new(),
            amqp_url: None,
            tls_ca_file: None,
            namespace: "default".into(),
            concurrency: None,
            lease: Duration::from_secs(15),
            retention: None,
            memory_limit: None,
            backlog: None,
            state_dir: ".fanfold".into(),
            services: IndexMap::new(),
            providers: IndexMap::new(),
            handlers: IndexMap::new(),
            workflows: IndexMap::new(),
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
        let variables = IndexMap::<_, _>::from_iter(variables.filter(|(_, value)| !value.is_empty()));
        let environment = Environment::with_prefix("FANFOLD").prefix_separator("_").separator("__");
        let mut config: Self = config::Config::builder()
            .add_source(File::from_str(&text, FileFormat::Toml))
            .add_source(
                environment
                    .source(Some(variables.clone().into_iter().filter(|(name, _)| names_a_setting(name)).collect())),
            )
            .build()
            .and_then(config::Config::try_deserialize)
            .map_err(|error| {
                let cause =
                    without_values(&error.to_string()).replace("a duration", "a duration with a unit, such as `15s`,");
                ConfigError(format!("{cause}. Correct it in {} or in its FANFOLD_ variable", path.display()))
            })?;
        if !config.providers.contains_key("default") {
            let provider = Provider::of_variables(|name| variables.get(name).cloned()).map_err(ConfigError)?;
            config.providers.extend(provider.map(|provider| ("default".into(), provider)));
        }
        config.workflows.values_mut().for_each(|workflow| workflow.file = path.with_file_name(&workflow.file));
        config.file = file.map(PathBuf::from);
        config.check().map_err(ConfigError)?;
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        check_name(&self.namespace).map_err(|remedy| format!("`namespace`: {remedy}"))?;
        if self.lease < SHORTEST_LEASE {
            return Err(format!("`lease` must be at least {SHORTEST_LEASE:?}; the default is 15s"));
        }
        if self.memory_limit.is_some_and(|limit| limit < LEAST_MEMORY_LIMIT) {
            return Err("`memory_limit` must be at least 32MB; write it with a unit, such as `2GB`".into());
        }
        for address in self.redis_url.iter().flat_map(|all| all.iter()).chain(&self.redis_sentinels) {
            address.expect_scheme("redis_url", &["redis", "rediss", "valkey", "valkeys"])?;
        }
        for address in self.amqp_url.iter().flat_map(|all| all.iter()) {
            address.expect_scheme("amqp_url", &["amqp", "amqps"])?;
        }
        for name in self.services.keys().chain(self.providers.keys()).chain(self.handlers.keys()) {
            check_name(name).map_err(|remedy| format!("the name `{name}`: {remedy}"))?;
        }
        for (name, service) in &self.services {
            service.base_url.expect_scheme(&format!("services.{name}.base_url"), &["http", "https"])?;
        }
        for (name, provider) in &self.providers {
            provider.base_url.expect_scheme(&format!("providers.{name}.base_url"), &["http", "https"])?;
            if provider
                .price
                .is_some_and(|price| ![price.input, price.output].iter().all(|dollars| (0.0..1e9).contains(dollars)))
            {
                return Err(format!("`providers.{name}.price` must be US dollars for a million tokens, from 0 up"));
            }
            if provider
                .api_key_env
                .as_ref()
                .is_some_and(|name| !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
            {
                return Err(format!(
                    "`providers.{name}.api_key_env` must be the name of a variable, not the key itself"
                ));
            }
        }
        for (name, Workflow { queue, results, .. }) in &self.workflows {
            if queue.iter().chain(results).any(|queue| !(1..=255).contains(&queue.len()) || queue.starts_with("amq.")) {
                return Err(format!(
                    "[workflows.{name}]: a queue's name has 1 to 255 bytes, and does not start with `amq.`"
                ));
            }
            if queue.is_some()
                && (queue == results || self.workflows.values().filter(|other| other.queue == *queue).count() > 1)
            {
                return Err(format!(
                    "[workflows.{name}]: its `queue` must differ from its `results`, and from every other `queue`"
                ));
            }
        }
        if let Some((name, _)) = self.handlers.iter().find(|(_, handler)| handler.command.is_empty()) {
            return Err(format!("`handlers.{name}.command` must list a program and its arguments"));
        }
        Ok(())
    }

    pub fn cap(&self) -> NonZeroU32 {
        self.concurrency.unwrap_or(const { NonZeroU32::new(DEFAULT_CAP).unwrap() })
    }

    /// The bytes that the leader may use.
    pub fn memory_limit(&self) -> usize {
        self.memory_limit.map_or_else(|| crate::memory::available() / 4 * 3, |limit| limit.as_u64() as usize)
    }

    /// How many runs may be under way before the HTTP API takes no more.
    pub fn backlog(&self) -> usize {
        self.backlog.map_or((4 * self.cap().get() as usize).max(LEAST_USUAL_BACKLOG), |runs| runs.get() as usize)
    }

    /// How long an ended run is kept, if not until it is deleted. By default only a fleet erases runs, because they
    /// fill its Redis.
    pub fn retention(&self) -> Option<Duration> {
        match self.retention {
            Some(Retention::For(duration)) => Some(duration),
            Some(Retention::UntilDeleted) => None,
            None => self.redis_url.is_some().then_some(FLEET_RETENTION),
        }
    }

    /// The services, providers and handlers, as offers with no slots.
    pub fn offers(&self) -> impl Iterator<Item = Offer> {
        (self.services.iter().map(|(name, service)| service.offer(name, 0)))
            .chain(self.providers.iter().map(|(name, provider)| provider.offer(name, 0)))
            .chain(self.handlers.iter().map(|(name, handler)| handler.offer(name, 0)))
    }

    pub fn offer(&self, queue: &QueueName) -> Option<Offer> {
        match queue {
            QueueName::Service(name) => Some(self.services.get(&**name)?.offer(name, 0)),
            QueueName::Provider(name) => Some(self.providers.get(&**name)?.offer(name, 0)),
            QueueName::Handler(name) => Some(self.handlers.get(&**name)?.offer(name, 0)),
            QueueName::Sleep | QueueName::Exec => None,
        }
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
        let of_handlers = self.handlers.values().flat_map(|handler| handler.env.values());
        of_services
            .chain(of_providers)
            .chain(of_handlers)
            .filter_map(Setting::variable)
            .chain(keys)
            .chain(["OPENAI_API_KEY"])
    }
}

/// Other programs may share our prefix, so only a variable that is close to a setting's name is taken for one. A
/// misspelt `FANFOLD_REDIS_ULR` is then an error rather than a silent switch to local mode.
fn names_a_setting(variable: &str) -> bool {
    const SETTINGS: [&str; 15] = [
        "redis_url",
        "redis_sentinels",
        "amqp_url",
        "tls_ca_file",
        "namespace",
        "concurrency",
        "lease",
        "retention",
        "memory_limit",
        "backlog",
        "state_dir",
        "services",
        "providers",
        "handlers",
        "workflows",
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
        assert_eq!((config.cap().get(), config.lease.as_secs()), (7, 2));
        assert_eq!(config.services["crm"].rpm, NonZeroU32::new(60));
    }

    #[test]
    fn the_openai_variables_define_the_default_provider_only_if_the_file_does_not() {
        let variables = [("OPENAI_API_KEY", "k"), ("OPENAI_MODEL", "m")];
        let implied = &load("", &variables).unwrap().providers["default"];
        assert_eq!((&*implied.model, implied.max_tokens_field()), ("m", "max_completion_tokens"));
        let written = &load("[providers.default]\nbase_url = 'http://ollama/v1'\nmodel = 'x'", &variables)
            .unwrap()
            .providers["default"];
        assert_eq!((&written.api_key_env, written.max_tokens_field()), (&None, "max_tokens"));
    }

    #[test]
    fn a_clusters_nodes_are_a_list_or_one_text_whose_passwords_may_hold_commas() {
        for config in [
            load("amqp_url = ['amqp://u:a,b@one:1', 'amqp://two:2']", &[]),
            load("", &[("FANFOLD_AMQP_URL", "amqp://u:a,b@one:1, amqp://two:2")]),
        ] {
            let nodes = config.unwrap().amqp_url.unwrap();
            assert_eq!((nodes.to_string(), nodes[0].expose().password()), ("one:1, two:2".into(), Some("a,b")));
        }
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
