//! Finding Redis, and deciding whether it is fit to hold runs.

use std::sync::OnceLock;
use std::time::Duration;

use fanfold_runtime::config::{Address, Addresses, Config};
use parking_lot::Mutex;
use redis::aio::{MultiplexedConnection, PubSub};
use redis::io::tcp::TcpSettings;
use redis::io::tcp::socket2::TcpKeepalive;
use redis::{AsyncConnectionConfig, Client, InfoDict, IntoConnectionInfo, RedisResult, TlsCertificates};
use url::Url;

use super::cluster::Cluster;
use crate::{Result, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(30);
const SENTINEL_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Server {
    addresses: Addresses,
    sentinels: Vec<Address>,
    cluster: OnceLock<Cluster>,
    ca: Option<String>,
    /// Where the primary was last found.
    primary: Mutex<Option<Url>>,
}

impl Server {
    pub fn new(addresses: &Addresses, config: &Config) -> Result<Self> {
        fanfold_runtime::tls::install_provider();
        Ok(Self {
            addresses: addresses.clone(),
            sentinels: config.redis_sentinels.clone(),
            cluster: OnceLock::new(),
            ca: config.tls_ca().map_err(|error| StoreError::Refused(error.to_string()))?,
            primary: Mutex::default(),
        })
    }

    /// From now on the primary is that of the shard which has `key`.
    pub async fn join_cluster(&self, key: &str) -> Result<()> {
        let nodes = self.addresses.iter().map(|address| address.expose().clone());
        let cluster = Cluster::connect(nodes, self.certificates(self.addresses[0].expose()), key).await;
        let _joined_once = self.cluster.set(cluster.map_err(|error| self.unavailable(error))?);
        Ok(())
    }

    pub fn can_fail_over(&self) -> bool {
        !self.sentinels.is_empty() || self.cluster.get().is_some()
    }

    /// Whether the primary has lately been found somewhere other than at `url`.
    pub fn has_left(&self, url: &Url) -> bool {
        self.primary.lock().as_ref().is_some_and(|primary| primary != url)
    }

    /// Where the primary is now.
    pub async fn locate(&self) -> Result<Url> {
        let mut url = self.addresses[0].expose().clone();
        let found = match self.cluster.get() {
            Some(cluster) => Some(cluster.primary().await.map_err(|error| self.unavailable(error))?),
            None => self.ask_sentinels().await?,
        };
        if let Some((host, port)) = found {
            let host = if host.contains(':') { format!("[{host}]") } else { host };
            // A node that does not know its own host is at the one that was asked.
            if !host.is_empty() && url.set_host(Some(&host)).is_err() || url.set_port(Some(port)).is_err() {
                return Err(self.unavailable(format!("its primary is said to be at the invalid host {host}")));
            }
        }
        Ok(self.primary.lock().insert(url).clone())
    }

    /// The `redis` crate's own lookup does not fit: it sends `ROLE`, which an ACL may forbid, and with private
    /// certificates it takes one password for all Sentinels.
    async fn ask_sentinels(&self) -> Result<Option<(String, u16)>> {
        let mut last_error = None;
        for sentinel in &self.sentinels {
            match self.ask(sentinel).await {
                Ok(Some(primary)) => return Ok(Some(primary)),
                Ok(None) => last_error = Some(format!("the Sentinel at {sentinel} watches no primary of that name")),
                Err(error) => last_error = Some(format!("the Sentinel at {sentinel}: {error}")),
            }
        }
        last_error.map_or(Ok(None), |cause| Err(self.unavailable(cause)))
    }

    async fn ask(&self, sentinel: &Address) -> RedisResult<Option<(String, u16)>> {
        let mut connection = self.dial(sentinel.expose(), SENTINEL_TIMEOUT, Some(SENTINEL_TIMEOUT)).await?;
        let name = self.addresses[0].expose().host_str();
        redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).query_async(&mut connection).await
    }

    /// Connects to `url`, which [`locate`](Self::locate) gave. Its caller times each request.
    pub async fn connect(&self, url: &Url, timeout: Duration) -> Result<MultiplexedConnection> {
        self.dial(url, timeout.min(CONNECT_TIMEOUT), None).await.map_err(|error| self.unavailable(error))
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

    async fn dial(&self, url: &Url, connect: Duration, reply: Option<Duration>) -> RedisResult<MultiplexedConnection> {
        let config = AsyncConnectionConfig::new().set_connection_timeout(Some(connect)).set_response_timeout(reply);
        self.client(url)?.get_multiplexed_async_connection_with_config(&config.set_pipeline_buffer_size(1024)).await
    }

    fn client(&self, url: &Url) -> RedisResult<Client> {
        // Without keepalives, a load balancer or a firewall may silently forget an idle connection.
        let tcp = TcpSettings::default().set_nodelay(true).set_keepalive(TcpKeepalive::new().with_time(KEEPALIVE));
        let info = url.clone().into_connection_info()?.set_tcp_settings(tcp);
        // `CLIENT SETINFO` would be one more permission to ask for.
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        let info = info.set_redis_settings(settings);
        match self.certificates(url) {
            Some(certificates) => Client::build_with_tls(info, certificates),
            None => Client::open(info),
        }
    }

    fn certificates(&self, url: &Url) -> Option<TlsCertificates> {
        let ca = self.ca.as_ref().filter(|_| ["rediss", "valkeys"].contains(&url.scheme()))?;
        Some(TlsCertificates { client_tls: None, root_cert: Some(ca.clone().into()) })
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
        Err(self.refused(problem))
    }

    pub fn refused(&self, problem: impl std::fmt::Display) -> StoreError {
        StoreError::Refused(format!("Redis at {} {problem}", self.addresses))
    }

    pub fn unavailable(&self, cause: impl std::fmt::Display) -> StoreError {
        StoreError::Unavailable(format!("cannot use Redis at {}: {cause}", self.addresses))
    }
}
