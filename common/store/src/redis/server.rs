//! Finding Redis, and deciding whether it is fit to hold runs.

use std::time::Duration;

use fanfold_runtime::config::{Address, Config};
use redis::aio::{MultiplexedConnection, PubSub};
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, InfoDict, IntoConnectionInfo, RedisResult, TlsCertificates};
use url::Url;

use crate::{Result, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const SENTINEL_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Server {
    address: Address,
    sentinels: Vec<Address>,
    ca: Option<String>,
}

impl Server {
    pub fn new(address: &Address, config: &Config) -> Result<Self> {
        fanfold_runtime::tls::install_provider();
        let ca = config.tls_ca().map_err(|error| StoreError::Refused(error.to_string()))?;
        Ok(Self { address: address.clone(), sentinels: config.redis_sentinels.clone(), ca })
    }

    pub fn has_sentinels(&self) -> bool {
        !self.sentinels.is_empty()
    }

    /// Where the primary is now. The `redis` crate's own lookup does not fit: it sends `ROLE`, which an ACL may
    /// forbid, and with private certificates it takes one password for all Sentinels.
    pub async fn locate(&self) -> Result<Url> {
        let mut url = self.address.expose().clone();
        let mut last_error = None;
        for sentinel in &self.sentinels {
            match self.ask(sentinel).await {
                Ok(Some((host, port))) => {
                    let host = if host.contains(':') { format!("[{host}]") } else { host };
                    if url.set_host(Some(&host)).is_ok() && url.set_port(Some(port)).is_ok() {
                        return Ok(url);
                    }
                    last_error = Some(format!("the Sentinel at {sentinel} names the invalid host {host}"));
                }
                Ok(None) => last_error = Some(format!("the Sentinel at {sentinel} watches no primary of that name")),
                Err(error) => last_error = Some(format!("the Sentinel at {sentinel}: {error}")),
            }
        }
        last_error.map_or(Ok(url), |cause| Err(self.unavailable(cause)))
    }

    async fn ask(&self, sentinel: &Address) -> RedisResult<Option<(String, u16)>> {
        let mut connection = self.dial(sentinel.expose(), SENTINEL_TIMEOUT, SENTINEL_TIMEOUT).await?;
        let name = self.address.expose().host_str();
        redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).query_async(&mut connection).await
    }

    /// Connects to `url`, which [`locate`](Self::locate) gave.
    pub async fn connect(&self, url: &Url, timeout: Duration) -> Result<MultiplexedConnection> {
        self.dial(url, timeout.min(CONNECT_TIMEOUT), timeout).await.map_err(|error| self.unavailable(error))
    }

    pub async fn subscribe(&self, channel: &str) -> Result<PubSub> {
        let url = self.locate().await?;
        let subscribing = async {
            let mut subscription = self.client(&url)?.get_async_pubsub().await?;
            subscription.subscribe(channel).await.map(|()| subscription)
        };
        let answer = tokio::time::timeout(CONNECT_TIMEOUT, subscribing).await;
        answer.map_err(|elapsed| self.unavailable(elapsed))?.map_err(|error| self.unavailable(error))
    }

    async fn dial(&self, url: &Url, connect: Duration, reply: Duration) -> RedisResult<MultiplexedConnection> {
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(Some(connect)).set_response_timeout(Some(reply));
        self.client(url)?.get_multiplexed_async_connection_with_config(&config.set_pipeline_buffer_size(1024)).await
    }

    fn client(&self, url: &Url) -> RedisResult<Client> {
        let info = url.clone().into_connection_info()?.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        match self.ca.as_ref().filter(|_| ["rediss", "valkeys"].contains(&url.scheme())) {
            Some(ca) => {
                Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert: Some(ca.clone().into()) })
            }
            None => Client::open(info),
        }
    }

    /// Refuses a server that could lose results by design. `INFO` is used because hosted services block `CONFIG`.
    pub fn check(&self, info: &InfoDict) -> Result<()> {
        let field = |name: &str| info.get::<String>(name).unwrap_or_default();
        let version = field("redis_version");
        let policy = field("maxmemory_policy");
        let problem = if version.split('.').next().and_then(|major| major.parse::<u32>().ok()) < Some(7) {
            format!("is version {version}; use Redis 7.0 or later, or Valkey")
        } else if policy != "noeviction" {
            format!("may evict keys (maxmemory-policy {policy}), which would lose results; set it to noeviction")
        } else {
            return Ok(());
        };
        Err(StoreError::Refused(format!("Redis at {} {problem}", self.address)))
    }

    pub fn unavailable(&self, cause: impl std::fmt::Display) -> StoreError {
        StoreError::Unavailable(format!("cannot use Redis at {}: {cause}", self.address))
    }
}
